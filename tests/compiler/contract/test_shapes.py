"""Head dims, strides and sizes."""

import pytest
import torch

from tests.support.contract import gpu_only, named
from tunekit.kernels.family import Variant
from tunekit.problem import Spec
from tunekit.runtime.inputs.operands import describe
from tunekit.tuning.check.check import Expected, sample_rows
from tunekit.tuning.check.reference import Formula

LOADS = pytest.mark.parametrize("knobs", [{}, {"loads": "descriptor"}], ids=named)


@pytest.mark.parametrize(
    ("dim", "v_dim"), [*((dim, dim) for dim in (8, 40, 72, 80, 96, 256, 512)), (128, 512), (192, 128), (24, 264)]
)
def test_head_dims(kernel, dim, v_dim):
    kernel.check(*kernel.inputs(heads=2, seq=70, kv_seq=100, dim=dim, v_dim=v_dim, layout="blhd"))


@pytest.mark.parametrize(("dim", "v_dim"), [(1, 8), (63, 64), (64, 63), (520, 64), (64, 520)])
@pytest.mark.needs("family")
def test_other_head_dims_are_refused_with_a_reason(kernel, dim, v_dim):
    assert any("dim" in reason for reason in kernel.family.unsupported(Spec(dim, v_dim, "fp16"), kernel.target))


@LOADS
def test_columns_beyond_the_head_are_not_read(kernel, knobs):
    operands, settings = kernel.inputs(seq=70, kv_seq=150, dim=64)
    for tensor in operands[:3]:
        tensor[..., 40:] = torch.nan
    q, k, v = (tensor[..., :40] for tensor in operands[:3])
    out, _ = kernel.check(operands._replace(q=q, k=k, v=v), settings, **knobs)
    assert out.isfinite().all()


@LOADS
@pytest.mark.needs("family")
def test_offsets_beyond_32_bits(kernel, knobs):
    operands, settings = kernel.inputs(seq=129)
    dense, _ = kernel.check(operands, settings, **knobs)
    memory = operands.k.new_empty(128 * 2**24 + 192)  # of which only 129 pages are touched
    q, k, v = (memory.as_strided((1, 1, 129, 64), (0, 0, 2**24, 1), 64 * i).copy_(operands[i]) for i in range(3))
    assert torch.equal(kernel.run(operands._replace(q=q, k=k, v=v), settings, **knobs)[0], dense)


@pytest.mark.parametrize("pack_heads", [False, True])
@pytest.mark.parametrize(("heads", "kv_heads"), [(4, 1), (8, 2), (6, 2)])
def test_grouped_heads(kernel, heads, kv_heads, pack_heads):
    inputs = kernel.inputs(heads=heads, kv_heads=kv_heads, seq=30, kv_seq=70, causal=True, align="bottom_right")
    kernel.check(*inputs, pack_heads=pack_heads)


@LOADS
@pytest.mark.parametrize("axis", ["batch", "head", "row"])
def test_strides_of_zero(kernel, axis, knobs):
    operands, settings = kernel.inputs(batch=2, heads=2, seq=20, kv_seq=70)
    index = ["batch", "head", "row"].index(axis)
    q, k, v = (tensor.narrow(index, 0, 1).expand_as(tensor) for tensor in operands[:3])
    kernel.check(operands._replace(k=k, v=v), settings, **knobs)
    kernel.check(operands._replace(q=q), settings, **knobs)


@LOADS
def test_one_binary_serves_each_layout_in_turn(kernel, knobs):
    operands, settings = kernel.inputs(batch=2, heads=2, seq=40)
    dense, _ = kernel.check(operands, settings, **knobs)
    for name in ("v", "k", "q"):
        transposed = getattr(operands, name).transpose(1, 2).contiguous().transpose(1, 2)
        operands = operands._replace(**{name: transposed})
        assert torch.equal(kernel.run(operands, settings, **knobs)[0], dense)


@pytest.mark.needs("family")
def test_sizes_and_strides_are_not_compiled_in(kernel):
    small, large = (
        describe(*kernel.inputs(**flags))
        for flags in ({"seq": 9}, {"seq": 200, "batch": 2, "heads": 4, "kv_heads": 2, "layout": "blhd"})
    )
    config = kernel.family.default(large.problem, kernel.target)
    assert len({Variant(kernel.family, d.problem.spec, config, kernel.target).source_hash for d in (small, large)}) == 1


def assert_sampled_rows_right(out, lse, operands, settings):
    formula = Formula(operands, settings)
    assert out.isfinite().all()
    assert Expected(formula, sample_rows(formula, 2**18, seed=0)).judge(out, lse).fault is None


@gpu_only
@pytest.mark.parametrize(("batch", "heads"), [(65536, 8), (1, 65536)])
def test_batches_and_heads_beyond_a_grid_axis(kernel, batch, heads):
    operands, settings = kernel.inputs(batch=batch, heads=heads, seq=4)
    assert_sampled_rows_right(*kernel.run(operands, settings), operands, settings)


@gpu_only
@pytest.mark.needs("family")
def test_a_causal_call_of_128k_tokens_takes_linear_memory(kernel):
    operands, settings = kernel.inputs(heads=2, seq=131072, causal=True)
    plan = kernel.plan(operands, settings)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out, lse = plan(*operands)
    assert torch.cuda.max_memory_allocated() - before <= 4 * out.nbytes  # one head's scores are 1,024 times `out`
    assert_sampled_rows_right(out, lse, operands, settings)
