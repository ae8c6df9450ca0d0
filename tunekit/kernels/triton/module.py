"""Rendered Triton source as a module, and the kernels and parameter types that it declares."""

import hashlib
import linecache
import types
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import triton.language as tl

from tunekit.kernels.build.binary import BuildError
from tunekit.kernels.triton.private import LANGUAGE_LOCK, annotations, error_text

_ALIGNED = ("q", "k", "v", "out", "workspace")  # every call keeps `call.ALIGNMENT` for the parameters of these names


class Kernel(NamedTuple):
    function: Any  # from `triton.jit`
    parameters: dict[str, Any]  # by name: a Triton dtype, or a NamedTuple class whose fields are annotated with such
    options: dict[str, Any]  # for the compiler
    aligned: list[tuple[int, ...]]  # the places of the parameters, and of their fields, that point to aligned memory


@lru_cache(maxsize=64)
def load_kernels(template: Path, source: str) -> dict[str, Kernel]:
    """The kernels that the source lists in `KERNELS`. Raises `BuildError`."""
    module = types.ModuleType(f"kernel_{hashlib.sha256(source.encode()).hexdigest()[:12]}")
    filename = f"{module.__name__}.py"
    # Triton reads a function's text through `inspect`, which looks here before it looks for a file.
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    try:
        with LANGUAGE_LOCK:
            exec(compile(source, filename, "exec", dont_inherit=True), vars(module))
    except Exception as error:
        raise BuildError(f"{template.name} does not load: {summary(error)}") from error
    listed = getattr(module, "KERNELS", None)
    if not isinstance(listed, dict) or not listed:
        raise BuildError(f"{template.name} must set KERNELS, a dict of each kernel's compiler options")
    return {name: _kernel(module, name, options) for name, options in listed.items()}


def _kernel(module: types.ModuleType, name: str, options: dict[str, Any]) -> Kernel:
    function = getattr(module, name, None)
    parameters = annotations(function)
    if parameters is None:
        raise BuildError(f"KERNELS lists {name}, which is not a triton.jit function")
    for parameter, kind in parameters.items():
        if not all(isinstance(leaf, tl.dtype) for leaf in leaves(kind)):
            raise BuildError(f"{name}'s parameter {parameter} needs a type: tl.int32, tl.pointer_type(...) or the like")
    aligned: list[tuple[int, ...]] = [(index,) for index, parameter in enumerate(parameters) if parameter in _ALIGNED]
    for index, kind in enumerate(parameters.values()):
        fields = enumerate(getattr(kind, "_fields", ()))
        aligned += [(index, place) for place, field in fields if field in getattr(module, "ALIGNED_FIELDS", ())]
    return Kernel(function, parameters, options, aligned)


def leaves(kind: Any) -> Iterator[Any]:
    """The types of the arguments that a launch passes for one parameter."""
    if hasattr(kind, "_fields"):
        for field in kind.__annotations__.values():
            yield from leaves(field)
    else:
        yield kind


def assemble(kind: Any, values: Iterator[Any]) -> Any:
    """One parameter, from a value for each of its `leaves`."""
    if hasattr(kind, "_fields"):
        return kind(*(assemble(field, values) for field in kind.__annotations__.values()))
    return next(values)


def summary(error: BaseException) -> str:
    """One line for the first cause: Triton wraps an error once for each function that it passes through."""
    while error.__cause__ is not None:
        error = error.__cause__
    return f"{type(error).__name__}: {' '.join(error_text(error).split())[:300]}"
