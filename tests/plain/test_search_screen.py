"""What a search prints, on a simulated card."""

from pathlib import Path

import pytest

from tests.support.results import run
from tests.support.search import SIX_FLAGS, simulate, tile
from tunekit.cli.search_screen import _arguments
from tunekit.kernels.target import ARCHITECTURES
from tunekit.problem import FLAGS, Problem
from tunekit.reports.wording import phrases


@pytest.fixture
def card(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    card = simulate(monkeypatch)
    card.time = lambda _, each: 100 if tile(each.config) == (64, 128) else 200
    return card


def test_the_last_block(card, capsys):
    card.gate_fault = lambda each: "off" if tile(each.config) == (64, 32) else None
    assert run(capsys, "search", *SIX_FLAGS, "--results", "out")[1].splitlines() == [
        "Problem   forward pass, fp16, batch 16, 12 heads, 1,024 queries, 1,024 keys,",
        "          head dim 64",
        "GPU       Simulated H100",
        "Trials    6, of which 1 failed (1 with wrong results)",
        "Winner    triton, 100.0 us, 515.4 TFLOP/s",
        "Speed     10.00x SDPA, which takes 1,000.0 us",
        "",
        "To use the result:",
        "  import tunekit",
        '  tunekit.use_table("out/best.json")',
        "  out = tunekit.attention(q, k, v)",
        "To see more, add --verbose, or run:",
        "  tunekit report --results out --html report.html",
    ]


def test_verbose_shows_the_final_before_it(card, capsys):
    lines = run(capsys, "search", *SIX_FLAGS, "--verbose")[1].splitlines()
    assert lines[2].split()[:8] == ["triton", "100.0", "515.4", "10.00x", "2.00x", "0.1%", "winner", "block_m=64"]
    assert "To use the result:" in lines


@pytest.mark.parametrize("sizes", ["--seq 1024 --dim 64", "--seq 1024,2048 --dim 64,96 --kv-heads 2,4 --softcap 30,50"])
def test_a_problem_with_many_features_fits_80_columns(card, capsys, sizes):
    features = "--causal --alibi --window-left 512 --ragged packed --dtype bf16 --v-dim 64 --family triton --trials 1"
    status, out, _ = run(capsys, "search", *sizes.split(), *features.split())
    assert status == 0 and max(map(len, out.splitlines())) <= 80
    assert all(words in out for words in ("batch 16", "12 heads", "bf16", "ALiBi", "up to 1,024 keys"))
    compile("if 1:\n" + out.partition("the result:\n")[2].partition("To see")[0], "the snippet", "exec")


def test_every_flag_shows_in_a_problems_words_and_every_feature_in_its_call():
    values = {
        "size": 4,
        "side": 0,
        "count": 8,
        "switch": True,
        "positive": 2.0,
        "share": 0.5,
        "axes": "bk",
        "requests": "2x8/8 1/2",
        "digest": "0123456789abcdef",
    }
    needs = {"deterministic": {"backward": True}, "kv_dtype": {"page": 16}, "latent": {"page": 16, "v_dim": 4}}
    needs |= {"shared_prefix": {"page": 4}}
    needs |= {name: {"mask": "blocks"} for name in ("mask_rows", "mask_keys", "mask_mod")}
    needs |= {"mask_gradient": {"backward": True, "mask": "additive"}}
    needs |= {name: {"mask": "bool"} for name in ("mask_axes", "mask_hidden")}
    for name, flag in FLAGS.items():
        base = {"seq": 8, "dim": 8} | needs.get(name, {})
        plain, changed = (
            Problem.of(**base),
            Problem.of(**base | {name: values.get(flag.kind) if not flag.choices else flag.choices[-1]}),
        )
        assert phrases(changed) != phrases(plain), name
        if changed.spec.features - plain.spec.features - {"backward", "mask_mod"}:  # a BlockMask holds that
            assert _arguments(changed) != _arguments(plain), name


def test_the_block_names_a_users_family(card, capsys):
    family = Path(__file__).resolve().parents[2] / "examples" / "my_family"
    assert f'families=["{family}"])' in run(capsys, "search", "--family", family)[1]


@pytest.mark.parametrize(
    ("flags", "warning"),
    [
        ("--set ping_pong=true", "--set ping_pong has no effect: no family that has it can run on A100 (cuda_sm90: "),
        ("--family cuda_sm90 --family triton", "a family that cannot run on A100 is left out (cuda_sm90: "),
        ("--set stages=2", None),
    ],
)
def test_a_setting_for_a_family_that_cannot_run_draws_one_warning(card, capsys, flags, warning):
    card.target = ARCHITECTURES["sm_80"]._replace(gpu="A100")
    status, _, err = run(capsys, "search", "--seq", "512,1024", "--dim", 64, "--trials", 1, *flags.split())
    warned = [line for line in err.splitlines() if line.startswith("warning")]
    assert status == 0 and [line.startswith(f"warning: {warning}") for line in warned] == [True] * bool(warning)


@pytest.mark.parametrize(
    ("command", "shown"), [("search", True), ("export", False), ("report", False), ("refresh", False)]
)
def test_flags_that_are_filters_show_no_default(capsys, command, shown):
    assert ("Default: 16" in " ".join(run(capsys, command, "--help")[1].split())) == shown
