"""A call that differs from an earlier one only in its lengths takes a short cut, and no other call does."""

import itertools

import pytest
import torch

import tunekit
from tests.support.serving import attend_and_check
from tunekit.problem import Problem, resized
from tunekit.runtime import dispatch
from tunekit.runtime.inputs.operands import called_again, describe, layout_of
from tunekit.tuning.check.inputs import make_inputs


def test_a_call_at_new_lengths_is_not_checked_again_unless_more_has_changed(kernel_server, monkeypatch):
    q, k, v = kernel_server.qkv(2, 2, 9, 16, keys=12)
    attend_and_check(q[:, :, :5], k[:, :, :7], v[:, :, :7])
    with monkeypatch.context() as patch:
        patch.setattr(dispatch, "accepted", None)
        attend_and_check(q[:, :, :1], k, v)
        attend_and_check(*(tensor.transpose(1, 2).contiguous().transpose(1, 2) for tensor in (q, k, v)))

    odd_rows, odd_start = kernel_server.tensors((2, 2, 10, 17), (2 * 2 * 10 * 16 + 1,))
    attend_and_check(q, odd_rows[..., :16], v[:, :, :10])
    attend_and_check(q, k[:, :, :10], odd_start[1:].view(2, 2, 10, 16))
    assert not tunekit.attention(q, k[:, :, :0], v[:, :, :0]).any()
    assert tunekit.attention(q[:, :, :3].requires_grad_(), k, v).requires_grad
    with pytest.raises(tunekit.TunekitError, match="one length"):
        tunekit.attention(q, k, v[:, :, :11])


@pytest.mark.parametrize("ragged", [None, "padded"])
def test_a_call_at_new_lengths_is_described_as_a_first_call_is(ragged):
    def inputs(seq, kv_seq, layout):
        sizes = {"batch": 2, "heads": 4, "kv_heads": 2, "dim": 16, "v_dim": 8, "seq": seq, "kv_seq": kv_seq}
        return make_inputs(Problem.of(**sizes, layout=layout, ragged=ragged, alibi=True), torch.device("cpu"))

    earlier = describe(*inputs(5, 7, "bhld"))
    assert earlier.problem.flops  # which it then keeps
    for seq, kv_seq, layout in itertools.product((1, 9), (1, 12), ("bhld", "blhd")):
        operands, settings = inputs(seq, kv_seq, layout)
        call, afresh = called_again(earlier.call, operands), describe(operands, settings)
        problem = resized(earlier.problem, call.seq, call.kv_seq, layout_of(call.q_strides))
        assert (problem, call) == afresh
        assert problem.flops == afresh.problem.flops


def test_lengths_of_the_queries_are_not_taken_for_those_of_the_keys(kernel_server):
    q, k, v = kernel_server.qkv(2, 2, 9, 16, keys=12)
    lengths = torch.tensor([3, 6], dtype=torch.int32, device=q.device)
    attend_and_check(q, k[:, :, :7], v[:, :, :7], q_lengths=lengths)
    attend_and_check(q, k, v, kv_lengths=lengths)
    kernel_server.assert_served()


@pytest.mark.parametrize("keys", [7, 12], ids=["same length", "new length"])
def test_a_value_in_the_place_of_the_mask_is_refused_after_a_valid_call(kernel_server, keys):
    q, k, v = kernel_server.qkv(2, 2, 9, 16, keys=12)
    tunekit.attention(q, k[:, :, :7], v[:, :, :7])
    with pytest.raises(tunekit.TunekitError, match="value must be a tensor"):
        tunekit.attention(q, k[:, :, :keys], None, v[:, :, :keys])
