import pytest
import torch

from tests.support.contract import gpu_only, named
from tunekit.tuning.check.dropout import kept


@pytest.mark.parametrize("pack_heads", [False, True])
@pytest.mark.needs("dropout")
def test_the_defined_weights_are_dropped_and_the_lse_counts_them(kernel, pack_heads):
    operands, settings = kernel.inputs(batch=2, heads=2, kv_heads=1, seq=20, kv_seq=128, v_dim=128, dropout=0.25)
    operands.q.zero_()
    operands.v.copy_(torch.eye(128))
    out, lse = kernel.run(operands, settings, pack_heads=pack_heads)
    indices = torch.meshgrid(*(torch.arange(size, device=kernel.device) for size in out.shape), indexing="ij")
    torch.testing.assert_close(out, (kept(operands.dropout_seed, 0.25, *indices) / (128 * 0.75)).to(out))
    torch.testing.assert_close(lse, torch.full_like(lse, 128).log())


@gpu_only
@pytest.mark.parametrize("knobs", [{}, {"split_keys": 2, "pack_heads": True}], ids=named)
@pytest.mark.parametrize("flags", [{}, {"ragged": "packed", "causal": True}], ids=named)
@pytest.mark.needs("dropout")
def test_dropout_over_many_tiles(kernel, flags, knobs):
    kernel.check(*kernel.inputs(batch=3, heads=6, kv_heads=2, seq=400, kv_seq=700, dropout=0.1, **flags), **knobs)
