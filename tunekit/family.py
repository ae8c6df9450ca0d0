"""What a user's own kernel family imports. These names are public; docs/families.md describes them."""

from tunekit.kernels.family import Family, Knob
from tunekit.kernels.launch import Launch, Pointer, Scalar, Step, Struct, TensorMap
from tunekit.kernels.triton.launch import triton_launch

__all__ = ["Family", "Knob", "Launch", "Pointer", "Scalar", "Step", "Struct", "TensorMap", "triton_launch"]
