"""Building ahead of the calls, in a process of its own."""

import os
import random
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest

from tests.support.results import H100
from tunekit import TunekitError
from tunekit.kernels.build import background
from tunekit.kernels.build.binary import Binary
from tunekit.kernels.build.cache import cached
from tunekit.kernels.target import for_arch
from tunekit.problem import Problem
from tunekit.select import choice
from tunekit.select.choice import Chooser
from tunekit.table import load_table

CARD = for_arch("sm_90")._replace(gpu=H100)
PREFILL = Problem.of(batch=1, heads=32, kv_heads=8, seq=700, dim=128, dtype="bf16", causal=True, layout="blhd")


@pytest.fixture(autouse=True)
def _cold_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNEKIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("TUNEKIT_BUILD_CORES", "1")


def test_the_first_prefill_orders_what_later_requests_choose_and_changes_no_choice(monkeypatch):
    orders = []
    monkeypatch.setattr(choice, "build", lambda variant: Binary({}, "none"))
    monkeypatch.setattr(background, "build_in_background", lambda variants: orders.append(list(variants)))
    ahead, on_demand = (Chooser(load_table("shipped"), ahead=flag) for flag in (True, False))
    own = ahead.choose(PREFILL, False, CARD)[0].variant.source_hash
    ordered = {variant.source_hash for variant in orders[0]}
    assert own not in ordered and len(ordered) == len(orders[0]) < 48

    rng, chosen = random.Random(0), []
    for _ in range(100):
        batch, length = rng.randint(1, 16), round(30 * 130 ** rng.random())
        for seq in (length, 1):
            call = replace(PREFILL, batch=batch, seq=seq, kv_seq=length, causal=seq > 1)
            pick = ahead.choose(call, False, CARD)[0]
            assert pick == on_demand.choose(call, False, CARD)[0]
            chosen += [pick.variant.source_hash] if pick.variant else []
    assert sum(name in {own, *ordered} for name in chosen) >= 0.98 * len(chosen) > 150
    assert len(orders) == 2  # a prefill and a decode step


def test_the_builder_fills_the_cache_and_is_not_started_for_what_is_there():
    variant = Chooser(load_table("shipped")).likely_variants(PREFILL, False, CARD)[0]
    background.build_in_background([variant]).join(timeout=120)
    assert cached(variant).cubins
    assert background.build_in_background([variant]) is None


def test_the_builder_is_not_started_where_the_cache_cannot_be_written(tmp_path):
    (tmp_path / "cache").write_text("a file")
    variants = Chooser(load_table("shipped")).likely_variants(PREFILL, False, CARD)
    assert background.build_in_background(variants) is None


def test_the_caller_may_fork_and_exit_while_builds_remain_and_the_builder_ends_with_it(tmp_path):
    code = f"""
import os
from tests.support.processes import children
from tunekit.kernels.build.background import build_in_background
from tunekit.select.choice import Chooser, Problem, Target
from tunekit.table import load_table
variants = Chooser(load_table("shipped")).likely_variants({PREFILL!r}, False, {CARD!r})
build_in_background(variants)
if forked := os.fork():
    assert os.waitpid(forked, 0)[1] == 0
    print(*children(), len(variants))
"""
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", code], cwd=root, capture_output=True, text=True, check=True)
    builder, ordered = map(int, done.stdout.split())

    def is_running():
        try:
            return Path(f"/proc/{builder}/stat").read_text().rpartition(") ")[2][0] != "Z"
        except OSError:
            return False

    deadline = time.monotonic() + 120
    while is_running() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not is_running()
    assert len(list(tmp_path.glob("cache/*/*.bin"))) < ordered


def test_the_cores_are_bounded(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    for stated, cores in (("", 8), ("0", 0), (" 3", 3), ("999", 64)):
        monkeypatch.setenv("TUNEKIT_BUILD_CORES", stated)
        assert background.cores() == cores
    monkeypatch.setenv("TUNEKIT_BUILD_CORES", "many")
    with pytest.raises(TunekitError, match="TUNEKIT_BUILD_CORES must be a whole number"):
        background.cores()
