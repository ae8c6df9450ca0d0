"""Borrowing, backward passes, and the choice as a function of the call. Nothing is compiled."""

import random
import warnings
from dataclasses import replace

import pytest

from tests.support.results import H100, problem
from tests.support.serving import entry_for
from tunekit.kernels.build.binary import Binary
from tunekit.kernels.registry import BACKWARD, supporting
from tunekit.kernels.target import for_arch
from tunekit.select import choice
from tunekit.select.choice import Chooser
from tunekit.select.forms import simplified
from tunekit.table import Choice, Table, load_table

CARD = for_arch("sm_90")._replace(gpu=H100)
A100 = for_arch("sm_80")._replace(gpu="NVIDIA A100")
FEATURES = [
    {"mask": "bool"},
    {"mask": "additive", "mask_axes": "hqk"},
    {"window_left": 700, "window_right": 700},
    {"ragged": "padded"},
    {"ragged": "packed"},
    {"alibi": True},
    {"softcap": 30},
    {"sinks": True},
    {"dropout": 0.1},
    {"page": 16},
    {"softcap": 30, "sinks": True, "mask": "bool"},
]


@pytest.fixture(autouse=True)
def _no_compiler(monkeypatch):
    monkeypatch.setattr(choice, "build", lambda variant: Binary({}, "none"))


def tuned(name="plain", family="triton", knobs=(("block_n", 32),), target=CARD, sdpa_us=2.0, **flags):
    return entry_for(problem(**flags), target, family, knobs, name=name, sdpa_us=sdpa_us)


def lost(time_us, **flags):
    """SDPA won in 1 us."""
    kernel = tuned(**flags, family="triton_backward" if flags.get("backward") else "triton", knobs=())
    runner_up = Choice(family=kernel.family, config=kernel.config, time_us=time_us)
    return replace(kernel, family="torch", config={}, sdpa_us=1.0, runners_up=(runner_up,))


def pick(entries, target=CARD, lse=False, **flags):
    posed = problem(**flags)
    return Chooser(Table(entries)).choose(posed, lse, target)[0]


@pytest.mark.parametrize("feature", FEATURES, ids=str)
def test_a_feature_borrows_the_plain_entry(feature):
    found = pick([tuned()], **feature)
    assert (found.borrowed, found.variant.config["block_n"]) == (True, 32)
    assert found.variant.spec == problem(**feature).spec
    assert pick([tuned(causal=True)], **feature).entry is None


@pytest.mark.parametrize(("seq", "match"), [(1024, "exact"), (1100, "near")])
def test_an_fp32_mask_is_served_by_the_entries_of_an_additive_one(seq, match):
    found = pick([tuned(), tuned("own", mask="additive", seq=1024)], mask="additive_fp32", seq=seq)
    assert (found.entry.name, found.entry.match, found.borrowed) == ("own", match, False)
    assert found.variant.spec.mask == "additive_fp32"


def test_a_plain_call_takes_an_entry_of_the_other_dtype_but_none_with_a_feature():
    assert pick([tuned(softcap=30)]).variant is None
    found = pick([tuned(dtype="bf16")])
    assert (found.entry.match, found.variant.spec.dtype, found.variant.config["block_n"]) == ("near", "fp16", 32)


def test_a_close_entry_with_more_of_the_features_comes_first():
    entries = [
        tuned("own in bf16", mask="bool", softcap=30, dtype="bf16"),
        tuned("own", mask="bool", softcap=30, seq=2048),
        tuned("masked", mask="bool"),
        tuned("own, of another head dim", mask="bool", softcap=30, dim=72),
        tuned("plain"),
    ]
    offered = Table(entries[::-1]).candidates(problem(mask="bool", softcap=30), H100, borrow=True)
    assert [each.name for each in offered] == [each.name for each in entries]


def test_sdpa_does_not_win_against_configs_that_are_meant_for_other_sizes():
    own = tuned("own", "cuda_sm80_decode", (), seq=1, kv_seq=140)
    shipped = replace(tuned("shipped", seq=1, kv_seq=64), source="shipped")
    assert pick([own, shipped], seq=1, kv_seq=190).entry.name == "own"
    found = pick([own, shipped], seq=1, kv_seq=128)
    assert (found.entry.name, found.variant.family.name) == ("shipped", "triton")


def test_a_config_that_the_rules_refuse_is_not_borrowed_and_draws_no_warning():
    plain = tuned(family="cuda_sm80", knobs=())
    with warnings.catch_warnings(action="error"):
        assert pick([plain], dim=64, page=16, kv_dtype="e4m3").entry is None


def test_a_borrowed_config_that_spills_yields_to_the_next(monkeypatch):
    def build(variant):
        return Binary({}, "none", flaw="spilled" if variant.config["block_n"] == 32 else None)

    monkeypatch.setattr(choice, "build", build)
    plain = tuned()
    further = tuned(knobs={"block_n": 16}, dim=72)
    assert pick([plain, further], softcap=30).variant.config["block_n"] == 16
    assert pick([plain]).variant.config["block_n"] == 32


def test_a_borrowed_entry_is_judged_against_sdpa_with_the_feature():
    assert pick([lost(1.2)]).variant is None
    assert pick([lost(1.2)], mask="bool").variant is not None
    assert pick([lost(2.0)], mask="bool").variant is None
    assert pick([lost(2.0)], softcap=30).borrowed
    assert pick([lost(1.2, mask="bool")], mask="bool").variant is None


def test_a_decode_step_takes_a_kernel_that_lost_by_less_than_sdpas_host_time():
    assert pick([lost(1.5, seq=1, kv_seq=24)], seq=1, kv_seq=25).variant is not None
    assert pick([lost(9.0, seq=1, kv_seq=24)], seq=1, kv_seq=25).variant is None


def test_a_users_exact_entry_keeps_a_decode_step_that_sdpa_won_narrowly():
    assert pick([lost(1.5, seq=1, kv_seq=24)], seq=1, kv_seq=24).variant is None


def test_a_masked_call_with_no_entry_takes_a_family_that_has_beaten_sdpa_on_this_card():
    far = tuned(family="cuda_sm90", knobs=(), dim=256)
    assert pick([far], mask="bool").variant.family.name == "cuda_sm90"
    assert pick([far]).variant is None
    assert pick([lost(2.0, dim=256)], mask="bool").variant is None
    assert pick([far], for_arch("sm_100")._replace(gpu="NVIDIA B200"), mask="bool").variant is None


@pytest.mark.parametrize(
    ("entries", "call"),
    [
        ([{"mask": "bool", "mask_axes": axes} for axes in ("bk", "bqk")], {"mask": "bool", "mask_axes": "k"}),
        ([{"mask": "bool", "mask_axes": axes} for axes in ("hqk", "bk")], {"mask": "bool", "mask_axes": "bhqk"}),
        ([{"page": page} for page in (16, 1)], {"page": 256}),
        ([{"page": page} for page in (1, 16)], {"page": 2}),
        ([{"batch": 4096, "seq": seq, "kv_seq": 16} for seq in (16, 1)], {"batch": 999, "seq": 8, "kv_seq": 8}),
        ([{"batch": 4096, "seq": seq, "kv_seq": 16} for seq in (1, 16)], {"batch": 999, "seq": 1, "kv_seq": 5}),
    ],
    ids=str,
)
def test_the_first_entry_is_the_nearer(entries, call):
    table = Table(tuned(str(number), **flags) for number, flags in reversed(list(enumerate(entries))))
    assert next(table.candidates(problem(**call), H100)).name == "0"


def test_who_serves_a_backward_pass():
    plain = tuned(family="triton_backward", knobs=(), backward=True)
    assert pick([plain], backward=True).entry is plain
    assert pick([plain], backward=True, deterministic=True).borrowed
    assert pick([plain], backward=True, dtype="bf16").entry.match == "near"
    assert pick([plain], backward=True, dropout=0.1).borrowed
    assert pick([lost(1.2, backward=True)], backward=True).variant is None
    assert pick([lost(1.2, backward=True)], backward=True, deterministic=True).borrowed
    assert pick([tuned()], backward=True).variant is None
    frozen = {"backward": True, "mask": "additive"}
    assert pick([lost(1.8, **frozen)], **frozen, mask_gradient=True).variant is not None
    assert pick([lost(2.5, **frozen)], **frozen, mask_gradient=True).variant is None
    assert pick([plain], A100, backward=True, causal=True, dropout=0.1).variant is None
    for target in (CARD, A100):
        first = supporting(problem(backward=True, softcap=30).spec, target)[0]
        assert pick([], target, backward=True, softcap=30).variant.family is first and first.name in BACKWARD
    assert pick([], A100, lse=True, backward=True).variant is not None


def test_the_choice_does_not_depend_on_the_calls_before_it():
    rng, table = random.Random(0), load_table("shipped")
    llama = problem(heads=32, kv_heads=8, dim=128, dtype="bf16", causal=True, align="bottom_right", batch=1)
    lengths = [rng.choice((128, 512, 2048)) + rng.randrange(-40, 40) for _ in range(400)]
    calls = [replace(llama, seq=rng.choice((1, 2, keys - 1, keys)), kv_seq=keys) for keys in lengths]
    chooser, unused = Chooser(table), Chooser(table)
    for call in calls:
        found, afresh = chooser.choose(call, False, CARD)[0], next(unused.picks(call, False, CARD))
        assert found == afresh
        assert found.entry is None or (found.entry.match == "near" or found.entry.problem == simplified(call))


def test_close_lengths_do_not_pass_for_an_exact_entry():
    chooser = Chooser(Table([tuned(seq=1, kv_seq=keys) for keys in (511, 517)]))
    matches = {
        keys: chooser.choose(problem(seq=1, kv_seq=keys), False, CARD)[0].entry.match for keys in range(500, 530)
    }
    assert [keys for keys, match in matches.items() if match == "exact"] == [511, 517]


def test_many_shapes_take_bounded_memory(monkeypatch):
    monkeypatch.setattr(choice, "MAX_ANSWERS", 50)
    monkeypatch.setattr(choice, "MAX_BINARIES", 5)
    chooser = Chooser(load_table("shipped"))
    for batch in range(1, 200):
        assert chooser.choose(problem(batch=batch, dim=64 + 8 * (batch % 9)), False, CARD)[1]
    members = [*vars(chooser).values(), *vars(chooser._ranking).values()]
    caches = [member for member in members if isinstance(member, dict)]
    assert max(map(len, caches)) <= 50


def test_a_card_with_no_entries_is_told_once_how_to_tune_it():
    chooser = Chooser(load_table("shipped"))
    with warnings.catch_warnings(record=True, action="always") as caught:
        for seq in (100, 200):
            chooser.choose(problem(seq=seq), False, A100)
            chooser.choose(problem(seq=seq), False, CARD._replace(gpu="NVIDIA H200"))
        Chooser(Table()).choose(problem(), False, A100)
    assert len(caught) == 1 and "no entries for NVIDIA A100" in str(caught[0].message)
    assert "tunekit search --shapes standard" in str(caught[0].message)


def test_an_entry_tuned_with_causality_that_hides_nothing_comes_before_a_borrowed_one():
    decode = {"seq": 1, "kv_seq": 4096, "align": "bottom_right"}
    entries = [tuned("plain", **decode), tuned("own", **decode, causal=True, softcap=30)]
    assert pick(entries, **decode, causal=True, softcap=30).entry.name == "own"


def test_a_users_exact_entry_comes_before_a_shipped_one_of_the_calls_simpler_form():
    decode = {"seq": 1, "kv_seq": 4096, "align": "bottom_right"}
    entries = [replace(tuned("shipped", **decode), source="shipped"), tuned("own", **decode, causal=True)]
    assert pick(entries, **decode, causal=True).entry.name == "own"


@pytest.mark.parametrize(
    ("dims", "sdpa_us", "by_default"),
    [((128, 160, 192, 256), 1.3, True), ((128, 160, 192, 256), 1.05, False), ((128, 160, 192), 1.3, False)],
)
def test_a_default_serves_a_far_call_only_where_kernels_lead_broadly(dims, sdpa_us, by_default):
    entries = [tuned(dim=dim, sdpa_us=sdpa_us) for dim in dims]
    assert (pick(entries, dim=16).variant is not None) == by_default


SHARING = {"batch": 64, "heads": 32, "kv_heads": 8, "seq": 1, "kv_seq": 8448, "page": 16, "shared_prefix": 8192}


@pytest.mark.parametrize(
    ("changes", "target", "is_used"),
    [
        ({}, CARD, True),
        ({"seq": 4, "window_left": 20_000, "sinks": True}, CARD, True),
        ({}, A100, False),
        ({"batch": 2}, CARD, False),
        ({"shared_prefix": 64}, CARD, False),
        ({"seq": 128}, CARD, False),
        ({"window_left": 4096}, CARD, False),
        ({"batch_invariant": True}, CARD, False),
    ],
    ids=str,
)
def test_a_shared_prefix_is_used_only_where_it_pays(changes, target, is_used):
    assert pick([], target, **SHARING | changes).variant.spec.shared_prefix == is_used


@pytest.mark.parametrize("kv_seq", [1, 2, 9])
def test_many_masked_queries_on_very_few_keys_get_a_kernel(kv_seq):
    few_keys = problem(seq=4096, kv_seq=kv_seq, mask="bool")
    assert next(Chooser(load_table("shipped")).picks(few_keys, True, CARD)).variant
