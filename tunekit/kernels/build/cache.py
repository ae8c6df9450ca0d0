"""Internal: a variant's binary, from the disk cache or a compiler. Compilers are imported only when they run."""

import contextlib
import importlib.metadata
import warnings
from functools import cache
from pathlib import Path

from tunekit.kernels.build.binary import Binary
from tunekit.kernels.family import Variant
from tunekit.paths import cache_dir, write_atomically

_COMPILERS = {"cuda": ("nvrtc", "nvidia-cuda-nvrtc"), "triton": ("triton", "triton")}
SOURCE_SUFFIX = {"cuda": ".cu", "triton": ".py"}


@cache
def compiler_version(language: str) -> str:
    """Such as "nvrtc 13.0.88", read without loading the compiler."""
    name, distribution = _COMPILERS[language]
    try:
        return f"{name} {importlib.metadata.version(distribution)}"
    except importlib.metadata.PackageNotFoundError:
        return f"{name} unknown"


def cache_path(variant: Variant) -> Path:
    compiler = compiler_version(variant.family.language).replace(" ", "-")
    return cache_dir() / compiler / f"{variant.source_hash}.bin"


def cached(variant: Variant) -> Binary | None:
    path = cache_path(variant)
    try:
        return Binary.from_bytes(path.read_bytes())
    except OSError:
        return None
    except ValueError as error:
        warnings.warn(f"ignoring the damaged binary {path}: {error}", stacklevel=2)
        return None


def build(variant: Variant) -> Binary:
    """Raises `BuildError`. Safe in many threads and processes at once, and with a cache that cannot be written."""
    if binary := cached(variant):
        return binary

    from tunekit.kernels.build.render import render

    language, source = variant.family.language, render(variant)
    if language == "cuda":
        from tunekit.kernels.build.nvrtc import compile_source
    else:
        from tunekit.kernels.build.triton_compile import compile_source
    binary = compile_source(variant, source, compiler_version(language))

    path = cache_path(variant)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path.with_suffix(SOURCE_SUFFIX[language]), source.encode(), durable=False)
        write_atomically(path, binary.to_bytes(), durable=False)
    return binary
