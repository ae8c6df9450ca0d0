"""Which of a near entry's configs suits the sizes of a call.

Sizes that are close can still divide differently: 257 rows waste most of a second tile of 256, and 140 tiles most of
a second wave on 132 SMs. An entry keeps the best config of each kind of tile, all timed in one final. Each time is
scaled by how much longer that tile is estimated to take on the call than on the entry's problem.
"""

from collections.abc import Iterable
from typing import Protocol, TypeVar

from tunekit.kernels.cuda.sm90.forward.estimate import Load, Tiling, estimate_us, least_us
from tunekit.kernels.family import Config
from tunekit.problem import Problem
from tunekit.table import Choice, Entry

_FAMILY = "cuda_sm90"  # the others have no persistent grid, so their waves are not known
_KIND = ("block_m", "block_n", "blocks_per_sm", "v_splits")
_MARGIN = 1.01  # by which the winner must seem slower to give way


class _Configured(Protocol):
    @property
    def family(self) -> str: ...
    @property
    def config(self) -> Config: ...


_Ranked = TypeVar("_Ranked", bound=_Configured)


def best_of_each_kind(ranked: Iterable[_Ranked]) -> list[_Ranked]:
    """The first of each kind of tile, in order. Any other family is one kind.

    These join a final, get the full check, stay in the entry, and can serve a near call.
    """
    best: dict[tuple[object, ...], _Ranked] = {}
    for each in ranked:
        tile = (*map(each.config.get, _KIND), bool(each.config.get("split_keys"))) if each.family == _FAMILY else ()
        best.setdefault((each.family, *tile), each)
    return list(best.values())


class Fit:
    """`choices` are those of an entry's leaders that can come first, the winner among them."""

    def __init__(self, entry: Entry) -> None:
        self.choices: list[Choice] = [entry]
        self._scaled: list[tuple[float, Tiling, Choice]] = []  # by the measured time over the estimated one
        if entry.family != _FAMILY or entry.problem.ragged or entry.problem.spec.window:
            return
        load = Load.of(entry.problem, entry.sms)
        for choice in best_of_each_kind(filter(_tiling, entry.leaders)):
            if tiling := _tiling(choice):
                time_us = choice.time_us * (1 if choice is entry else _MARGIN)
                self._scaled.append((time_us / estimate_us(load, tiling), tiling, choice))
        self.choices += [choice for _, _, choice in self._scaled if choice is not entry]

    def best(self, problem: Problem, sms: int) -> Choice:
        best, least = self.choices[0], float("inf")
        is_dense = not problem.window and (not problem.ragged or problem.paged)  # as the estimate assumes
        if len(self.choices) > 1 and is_dense:
            load = Load.of(problem, sms)
            for scale, tiling, choice in self._scaled:
                if scale * least_us(load, tiling) < least and (time_us := scale * estimate_us(load, tiling)) < least:
                    best, least = choice, time_us
        return best


def _tiling(choice: Choice) -> Tiling | None:
    """None also for a stored config that makes no sense, which the family's rules will name."""
    values = [value for name in Tiling._fields if isinstance(value := choice.config.get(name), int)]
    if choice.family != _FAMILY or len(values) < len(Tiling._fields) or not 0 <= min(values) <= max(values) < 2**16:
        return None
    tiling = Tiling._make(values)
    return tiling if all(getattr(tiling, name) for name in _KIND) else None
