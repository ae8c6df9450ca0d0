"""Optuna's samplers in a search on a simulated card, and the study that is rebuilt from its log."""

import optuna
import pytest

import tunekit
from tests.support.results import run
from tests.support.search import GPU, SIX, SIX_FLAGS, SimulatedWorker, simulate, smooth_time
from tunekit.kernels.registry import built_in
from tunekit.tuning.search.candidates import Grid
from tunekit.tuning.search.study import ConfigStudy

pytestmark = pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")


@pytest.fixture
def card(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    return simulate(monkeypatch)


class AlwaysTheLast(optuna.samplers.RandomSampler):
    """It repeats one config for ever, and an invalid one."""

    draws = 0

    def sample_independent(self, study, trial, param_name, param_distribution):
        self.draws += 1
        return param_distribution.choices[-1]


@pytest.mark.parametrize(
    "make",
    [lambda: "tpe", lambda: "Random", AlwaysTheLast, lambda: optuna.samplers.NSGAIISampler(population_size=4, seed=0)],
)
def test_with_any_sampler_each_trial_is_valid_and_new(card, make):
    trials = tunekit.search(seq=1024, dim=64, trials=20, sampler=make())
    assert len(trials) == len(set(card.measured)) == 20
    assert not any(
        built_in(each.family).why_not(problem.spec, each.config, card.target) for problem, each in card.measured
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda: "gp",
        lambda: "tpe",
        AlwaysTheLast,
        lambda: optuna.samplers.BruteForceSampler(seed=0),
        lambda: optuna.samplers.GridSampler({"block_m": [64, 128], "block_n": [32, 64, 128]}, seed=0),
    ],
)
def test_any_sampler_uses_up_a_small_space(card, make):
    tunekit.search(seq=[1024, 2048], dim=64, family="triton", set=SIX, trials=50, sampler=make())
    assert len(card.measured) == len(set(card.measured)) == 12


def test_a_grid_that_lacks_a_knob_is_named(card):
    sampler = optuna.samplers.GridSampler({"block_m": [64, 128]}, seed=0)
    with pytest.raises(tunekit.TunekitError, match="GridSampler cannot choose block_n"):
        tunekit.search(seq=1024, dim=64, family="triton", set=SIX, trials=6, sampler=sampler)


def test_one_sampler_serves_problems_whose_families_differ(card):
    sampler = optuna.samplers.TPESampler(n_startup_trials=2, seed=0)
    assert len(tunekit.search(seq=1024, dim=64, qk_dtype=[None, "e4m3"], trials=12, sampler=sampler)) == 24


def test_the_users_own_sampler_chooses(card):
    sampler = AlwaysTheLast()
    tunekit.search(seq=1024, dim=64, family="triton", set=SIX | {"block_n": [16, 32]}, trials=2, sampler=sampler)
    assert sampler.draws and (128, 32) in [
        (each.config["block_m"], each.config["block_n"]) for _, each in card.measured
    ]


def test_a_seed_repeats_a_search_and_the_samplers_differ(card):
    def tried(sampler, results):
        card.measured.clear()
        tunekit.search(seq=1024, dim=64, trials=20, sampler=sampler, results=results)
        return tuple(card.measured)

    assert tried("tpe", "a") == tried("tpe", "b")
    assert len({tried(sampler, sampler) for sampler in ("gp", "tpe", "random")}) == 3


@pytest.mark.parametrize("sampler", ["gp", "tpe"])
def test_the_study_holds_the_values_that_were_measured(sampler):
    grid = Grid(
        {"rows": (64, 128, 192), "family": ("a", "b"), "on": (False, True)}, lambda c: None if c["on"] else "no"
    )
    study = ConfigStudy({"one": grid}, 0, sampler)
    batch = study.ask(10)
    for each in batch:
        study.tell(each, float(each.config["rows"]))
    assert [trial.params for trial in study.study.trials] == [
        {"family": "one", "rows": each.config["rows"], "knob_family": each.config["family"], "on": True}
        for each in batch
    ]
    assert len(batch) == 6 and study.study.best_params["rows"] == 64


@pytest.mark.parametrize(("flags", "cause"), [("--sampler tep", "tpe"), ("--sampler tpe --exhaustive", "no sampler")])
def test_a_bad_sampler_is_refused(card, capsys, flags, cause):
    status, _, err = run(capsys, "search", *SIX_FLAGS, *flags.split())
    assert status == 2 and cause in err and not card.measured


def test_a_samplers_class_is_no_sampler():
    with pytest.raises(tunekit.TunekitError, match="an Optuna sampler object"):
        tunekit.search(seq=8, dim=8, sampler=optuna.samplers.TPESampler)


def slow_unless_64_keys(problem, candidate):
    return smooth_time(problem, candidate) * (1 if candidate.config["block_n"] == 64 else 4)


def test_optunas_importances_find_the_knob_that_matters(card):
    card.time = slow_unless_64_keys
    values = SIX | {"block_n": [16, 32, 64, 128], "stages": [2, 3], "warps": [4, 8], "separate_loops": [True, False]}
    tunekit.search(seq=1000, dim=64, family="triton", set=values, exhaustive=True)
    assert next(iter(optuna.importance.get_param_importances(tunekit.load_study()))) == "block_n"


def test_a_loaded_study_has_real_values_and_microseconds(card):
    card.time = slow_unless_64_keys
    card.gate_fault = lambda _: "off" if len(card.measured) == 5 else None
    trials = tunekit.search(seq=1024, dim=64, trials=60, sampler="random")
    study = tunekit.load_study("results", seq=1024, dim=64)
    assert len(study.trials) == 60 and study.best_value == trials.time_us.min()
    assert study.best_params["block_n"] == 64
    assert (study.trials[4].state.name, study.trials[4].user_attrs["status"]) == ("FAIL", "wrong")
    assert optuna.importance.get_param_importances(study)["block_n"] > 0
    assert optuna.visualization.matplotlib.plot_optimization_history(study).has_data()
    assert {trial.params["family"] for trial in tunekit.load_study(family="triton").trials} == {"triton"}


def test_flags_pick_one_problem_or_say_what_there_is(card, monkeypatch):
    options = {"dim": 64, "family": "triton", "set": SIX, "trials": 2}
    tunekit.search(seq=[512, 1024], causal=[False, True], **options)
    assert tunekit.load_study(seq=512, dim=64, dtype="float16").study_name == f"--seq 512 --dim 64 on {GPU}"
    assert "--causal" in tunekit.load_study(seq=512, causal=True).study_name
    with pytest.raises(tunekit.TunekitError, match=r"no problem in results matches; it has --seq 512"):
        tunekit.load_study(seq=77)
    with pytest.raises(tunekit.TunekitError, match="did you mean 'seq'"):
        tunekit.load_study(seqq=77)
    simulate(monkeypatch, SimulatedWorker("Other"))
    tunekit.search(seq=512, **options)
    with pytest.raises(tunekit.TunekitError, match="give gpu="):
        tunekit.load_study(seq=512, dim=64)
    assert len(tunekit.load_study(seq=512, dim=64, gpu="other").trials) == 2
