"""An export's host code plans what Python plans, and refuses bad arguments. No kernel runs here."""

import ctypes
import random
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from cuda.bindings import driver as cuda

from tests.support.cpp import STATUS, Library, Params, build_example, needs_nvcc, variant_of
from tunekit.errors import TunekitError
from tunekit.export.cpp import export_cpp
from tunekit.kernels.build.binary import Binary
from tunekit.kernels.call import UNBOUNDED, Call
from tunekit.kernels.launch import TensorMap
from tunekit.kernels.target import for_arch
from tunekit.kernels.tensors import INPUTS, RESULTS

HOPPER, AMPERE = for_arch("sm_90"), for_arch("sm_80")
SPLIT = {"split_keys": 2, "pack_heads": True}
EVERYTHING = {"window_left": 9, "alibi": True, "softcap": 30.0, "dtype": "bf16"}
VARIANTS = {
    "dense": variant_of("cuda_sm90", HOPPER, {}, split_keys=0, pack_heads=False, tile_order="heads"),
    "edges": variant_of("cuda_sm90", HOPPER, {"dim": 72, "v_dim": 40}, split_keys=0),
    "decode": variant_of("cuda_sm90", HOPPER, {"causal": True, "ragged": "padded"}, **SPLIT, tile_order="paired"),
    "causal": variant_of("cuda_sm90", HOPPER, {"causal": True}, **SPLIT, block_m=192, block_n=64, tile_order="paired"),
    "packed": variant_of("cuda_sm90", HOPPER, {"ragged": "packed", **EVERYTHING}, **SPLIT, tile_order="paired"),
    "varlen": variant_of("cuda_sm90", HOPPER, {"causal": True, "ragged": "packed"}, tile_order="paired"),
    "int8": variant_of(
        "cuda_sm90", HOPPER, {"qk_dtype": "int8", "v_dim": 320}, tile_order="longest", early_launch=False
    ),
    "ampere": variant_of("cuda_sm80", AMPERE, {"causal": True, "ragged": "padded", "v_dim": 320}, **SPLIT),
    "portable": variant_of("cuda_sm80", HOPPER, {"ragged": "packed", **EVERYTHING}, split_keys=1),
}
TENSORS = (*RESULTS["forward"], *RESULTS["backward"], "workspace", *INPUTS)
ADDRESSES = {name: (slot + 1) << 40 for slot, name in enumerate(TENSORS)}
STREAM = 0xABC0


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return Library(VARIANTS, tmp_path_factory.mktemp("exports"))


def make_call(spec, batch, heads, kv_heads, seq, kv_seq, rng):
    packed = spec.ragged == "packed"
    q_rows, kv_rows = (rng.randint(n, n * batch) if packed else n for n in (seq, kv_seq))

    def strides(heads, rows, dim):
        dim += rng.choice((0, 16))
        head, row = rng.choice([(rows * dim, dim), (dim, heads * dim)])
        return heads * rows * dim * (batch > 1 and not packed), head * (heads > 1), row * (rows > 1)

    def side():
        return rng.choice((0, 100, 700, UNBOUNDED)) if spec.window else UNBOUNDED

    return Call(
        *(batch, heads, kv_heads, seq, kv_seq, q_rows, kv_rows),
        *(strides(heads, q_rows, spec.dim), strides(kv_heads, kv_rows, spec.dim)),
        *(strides(kv_heads, kv_rows, spec.v_dim), strides(heads, q_rows, spec.v_dim)),
        scale=rng.uniform(-1, 1),
        bottom_right=rng.random() < 0.5,
        window_left=side(),
        window_right=0 if spec.causal else side(),
        softcap=30.0 * spec.softcap,
        slope_stride=rng.choice((0, heads)),
        q_scale_stride=rng.randint(0, 1),
        k_scale_stride=rng.randint(0, 1),
    )


def random_call(spec, rng):
    kv_heads, group = rng.choice((1, 2, 5, 8)), rng.choice((1, 2, 3, 4, 6, 7, 8, 12, 16, 17, 32, 48, 71))
    seq, kv_seq = (rng.choice((1, round(2 ** rng.uniform(0, most)))) for most in (13, 17))
    return make_call(spec, rng.choice((1, 2, 3, 16, 33)), kv_heads * group, kv_heads, seq, kv_seq, rng)


def params_of(spec, call):
    present = ["q", "k", "v", "out", "lse", "workspace"] + ["alibi_slopes"] * spec.alibi
    present += ["q_lengths", "kv_lengths"] * bool(spec.ragged) + ["q_scale", "k_scale"] * bool(spec.qk_dtype)
    # A stride that Python has as 0 belongs to an axis that is never stepped along, so C may pass anything.
    strides = {name: tuple(s or 3 for s in getattr(call, name)) for name in call._fields[7:11]}
    return Params(
        ctypes.sizeof(Params),
        *call[:7],
        **strides,
        **{name: ADDRESSES[name] for name in present},
        workspace_bytes=2**40,
        window_left=-1 if call.window_left == UNBOUNDED else call.window_left,
        window_right=-1 if call.window_right == UNBOUNDED else call.window_right,
        scale=call.scale,
        softcap=call.softcap,
        bottom_right=call.bottom_right,
        alibi_per_batch=bool(call.slope_stride),
        q_scale_per_head=call.q_scale_stride,
        k_scale_per_head=call.k_scale_stride,
    )


def image(argument, params):
    """An argument's bytes; of a tensor map, the bytes that the fake encoder makes."""
    if isinstance(argument, TensorMap):
        modes = (
            getattr(cuda.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * argument.element_bytes}"),
            cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(cuda.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{argument.swizzle}B"),
            cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        address = getattr(params, argument.tensor) + argument.offset
        return struct.pack("10Q10I8x", address, *argument.sizes, *argument.strides, *argument.box, *modes)
    addresses = [getattr(params, pointer.tensor, None) or 0 for pointer in argument.pointers]
    return struct.pack(argument.format, *addresses, *argument.values)


def compare_with_python(library, name, seed, device=0):
    """Returns how many of the calls were split."""
    rng, built, split = random.Random(seed), VARIANTS[name], 0
    binary = Binary({}, "", 0, built.constants["shared_bytes"])
    for _ in range(400):
        target = built.target._replace(sms=rng.choice((7, 114, 132)), l2_bytes=rng.choice((6, 50)) << 20)
        variant, call = replace(built, target=target), random_call(built.spec, rng)
        steps, workspace_bytes = variant.family.launch(variant, binary, call)
        params = params_of(built.spec, call)
        params.workspace_bytes, params.workspace = workspace_bytes, params.workspace if workspace_bytes else None
        expected = [
            (*s.grid, s.threads, s.shared_bytes, s.early, STREAM, *(image(a, params) for a in s.arguments))
            for s in steps
        ]
        library.use(target, device)
        assert library.run(name, params, steps, STREAM) == ("OK", expected), (call, target)
        assert library.workspace_bytes(name, params) == workspace_bytes <= library.workspace_bytes(name, None)
        split += bool(workspace_bytes)
    return split


@needs_nvcc
@pytest.mark.parametrize("name", VARIANTS)
def test_launches_equal_pythons_byte_for_byte(library, name):
    assert bool(compare_with_python(library, name, seed=0)) == bool(VARIANTS[name].config["split_keys"])


@needs_nvcc
def test_threads_plan_for_their_own_devices(library):
    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(lambda device: compare_with_python(library, "decode", device, device), (0, 1)))


def attempt(library, name, faults=None, **changes):
    """The status and number of launches of a good call, which is split where it can be, after these changes."""
    variant = VARIANTS[name]
    library.use(variant.target, **faults or {})
    params = params_of(variant.spec, make_call(variant.spec, 2, 4, 2, 3, 5000, random.Random(0)))
    for field, value in changes.items():
        setattr(params, field, value(params) if callable(value) else value)
    status, launches = library.run(name, params)
    return status, len(launches)


REFUSED = {
    "BAD_STRUCT": [("dense", {"size": size}) for size in (0, ctypes.sizeof(Params) - 8, ctypes.sizeof(Params) + 8)],
    "BAD_SIZE": [
        *(("dense", sizes) for sizes in ({"seq": -1}, {"kv_seq": 2**30}, {"batch": 2**32 + 1}, {"kv_heads": 0})),
        *(("dense", sizes) for sizes in ({"kv_heads": 3}, {"batch": 2**29, "heads": 2**29, "seq": 2**29})),
        ("packed", {"kv_tokens": -1}),
    ],
    "BAD_VALUE": [("dense", {"scale": float("nan")}), ("packed", {"softcap": 0}), ("packed", {"window_left": -2})],
    "BAD_STRIDE": [
        *(("dense", {"k_strides": (0, 0, row)}) for row in (68, -64, 2**39, 2**62)),
        *(("int8", {"q_strides": (0, 0, 72)}), ("ampere", {"out_strides": (4096, 0, 320)})),
    ],
    "NULL_POINTER": [("packed", {name: None}) for name in ("q", "k", "v", "out", "alibi_slopes", "kv_lengths")],
    "MISALIGNED": [
        *(("ampere", {name: 4096 + 8}) for name in ("q", "k", "v", "out", "workspace")),
        *(("ampere", {name: 4096 + 2}) for name in ("lse", "kv_lengths")),
    ],
    "NOT_COMPILED_IN": [
        ("dense", {name: 64})
        for name in ("window_left", "window_right", "softcap", "alibi_slopes", "kv_lengths", "q_scale")
    ],
    "SMALL_WORKSPACE": [("decode", {"workspace": None}), ("ampere", {"workspace_bytes": 256})],
}


@needs_nvcc
@pytest.mark.parametrize("status", REFUSED)
def test_bad_arguments_get_a_status_and_no_launch(library, status):
    for name, changes in REFUSED[status]:
        assert attempt(library, name)[0] == "OK"
        assert attempt(library, name, **changes) == (status, 0), (name, changes)


@needs_nvcc
def test_null_params_and_a_workspace_one_byte_short_are_refused(library):
    assert library.run("dense", None) == ("BAD_STRUCT", [])
    short = attempt(library, "decode", workspace_bytes=lambda params: library.workspace_bytes("decode", params) - 1)
    assert short == ("SMALL_WORKSPACE", 0)


@needs_nvcc
def test_faults_of_the_card_get_a_status(library):
    no_kernel_image, launch_failure = 209, 719
    assert attempt(library, "dense", {"load_error": no_kernel_image}) == ("WRONG_ARCHITECTURE", 0)
    assert attempt(library, "decode", {"encode_error": 1}) == ("TENSOR_MAP_ERROR", 0)
    assert attempt(library, "decode", {"launch_error": launch_failure}) == ("CUDA_ERROR", 0)

    variant = VARIANTS["ampere"]
    params = params_of(variant.spec, random_call(variant.spec, random.Random(0)))
    library.use(variant.target._replace(shared_per_sm=variant.constants["shared_bytes"]))
    assert library.run("ampere", params) == ("WRONG_ARCHITECTURE", [])
    library.dll.set_device(-1)
    assert library.run("ampere", params) == ("CUDA_ERROR", [])
    assert library.workspace_bytes("ampere", params) == 0


@needs_nvcc
def test_empty_sizes_need_no_tensors(library):
    nothing = dict.fromkeys(("q", "k", "v", "workspace"))
    for name, size in (("dense", "batch"), ("decode", "heads"), ("ampere", "seq"), ("packed", "q_tokens")):
        assert attempt(library, name, **nothing, out=None, **{size: 0}) == ("OK", 0)
    for name, size in (("decode", "kv_seq"), ("portable", "kv_tokens")):
        assert attempt(library, name, **nothing, **{size: 0}) == ("OK", 1)  # the output is still written


@needs_nvcc
def test_defaults_and_messages(library):
    expected = Params(ctypes.sizeof(Params), scale=0.125, window_left=-1, window_right=-1)
    assert bytes(library.function("dense", "defaults", Params)()) == bytes(expected)
    assert library.function("packed", "defaults", Params)().bottom_right == 1
    message = library.function("dense", "message", ctypes.c_char_p)
    assert len({message(status) for status in (*STATUS.values(), 15)}) == len(STATUS) + 1


@needs_nvcc
def test_headers_are_plain_c_and_go_together(tmp_path):
    for name in ("dense", "ampere"):
        export_cpp(VARIANTS[name], tmp_path / name)
    includes = ["-include", "dense/tunekit_dense.h", "-include", "ampere/tunekit_ampere.h"]
    command = ["cc", "-std=c99", "-pedantic", "-Wall", "-Werror", "-fsyntax-only", *includes, "-xc", "/dev/null"]
    assert subprocess.run(command, cwd=tmp_path).returncode == 0


@needs_nvcc
@pytest.mark.parametrize("name", ["decode", "ampere"])
def test_the_example_builds_without_libcuda(tmp_path, name):
    result = subprocess.run([build_example(VARIANTS[name], tmp_path), "1"], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (2, "give no sizes, or BATCH HEADS KV_HEADS SEQ KV_SEQ\n")


@pytest.mark.parametrize(
    ("folder", "name"), [("3D prefill-v2", "3d_prefill_v2"), ("tunekit_x", "x"), ("核", "attention")]
)
def test_the_folder_names_the_export(tmp_path, folder, name):
    export_cpp(VARIANTS["dense"], tmp_path / folder)
    assert sorted(path.name for path in (tmp_path / folder).iterdir()) == [f"tunekit_{name}.cu", f"tunekit_{name}.h"]
    assert f" tunekit_{name}_run(" in (tmp_path / folder / f"tunekit_{name}.h").read_text()


def test_other_families_and_unwritable_folders_are_refused(tmp_path):
    with pytest.raises(TunekitError, match="not triton"):
        export_cpp(variant_of("triton", HOPPER, {}), tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(TunekitError, match="cannot write"):
        export_cpp(VARIANTS["dense"], tmp_path / "file")


@pytest.mark.parametrize("flags", [{"mask": "bool"}, {"sinks": True}, {"dropout": 0.1}], ids=str)
def test_features_that_the_c_interface_lacks_are_refused_by_name(tmp_path, flags):
    with pytest.raises(TunekitError, match=f"does not support {next(iter(flags))}"):
        export_cpp(variant_of("cuda_sm90", HOPPER, flags), tmp_path)
    assert not list(tmp_path.iterdir())
