"""Lists of problems, from flags that take lists and from shapes files."""

from tunekit.shapes.file import ShapesFileError, read_shapes, write_shapes
from tunekit.shapes.shape import INTERPRETED_SIZES, MAX_SHAPES, Shape, as_interpreted, expand
from tunekit.shapes.values import parse_value

__all__ = [
    "INTERPRETED_SIZES",
    "MAX_SHAPES",
    "Shape",
    "ShapesFileError",
    "as_interpreted",
    "expand",
    "parse_value",
    "read_shapes",
    "write_shapes",
]
