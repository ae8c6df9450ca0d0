"""A family from a user's own three files, starting from the worked example."""

import shutil
from pathlib import Path

import pytest

from tests.support.contract import Kernel
from tunekit.cli import main
from tunekit.errors import TunekitError
from tunekit.kernels.build.binary import BuildError
from tunekit.kernels.build.cache import build
from tunekit.kernels.build.cubin import check_layout
from tunekit.kernels.call import Call
from tunekit.kernels.family import Variant
from tunekit.kernels.registry import built_in
from tunekit.kernels.target import ARCHITECTURES, INTERPRETER
from tunekit.kernels.user_family import resolve_family
from tunekit.problem import Problem

EXAMPLE = Path(__file__).parents[2] / "examples" / "my_family"
PROBLEM = Problem.of(seq=100, dim=32)


@pytest.fixture
def edited(tmp_path):
    def edit(file, old, new):
        folder = shutil.copytree(EXAMPLE, tmp_path / "mine")
        text = (folder / file).read_text()
        assert old in text
        (folder / file).write_text(text.replace(old, new))
        return folder

    return edit


def kernel_of(path, device="cpu"):
    kernel = Kernel("triton", device)
    kernel.family = resolve_family(path)
    return kernel


def variant_of(path, target):
    family = resolve_family(path)
    return Variant(family, PROBLEM.spec, family.default(PROBLEM, target), target)


def test_a_family_is_found_by_name_module_or_folder():
    assert resolve_family("triton") is built_in("triton")
    assert resolve_family(EXAMPLE) is resolve_family(str(EXAMPLE / "family.py"))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("flags", [{}, {"causal": True, "align": "bottom_right", "dtype": "bf16", "layout": "blhd"}])
def test_the_example_is_right(device, flags):
    kernel = kernel_of(EXAMPLE, device)
    kernel.check(*kernel.inputs("peaked", heads=2, kv_heads=1, seq=100, kv_seq=70, **flags))


def test_the_example_compiles_and_takes_what_its_launch_passes():
    variant = variant_of(EXAMPLE, ARCHITECTURES["sm_86"])
    binary = build(variant)
    launch = variant.family.launch(variant, binary, Call.typical(PROBLEM))
    check_layout(binary, launch)
    assert launch.steps[0].threads == 128


def test_render_takes_a_path(capsys):
    assert main(["render", "--seq", "64", "--dim", "32", "--family", str(EXAMPLE), "--set", "block_n=128"]) == 0
    assert "BLOCK_N = tl.constexpr(128)" in capsys.readouterr().out


def test_a_cuda_family_builds_but_is_not_interpreted(edited):
    folder = edited("family.py", 'language = "triton"', 'language = "cuda"')
    (folder / "attention.py.j2").write_text('extern "C" __global__ void attention(int* out) { *out = {{ dim }}; }')
    assert list(build(variant_of(folder, ARCHITECTURES["sm_80"])).cubins) == ["attention"]
    kernel = kernel_of(folder)
    with pytest.raises(TunekitError, match="needs a GPU"):
        kernel.plan(*kernel.inputs(seq=8))


def test_editing_the_module_makes_earlier_trials_stale(edited):
    changed = edited("family.py", "stride // 8", "stride >> 3")
    assert variant_of(changed, INTERPRETER).source_hash != variant_of(EXAMPLE, INTERPRETER).source_hash


@pytest.mark.parametrize(
    ("old", "new"),
    [("tl.max(scores, 1)", "scores.max(1)"), ("tl.dot(q_tile,", "tl.dot((q_tile + q_tile) * 0.25 * 2,")],
    ids=["tensor methods", "bf16 arithmetic"],
)
def test_the_interpreter_takes_what_the_compiler_takes(edited, old, new):
    kernel = kernel_of(edited("attention.py.j2", old, new))
    kernel.check(*kernel.inputs(seq=20, dtype="bf16"))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("api_version = 1", "api_version = 2", "written for api_version 2, and this tunekit has 1"),
        ("api_version = 1", "", "must state the api_version"),
        ("import math", "import maths", r"family.py, line \d+: ModuleNotFoundError"),
        ("import math", "import", "SyntaxError"),
        ("FAMILY = MyFamily()", "FAMILY = MyFamily", "must set FAMILY to an instance"),
        ("def default(", "def defaults(", "abstract method"),
        ('name = "my_family"', 'name = "triton"', "taken by a built-in family"),
        ('name = "my_family"', 'name = "../x"', "lower-case letters"),
        ('language = "triton"', 'language = "hip"', "language must be cuda or triton"),
        ('space = "space.yaml"', "", "must set space"),
        ('"attention.py.j2"', '"gone.j2"', "template .*gone.j2 does not exist"),
        ('Knob("block_n"', 'Knob("block_m"', "knob name block_m is taken"),
        ('(32, 64, 128), "keys', '(0.5, 1.0), "keys', "knob block_n needs a tuple"),
    ],
)
def test_a_faulty_module_gets_one_clear_line(edited, old, new, cause):
    with pytest.raises(TunekitError, match=cause) as refusal:
        resolve_family(edited("family.py", old, new))
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(("name", "cause"), [("tritom", "did you mean 'triton'"), ("no/such.py", "cannot read")])
def test_a_family_that_is_not_there(name, cause):
    with pytest.raises(TunekitError, match=cause):
        resolve_family(name)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("KERNELS =", "OPTIONS =", "must set KERNELS"),
        ('{"attention":', '{"forward":', "forward, which is not a triton.jit function"),
        ("shift: tl.int32", "shift", "parameter shift needs a type"),
        ("{{ causal }}", "{{ casual }}", "'casual' is undefined"),
        ("import triton\n", "import triton(\n", "does not load: SyntaxError"),
        ("tl.cdiv(queries", "tl.cdiv(querys", "querys is not defined"),
    ],
)
def test_a_faulty_template_is_a_build_error_that_names_the_cause_first(edited, old, new, cause):
    with pytest.raises(BuildError) as failure:
        build(variant_of(edited("attention.py.j2", old, new), ARCHITECTURES["sm_80"]))
    assert cause in str(failure.value).splitlines()[0]


def test_the_interpreter_refuses_a_launch_of_the_wrong_types(edited):
    kernel = kernel_of(edited("family.py", 'Scalar("f", call.scale)', 'Scalar("i", 1)'))
    with pytest.raises(BuildError, match=r"attention takes the types P+q+i+f, but its launch passes P+q+i+$"):
        kernel.plan(*kernel.inputs(seq=8))
