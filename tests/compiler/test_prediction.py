"""A near entry serves with the kind of tile that wastes least on the call."""

from dataclasses import replace

import pytest

from tunekit.kernels.cuda.sm90.forward.family import FAMILY
from tunekit.kernels.target import for_arch
from tunekit.problem import Problem
from tunekit.select.bundle import write_bundle
from tunekit.select.choice import Chooser
from tunekit.table import Choice, Entry, Table, load_table

CARD = for_arch("sm_90")._replace(gpu="Example GPU")
TUNED = Problem.of(batch=33, heads=16, seq=512, dim=64)


def choice(time_us, **knobs):
    return {"family": "cuda_sm90", "config": {**FAMILY.default(TUNED, CARD), **knobs}, "time_us": time_us}


def entry(*others):
    place = {"gpu": CARD.gpu, "arch": CARD.arch, "sms": CARD.sms, "problem": TUNED, "sdpa_us": 105.0}
    return Entry(**place, **choice(100.0, block_m=256), runners_up=tuple(Choice(**each) for each in others))


ENTRY = entry(choice(101.0, block_m=256, stages=2), choice(103.0, split_keys=1), choice(110.0, block_m=192))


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
    nearer = entry(choice(120.0, block_m=128))  # 256 rows of the call's heads do not fit in the registers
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
