"""A variant's binary, from the disk cache or a compiler. Compilers are imported only when they run."""

import contextlib
from dataclasses import replace
from pathlib import Path

from tunekit.kernels.build.binary import Binary, read_binary
from tunekit.kernels.build.compilers import compiler_version
from tunekit.kernels.family import Variant
from tunekit.paths import cache_dir, write_atomically

SOURCE_SUFFIX = {"cuda": ".cu", "triton": ".py"}


def cache_path(variant: Variant) -> Path:
    compiler = compiler_version(variant.family.language).replace(" ", "-")
    return cache_dir() / compiler / f"{variant.source_hash}.bin"


def cached(variant: Variant) -> Binary | None:
    return read_binary(cache_path(variant), variant.source_hash)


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
    binary = replace(compile_source(variant, source, compiler_version(language)), source_hash=variant.source_hash)

    path = cache_path(variant)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path.with_suffix(SOURCE_SUFFIX[language]), source.encode(), durable=False)
        write_atomically(path, binary.to_bytes(), durable=False)
    return binary
