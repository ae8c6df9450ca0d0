import csv
import statistics

import pytest
import torch
import torch.nn.attention.flex_attention
from torch.nn.attention import SDPBackend

from tests.support.checks import assert_right
from tunekit.cli import main
from tunekit.problem import Problem
from tunekit.tuning.check.inputs import make_inputs
from tunekit.tuning.check.reference import reference
from tunekit.tuning.measure import bench, peers

PROBLEMS = [
    {},
    {"causal": True, "kv_heads": 2, "layout": "blhd"},
    {"causal": True, "align": "bottom_right", "alibi": True},
    {"causal": True, "align": "bottom_right", "seq": 1, "kv_heads": 1},
    {"window_left": 5, "window_right": 2, "alibi": True, "kv_heads": 2},
    {"ragged": "padded", "causal": True, "align": "bottom_right"},
    {"mask": "bool", "kv_heads": 2},
    {"mask": "additive", "causal": True, "align": "bottom_right"},
    {"softcap": 2.0, "causal": True},
    {"mask": "bool", "mask_axes": "hk", "mask_hidden": 0.3, "causal": True, "kv_heads": 2},
]


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("flags", PROBLEMS, ids=str)
@pytest.mark.parametrize("name", ["sdpa", "efficient", "unfused", "flex"])
def test_each_peer_computes_the_problem_that_it_races_on(name, flags, monkeypatch):
    problem = Problem.of(**{"batch": 2, "heads": 4, "seq": 12, "kv_seq": 20, "dim": 16} | flags)
    operands, settings = make_inputs(problem, "cpu", padding=0)
    if problem.softcap and name in ("sdpa", "efficient"):
        with pytest.raises(peers.CannotRunError, match="softcap"):
            peers.PEERS[name](problem, operands)
        return
    # The CPU has no memory-efficient kernel, and flex_attention's formula needs no compiler.
    monkeypatch.setattr(peers, "sdpa_kernel", lambda _: torch.nn.attention.sdpa_kernel(SDPBackend.MATH))
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr(torch.nn.attention.flex_attention, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True)
    out = peers.PEERS[name](problem, operands).forward(operands)().reshape(operands.q.shape)
    torch.testing.assert_close(out.nan_to_num().double(), reference(operands, settings).out, atol=5e-3, rtol=0)


@pytest.mark.parametrize(
    ("flags", "native"),
    [
        ({"causal": True, "kv_heads": 4, "v_dim": 32}, True),
        ({"mask": "bool"}, True),
        ({"causal": True, "align": "bottom_right"}, True),
        ({"causal": True, "align": "bottom_right", "kv_seq": 99}, False),
        ({"causal": True, "mask": "bool"}, False),
        *[(feature, False) for feature in ({"window_left": 3}, {"alibi": True}, {"ragged": "padded"})],
    ],
    ids=str,
)
def test_sdpa_is_always_the_baseline_and_gets_a_mask_where_it_needs_one(flags, native):
    problem = Problem.of(seq=8, dim=16, **flags)
    operands, _ = make_inputs(problem, "cpu")
    assert (peers.baseline(problem).arrange(operands)[3] is operands.mask) == native


@pytest.mark.parametrize(
    "flags",
    [
        {"requests": "1x3/9 2x5/5", "causal": True, "alibi": True},
        {"requests": "2x1/9 1x0/4 2x5/5", "causal": True, "page": 4},
        {"requests": "2x1/9", "causal": True, "page": 4, "kv_seq": 64},
        {"requests": "1x3/9 2x5/5", "page": 2, "kv_dtype": "e4m3"},
    ],
    ids=str,
)
def test_sdpa_computes_packed_and_paged_problems_on_tensors_of_its_own(flags):
    problem = Problem.of(heads=4, kv_heads=2, dim=16, **flags)
    operands, settings = make_inputs(problem, "cpu")
    calls = peers.baseline(problem).forward(operands)()
    entries = [entry for call in calls for entry in (call if problem.paged else [call])]
    queries = [queries for queries, _ in problem.lengths() if queries]
    out = torch.cat([entry[:, :count].transpose(0, 1) for entry, count in zip(entries, queries, strict=True)])
    torch.testing.assert_close(out.double(), reference(operands, settings).out, atol=5e-3, rtol=0)


def test_a_page_table_may_be_wider_than_its_requests_need():
    problem = Problem.of(requests="2x1/9", kv_seq=64, page=4, dim=16)
    operands, _ = make_inputs(problem, "cpu")
    assert (operands.page_table.shape, operands.kv_lengths.tolist(), len(operands.k)) == ((2, 16), [9, 9], 6)
    assert Problem.of(**problem.flags()) == problem
    assert "--kv-seq 64" in str(problem)


@pytest.mark.parametrize("flags", [{"window_left": 3}, {"mask": "additive", "mask_gradient": True}], ids=str)
def test_the_baseline_of_a_backward_problem_is_the_backward_pass_alone(flags):
    problem = Problem.of(batch=1, heads=4, kv_heads=2, seq=20, dim=16, backward=True, **flags)
    operands, settings = make_inputs(problem, "cpu")
    with torch.no_grad():
        backward = peers.baseline(problem).backward(operands)
        for _ in range(2):
            gradients = backward()
            assert len(gradients) == 3 + problem.mask_gradient
            assert_right(gradients, operands, settings)


@pytest.fixture
def run(tmp_path, capsys):
    def run(shapes, *arguments):
        (tmp_path / "shapes.csv").write_text(shapes)
        status = main(["bench", "--shapes", f"{tmp_path}/shapes.csv", "--csv", f"{tmp_path}/out.csv", *arguments])
        rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines())) if status != 2 else None
        return status, rows, "".join(capsys.readouterr())

    return run


SHAPES = """name,batch,heads,seq,dim,causal,ragged,peer,target
plain,1,2,32,16,0,,unfused,0.000001
causal,1,2,32,16,1,,unfused,1000000
packed,2,2,32,16,1,packed,unfused,1.0
"""


def test_each_row_meets_its_own_peer_and_target(run):
    status, rows, text = run(SHAPES)
    assert status == 0
    assert [(row["name"], row["peer"], row["met"]) for row in rows] == [
        ("plain", "unfused", "True"),
        ("causal", "unfused", "False"),
        ("packed", "unfused", ""),
    ]
    assert float(rows[0]["ratio"]) == pytest.approx(float(rows[0]["peer_us"]) / float(rows[0]["time_us"]))
    assert f"geometric mean {statistics.geometric_mean(float(row['ratio']) for row in rows[:2]):.3f} over 2" in text
    assert "unfused cannot run: it has no --ragged packed" in text
    assert "targets met: 1 of 3" in text


def test_a_peer_that_cannot_run_costs_nothing_else(run):
    status, (refused, ran), text = run("seq,dim,batch\n32,16,1\n", "--peers", "varlen,sdpa", "--host")
    assert (status, refused["reason"], refused["ratio"]) == (0, "it takes only packed batches", "")
    assert all(float(ran[column]) > 0 for column in ("ratio", "repeated_us", "sdpa_new_length_us"))
    assert "host time of a new length" in text


def test_training_and_serving_rows_are_checked_and_raced(run):
    status, rows, _ = run(
        "heads,dim,seq,requests,page,backward,causal,dropout,peer\n"
        "2,16,5,2x5/5,,1,1,,sdpa\n2,16,5,2x5/5,,1,,0.1,sdpa\n2,16,1,2x1/9,4,,1,,\n2,16,3,1x3/9 1x1/5,4,,1,,\n"
    )
    assert status == 0
    assert [float(row["ratio"]) > 0 for row in rows] == [True] * 4


def test_a_wrong_gradient_is_not_timed(run, monkeypatch):
    def with_wrong_dk(q, k, v, **flags):
        return right(q, k.detach() + (k - k.detach()) * 1.05, v, **flags)

    right = bench.attention
    monkeypatch.setattr(bench, "attention", with_wrong_dk)
    status, (row,), _ = run("seq,dim,batch\n32,16,1\n", "--backward")
    assert (status, row["time_us"], row["reason"][:3]) == (1, "", "dk[")


def test_a_learned_bias_is_raced_unless_its_gradient_is_wrong(run, monkeypatch):
    def with_wrong_gradient(*qkv, attn_mask, **flags):
        return right(*qkv, attn_mask.detach() + (attn_mask - attn_mask.detach()) * 1.05, **flags)

    shapes, right = "seq,dim,batch,mask,mask_axes,backward,mask_gradient\n32,16,2,additive,hqk,1,1\n", bench.attention
    status, rows, _ = run(shapes, "--peers", "sdpa,unfused")
    assert status == 0 and [float(row["ratio"]) > 0 for row in rows] == [True, True]
    monkeypatch.setattr(bench, "attention", with_wrong_gradient)
    status, (row,), _ = run(shapes)
    assert (status, row["reason"][:7]) == (1, "d_mask[")


def test_a_wrong_output_is_not_timed(run, monkeypatch):
    right = bench.attention
    monkeypatch.setattr(bench, "attention", lambda *args, **kwargs: right(*args, **kwargs) * 1.05)
    status, (row,), text = run("seq,dim,batch\n32,16,1\n")
    assert (status, row["time_us"]) == (1, "")
    assert "WRONG" in text


@pytest.mark.parametrize(
    ("shapes", "cause"),
    [
        ("seq,dim,peer\n8,8,flax\n", "did you mean 'flex'"),
        ("seq,dim,target\n8,8,fast\n", "must be a ratio"),
        ("seq,dim,batch\n1000000,64,1000000\n", "too large"),
    ],
)
def test_bad_input_is_refused(run, shapes, cause):
    status, _, text = run(shapes)
    assert status == 2
    assert cause in text
