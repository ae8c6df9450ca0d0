"""Which keys a query sees: causal, windows, masks and lengths."""

import math

import pytest
import torch

from tests.support.contract import named


@pytest.mark.parametrize("align", ["top_left", "bottom_right"])
@pytest.mark.parametrize(("queries", "keys"), [(2, 5), (5, 2), (1, 300), (130, 300), (300, 70)])
def test_causal_with_unequal_lengths(kernel, queries, keys, align):
    operands, settings = kernel.inputs(seq=queries, kv_seq=keys, causal=True, align=align)
    operands.q.zero_()
    _, lse = kernel.check(operands, settings)
    first = keys - queries if align == "bottom_right" else 0
    assert lse.exp().round().flatten().tolist() == [min(max(first + i + 1, 0), keys) for i in range(queries)]


def test_rows_whose_first_tiles_are_wholly_hidden(kernel):
    out, _ = kernel.check(*kernel.inputs(seq=600, window_left=9, window_right=0))
    assert out.isfinite().all()


def test_a_window_includes_both_of_its_ends(kernel):
    operands, settings = kernel.inputs(seq=32, window_left=3, window_right=0)
    operands.q.zero_()
    operands.v.copy_(torch.arange(32)[:, None])
    out, _ = kernel.check(operands, settings)
    assert (out[0, 0, 10] == 8.5).all()


@pytest.mark.parametrize(
    ("left", "right", "align"),
    [
        (0, 0, "top_left"),
        (-1, 5, "top_left"),
        (150, 70, "bottom_right"),
        (64, -1, "bottom_right"),
        (2**31 - 1, 2**31 - 1, "bottom_right"),
    ],
)
def test_windows(kernel, left, right, align):
    kernel.check(*kernel.inputs(seq=140, kv_seq=330, window_left=left, window_right=right, align=align))


def test_a_window_that_has_left_the_keys_behind_gives_zeros(kernel):
    out, lse = kernel.check(*kernel.inputs(seq=200, kv_seq=20, window_left=5))
    assert (out[0, 0, 25:] == 0).all() and (lse[0, 0, 25:] == -math.inf).all()


@pytest.mark.needs("family")
def test_tiles_outside_the_window_are_never_used(kernel):
    operands, settings = kernel.inputs(seq=3, kv_seq=1200, window_left=40, causal=True, align="bottom_right")
    clean, _ = kernel.check(operands, settings)
    operands.v[:, :, :512] = math.nan
    assert torch.equal(kernel.run(operands, settings)[0], clean)


@pytest.mark.parametrize("additive", [False, True])
def test_rows_that_a_mask_hides_wholly_are_zero(kernel, additive):
    operands, settings = kernel.inputs(seq=8)
    mask = (torch.arange(8, device=kernel.device) < 4)[:, None].repeat(1, 1, 1, 8)
    out, lse = kernel.check(operands._replace(mask=mask.half().log() if additive else mask), settings)
    assert (out[0, 0, 4:] == 0).all() and (lse[0, 0, 4:] == -math.inf).all()


def test_a_mask_that_hides_the_first_tiles(kernel):
    operands, settings = kernel.inputs(seq=70, kv_seq=320)
    mask = torch.ones(1, 1, 70, 320, dtype=torch.bool, device=kernel.device).triu(241).tril(250)
    out, _ = kernel.check(operands._replace(mask=mask), settings)
    assert out.isfinite().all()


@pytest.mark.parametrize("split_keys", [0, 4])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_row_of_the_lowest_finite_mask_is_the_mean_of_v(kernel, dtype, split_keys):
    operands, settings = kernel.inputs(seq=8, kv_seq=144, dtype="bf16")
    mask = torch.zeros(1, 1, 8, 144, dtype=dtype, device=kernel.device)
    mask[0, 0, 3] = mask[0, 0, 5, :100] = torch.finfo(dtype).min
    out, _ = kernel.check(operands._replace(mask=mask), settings, split_keys=split_keys)
    torch.testing.assert_close(out[0, 0, 3], operands.v[0, 0].mean(0))


@pytest.mark.parametrize("dtype", [torch.bool, torch.float16, torch.float32])
@pytest.mark.parametrize("shape", [(1, 1, 32, 80), (2, 1, 1, 80), (1, 2, 32, 80), (2, 2, 32, 1)])
def test_masks_broadcast_and_are_added_after_scaling(kernel, shape, dtype):
    operands, settings = kernel.inputs(batch=2, heads=2, seq=32, kv_seq=80)
    noise = 3 * torch.randn(shape, generator=torch.Generator().manual_seed(0))
    mask = kernel.tensor(noise > -2 if dtype == torch.bool else noise, dtype)
    kernel.check(operands._replace(mask=mask), settings)


@pytest.mark.parametrize("mask", ["bool", "additive"])
@pytest.mark.parametrize("view", ["odd rows", "odd start", "transposed"])
def test_masks_need_no_alignment(kernel, mask, view):
    operands, settings = kernel.inputs(seq=144, mask=mask)
    strides, start = {"odd rows": ((145, 1), 0), "odd start": ((144, 1), 1), "transposed": ((1, 144), 0)}[view]
    moved = operands.mask.new_empty(145 * 145).as_strided((144, 144), strides, start).copy_(operands.mask[0, 0])
    kernel.check(operands._replace(mask=moved[None, None]), settings)


@pytest.mark.parametrize("knobs", [{}, {"split_keys": 4}, {"loads": "descriptor"}], ids=named)
def test_unused_cache_slots_may_hold_nan(kernel, knobs):
    operands, settings = kernel.inputs(batch=4, seq=3, kv_seq=128)
    lengths = [32, 64, 96, 48]
    operands = operands._replace(kv_lengths=kernel.tensor(lengths))
    clean, _ = kernel.check(operands, settings, **knobs)
    for entry, length in enumerate(lengths):
        operands.k[entry, :, length:] = operands.v[entry, :, length:] = math.nan
    assert torch.equal(kernel.run(operands, settings, **knobs)[0], clean)
    # A NaN query makes a lazy softmax rescale its whole warp, so the rows beside it may round differently.
    operands.q[2, 0, 1] = math.nan
    out, _ = kernel.check(operands, settings, **knobs)
    assert out[2, 0, 1].isnan().all()
    assert torch.equal(out[[0, 1, 3]], clean[[0, 1, 3]])


@pytest.mark.parametrize(
    ("q_lengths", "kv_lengths"),
    [([0, 70, 130], [9, 0, 65]), ([5, 0, 129], None), (None, [0, 1, 130]), ([-3, 999, 64], [7, 2**31 - 1, -1])],
)
def test_padded_lengths_may_be_zero_absent_or_out_of_range(kernel, q_lengths, kv_lengths):
    operands, settings = kernel.inputs(batch=3, seq=130, causal=True, align="bottom_right")
    given = {"q_lengths": q_lengths, "kv_lengths": kv_lengths}
    kernel.check(operands._replace(**{name: kernel.tensor(value) for name, value in given.items() if value}), settings)


@pytest.mark.parametrize("knobs", [{}, {"loads": "descriptor"}], ids=named)
def test_packed_sequences_with_no_keys_give_zeros(kernel, knobs):
    operands, settings = kernel.inputs(heads=2, seq=6, kv_seq=4, layout="blhd")
    q, k, v = (tensor[0].transpose(0, 1) for tensor in operands[:3])
    operands = operands._replace(
        q=q, k=k, v=v, q_lengths=kernel.tensor([0, 1, 3, 4, 6]), kv_lengths=kernel.tensor([0, 0, 2, 2, 4])
    )
    out, _ = kernel.check(operands, settings._replace(max_seqlens=(2, 2)), **knobs)
    assert (out[[0, 3]] == 0).all()


@pytest.mark.parametrize("knobs", [{}, {"split_keys": 4}, {"loads": "descriptor"}], ids=named)
def test_packed_sequences_keep_their_nan_to_themselves(kernel, knobs):
    operands, settings = kernel.inputs(batch=3, seq=150, ragged="packed")
    clean, _ = kernel.check(operands, settings, **knobs)
    start, end = operands.kv_lengths[1:3].tolist()
    operands.k[start:end] = operands.v[start:end] = math.nan
    out, _ = kernel.run(operands, settings, **knobs)
    assert torch.equal(out[:start], clean[:start]) and torch.equal(out[end:], clean[end:])
