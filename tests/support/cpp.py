"""C++ exports, built by nvcc into one library over a fake CUDA runtime and called through ctypes."""

import ctypes
import re
import shutil
import subprocess
import threading
from pathlib import Path

import pytest

from tunekit.export.cpp import export_cpp, export_name, nvcc_flag
from tunekit.kernels.family import Variant
from tunekit.kernels.launch import size_of
from tunekit.kernels.registry import built_in
from tunekit.paths import TEMPLATES
from tunekit.problem import Problem

needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc, from the CUDA toolkit, on the PATH")

_NO_WARNINGS = ("-Werror=all-warnings", "-Xcompiler=-Wall,-Wextra,-Werror")
_FAKE = Path(__file__).with_name("fake_cudart.cpp")
_TYPES = re.sub(r"/\*.*?\*/", "", (TEMPLATES / "cpp" / "types.h").read_text(), flags=re.DOTALL)
STATUS = {name: int(number) for name, number in re.findall(r"TUNEKIT_(\w+) = (\d+)", _TYPES)}


def _fields(kind, names):
    return [(name, kind) for name in names.split()]


class Params(ctypes.Structure):
    """Version 1 of `tunekit_params`, as programs already built have it. Never change a field: only append."""

    _fields_ = (
        *_fields(ctypes.c_size_t, "size"),
        *_fields(ctypes.c_int64, "batch heads kv_heads seq kv_seq q_tokens kv_tokens"),
        *_fields(ctypes.c_void_p, "q k v out"),
        *_fields(ctypes.c_int64 * 3, "q_strides k_strides v_strides out_strides"),
        *_fields(ctypes.c_void_p, "lse q_lengths kv_lengths alibi_slopes q_scale k_scale workspace"),
        *_fields(ctypes.c_size_t, "workspace_bytes"),
        *_fields(ctypes.c_int64, "window_left window_right"),
        *_fields(ctypes.c_float, "scale softcap"),
        *_fields(ctypes.c_int32, "bottom_right alibi_per_batch q_scale_per_head k_scale_per_head"),
    )


class Card(ctypes.Structure):
    _fields_ = _fields(ctypes.c_int, "sms l2_bytes shared_per_block load_error encode_error launch_error")


def variant_of(family, target, flags, **knobs):
    """The family's default for a long sequence with these problem flags, with some knobs changed."""
    family, problem = built_in(family), Problem.of(**{"seq": 1024, "dim": 64} | flags)
    config = family.checked({**family.default(problem, target), **knobs})
    assert family.why_not(problem.spec, config, target) is None
    return Variant(family, problem.spec, config, target)


def nvcc(*arguments):
    result = subprocess.run(["nvcc", "-std=c++17", *map(str, arguments)], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def build_example(variant, folder):
    folder = folder / "attention"
    export_cpp(variant, folder)
    main = Path(__file__).parents[2] / "examples" / "cpp" / "main.cpp"
    nvcc("-O2", nvcc_flag(variant), "-I", folder, folder / "tunekit_attention.cu", main, "-o", folder / "attention")
    return folder / "attention"


class Library:
    def __init__(self, variants, folder):
        for name, variant in variants.items():
            export_cpp(variant, folder / name)
            source = folder / name / f"{export_name(folder / name)}.cu"
            ptx_only = variant.family.compiler_target(variant.target.arch).replace("sm_", "compute_")
            nvcc(
                "-c",
                *_NO_WARNINGS,
                "-Xcompiler=-fPIC",
                f"-gencode=arch={ptx_only},code={ptx_only}",
                source,
                "-odir",
                source.parent,
            )
        wraps = [f"-Xlinker=--wrap={name}" for name in re.findall(r"__wrap_(\w+)", _FAKE.read_text())]
        nvcc("-shared", "-Xcompiler=-fPIC", *wraps, _FAKE, *folder.glob("*/*.o"), "-o", folder / "exports.so")

        self.dll = ctypes.CDLL(str(folder / "exports.so"))
        self.cards = (Card * 2).in_dll(self.dll, "cards")
        self._call = threading.local()
        self._callback = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_int64), ctypes.POINTER(ctypes.c_void_p))(
            self._record
        )
        ctypes.c_void_p.in_dll(self.dll, "on_launch").value = ctypes.cast(self._callback, ctypes.c_void_p).value

    def use(self, target, device=0, **faults):
        """Make `target` this thread's current device."""
        self.cards[device] = Card(target.sms, target.l2_bytes, target.shared_per_block, **faults)
        self.dll.set_device(device)

    def function(self, name, function, result):
        found = self.dll[f"tunekit_{name}_{function}"]
        found.restype = result
        return found

    def run(self, name, params, steps=(), stream=0):
        """The status and the launches: each one's geometry, then as many arguments' bytes as `steps` foretells."""
        self._call.steps, self._call.launches = list(steps), []
        status = self.dll[f"tunekit_{name}_run"](params and ctypes.byref(params), ctypes.c_void_p(stream))
        return {number: word for word, number in STATUS.items()}[status], self._call.launches

    def workspace_bytes(self, name, params):
        return self.function(name, "workspace_bytes", ctypes.c_size_t)(params and ctypes.byref(params))

    def _record(self, geometry, arguments):
        expected = self._call.steps.pop(0).arguments if self._call.steps else ()
        images = [ctypes.string_at(arguments[i], size_of(argument)) for i, argument in enumerate(expected)]
        self._call.launches.append((*geometry[:7], *images))
