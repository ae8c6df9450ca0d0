"""`search --shapes standard`, on a simulated card."""

import functools
import signal
import threading
from collections import Counter
from dataclasses import replace
from unittest.mock import Mock

import pytest

import tunekit
from tests.support.results import run
from tests.support.search import GPU, SimulatedWorker, simulate
from tunekit.errors import TunekitError
from tunekit.kernels.registry import built_in, supporting
from tunekit.kernels.target import for_arch
from tunekit.table import load_table, serving_table
from tunekit.table.files import standard_folder
from tunekit.tuning.search.favourites import FAVOURITES
from tunekit.tuning.search.portfolio import entrants
from tunekit.tuning.search.standard import BENCHMARK, standard_shapes
from tunekit.tuning.search.standard_search import select_standard
from tunekit.tuning.workers.card import Turns
from tunekit.tuning.workers.outcomes import NO_ROOM
from tunekit.tuning.workers.worker import Worker

SEARCH = ["search", "--shapes", "standard", "--dim", "112", "--backward"]
shipped = functools.cache(lambda: load_table("shipped"))


@pytest.fixture
def card(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TUNEKIT_CACHE", str(tmp_path / "cache"))
    return simulate(monkeypatch)


def selected():
    return [shape.problem for shape in standard_shapes() if shape.problem.dim == 112 and shape.problem.backward]


def test_the_benchmarks_rows_come_early_and_the_rest_cover_odd_heads_in_both_passes():
    kinds = [shape.extra["kind"] for shape in standard_shapes()]
    assert kinds[0] == BENCHMARK not in kinds[len(kinds) // 2 :]
    assert set(kinds[: len(kinds) * 3 // 4]) == set(kinds)
    problems = [shape.problem for shape in standard_shapes()]
    for backward in (False, True):
        own = [problem for problem in problems if problem.backward == backward]
        assert {(each.dim, each.v_dim) for each in own} >= {(16, 16), (24, 24), (48, 48), (512, 512), (96, 64)}
        assert {each.heads // each.kv_heads for each in own} >= {1, 3, 7, 12, 71}
    assert any(each.paged and each.kv_seq > 100 * each.groups[0].keys for each in problems)
    assert {each.spec for each in problems[: len(problems) * 9 // 10]} == {each.spec for each in problems}


def test_a_card_is_not_given_the_problems_that_none_of_its_families_supports(card, capsys):
    card.target = for_arch("sm_80")._replace(gpu="Simulated A100")
    status, out, _ = run(capsys, "search", "--shapes", "standard", "--page", "16", "--batch", "64")
    assert status == 0, out
    problems = [entry.problem for entry in load_table(standard_folder())]
    assert problems and not any(problem.shared_prefix for problem in problems)
    assert any(shape.problem.shared_prefix for shape in select_standard({"page": [16], "batch": [64]}))


def test_a_flag_selects_the_same_problems_however_it_is_spelt():
    plain = select_standard({"window_left": [None], "mask_axes": ["bk"]})
    assert select_standard({"window_left": [-1], "mask_axes": ["kb"]}) == plain


@pytest.mark.parametrize("arch", ["sm_90", "sm_80"])
def test_the_problems_of_a_spec_race_the_same_few_configs_which_the_card_can_run(arch):
    shapes = [shape for shape in standard_shapes() if shape.problem.dim in (24, 512)]
    fields = {}
    for shape, chosen in zip(shapes, entrants(shapes, shipped().entries, for_arch(arch)), strict=True):
        spec = shape.problem.spec
        assert 2 <= len(chosen) <= 8
        assert not any(built_in(each.family).why_not(spec, each.config, for_arch(arch)) for each in chosen)
        suited = tuple(family.suits(shape.problem) for family in supporting(spec, for_arch(arch)))
        assert shape.extra["kind"] == BENCHMARK or fields.setdefault((spec, suited), chosen) == chosen


def test_each_favourite_joins_some_portfolio():
    shapes = [shape for shape in standard_shapes() if shape.problem.dim in (32, 64, 128, 512)]
    raced = {each for chosen in entrants(shapes, shipped().entries, for_arch("sm_90")) for each in chosen}
    for _, knobs in FAVOURITES:
        assert any(knobs.items() <= each.config.items() for each in raced), knobs


def test_a_benchmark_row_races_the_winner_of_its_entry():
    rows = [shape for shape in standard_shapes() if shape.extra["kind"] == BENCHMARK]
    entries = {entry.problem: entry for entry in shipped() if entry.config}
    for shape, chosen in zip(rows, entrants(rows, shipped().entries, for_arch("sm_90")), strict=True):
        if entry := entries.get(shape.problem):
            assert (chosen[0].family, chosen[0].config) == (entry.family, built_in(entry.family).complete(entry.config))


def test_each_entry_keeps_all_that_raced_and_the_gain_of_each_kind_is_shown(card, capsys):
    card.time = lambda problem, candidate: 250.0
    status, out, _ = run(capsys, "search", "--shapes", "standard", "--dim", "48")
    table = tunekit.load_table(standard_folder())
    assert (status, len(table)) == (0, len(card.finals))
    assert Counter(len(entry.leaders) for entry in table) == Counter(map(len, card.finals))
    assert max(map(len, card.finals)) > 4  # which an ordinary search would keep
    assert f"backward {len(selected())} 4.00x 4.00x 0" in " ".join(out.split())


def test_later_programs_find_the_table_unless_it_was_sent_elsewhere(card, capsys):
    assert "TUNEKIT_TABLE=mine" in run(capsys, *SEARCH, "--results", "mine")[1]
    assert not serving_table(None).get(selected()[0], GPU)
    assert "Programs on this machine now use" in run(capsys, *SEARCH)[1]
    for table in (serving_table(None), load_table(), serving_table("shipped")):
        assert table.get(selected()[0], GPU)
        assert len(table) == len(shipped()) + len(selected())
    assert not serving_table(None, shipped=False)


def test_the_workers_of_a_card_each_keep_to_a_spec_while_both_have_work(card, monkeypatch, capsys):
    def enter(worker, problem):
        met[worker].append(problem.spec)
        in_step.wait()

    other, in_step = SimulatedWorker(), threading.Barrier(2, timeout=30)
    met = {card: [], other: []}
    for worker in met:
        worker.before_trial = functools.partial(enter, worker)
    monkeypatch.setattr("tunekit.tuning.workers.pool.workers_for", lambda *_: 2)
    monkeypatch.setattr("tunekit.tuning.workers.pool.Worker", lambda *_, beside=None: other if beside else card)
    assert run(capsys, *SEARCH)[0] == 0
    assert [len(set(specs)) for specs in met.values()] == [1, 1]
    assert len(tunekit.load_table(standard_folder())) == len(selected())


def test_a_stopped_search_goes_on_where_it_was(card, capsys):
    card.before_trial = lambda _: len(card.finals) == 2 and signal.raise_signal(signal.SIGINT)
    assert f"with {len(selected()) - 3} problems still to tune" in run(capsys, *SEARCH)[1]
    for _ in range(2):
        assert run(capsys, *SEARCH)[0] == 0
        assert len(card.finals) == len(tunekit.load_table(standard_folder())) == len(selected())
    card.versions["torch"] = "3.0"
    run(capsys, *SEARCH)
    assert len(card.finals) == 2 * len(selected())


def test_a_variant_that_is_wrong_on_one_problem_leaves_every_entry_of_its_spec(card, capsys):
    causal = [problem for problem in selected() if problem.causal]
    card.gate_fault = lambda candidate: "off" if len(card.finals) == 3 and candidate == card.finals[0][0] else None
    status, _, err = run(capsys, *SEARCH, "--causal")
    assert (status, err.count("wrong: ")) == (1, 1)
    culprit = card.finals[0][0]
    assert [culprit in each for each in card.finals] == [True] * 3 + [False] * (len(causal) - 3)
    for problem in causal:
        assert culprit.config not in [
            each.config for each in tunekit.load_table(standard_folder()).get(problem, GPU).leaders
        ]
    assert (run(capsys, *SEARCH, "--causal")[0], len(card.finals)) == (0, len(causal))


def test_a_config_that_does_not_fit_the_card_is_no_failure(card, capsys):
    def race(problem, candidates, effort):
        first, *others = (raced := card.final(problem, candidates)).outcomes
        return raced._replace(outcomes=[replace(first, status="rejected", reason="too large", timing=None), *others])

    card.check_and_race = race
    status, out, err = run(capsys, *SEARCH, "--causal")
    assert status == 0
    assert "too large" not in err and "failed" not in out


def test_what_a_search_has_found_in_the_same_folder_joins_the_portfolio(card, capsys):
    other = replace(selected()[0], batch=77)
    tunekit.search(**other.flags(), trials=12, results=standard_folder())
    found = tunekit.load_table(standard_folder()).get(other, GPU)
    tunekit.search(shapes="standard", dim=112, backward=True, causal=other.causal)
    assert built_in(found.family).at_other_sizes(found.config) in [each.config for each in card.finals[-1]]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [("--trials 5", "takes no --trials"), ("--dim 8", "no standard problem"), ("--devices cpu", "need a GPU")],
)
def test_bad_flags_are_refused(card, capsys, flags, cause):
    status, _, err = run(capsys, "search", "--shapes", "standard", *flags.split())
    assert status == 2
    assert cause in err


def test_a_race_waits_for_the_cards_other_workers_and_holds_off_new_ones():
    card, events = Turns(), []

    def enter(section, name):
        with section():
            events.append(name)

    with card.shared():
        enter(card.shared, "beside")
        (racer := threading.Thread(target=enter, args=(card.alone, "race"))).start()
        while not card._loners:
            racer.join(0.001)
        (late := threading.Thread(target=enter, args=(card.shared, "late"))).start()
        late.join(0.05)
        events.append("left")
    racer.join()
    late.join()
    assert events == ["beside", "left", "race", "late"]


@pytest.mark.parametrize("lacking", ["inputs", "workspace"])
def test_a_problem_that_finds_no_room_is_tried_again_when_the_other_workers_have_finished(monkeypatch, lacking):
    monkeypatch.setattr("tunekit.tuning.workers.worker.Remote", Mock())
    events = []

    def attempt(*_):
        events.append("attempt")
        if lacking == "inputs" and "finished" not in events:
            raise TunekitError("too large for the device's free memory")
        return Mock(outcomes=[Mock(reason=NO_ROOM)])

    with Worker() as worker:
        worker._check_and_race, memory = attempt, worker._card.memory
        with memory.shared():
            (racer := threading.Thread(target=worker.check_and_race, args=(None, [], None))).start()
            while racer.is_alive() and not memory._loners:
                racer.join(0.001)
            events.append("finished")
        racer.join()
    assert events == ["attempt", "finished", "attempt"]


def test_a_family_with_no_entries_races_on_the_problems_that_suit_it():
    shapes = [shape for shape in standard_shapes() if shape.problem.paged and shape.problem.dim == 128]
    shapes = [shape for shape in shapes if shape.problem.spec.features <= built_in("cuda_sm80_decode").features]
    entries = [entry for entry in shipped() if all(each.family != "cuda_sm80_decode" for each in entry.leaders)]
    for shape, chosen in zip(shapes, entrants(shapes, entries, for_arch("sm_90")), strict=True):
        races = any(each.family == "cuda_sm80_decode" for each in chosen)
        assert races == built_in("cuda_sm80_decode").suits(shape.problem), shape


def test_a_short_search_elsewhere_starts_from_what_the_standard_table_serves(card):
    problem = selected()[0]
    tunekit.search(**problem.flags(), trials=30, results=standard_folder())
    tunekit.search(**problem.flags(), trials=1, results="short")
    standard, short = (tunekit.load_table(folder).get(problem, GPU) for folder in (standard_folder(), "short"))
    assert short.config == standard.config
