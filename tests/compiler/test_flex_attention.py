"""`flex_attention` on kernels, judged by the user's own functions in float64."""

import runpy
from pathlib import Path

import pytest
import torch
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask, create_mask
from torch.nn.functional import gelu

import tunekit
from tests.support.checks import assert_right
from tests.support.serving import servers, serving
from tunekit.runtime.flex import entry
from tunekit.runtime.inputs.operands import Operands
from tunekit.runtime.inputs.settings import Settings
from tunekit.tuning.check.reference import Functions

pytestmark = [
    pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile"),
    pytest.mark.filterwarnings("ignore:return_lse is deprecated"),
]
FACTOR = 1
GPU_SERVERS = servers(("cuda", "triton"), ("cuda", "cuda_sm90"))
on_a_gpu = pytest.mark.parametrize("server", GPU_SERVERS, indirect=True)


@pytest.fixture(params=[*servers(("cpu", "triton")), *GPU_SERVERS])
def server(request, monkeypatch):
    yield from serving(*request.param, monkeypatch)


def causal(b, h, i, j):
    return j <= i


def blocks(server, mask_mod, seq, kv_seq=None, batch=None, heads=None, **options):
    return create_block_mask(mask_mod, batch, heads, seq, kv_seq or seq, server.device, **options)


def check(server, qkv, score_mod=None, block_mask=None, *, means=None, train=False, attend=None):
    """`means` is the dense mask's function, where that is not the block mask's own."""
    q, k, v = (tensor.detach().requires_grad_(train) for tensor in qkv)
    out, lse = (attend or tunekit.flex_attention)(q, k, v, score_mod, block_mask, None, True, True)
    functions = Functions(score_mod, means or (block_mask and block_mask.mask_mod))
    operands, settings = Operands(q.detach(), k.detach(), v.detach()), Settings(scale=q.shape[-1] ** -0.5)
    assert_right((out, lse), operands, settings, functions)
    if train:
        (d_out,) = server.tensors(out.shape, seed=1)
        operands = operands._replace(d_out=d_out, saved_out=out.detach(), saved_lse=lse.detach())
        assert_right(torch.autograd.grad(out, (q, k, v), d_out), operands, settings, functions)
    server.assert_served()
    return out


def test_documents_at_a_length_that_fills_no_block(server):
    document = torch.arange(130, device=server.device) // 50
    mask = blocks(server, lambda b, h, i, j: document[i] == document[j], 130)
    check(server, server.qkv(1, 2, 130, 64), None, mask, train=True)


def test_a_band_whose_score_reads_a_table_no_wider_than_the_band(server):
    fenced = torch.full((1024,), torch.nan, device=server.device)
    table = fenced[512:520].copy_(torch.arange(8) / 4)
    mask = blocks(server, lambda b, h, i, j: (j <= i) & (i - j < 8), 130)

    def attend(q, k, v, _, *rest):
        return tunekit.flex_attention(q, k, v, lambda s, b, h, i, j: s + table[i - j], *rest)

    def within_the_table(s, b, h, i, j):
        return s + table[(i - j).clamp(0, 7)]

    check(server, server.qkv(1, 2, 130, 64), within_the_table, mask, train=True, attend=attend)


def test_a_full_block_ends_with_the_keys_and_a_row_of_no_blocks_gives_zeros(server):
    def numbers(*values):
        return torch.tensor(values, dtype=torch.int32, device=server.device).view(1, 1, 2)

    first = numbers(0, 0)[..., None]
    mask = BlockMask.from_kv_blocks(numbers(0, 0), first, numbers(1, 0), first, 128, causal, (200, 70))
    out = check(server, server.qkv(1, 2, 200, 64, keys=70), None, mask, means=lambda b, h, i, j: i < 128, train=True)
    assert not out[:, :, 128:].any()


def test_a_mask_of_other_lengths_is_an_error(server):
    with pytest.raises(Exception, match="block_mask was created for"):
        tunekit.flex_attention(*server.qkv(1, 1, 600, 64), block_mask=blocks(server, causal, 512))


def test_one_row_of_a_mask_as_a_decode_step(server):
    q, k, v = server.qkv(1, 2, 256, 64)
    row = blocks(server, causal, 256)[:, :, 200 // 128]
    row.mask_mod, row.seq_lengths = lambda b, h, i, j: causal(b, h, i + 200, j), (1, 256)
    check(server, (q[:, :, 200:201], k, v), None, row)


@pytest.mark.parametrize("heads", [8, None])
def test_functions_count_query_heads(server, heads):
    q, k, v = server.tensors((1, 8, 20, 64), (1, 2, 20, 64), (1, 2, 20, 64))
    wanted = torch.stack([v[0, head // 4, head] for head in range(8)])[None, :, None].expand(1, 8, 20, 64)
    mask = blocks(server, lambda b, h, i, j: j == h, 20, heads=heads)
    assert torch.equal(check(server, (q, k, v), None, mask), wanted)
    assert torch.equal(check(server, (q, k, v), lambda s, b, h, i, j: torch.where(j == h, s, -torch.inf)), wanted)


def test_a_new_captured_number_gives_a_new_result_from_the_same_kernel(server, monkeypatch):
    def with_default(s, b, h, i, j, factor=1):
        return s * factor

    def with_closure(s, b, h, i, j):
        return s * factor

    qkv, reasons = server.qkv(1, 1, 40, 64), set()
    for factor in (1, 2, 0.5):
        with_default.__defaults__ = (factor,)
        monkeypatch.setitem(globals(), "FACTOR", factor)
        for function in (with_default, with_closure, lambda s, b, h, i, j: s * FACTOR):
            check(server, qkv, function)
            reasons.add(str(tunekit.explain(*qkv, function)))
    assert len(reasons) == 1


def test_hidden_keys_stay_hidden_whatever_the_score_mod_gives(server):
    q, k, v = server.qkv(1, 1, 140, 64)
    v[:, :, 70:] = 1e4
    out = check(server, (q, k, v), lambda s, b, h, i, j: torch.tanh(s), blocks(server, causal, 140))
    assert out[:, :, :70].abs().max() < 10


@pytest.mark.parametrize("hidden", [-1e9, torch.finfo(torch.float32).min])
def test_padding_that_is_hidden_by_a_finite_score(server, hidden):
    is_token = torch.arange(70, device=server.device) < 50
    q, k, v, d_out = server.tensors(*[(1, 2, 70, 64)] * 4)
    v.requires_grad_()
    out = tunekit.flex_attention(q, k, v, lambda s, b, h, i, j: torch.where(is_token[i] & is_token[j], s, hidden))
    weights = torch.where(is_token[:, None] & is_token, q.double() @ k.double().mT / 8, hidden).softmax(-1)
    torch.testing.assert_close(out.double(), weights @ v.double(), atol=2e-3, rtol=2e-3)
    (dv,) = torch.autograd.grad(out, v, d_out)
    torch.testing.assert_close(dv.double(), weights.mT @ d_out.double(), atol=2e-3, rtol=2e-3)
    server.assert_served()


SCORE_MODS = {
    "negative floor division": lambda s, b, h, i, j: s + (j - i) // 7 / 8 + (j - i) % 5 - (i - j) % -3,
    "long division": lambda s, b, h, i, j: s + (j - i).long() * 1_000_003 * 1_000_033 // -77 % 5 / 2,
    "truncation": lambda s, b, h, i, j: s + torch.div(j - i, 9, rounding_mode="trunc") / 4 + torch.fmod(j - i, 3),
    "softcap": lambda s, b, h, i, j: 3 * torch.tanh(s / 3),
    "alibi": lambda s, b, h, i, j: s - torch.exp2(-(h + 1) * 2.0) * (i - j).abs(),
    "smooth": lambda s, b, h, i, j: s.sigmoid() + s.sin() * (s * s + 1).sqrt() - (s.exp() + 2).log() + s.erf(),
    "powers": lambda s, b, h, i, j: s**2 / 4 + (s * s + 1) ** 0.75 / 4 + 2 ** (-s * s) + (s * s + 2).rsqrt().cos(),
    "choices": lambda s, b, h, i, j: torch.where((i > j) ^ (b == 1), s.clamp(-9, 9), torch.maximum(s, s - 1) / 2),
    "bits": lambda s, b, h, i, j: s + ((i & 3) | (j >> 4 << 1)).float() / 4 + (~(i == j)).to(s.dtype),
    "a root after a relu": lambda s, b, h, i, j: s.relu() ** 1.5 + (s.relu() ** 3).sqrt() / 2,
    "gelu": lambda s, b, h, i, j: torch.log(gelu(s) + 1) + gelu(s / 2, approximate="tanh"),
    "no score": lambda s, b, h, i, j: (j / 16).floor(),
}


@pytest.mark.parametrize("name", SCORE_MODS)
def test_operations_and_their_derivatives(server, name):
    check(server, server.qkv(2, 2, 70, 64), SCORE_MODS[name], train=True)


@pytest.mark.parametrize("dim", [64, 128])
def test_captured_tensors_of_each_kind(server, dim):
    (table,), (gate,) = server.tensors((600, 4), dtype=torch.bfloat16), server.tensors(())
    table, bucket = table.T, torch.arange(300, device=server.device).flip(0)
    is_special = bucket % 3 == 0

    def score_mod(s, b, h, i, j):
        return s + table[h, j - i + 300] + table[h][-1 - bucket[j]] + gate * is_special[i] * (j % 2)

    qkv = server.tensors((1, 4, 300, dim), (1, 2, 300, dim), (1, 2, 300, dim))
    check(server, qkv, score_mod, blocks(server, causal, 300), train=True)


@pytest.mark.parametrize("compiled", [False, True])
def test_an_expanded_tensor_is_not_copied_to_its_full_size(server, compiled):
    bias = server.tensors((2, 1, 20))[0].expand(2**40, 2, 20, 20)
    torch.compiler.reset()
    attend = torch.compile(tunekit.flex_attention, fullgraph=True, dynamic=True, backend="eager") if compiled else None
    check(server, server.qkv(2, 2, 20, 64), lambda s, b, h, i, j: s + bias[b, h, i, j], attend=attend)


def test_a_captured_scalar_to_the_right_of_an_operator_in_a_graph(server):
    three = torch.tensor(3, device=server.device)

    def score_mod(s, b, h, i, j):
        return s / three + (j - three) / 8 + j // three / 4 + j % three + ((j << three) + (j >> three)) / 64

    torch.compiler.reset()
    attend = torch.compile(tunekit.flex_attention, fullgraph=True, backend="eager")
    check(server, server.qkv(1, 1, 20, 64), score_mod, attend=attend)


def test_a_length_that_the_graph_leaves_open_on_either_side_of_an_operator(server):
    def around(n):
        def score_mod(s, b, h, i, j):
            compared = (j == n - 1) * 4 + (j < n // 2) * 2 + (n - 3 <= j) + (n - 9 != j) - ((j > 4) & (n > 22)) * 2
            return s + compared + (n - j) / n + 0.02 * n * s

        return score_mod

    def attend(q, k, v, _, *others):
        return tunekit.flex_attention(q, k, v, around(k.shape[2]), *others)

    torch.compiler.reset()
    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="eager")
    for length in (24, 20):
        check(server, server.qkv(1, 1, length, 64), around(length), attend=compiled)


@pytest.mark.parametrize(("count", "compiled"), [(6, False), (11, False), (11, True)])
def test_many_captured_tensors(server, count, compiled):
    tables = server.tensors(*[(20 + n,) for n in range(count - 1)], dtype=torch.float32) + server.tensors((20,))
    first, last = torch.arange(20, device=server.device) // 2, torch.arange(20, device=server.device) + 3

    def score_mod(s, b, h, i, j):
        for n, table in enumerate(tables):
            s = s + table[j - n] / 2
        return s

    torch.compiler.reset()
    attend = torch.compile(tunekit.flex_attention, fullgraph=True, backend="eager") if compiled else None
    mask = blocks(server, lambda b, h, i, j: (first[i] <= j) & (j <= last[i]), 20)
    check(server, server.qkv(1, 1, 20, 64), score_mod, mask, train=not compiled, attend=attend)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_row_of_a_captured_tensor_is_searched(server, compiled):
    chosen = torch.tensor([[0, 2], [1, 1], [2, 0]], device=server.device)

    def is_chosen(b, h, i, j):
        return (chosen[i // 16] == (j // 16).unsqueeze(-1)).any(dim=-1)

    def score_mod(s, b, h, i, j):
        return gelu(s) + ((j % 3).unsqueeze(-1) <= chosen[i % 3]).all(-1)

    torch.compiler.reset()
    attend = torch.compile(tunekit.flex_attention, fullgraph=True, backend="eager") if compiled else None
    check(server, server.qkv(1, 1, 48, 64), score_mod, blocks(server, is_chosen, 48), attend=attend)


def test_keys_and_values_that_the_batch_shares(server):
    q, k, v, d_out = server.tensors((3, 2, 40, 64), (1, 2, 40, 64), (1, 2, 40, 64), (3, 2, 40, 64))
    leaves = [x.requires_grad_() for x in (q, k, v)]
    mask = blocks(server, lambda b, h, i, j: j <= i + 5 * b, 40, batch=3)
    out = tunekit.flex_attention(q, k, v, block_mask=mask)
    visible = create_mask(mask.mask_mod, 3, 1, 40, 40, server.device)
    wanted = (q.double() @ k.double().mT / 8).where(visible, -torch.inf).softmax(-1) @ v.double()
    ours, theirs = ((each, *torch.autograd.grad(each, leaves, d_out)) for each in (out, wanted.half()))
    torch.testing.assert_close(ours, theirs, atol=5e-3, rtol=5e-3)
    server.assert_served()
    assert "needs a block mask" in tunekit.explain(q, k, v, block_mask=None).reason


@pytest.mark.parametrize("dynamic", [False, True])
def test_inside_torch_compile(server, dynamic):
    torch.compiler.reset()
    backend = "inductor" if server.device == "cuda" else "aot_eager"
    attend = torch.compile(tunekit.flex_attention, fullgraph=True, dynamic=dynamic, backend=backend)
    (table,), document = server.tensors((2, 300)), torch.arange(150, device=server.device) // 100
    mask = blocks(server, lambda b, h, i, j: (document[i] == document[j]) & (j <= i), 150)

    def score_mod(s, b, h, i, j):
        return torch.tanh(s * factor) + table[h, j - i + 150]

    for factor in (0.5, 2.0):  # noqa: B007 (the score_mod captures it)
        check(server, server.qkv(1, 2, 150, 64), score_mod, mask, train=True, attend=attend)
        document[:10] = 5


@pytest.mark.parametrize("made", ["built", "sliced"])
def test_a_block_mask_that_is_made_inside_the_graph(kernel_server, made):
    whole = blocks(kernel_server, causal, 128, batch=2)

    def attend(q, k, v, score_mod, _, *others):
        mask = blocks(kernel_server, causal, 128) if made == "built" else whole[1:]
        mask.mask_mod = causal
        return tunekit.flex_attention(q, k, v, score_mod, mask, *others)

    def refuse_line_breaks(graph, inputs):
        assert not any("\n" in each for node in graph.graph.nodes for each in node.args if isinstance(each, str))
        return graph

    torch.compiler.reset()
    backend = "inductor" if kernel_server.device == "cuda" else refuse_line_breaks
    compiled = torch.compile(attend, fullgraph=True, backend=backend)
    check(kernel_server, kernel_server.qkv(1, 1, 128, 64), means=causal, attend=compiled)


def test_what_cannot_be_translated_goes_to_torch(kernel_server):
    qkv, functions = kernel_server.qkv(1, 1, 128, 64), Functions(lambda s, b, h, i, j: torch.atan(s))
    explanation = tunekit.explain(*qkv, score_mod=functions.score_mod)
    assert explanation.backend == "torch" and "atan" in explanation.reason
    assert_right(tunekit.flex_attention(*qkv, functions.score_mod), Operands(*qkv), Settings(scale=1 / 8), functions)
    assert tunekit.stats() == {"kernels": {}, "fallbacks": {explanation.reason: 1}}
    torch.compiler.reset()
    compiled = torch.compile(tunekit.flex_attention, fullgraph=True, backend="aot_eager")
    assert_right(compiled(*qkv, functions.score_mod), Operands(*qkv), Settings(scale=1 / 8), functions)


@pytest.mark.parametrize("hidden", [-1e9, torch.finfo(torch.float32).min])
def test_torch_gives_rows_that_huge_scores_hide_the_gradients_of_eager_fp32(kernel_server, monkeypatch, hidden):
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)  # train on the CPU too
    torch.compiler.reset()
    q, k, v = leaves = [x.requires_grad_() for x in kernel_server.qkv(1, 2, 128, 64, dtype=torch.float32)]
    place = torch.arange(128, device=q.device)

    def score_mod(s, b, h, i, j):
        return s + torch.where((j <= i) & (j >= 20), 0.0, hidden)

    out = tunekit.flex_attention(q, k, v, score_mod)
    wanted = score_mod(q @ k.mT / 8, 0, 0, place[:, None], place).softmax(-1) @ v
    (d_out,) = kernel_server.tensors(out.shape, seed=1, dtype=torch.float32)
    ours, theirs = ((each, *torch.autograd.grad(each, leaves, d_out)) for each in (out, wanted))
    torch.testing.assert_close(ours, theirs, atol=5e-3, rtol=5e-3)
    assert not tunekit.stats()["kernels"]


class Rounded(torch.autograd.Function):
    """Its gradient passes straight through."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return (64 * x).floor() / 64

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class Reversed(Rounded):
    @staticmethod
    def forward(x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def halved_with_a_whole_gradient(s):
    with torch.no_grad():
        half = s / 2
    return s - half


@pytest.mark.parametrize("function", [Rounded.apply, Reversed.apply, halved_with_a_whole_gradient, torch.tanh])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_function_with_a_derivative_of_its_own_trains_by_torch(kernel_server, function, compiled):
    def reason(q, k, v):
        call = entry._translated(entry.FlexCall(q, k, v, lambda s, b, h, i, j: function(s)))
        return q + 1, call if isinstance(call, str) else ""

    torch.compiler.reset()
    reason = torch.compile(reason, fullgraph=True, backend="eager") if compiled else reason
    q, k, v = kernel_server.qkv(1, 1, 16, 64)
    assert not reason(q, k, v)[1]
    assert ("autograd.Function" in reason(q.requires_grad_(), k, v)[1]) == (function is not torch.tanh)


@pytest.mark.gpu
def test_a_straight_through_function_has_its_gradient():
    q, k, v = torch.randn(3, 1, 2, 128, 64, dtype=torch.float16, device="cuda")
    q.requires_grad_()
    out = tunekit.flex_attention(q, k, v, lambda s, b, h, i, j: Rounded.apply(s))
    wanted = Rounded.apply(q.float() @ k.float().mT / 8).softmax(-1) @ v.float()
    ours, theirs = (torch.autograd.grad(each.sum(), q)[0] for each in (out, wanted))
    torch.testing.assert_close(ours, theirs, atol=0.02, rtol=0.02)


def test_a_branch_on_a_value_is_torchs_error(kernel_server):
    with pytest.raises(Exception, match=r"(?i)data.dependent"):
        tunekit.flex_attention(*kernel_server.qkv(1, 1, 16, 64), lambda s, b, h, i, j: s if i > j else -s)


def test_the_example(kernel_server, capsys):
    if kernel_server.device == "cpu":
        tunekit.runtime.policy.KERNEL_DEVICES.discard("cpu")  # the interpreter would take minutes
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "flex_patterns.py"), run_name="__main__")
    assert len(capsys.readouterr().out.splitlines()) == 4


@pytest.mark.parametrize("function", [lambda s, b, h, i, j: s + (j * 1.0) % 1.6, lambda s, b, h, i, j: s + j // 0.1])
def test_whole_division_of_floats_goes_to_torch(kernel_server, function):
    assert "of floats" in tunekit.explain(*kernel_server.qkv(1, 1, 16, 64), function).reason


def test_torchs_newer_arguments(kernel_server):
    qkv = kernel_server.qkv(1, 1, 16, 64)
    out, aux = tunekit.flex_attention(*qkv, kernel_options={"BLOCK_M": 64}, return_aux=AuxRequest(lse=True))
    assert_right((out, aux.lse), Operands(*qkv), Settings(scale=1 / 8))
    kernel_server.assert_served()
    assert tunekit.explain(*qkv, return_aux=AuxRequest(lse=True)).backend == "tunekit"
    assert tunekit.explain(*qkv, kernel_options={"BLOCK_M": 64}).backend == "tunekit"
    assert "max_scores" in tunekit.explain(*qkv, return_aux=AuxRequest(max_scores=True)).reason


@on_a_gpu
def test_compiled_into_cuda_graphs(server):
    torch.compiler.reset()
    attend, document = torch.compile(tunekit.flex_attention, mode="reduce-overhead"), torch.arange(100).cuda() // 50
    mask, qkv = blocks(server, lambda b, h, i, j: document[i] == document[j], 100), server.qkv(1, 2, 100, 64)
    for step in range(4):
        document[step] = 7
        check(server, qkv, None, mask, attend=attend)
