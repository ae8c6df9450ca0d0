"""What `varlen_attn` and flash-attn need to run in a test: FlashAttention-2 for the CPU, and a package to import."""

import importlib.util
import math
import shutil
import sys
from pathlib import Path

import pytest
import torch


def write_flash_attn(folder):
    (folder / "flash_attn").mkdir(parents=True)
    return shutil.copy(Path(__file__).with_name("flash_attn_stand_in.py"), folder / "flash_attn" / "__init__.py")


@pytest.fixture(scope="session")
def flash_attn(tmp_path_factory):
    """Under another name, so that other libraries do not find it."""
    spec = importlib.util.spec_from_file_location("small_flash_attn", write_flash_attn(tmp_path_factory.mktemp("site")))
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _scores(q, k, q_offsets, k_offsets, causal, scale=None, window_size_left=-1, window_size_right=-1, **_):
    """As (..., heads, queries, keys), in fp32."""
    i, j = torch.arange(q.shape[-3]), torch.arange(k.shape[-3])
    if q_offsets is None:
        q_offsets, k_offsets = torch.tensor([0, len(i)]), torch.tensor([0, len(j)])
    q_ends, k_ends = torch.bucketize(i, q_offsets, right=True), torch.bucketize(j, k_offsets, right=True)
    ahead = (j - k_offsets[k_ends]) - (i - q_offsets[q_ends])[:, None]
    left, right = (math.inf if side < 0 else side for side in (window_size_left, 0 if causal else window_size_right))
    visible = (q_ends[:, None] == k_ends) & (-left <= ahead) & (ahead <= right)
    scores = torch.einsum("...ihd,...jhd->...hij", q.float(), _ungrouped(k, q)) * (scale or q.shape[-1] ** -0.5)
    return scores.masked_fill(~visible, -math.inf)


def _ungrouped(x, q):
    return x.float().repeat_interleave(q.shape[-2] // x.shape[-2], -2)


def forward(q, k, v, q_offsets, k_offsets, max_q, max_k, dropout_p, causal, return_weights, **named):
    if q.shape[-1] % 8 or (q_offsets is not None and q_offsets.dtype != torch.int32):
        raise RuntimeError("FlashAttention-2 takes head dims that are multiples of 8, and int32 offsets")
    scores = _scores(q, k, q_offsets, k_offsets, causal, **named)
    lse = scores.logsumexp(-1).nan_to_num(neginf=math.inf).contiguous()
    out = torch.einsum("...hij,...jhd->...ihd", (scores - lse[..., None]).exp().to(q.dtype).float(), _ungrouped(v, q))
    return torch.empty_like(q).copy_(out), lse, torch.zeros(2, dtype=torch.uint64), q.new_empty(0), q.new_empty(0)


def backward(d_out, q, k, v, out, lse, q_offsets, k_offsets, max_q, max_k, dropout_p, causal, *_, **named):
    weights = (_scores(q, k, q_offsets, k_offsets, causal, **named) - lse[..., None]).exp()
    d_weights = torch.einsum("...ihd,...jhd->...hij", d_out.float(), _ungrouped(v, q))
    deltas = (d_out.float() * out).sum(-1).mT
    d_scores = weights * (d_weights - deltas[..., None]) * (named.get("scale") or q.shape[-1] ** -0.5)
    dq = torch.einsum("...hij,...jhd->...ihd", d_scores, _ungrouped(k, q))
    dk, dv = (
        torch.einsum("...hij,...ihd->...jhd", left, right.float()).unflatten(-2, (k.shape[-2], -1)).sum(-2)
        for left, right in ((d_scores, q), (weights, d_out))
    )
    return tuple(torch.empty_like(x).copy_(gradient) for x, gradient in ((q, dq), (k, dk), (v, dv)))


@pytest.fixture
def on_the_cpu():
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield
