"""The gradients of the tensors that a score_mod captures, against autograd through the formula in float64."""

import contextlib
from functools import partial

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

import tunekit
from tests.support.planted_templates import LEARNED_FAULTS, plant_in
from tests.support.serving import servers, serving
from tunekit.kernels.build.cache import build
from tunekit.kernels.family import Variant
from tunekit.kernels.functions.learned import follows_diagonals, learned_loads
from tunekit.kernels.functions.program import program_of
from tunekit.kernels.registry import built_in
from tunekit.kernels.target import for_arch
from tunekit.problem import Problem
from tunekit.shapes import read_shapes
from tunekit.tuning.check.captured import flags_of
from tunekit.tuning.workers.outcomes import Candidate
from tunekit.tuning.workers.worker import Worker

BATCH, HEADS, QUERIES, KEYS = 2, 2, 150, 139


def bucket(i, j):
    return torch.where(j > i, 8, 0) + ((j - i).abs() // 5).clamp(max=7)


# The shapes of the learned tensors, and the function, which takes those first.
LEARNING = {
    "distances": ([(HEADS, 512)], lambda t, s, b, h, i, j: s + t[h, j - i + 256]),
    "buckets": ([(16, HEADS)], lambda t, s, b, h, i, j: s + t[bucket(i, j), h]),
    "every score": ([(HEADS, QUERIES, KEYS)], lambda t, s, b, h, i, j: s + t[h, i, j]),
    "temperature and keys": ([(), (BATCH, KEYS)], lambda t, u, s, b, h, i, j: s * t.exp() + u[b, j] * u[b, i % 7]),
    "no slope where hidden": ([(HEADS,)], lambda t, s, b, h, i, j: s + t[h] * (i - j + 1).log()),
    "by the score's sign": ([(2,)], lambda t, s, b, h, i, j: s + t[(s > 0).int()]),
}


@pytest.fixture(params=servers(("cpu", "triton"), ("cuda", "triton"), ("cuda", "cuda_sm90")))
def server(request, monkeypatch):
    yield from serving(*request.param, monkeypatch)


def learning(name):
    shapes, function = LEARNING[name]
    generator = torch.Generator().manual_seed(0)
    return partial(function, *[torch.randn(shape, generator=generator).requires_grad_() for shape in shapes])


def by_formula(q, k, v, score_mod, causal):
    """Hidden scores are given a visible one's place, where the function has a derivative."""
    b, h, i, j = torch.meshgrid(*[torch.arange(n, device=q.device) for n in (*q.shape[:3], k.shape[2])], indexing="ij")
    visible = (j <= i) | (not causal)
    scores = score_mod(q @ k.mT * q.shape[-1] ** -0.5, b, h, i, j * visible)
    return scores.masked_fill(~visible, -torch.inf).softmax(-1) @ v


def gradients(server, name, attend, dtype=None, dim=64):
    shapes, function = LEARNING[name]
    *qkv, d_out = server.tensors(*[(BATCH, HEADS, rows, dim) for rows in (QUERIES, KEYS, KEYS, QUERIES)])
    leaves = [x.to(dtype).requires_grad_() for x in (*qkv, *server.tensors(*shapes, dtype=torch.float32, seed=1))]
    out = attend(*leaves[:3], partial(function, *leaves[3:]))
    return torch.autograd.grad(out, leaves, d_out.to(out))


def assert_learns(server, name, causal=False, attend=tunekit.flex_attention, dim=64):
    mask = create_block_mask(lambda b, h, i, j: j <= i, None, None, QUERIES, KEYS, server.device) if causal else None
    ours = gradients(server, name, partial(attend, block_mask=mask), dim=dim)
    exact = gradients(server, name, partial(by_formula, causal=causal), torch.float64, dim)
    for found, right in zip(ours, exact, strict=True):
        assert (found - right).norm() < 4e-3 * right.norm()
    server.assert_served()
    return ours


@contextlib.contextmanager
def deterministic_algorithms():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("name", LEARNING)
def test_gradients(server, name):
    assert_learns(server, name, causal=name in ("buckets", "no slope where hidden"))
    assert any(kernel.startswith(f"{server.family}_backward") for kernel in tunekit.stats()["kernels"])


@pytest.mark.gpu
@pytest.mark.parametrize("server", servers(("cuda", "cuda_sm90")), indirect=True)
@pytest.mark.parametrize(("name", "dim"), [("temperature and keys", 128), ("distances", 256)])
def test_wide_heads(server, name, dim):
    assert_learns(server, name, dim=dim)


def test_deterministic_gradients_repeat_bit_for_bit(server):
    with deterministic_algorithms():
        first = assert_learns(server, "temperature and keys")
        second = gradients(server, "temperature and keys", tunekit.flex_attention)
    assert all(map(torch.equal, first, second))


def test_compiled(server):
    assert_learns(
        server, "distances", attend=torch.compile(tunekit.flex_attention, backend="aot_eager", fullgraph=True)
    )


def test_a_table_in_16_bits_that_is_a_view_and_alone_needs_a_gradient(server):
    qkv, (stored,) = server.qkv(1, 2, 40, 64), server.tensors((80, 2))
    exact = stored.double().requires_grad_()
    table, exact_table = stored.requires_grad_().T, exact.T
    tunekit.flex_attention(*qkv, lambda s, b, h, i, j: s + table[h, j - i]).square().sum().backward()
    by_formula(
        *[x.double() for x in qkv], lambda s, b, h, i, j: s + exact_table[h, j - i], False
    ).square().sum().backward()
    assert (stored.grad - exact.grad).norm() < 4e-3 * exact.grad.norm()
    server.assert_served()


def test_which_places_follow_the_diagonals():
    found = {}
    for name in LEARNING:
        digest = flags_of(learning(name), None)["score_mod"]
        found[name] = [follows_diagonals(program_of(digest), load.place) for load in learned_loads(digest)]
    assert list(found.values()) == [[True], [True], [False], [True, False, False], [True], [False]]


def test_the_hopper_kernel_builds():
    problem = Problem.of(seq=1024, dim=64, backward=True, **flags_of(learning("temperature and keys"), None))
    family, target = built_in("cuda_sm90_backward"), for_arch("sm_90")
    assert "finish_learned" in build(Variant(family, problem.spec, family.default(problem, target), target)).cubins


@pytest.mark.parametrize("server", servers(("cpu", "triton")), indirect=True)
def test_a_recorded_backward_pass_learns(server, tmp_path):
    with tunekit.record(tmp_path / "shapes.csv"):
        tunekit.flex_attention(*server.qkv(1, 2, 40, 64), learning("distances"))
    (backward,) = [shape.problem for shape in read_shapes(tmp_path / "shapes.csv") if shape.problem.backward]
    assert learned_loads(backward.score_mod)


@pytest.mark.gpu
def test_the_check_finds_the_hopper_kernel_right():
    name, flags = "cuda_sm90_backward", flags_of(learning("buckets"), None)
    problem = Problem.of(batch=2, heads=2, seq=1000, dim=64, backward=True, **flags)
    with Worker(0) as worker:
        if worker.target.arch != "sm_90":
            pytest.skip("needs a Hopper GPU")
        (outcome,) = worker.check(problem, [Candidate(name, built_in(name).default(problem, worker.target))])
    assert outcome.status == "ok", outcome.reason


def test_the_check_finds_each_fault_in_what_is_learned(tmp_path):
    name, slopes = "triton_backward", torch.full((4,), 0.02, requires_grad=True)
    flags = flags_of(lambda s, b, h, i, j: s - slopes[h % 4] * (i - j).abs(), None)
    problem = Problem.of(batch=1, heads=1, seq=20, dim=16, backward=True, **flags)
    sources = {"none": name} | {fault: plant_in(tmp_path, name, fault) for fault in LEARNED_FAULTS}
    with Worker("cpu") as worker:
        config = built_in(name).default(problem, worker.target)
        outcomes = worker.check(problem, [Candidate(source, config) for source in sources.values()])
    assert [outcome.status for outcome in outcomes] == ["ok", "wrong", "wrong"], [each.reason for each in outcomes]
    assert all("d_learned" in outcome.reason for outcome in outcomes[1:])
