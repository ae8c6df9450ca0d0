"""Internal: what a search is asked to try, whatever the problem. Plain data, so that it can travel to a cluster."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tunekit.errors import TunekitError, unknown
from tunekit.kernels.family import Value
from tunekit.kernels.registry import BUILT_IN
from tunekit.kernels.target import Target
from tunekit.kernels.user_family import resolve_family
from tunekit.problem import Problem
from tunekit.tuning.search.candidates import Candidates
from tunekit.tuning.search.space import Space, SpaceFile, load_space, pinned

if TYPE_CHECKING:
    from optuna.samplers import BaseSampler


@dataclass(frozen=True)
class SearchSettings:
    sources: Mapping[str, str]  # by family name: that name, or the path of a user's family
    values: Mapping[str, Mapping[str, tuple[Value, ...]]]  # by family name: its space
    trials: int | None = None  # for each problem, those of earlier runs included. None: by the kind of problem
    exhaustive: bool = False
    seed: int = 0
    narrowed: bool = False  # the user chose values, so a default config outside them may not win
    sampler: "str | BaseSampler" = "gp"

    @classmethod
    def of(
        cls,
        families: Sequence[str | Path] = (),
        spaces: Sequence[str | Path] = (),
        pins: Mapping[str, Sequence[object]] | None = None,
        trials: int | None = None,
        exhaustive: bool = False,
        seed: int = 0,
        sampler: "str | BaseSampler | None" = None,
    ) -> "SearchSettings":
        """The families are those named, else those of the space files, else the built-in ones."""
        if trials is not None and (not isinstance(trials, int) or trials < 1):
            raise TunekitError(f"trials must be a whole number from 1, not {trials!r}")
        if trials is not None and exhaustive:
            raise TunekitError("an exhaustive search takes no number of trials")
        if sampler is not None:
            from tunekit.tuning.search.study import checked_sampler  # Optuna takes a while to import

            if exhaustive:
                raise TunekitError("an exhaustive search takes no sampler")
            sampler = checked_sampler(sampler)
        files: dict[str, SpaceFile] = {}
        for file in (SpaceFile(Path(path).expanduser()) for path in spaces):
            if (other := files.setdefault(file.family_name, file)) is not file:
                raise TunekitError(f"{other.path} and {file.path} are both spaces of {file.family_name}")
        sources = family_sources(families) or {name: name for name in BUILT_IN if name in files or not files}
        known = dict.fromkeys([*BUILT_IN, *sources])
        for name, file in files.items():
            if name not in sources:
                cause = f"--family leaves out {name}" if name in BUILT_IN else unknown("family", name, known)
                raise TunekitError(f"{file.path}: {cause}")

        chosen = map(resolve_family, sources.values())
        loaded = [files[each.name].space(each) if each.name in files else load_space(each) for each in chosen]
        values = {space.family.name: space.values for space in pinned(loaded, pins or {})}
        return cls(sources, values, trials, exhaustive, seed, bool(spaces or pins), sampler or "gp")

    def candidates(self, problem: Problem, target: Target) -> dict[str, Candidates]:
        """Each family's configs, under the family's source."""
        return {
            self.sources[name]: Candidates(Space(resolve_family(self.sources[name]), values), problem, target)
            for name, values in self.values.items()
        }


def family_sources(families: Sequence[str | Path]) -> dict[str, str]:
    """`--family` arguments, by the name of the family that each one stands for."""
    sources: dict[str, str] = {}
    for given in families:
        for word in [str(given)] if Path(given).exists() else str(given).split(","):
            family = resolve_family(word := word.strip())
            source = word if word in BUILT_IN else str(Path(word).expanduser().resolve())
            if resolve_family(sources.setdefault(family.name, source)) is not family:
                raise TunekitError(f"{sources[family.name]} and {source} both hold a family named {family.name}")
    return sources
