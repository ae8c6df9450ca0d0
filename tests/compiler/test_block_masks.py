"""A `BlockMask` is served from its own lists and function, as they are at each call."""

import pytest
import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

import tunekit
from tests.compiler.test_flex_attention import blocks, causal, check
from tests.support.results import run
from tests.support.serving import servers, serving
from tunekit.kernels.build.binary import Binary
from tunekit.kernels.call import Call
from tunekit.kernels.family import Variant
from tunekit.kernels.registry import built_in
from tunekit.kernels.target import for_arch
from tunekit.problem import Problem
from tunekit.shapes import read_shapes
from tunekit.tuning.check.captured import flags_of

pytestmark = pytest.mark.filterwarnings("ignore:return_lse is deprecated")
GPU_SERVERS = servers(("cuda", "triton"), ("cuda", "cuda_sm90"))


@pytest.fixture(params=[*servers(("cpu", "triton")), *GPU_SERVERS])
def server(request, monkeypatch):
    yield from serving(*request.param, monkeypatch)


def integers(server, *values):
    return torch.tensor(values, dtype=torch.int32, device=server.device)


@pytest.mark.parametrize("size", [64, 256, (48, 200), (7, 20)], ids=str)
def test_blocks_of_any_size(server, size):
    mask = blocks(server, lambda b, h, i, j: (j <= i + 9 * b) & (i - j < 170), 270, batch=2, BLOCK_SIZE=size)
    check(server, server.qkv(2, 1, 270, 64), None, mask, train=size == (48, 200))


@pytest.mark.parametrize("inference", [False, True])
def test_writes_that_torch_does_not_count_are_seen_and_compile_nothing(server, inference):
    with torch.inference_mode(inference):
        document, qkv = torch.arange(130, device=server.device) // 70, server.qkv(1, 2, 130, 64)
        mask = blocks(server, lambda b, h, i, j: document[i] == document[j], 130)
        before = check(server, qkv, None, mask)
        document.data[:20] = 7
        assert not torch.equal(check(server, qkv, None, mask), before)
        mask.kv_num_blocks.data[..., 0] = 0
        assert not tunekit.flex_attention(*qkv, block_mask=mask)[:, :, :128].any()
    assert len(tunekit.stats()["kernels"]) == 1


@pytest.mark.parametrize("server", GPU_SERVERS, indirect=True)
def test_a_graphs_replay_sees_new_lists_and_captured_values(server):
    document, qkv = torch.arange(300, device="cuda") // 140, server.qkv(1, 2, 300, 64)
    mask = blocks(server, lambda b, h, i, j: document[i] == document[j], 300)
    before, graph = check(server, qkv, None, mask), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = tunekit.flex_attention(*qkv, block_mask=mask)
    document[:20] = 2
    later = blocks(server, mask.mask_mod, 300)
    for name in ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices"):
        getattr(mask, name).copy_(getattr(later, name))
    graph.replay()
    assert torch.equal(out, check(server, qkv, None, later))
    assert not torch.equal(out, before)


@pytest.mark.parametrize("function", [None, causal])
def test_short_lists_for_each_head_with_no_full_ones_and_none_by_key(server, function):
    """The function counts in the listed blocks alone."""
    chosen = integers(server, [[2], [0]], [[0], [1]])[None]
    counts = torch.ones_like(chosen[..., 0])
    mask = BlockMask.from_kv_blocks(counts, chosen, None, None, 64, function, (100, 150), compute_q_blocks=False)

    def means(b, h, i, j):
        return (chosen[0, h, i // 64, 0] == j // 64) & mask.mask_mod(b, h, i, j)

    check(
        server, server.tensors((2, 2, 100, 64), (2, 1, 150, 64), (2, 1, 150, 64)), None, mask, means=means, train=True
    )


def test_counts_and_columns_that_are_out_of_range_are_ignored(server):
    counts, columns = integers(server, [[2**30, -4]]), integers(server, [[[-1, 1, 2, 2**30], [0, 0, 0, 0]]])
    mask = BlockMask.from_kv_blocks(counts, columns, None, None, 16, None, (32, 32), compute_q_blocks=False)
    check(server, server.qkv(1, 1, 32, 64), None, mask, means=lambda b, h, i, j: (i < 16) & (j >= 16))


@pytest.mark.parametrize("server", GPU_SERVERS, indirect=True)
def test_a_million_tokens(server):
    rows, (q, k, v) = 2**13, torch.randn(3, 1, 1, 2**20, 64, dtype=torch.float16, device="cuda")
    diagonal = torch.arange(rows, dtype=torch.int32, device="cuda").view(1, 1, rows, 1)
    counts = torch.ones_like(diagonal[..., 0])
    mask = BlockMask.from_kv_blocks(counts, diagonal, None, None, 128, causal, (2**20, 2**20), compute_q_blocks=False)
    out = tunekit.flex_attention(q, k, v, block_mask=mask)
    server.assert_served()
    wanted = torch.nn.functional.scaled_dot_product_attention(
        *[x.view(rows, 1, 128, 64) for x in (q, k, v)], is_causal=True
    )
    torch.testing.assert_close(out.view_as(wanted), wanted, atol=5e-3, rtol=5e-3)


@pytest.mark.parametrize("axes", ["qk", "hqk"])
def test_the_workspace_follows_the_number_of_blocks(axes):
    flags = flags_of(None, blocks_on_cpu(causal)) | {"seq": 2**15, "kv_seq": 2**15, "mask_axes": axes}
    problem, family, target = Problem.of(**flags, batch=1, dim=128), built_in("cuda_sm90"), for_arch("sm_90")
    variant = Variant(family, problem.spec, family.default(problem, target), target)
    launch = family.launch(variant, Binary({}, ""), Call.typical(problem))
    assert launch.workspace_bytes < 40 * problem.heads * (2**15 // 128) ** 2  # a bit for each score is 2,048


def blocks_on_cpu(function):
    return create_block_mask(function, None, None, 8, 8, "cpu")


@pytest.mark.parametrize(
    ("side", "group", "dim"), [(128, 1, 64), (128, 1, 128), (128, 3, 128), (64, 1, 128), (64, 4, 64)]
)
def test_the_default_tile_lies_within_one_block(side, group, dim):
    problem = Problem.of(
        seq=8192, dim=dim, heads=12, kv_heads=12 // group, mask="blocks", mask_rows=side, mask_keys=side
    )
    forward = built_in("cuda_sm90").default(problem, for_arch("sm_90"))
    rows = side * group if forward["pack_heads"] else side
    assert rows % forward["block_m"] == side % forward["block_n"] == 0


def test_a_recorded_call_can_be_searched_benched_and_warmed_up(kernel_server, tmp_path, capsys):
    qkv, limit = kernel_server.qkv(1, 1, 64, 64), torch.tensor(3, device=kernel_server.device)
    mask = blocks(kernel_server, lambda b, h, i, j: j + limit < i, 64, BLOCK_SIZE=32)
    with tunekit.record(tmp_path / "shapes.csv"):
        tunekit.flex_attention(*qkv, block_mask=mask)
    (problem,) = [shape.problem for shape in read_shapes(tmp_path / "shapes.csv")]
    assert (problem.block_mask, problem.mask_hidden) == ((32, 32), 0.25)
    assert problem.mask_mod in tunekit.explain(*qkv, block_mask=mask).reason
    assert [each.backend for each in tunekit.warmup(tmp_path / "shapes.csv", device=kernel_server.device)] == [
        "tunekit"
    ]
    status, printed, _ = run(capsys, "bench", "--shapes", tmp_path / "shapes.csv", "--peers", "sdpa")
    assert status == 0 and "WRONG" not in printed
