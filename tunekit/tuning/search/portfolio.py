"""Which configs race on the standard problems. A binary takes seconds to compile, and milliseconds to time.

So all problems of a spec race one small portfolio: the configs that between them came closest to winning the earlier
entries of that spec and of similar ones.
"""

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from tunekit.errors import TunekitError
from tunekit.kernels.family import Config, Family, Variant
from tunekit.kernels.registry import built_in, fastest_suited, supporting
from tunekit.kernels.target import Target
from tunekit.problem import Problem, Spec
from tunekit.shapes import Shape
from tunekit.table import Choice, Entry
from tunekit.tuning.search.candidates import Grid
from tunekit.tuning.search.favourites import FAVOURITES, Favourite
from tunekit.tuning.search.space import load_space
from tunekit.tuning.search.standard import BENCHMARK
from tunekit.tuning.workers.outcomes import Candidate

_OWN_LEADERS = 2  # of a benchmark row's entry, which race beside the portfolio
_LEAST_SIZE = 3
_LEAST_GAIN = 0.005  # of all the evidence together. A config that would save less makes room for an untried one
_MOST_ENTRIES = 100  # that a spec learns from
_FEW_ROWS = 64  # a tile of so many rows also serves decodes
# What a config is taken to lose where it did not race: against a raced one with its tile, and otherwise.
_SAME_TILE_LOSS, _UNKNOWN_LOSS = 0.04, 0.35
_DEFAULT_LOSS, _DEFAULT_WEIGHT = 0.15, 0.2  # a family's default counts as a weak entry, until the spec is timed
_OTHER_FEATURE_WEIGHT = 0.1
_LONG_US, _LONG_WEIGHT = 30, 5  # long prefills take most of a model's time, so their few percent count for more

_space_of = cache(load_space)


class _Evidence(NamedTuple):
    """By what share of the best time each config lost on one problem."""

    weight: float
    losses: dict[Candidate, float]


def entrants(shapes: Sequence[Shape], entries: Sequence[Entry], target: Target) -> Iterator[list[Candidate]]:
    """For each shape in turn. A benchmark row also gets the leaders of its own entry, the first that there is."""
    drawn: defaultdict[Spec, list[Problem]] = defaultdict(list)
    for shape in shapes:
        if shape.extra.get("kind") != BENCHMARK:
            drawn[shape.problem.spec].append(shape.problem)
    own = {entry.problem: entry for entry in reversed(entries)}
    portfolios: dict[Spec, list[Candidate]] = {}
    for shape in shapes:
        problem, spec = shape.problem, shape.problem.spec
        leaders = _leaders(own[problem], target) if problem in own and shape.extra.get("kind") == BENCHMARK else []
        if spec in drawn and spec not in portfolios:
            portfolios[spec] = _portfolio(drawn[spec], entries, target, _size(len(drawn[spec])))
        chosen = [*leaders, *portfolios.get(spec, ())]
        if leaders and spec not in portfolios:
            chosen += _newcomers([problem], entries, target)
        suited = [each for each in dict.fromkeys(chosen) if built_in(each.family).suits(problem)]
        yield suited or _portfolio([problem], entries, target, _LEAST_SIZE)


def _size(problems: int) -> int:
    """Of a portfolio: 4 configs for 6 problems, and 9 for 36."""
    return max(1 + round(1.3 * math.sqrt(problems)), _LEAST_SIZE)


def _leaders(entry: Entry, target: Target) -> list[Candidate]:
    """As they were measured, and as they would serve other sizes, which needs no further binary."""
    leaders = []
    for family, choice, config in _stored(entry, supporting(entry.problem.spec, target)):
        if not family.why_not(entry.problem.spec, config, target):
            leaders.append((Candidate(choice.family, config), Candidate(choice.family, family.at_other_sizes(config))))
    return [each for forms in leaders[:_OWN_LEADERS] for each in forms]


def _portfolio(problems: Sequence[Problem], entries: Sequence[Entry], target: Target, size: int) -> list[Candidate]:
    spec = problems[0].spec
    families = supporting(spec, target)
    evidence = list(_from_entries(spec, entries, families, target))
    is_timed = any(entry.arch == target.arch and _likeness(spec, entry.problem.spec) == 1 for entry in entries)
    for problem in () if is_timed else problems:
        if first := fastest_suited(problem, target):
            evidence.append(_Evidence(_DEFAULT_WEIGHT, {_default(first, problem, target): _DEFAULT_LOSS}))
    newcomers = _newcomers(problems, entries, target)
    known = [*_cover(evidence, [], 2 * size), *newcomers]
    favourites = (_like(each, known, spec, target) for each in FAVOURITES if any(map(each.suits, problems)))
    given = list(dict.fromkeys([*newcomers, *filter(None, favourites)]))
    size = max(size + len(given) // 2, len(given) + 1)
    chosen = _cover(evidence, given, size)
    if len(chosen) < size:
        by_turns = itertools.zip_longest(*(_neighbours(each, spec, target) for each in chosen))
        chosen = list(dict.fromkeys([*chosen, *filter(None, itertools.chain(*by_turns))]))
    return chosen[:size]


def _default(family: Family, problem: Problem, target: Target) -> Candidate:
    config = _for_decodes(family.complete(family.default(problem, target)), problem, problem.spec)
    return Candidate(family.name, family.at_other_sizes(config))


def _newcomers(problems: Sequence[Problem], entries: Sequence[Entry], target: Target) -> list[Candidate]:
    """A default of each family that this architecture has not timed on such a cache. Not Triton's, beside others."""
    alike = (entry for entry in entries if entry.arch == target.arch and entry.problem.paged == problems[0].paged)
    timed = {choice.family for entry in alike for choice in entry.leaders}
    newcomers = []
    for family in supporting(problems[0].spec, target):
        suited = next(filter(family.suits, problems), None)
        if suited and family.name not in timed and not (timed and family.language == "triton"):
            newcomers.append(_default(family, suited, target))
    return newcomers


def _like(favourite: Favourite, known: Sequence[Candidate], spec: Spec, target: Target) -> Candidate | None:
    """A working config with its knobs. It takes the others from the known one that is most like it."""
    knobs = favourite.knobs
    for each in sorted(known, key=lambda each: len(knobs.items() - each.config.items())):
        if knobs.keys() <= each.config.keys():
            changed = _adapted(Candidate(each.family, {**each.config, **knobs}), spec, target)
            if changed and knobs.items() <= changed.config.items():
                return changed
    return None


def _cover(evidence: Sequence[_Evidence], given: Sequence[Candidate], size: int) -> list[Candidate]:
    """Greedily: each config after the given ones is the one that most lowers the weighted loss of the best so far."""
    raced_somewhere = (candidate for each in evidence for candidate in each.losses)
    tiles = {candidate: _tile(candidate) for candidate in (*given, *raced_somewhere)}
    losses: dict[Candidate, list[float]] = {candidate: [] for candidate in tiles}
    for _, raced in evidence:
        of_tile = {tiles[each]: raced[each] + _SAME_TILE_LOSS for each in sorted(raced, key=lambda each: -raced[each])}
        for candidate, tile in tiles.items():
            losses[candidate].append(raced.get(candidate, of_tile.get(tile, _UNKNOWN_LOSS)))
    least = [_UNKNOWN_LOSS] * len(evidence)

    def gain(candidate: Candidate) -> float:
        columns = zip(evidence, least, losses[candidate], strict=True)
        return sum(each.weight * (so_far - loss) for each, so_far, loss in columns if loss < so_far)

    chosen: list[Candidate] = []
    while losses and len(chosen) < size:
        best = given[len(chosen)] if len(chosen) < len(given) else max(losses, key=gain)
        if chosen and best not in given and gain(best) < _LEAST_GAIN:
            break
        chosen.append(best)
        least = list(map(min, least, losses.pop(best)))
    return chosen


def _tile(candidate: Candidate) -> tuple[object, ...]:
    family, config = built_in(candidate.family), candidate.config
    return family.name, family.kind_of_tile(config), config.get("pack_heads")


def _from_entries(spec: Spec, entries: Iterable[Entry], families: list[Family], target: Target) -> Iterator[_Evidence]:
    weighed = [(weight, entry) for entry in entries if (weight := _likeness(spec, entry.problem.spec))]
    for weight, entry in sorted(weighed, key=lambda pair: -pair[0])[:_MOST_ENTRIES]:
        times: dict[Candidate, float] = {}
        for family, choice, config in _stored(entry, families):
            if candidate := _adapted(Candidate(family.name, _for_decodes(config, entry.problem, spec)), spec, target):
                times.setdefault(candidate, choice.time_us)
        if times:
            best_us = min(times.values())
            is_long = entry.problem.seq > _FEW_ROWS and best_us > _LONG_US
            losses = {candidate: time_us / best_us - 1 for candidate, time_us in times.items()}
            yield _Evidence(weight * (_LONG_WEIGHT if is_long else 1), losses)


@cache
def _likeness(ours: Spec, theirs: Spec) -> float:
    """From 1 for the same spec in either dtype, to 0 for one that tells nothing."""
    doublings = max(abs(math.log2(ours.dim / theirs.dim)), abs(math.log2(ours.v_dim / theirs.v_dim)))
    other_features = ours.features ^ theirs.features
    if doublings > 1 or other_features & {"backward", "causal", "paged"} or not theirs.features <= ours.features:
        return 0.0
    other_mask = bool(theirs.mask) and theirs.mask != ours.mask
    return _OTHER_FEATURE_WEIGHT ** (len(other_features) + other_mask) / (1 + 8 * doublings) ** 2


def _stored(entry: Entry, families: Iterable[Family]) -> Iterator[tuple[Family, Choice, Config]]:
    """The entry's leaders of these families, less any with a value that its family no longer has."""
    by_name = {family.name: family for family in families}
    for choice in entry.leaders:
        if family := by_name.get(choice.family):
            with contextlib.suppress(TunekitError):
                yield family, choice, family.complete(choice.config)


def _for_decodes(config: Config, measured_on: Problem, spec: Spec) -> Config:
    """A small tile is made to suit any decode: it packs groups even if it met none, and can split its keys."""
    if not {"pack_heads", "split_keys"} <= config.keys() or config["block_m"] != _FEW_ROWS:
        return config
    met_no_groups = measured_on.heads == measured_on.kv_heads
    packs = config["pack_heads"] or (met_no_groups and not spec.additive)
    return {**config, "pack_heads": packs, "split_keys": config["split_keys"] or 1}


def _adapted(candidate: Candidate, spec: Spec, target: Target) -> Candidate | None:
    family = built_in(candidate.family)
    for config in family.borrowed(spec, family.at_other_sizes(candidate.config), target):
        if not family.why_not(spec, config, target):
            return Candidate(family.name, dict(config))
    return None


def _neighbours(candidate: Candidate, spec: Spec, target: Target) -> Iterator[Candidate]:
    """The working configs of the family's space that differ in one compiled knob, small steps first."""
    family = built_in(candidate.family)
    grid = Grid(_space_of(family).values, lambda config: family.why_not(spec, config, target))
    compiled = Variant(family, spec, candidate.config, target).constants
    for point in filter(grid.allows, grid.neighbours(grid.rounded(candidate.config))):
        config = family.at_other_sizes(grid.config(point))
        if Variant(family, spec, config, target).constants != compiled:
            yield Candidate(family.name, dict(config))
