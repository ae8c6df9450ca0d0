"""All use of Triton's private names: its compiler's stages, and its interpreter.

TRITON_INTERPRET would turn a whole process over to the interpreter. Here its patches hold only while a kernel runs,
under a lock, so one process can both interpret and compile. They also mend its bf16 and its loop bounds.
"""

import contextlib
import dataclasses
import itertools
import threading
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import triton.language as tl
from triton import knobs
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas, ptx_get_version
from triton.compiler.compiler import ASTSource, make_backend
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from tunekit.kernels.build.binary import BuildError
from tunekit.kernels.build.compilers import is_cuda_12

# The interpreter swaps out the contents of `triton.language` while it runs. Whatever reads them holds this lock.
LANGUAGE_LOCK = threading.RLock()

_BUILDER = interpreter.interpreter_builder
_Builder = type(_BUILDER)
_triton_cast, _triton_dot, _triton_binary = _Builder.cast_impl, _Builder.create_dot, _Builder.binary_op


def annotations(function: object) -> dict[str, Any] | None:
    """Of each parameter of a `triton.jit` function, in order. None if it is no such function."""
    if not isinstance(function, JITFunction):
        return None
    return {name: function.fn.__annotations__.get(name) for name in function.arg_names}


def error_text(error: BaseException) -> str:
    """Without the lines of source that Triton puts before it."""
    return getattr(error, "error_message", None) or str(error)


def cuobjdump() -> str:
    return str(knobs.nvidia.cuobjdump.path)


# ---- The compiler ----


def compile_stages(
    function: Any,
    signature: dict[str, Any],
    aligned: Sequence[tuple[int, ...]],
    settings: dict[str, Any],
    capability: int,
    machine: int,
) -> Iterator[tuple[Any, dict[str, Any]]]:
    """The code and the metadata after each stage of `triton.compile`. The last code is the cubin.

    Triton's disk cache is left out: it would double ours, and needs a writable home. `aligned` holds the places in
    the signature of the pointers that are multiples of 16. The PTX is for `capability`, and the cubin for `machine`.
    """
    gpu = GPUTarget("cuda", capability, 32)
    backend = make_backend(gpu)
    assembler = assembler_for(machine)
    ptx_version = min(ptx_get_version(get_ptxas(each).version) for each in (capability, assembler))
    options = backend.parse_options({"ptx_version": ptx_version, **settings})
    if options.num_ctas != 1 or options.launch_cooperative_grid:
        raise BuildError("clusters and cooperative grids cannot be launched")
    source = ASTSource(function, signature, attrs={place: [["tt.divisibility", 16]] for place in aligned})

    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    with LANGUAGE_LOCK:
        functions = backend.get_codegen_implementation(options)
        code = source.make_ir(gpu, options, functions, backend.get_module_map(), context)
    stages: dict[str, Any] = {}
    backend.add_stages(stages, options, source.language)
    assembling = make_backend(GPUTarget("cuda", assembler, 32))
    stages["cubin"] = lambda ptx, metadata: assembling.make_cubin(ptx, metadata, options, machine)
    metadata = {"target": gpu, **vars(options)}
    for stage in stages.values():
        code = stage(code, metadata)
        yield code, metadata


def assembler_for(capability: int) -> int:
    """Triton carries two releases of ptxas, and picks one by a card's capability. This gives one that picks rightly.

    That is the card's own, unless the driver may be unable to load its cubins, or it is older than 12.9 on Hopper.
    ptxas 12.8 can compute a wgmma descriptor from a register that it never set: it did where tiles of two swizzles
    shared an address.
    """
    for candidate in (capability, 90, 100):
        release = tuple(map(int, get_ptxas(candidate).version.split(".")))
        is_too_new = is_cuda_12() and release >= (13, 0)
        is_faulty = capability == 90 and release < (12, 9)
        if not is_too_new and not is_faulty:
            return candidate
    raise BuildError(f"no ptxas of Triton's suits sm_{capability} here: set TRITON_PTXAS_PATH to a ptxas 12.9")


# ---- The interpreter ----


def interpreted_scalar(value: float, code: str, kind: Any) -> Any:
    """An argument of `interpret`, of the `struct` module's type `code` and of Triton's type `kind`."""
    return tl.tensor(interpreter.TensorHandle(np.array([value], dtype=code), kind), kind)


def interpret(function: Any, grid: Sequence[int], arguments: Sequence[Any]) -> None:
    with _interpreting():
        _BUILDER.set_grid_dim(*grid)
        for program in itertools.product(*map(range, grid)):
            _BUILDER.set_grid_idx(*program)
            function(*arguments)


@contextlib.contextmanager
def _interpreting() -> Iterator[None]:
    with LANGUAGE_LOCK, warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.filterwarnings("ignore", "All-NaN", RuntimeWarning)
        # Triton patches the modules that it finds among a function's globals. Its own library uses `core`.
        patches = interpreter._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
        try:
            patches.set_attr(JITFunction, "__call__", lambda jit, *args, **named: _rewritten(jit.fn)(*args, **named))
            patches.set_attr(JITFunction, "__get__", lambda jit, x, _: jit if x is None else types.MethodType(jit, x))
            patches.set_attr(tl.tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))
            patches.set_attr(_Builder, "cast_impl", _cast)
            patches.set_attr(_Builder, "create_dot", _dot)
            patches.set_attr(_Builder, "binary_op", _binary)
            patches.set_attr(_Builder, "get_bf16", lambda builder, x: _cast(builder, builder.get_fp32(x), tl.bfloat16))
            patches.set_attr(_BUILDER, "options", dataclasses.replace(_BUILDER.options, sanitize_overflow=False))
            yield
        finally:
            patches.restore()


@lru_cache(maxsize=1024)
def _rewritten(function: types.FunctionType) -> Callable[..., Any]:
    """As the interpreter runs it. The rewriter adds to a function's globals, so it is given a copy of them."""
    copy = types.FunctionType(function.__code__, dict(function.__globals__), closure=function.__closure__)
    rewritten: Callable[..., Any] = interpreter.FunctionRewriter(copy).rewrite_ast()
    return rewritten


def _widened(handle: Any) -> Any:
    """The interpreter holds bf16 as uint16, and would compute with those integers."""
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return interpreter.TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _cast(builder: Any, source: Any, kind: Any) -> Any:
    """Rounds to the nearest bf16 as a GPU does, where the interpreter cuts the low bits off."""
    if kind.scalar != tl.bfloat16:
        return _triton_cast(builder, _widened(source), kind)
    values = _widened(source).data.astype(np.float32)
    bits = values.view(np.uint32)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16  # ties go to the even neighbour
    return interpreter.TensorHandle(np.where(np.isnan(values), 0x7FC0, rounded).astype(np.uint16), tl.bfloat16)


def _dot(builder: Any, a: Any, b: Any, sums: Any, *rest: Any) -> Any:
    """In float64. In float32, BLAS rounds a row differently by its place in the tile, which a GPU does not."""
    wide = interpreter.TensorHandle(sums.data.astype(np.float64), tl.float64)
    result = _triton_dot(builder, _widened(a), _widened(b), wide, *rest)
    return interpreter.TensorHandle(result.data.astype(sums.data.dtype), sums.dtype.scalar)


def _binary(builder: Any, a: Any, b: Any, operation: Any) -> Any:
    result = _triton_binary(builder, _widened(a), _widened(b), operation)
    if result.data.dtype == bool:  # the interpreter gives a comparison the type of its operands
        return interpreter.TensorHandle(result.data, tl.int1)
    return _cast(builder, result, tl.bfloat16) if a.dtype.scalar == tl.bfloat16 else result
