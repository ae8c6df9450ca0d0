"""Telling that a user's function may have asked whether a value is a tensor. Importing this imports Dynamo."""

from functools import lru_cache
from pathlib import Path
from types import CodeType

import torch
from torch._guards import TracingContext

_LIBRARIES = (Path(torch.__file__).parent, Path(__file__).parents[2])


@lru_cache(maxsize=1024)
def checks_types(code: CodeType) -> bool:
    if any(Path(code.co_filename).is_relative_to(folder) for folder in _LIBRARIES):
        return code is torch.is_tensor.__code__
    return "isinstance" in code.co_names or "is_tensor" in code.co_names


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def type_checks_traced() -> int:
    """Dynamo runs this while it traces. It counts those among the functions that Dynamo has inlined."""
    return sum(map(checks_types, TracingContext.get().traced_code))
