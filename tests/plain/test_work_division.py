import pytest

from tunekit.kernels.call import Call
from tunekit.kernels.cuda.forward.work import divide, pairs
from tunekit.kernels.cuda.sm80.decode import work as decode
from tunekit.kernels.cuda.sm90.forward.layout import REGISTERS
from tunekit.kernels.cuda.sm90.paged.work import may_split, whole_tiles
from tunekit.kernels.target import for_arch
from tunekit.problem import Problem

CONFIG = {"block_m": 64, "block_n": 64, "v_splits": 1, "pack_heads": True, "split_keys": 1}


def work(config=CONFIG, **flags):
    return divide(Call.typical(Problem.of(dim=128, **flags)), config, slots=132)


def test_decode_packs_a_group_and_splits_the_keys_until_the_card_is_full():
    decode = work(batch=1, heads=32, kv_heads=8, seq=1, kv_seq=32768)
    assert (decode.packs, decode.whole_tiles, decode.split_tiles, decode.shares, decode.items) == (8, 0, 8, 16, 128)


def test_only_the_partly_filled_wave_is_split():
    tail = work(batch=1, heads=19, kv_heads=19, seq=1024, kv_seq=2048)
    assert (tail.whole_tiles, tail.split_tiles, tail.shares) == (264, 40, 3)


def test_full_tiles_need_more_keys_to_split_than_a_decode_does():
    assert work(batch=1, heads=3, seq=1024, kv_seq=640).split_tiles == 0
    assert work(batch=4, heads=12, seq=1, kv_seq=640).split_tiles == 48


def test_few_keys_are_not_split():
    assert work(batch=1, heads=1, seq=1, kv_seq=200).split_tiles == 0
    assert work(batch=1, heads=1, seq=1, kv_seq=32768, causal=True, window_left=100).split_tiles == 0


@pytest.mark.parametrize(("group", "seq", "size"), [(7, 1, 8), (7, 4096, 1), (6, 4096, 2), (71, 1, 64), (64, 8, 16)])
def test_a_pack_is_the_power_of_two_that_gives_the_fewest_tiles(group, seq, size):
    assert 1 << work(heads=group, kv_heads=1, seq=seq).pack_shift == size


@pytest.mark.parametrize(
    ("l2_mb", "heads", "waves"), [(1, 1, 0), (1, 31, 0), (1, 32, 1), (1, 47, 1), (1, 48, 2), (50, 48, 0), (50, 66, 2)]
)
def test_pairs_fill_whole_waves_and_leave_most_of_one_or_what_stays_in_l2(l2_mb, heads, waves):
    problem = Problem.of(batch=1, heads=heads, seq=1024, dim=128, causal=True)
    call, card = Call.typical(problem), for_arch("sm_90")._replace(l2_bytes=l2_mb << 20)
    assert pairs(problem.spec, call, divide(call, CONFIG, 132), 132, card) == waves * 132


@pytest.mark.parametrize(("block_m", "blocks"), REGISTERS)
def test_hopper_warpgroups_never_ask_for_more_registers_than_their_block_has(block_m, blocks):
    producer, consumer = REGISTERS[block_m, blocks]
    groups = block_m // 64
    at_launch = min(65536 // (128 * (groups + 1) * blocks), 256) // 8 * 8
    assert producer + groups * consumer <= (groups + 1) * at_launch


@pytest.mark.parametrize(
    ("batch", "width", "splits"), [(8, 512, False), (8, 528, True), (17, 512, True), (17, 256, False), (33, 512, False)]
)
def test_a_paged_decode_has_no_merge_where_its_table_is_too_narrow_to_gain_by_one(batch, width, splits):
    problem = Problem.of(batch=batch, heads=32, kv_heads=8, seq=1, kv_seq=width, dim=128, page=16)
    call = Call.typical(problem)
    assert may_split(problem.spec, call, CONFIG, whole_tiles(call, CONFIG, 132), 132) == splits


def decode_division(arch="sm_90", **flags):
    problem = Problem.of(**{"heads": 16, "kv_heads": 4, "seq": 1, "kv_seq": 32768, "dim": 64, "page": 16} | flags)
    call, config = Call.typical(problem), {"warps": 8, "block_n": 32}
    return decode.division_of(problem.spec, call, config, decode.whole_tiles(call), for_arch(arch))


@pytest.mark.parametrize(("batch", "packs"), [(33, 1), (34, 2), (67, 4), (500, 4)])
def test_a_decode_bundles_heads_until_no_sm_has_two_bundles(batch, packs):
    assert decode_division(batch=batch).bundle_packs == packs


@pytest.mark.parametrize(("batch", "packs"), [(11, 1), (12, 2), (17, 1), (20, 2)])
def test_a_decode_bundles_more_heads_where_equal_shares_then_fill_the_card(batch, packs):
    assert decode_division(batch=batch).bundle_packs == packs


@pytest.mark.parametrize(
    ("arch", "flags", "threads"),
    [
        ("sm_90", {}, 256),
        ("sm_90", {"dim": 256}, 128),
        ("sm_90", {"seq": 100}, 0),
        ("sm_90", {"window_left": 100}, 0),
        ("sm_80", {}, 0),
    ],
)
def test_only_a_decode_that_reads_all_its_keys_takes_a_head_start(arch, flags, threads):
    assert decode_division(arch, **flags).head_start == threads
