"""A call with no entry of its own gets the config with the least predicted time."""

import math
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.serving import entry_for
from tunekit.kernels.cuda.sm90.forward.family import FAMILY
from tunekit.kernels.registry import supporting
from tunekit.kernels.target import for_arch
from tunekit.kernels.tiling import Load
from tunekit.problem import Problem
from tunekit.select.bundle import write_bundle
from tunekit.select.choice import Chooser
from tunekit.select.cost import cost_us, fitted_rates
from tunekit.table import Choice, Entry, Table, load_table

CARD = for_arch("sm_90")._replace(gpu="Example GPU")
TUNED = Problem.of(batch=33, heads=16, seq=512, dim=64)


def choice(time_us, **knobs):
    return {"family": "cuda_sm90", "config": {**FAMILY.default(TUNED, CARD), **knobs}, "time_us": time_us}


def entry(*others):
    place = {"gpu": CARD.gpu, "arch": CARD.arch, "sms": CARD.sms, "problem": TUNED, "sdpa_us": 105.0}
    return Entry(**place, **choice(100.0, block_m=256), runners_up=tuple(Choice(**each) for each in others))


ENTRY = entry(choice(101.0, block_m=256, stages=2), choice(103.0, split_keys=1), choice(105.0, block_m=192))


def served(chooser, **sizes):
    problem = replace(TUNED, **sizes)
    config = next(chooser.picks(problem, False, CARD)).variant.config
    return config["block_m"], config["split_keys"], config["stages"]


@pytest.mark.parametrize(
    ("sizes", "wanted"),
    [
        ({}, (256, 0, 3)),
        ({"seq": 500}, (256, 0, 3)),
        ({"seq": 384}, (192, 0, 3)),  # two whole tiles of 192 rows
        ({"batch": 17, "kv_seq": 2048}, (256, 1, 3)),  # 16 tiles in the fifth wave
        ({"batch": 17}, (256, 0, 3)),  # the same, but with too few keys to pay for the merge
    ],
)
def test_the_tile_follows_the_sizes(sizes, wanted):
    assert served(Chooser(Table([ENTRY])), **sizes) == wanted


@pytest.mark.parametrize("fault", [{"block_m": 0}, {"block_m": "wide"}, {"block_m": 192, "stages": 99}])
def test_a_senseless_runner_up_leaves_the_winner(fault):
    assert served(Chooser(Table([entry(choice(101.0, **fault))])), seq=384) == (256, 0, 3)


def test_an_entry_of_other_head_dims_whose_fast_configs_do_not_fit_leaves_the_call_to_the_next():
    nearer = entry(choice(160.0, block_m=128))  # 256 rows of the call's heads do not fit in the registers
    further = replace(entry(), **choice(50.0, block_m=64, stages=2, ping_pong=False))
    further = replace(further, problem=replace(TUNED, dim=136, v_dim=136))
    assert served(Chooser(Table([nearer, further])), dim=88, v_dim=88) == (64, 0, 2)


def test_without_a_compiler_only_bundled_tiles_stand_in(tmp_path, monkeypatch):
    assert write_bundle(Table([ENTRY]), tmp_path / "bundle") == 3
    write_bundle(Table([entry()]), tmp_path / "winner")
    monkeypatch.setenv("TUNEKIT_CACHE", str(tmp_path / "empty"))
    assert served(Chooser(load_table(tmp_path / "bundle"), compile=False), seq=384) == (192, 0, 3)
    only_the_winner = Table([ENTRY], sources=load_table(tmp_path / "winner").sources)
    assert served(Chooser(only_the_winner, compile=False), seq=384) == (256, 0, 3)


def first_pick(entries, problem):
    return next(Chooser(Table(entries)).picks(problem, False, CARD))


def test_a_config_that_lost_by_far_serves_the_sizes_that_suit_it():
    few = replace(TUNED, batch=1, heads=4, kv_heads=4, seq=256, kv_seq=4096)
    small = Choice(**choice(30.0, block_m=64, ping_pong=False))
    large = Choice(**choice(65.0, block_m=256))
    place = {"gpu": CARD.gpu, "arch": CARD.arch, "sms": CARD.sms, "problem": few}
    table = [Entry(**place, **vars(small), runners_up=(large,))]
    picks = Chooser(Table(table)).picks(replace(few, batch=2), True, CARD)
    assert {pick.variant.config["block_m"] for pick in picks if pick.entry} == {64, 256}


def test_a_sample_of_a_ragged_batch_has_its_mean_length():
    problem = Problem.of(batch=64, seq=4096, dim=64, ragged="packed")
    sampled = sum(each.number * each.kept for each in Load.of(problem, CARD).sequences)
    assert sampled == pytest.approx(problem.tokens[0], rel=0.03)


def lost_to_sdpa(problem, family, time_us, sdpa_us):
    kernel = Choice(family=family, config=entry_for(problem, CARD, family).config, time_us=time_us)
    return entry_for(problem, CARD, "torch", time_us=sdpa_us, sdpa_us=sdpa_us, runners_up=(kernel,))


def test_a_time_follows_the_work():
    picks = [first_pick([ENTRY], replace(TUNED, batch=batch)) for batch in (66, 132)]
    assert [pick.time_us for pick in picks] == pytest.approx([200, 400], rel=0.1)


def test_sdpa_serves_between_entries_only_near_those_that_it_won():
    short = lost_to_sdpa(replace(TUNED, batch=256, seq=64, kv_seq=64), "cuda_sm90", 65.0, 50.0)
    entries = [short, replace(ENTRY, sdpa_us=150.0)]
    by_sdpa = first_pick(entries, replace(short.problem, batch=200, seq=60, kv_seq=60))
    assert by_sdpa.variant is None and "predicted" in by_sdpa.reason
    assert first_pick(entries, replace(TUNED, seq=400, kv_seq=400)).variant


@pytest.mark.parametrize(("forward_sdpa_us", "by_kernels"), [(150.0, True), (105.0, False)])
def test_a_backward_kernel_may_lose_what_the_forward_one_gains(forward_sdpa_us, by_kernels):
    backward = lost_to_sdpa(replace(TUNED, backward=True), "cuda_sm90_backward", 320.0, 300.0)
    entries = [backward, replace(ENTRY, sdpa_us=forward_sdpa_us)]
    assert bool(first_pick(entries, replace(backward.problem, layout="blhd")).variant) == by_kernels
    assert first_pick(entries, backward.problem).variant is None


def test_a_users_exact_entry_shares_a_prefix_that_seems_too_short_to_pay():
    problem = Problem.of(requests="4x1/600", heads=8, kv_heads=2, dim=64, page=16, shared_prefix=512)
    assert first_pick([entry_for(problem, CARD, "cuda_sm90_paged")], problem).variant.spec.shared_prefix
    assert not first_pick([], problem).variant.spec.shared_prefix


def test_a_users_slow_entry_serves_near_it_before_the_shipped_ones():
    shipped = load_table("shipped")
    card = CARD._replace(gpu=shipped.gpus[0])
    own = entry_for(replace(TUNED, seq=333, kv_seq=333), card, "triton", time_us=9999.0)
    chooser = Chooser(Table([own, *shipped]))
    near, far = (next(chooser.picks(replace(TUNED, seq=n, kv_seq=n), False, card)) for n in (340, 9000))
    assert (near.variant.family.name, far.variant.family.name) == ("triton", "cuda_sm90")


@pytest.mark.parametrize(("width", "splits"), [(1024, False), (131072, True)])
def test_a_wide_page_table_gets_a_kernel_that_can_split_a_long_request(width, splits):
    paged = Problem.of(requests="64x1/512", kv_seq=131072, heads=32, kv_heads=8, dim=128, page=16)
    winner = entry_for(paged, CARD, "cuda_sm90_paged", {"split_keys": 0}, time_us=45.0)
    splitting = Choice(family=winner.family, config=winner.config | {"split_keys": 1}, time_us=49.0)
    call = replace(paged, requests=None, kv_seq=width, batch=66)
    assert first_pick([replace(winner, runners_up=(splitting,))], call).variant.config["split_keys"] == splits


def test_a_page_tables_width_is_not_taken_for_a_length_because_an_entry_has_it():
    paged = Problem.of(requests="8x1/4096", kv_seq=131072, heads=32, kv_heads=8, dim=128, page=16)
    winner = entry_for(paged, CARD, "cuda_sm90_paged", {"split_keys": 1}, time_us=40.0)
    assert first_pick([winner], replace(paged, requests=None)).time_us == pytest.approx(40, rel=0.1)


SIZES = st.integers(1, 300) | st.integers(1, 2**30 - 1)
FEATURES = [
    *({}, {"backward": True}, {"backward": True, "ragged": "packed"}, {"ragged": "padded"}, {"mask": "additive"}),
    *({"page": 16}, {"page": 1, "requests": "2x0/7 1x5/0 3x1/900", "batch": None, "seq": None, "kv_seq": None}),
]


@settings(deadline=None, derandomize=True, database=None, max_examples=300)
@given(
    st.fixed_dictionaries({"seq": SIZES, "kv_seq": SIZES, "batch": st.integers(1, 300)}),
    st.sampled_from([{"heads": 1}, {"heads": 71, "kv_heads": 1}, {"heads": 28, "kv_heads": 4}]),
    st.sampled_from([{}, {"causal": True}, {"window_left": 0, "window_right": 3, "align": "bottom_right"}]),
    st.sampled_from(FEATURES),
)
def test_every_family_costs_some_finite_time_at_any_size(sizes, heads, visible, features):
    problem = Problem.of(dim=128, **sizes | heads | visible | features)
    load = Load.of(problem, CARD)
    for family in supporting(problem.spec, CARD):
        tiling = family.tiling(load, family.default(problem, CARD))
        assert 1 < cost_us(load, tiling, fitted_rates()[family.operation]) < math.inf
