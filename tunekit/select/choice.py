"""Internal: what serves a problem on a card. Dispatch and the bundle writer ask the same question here."""

import math
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from tunekit.errors import TunekitError
from tunekit.kernels.build.binary import Binary, BuildError
from tunekit.kernels.build.cache import build, cached, compiler_version
from tunekit.kernels.call import ALIGNMENT
from tunekit.kernels.family import Config, Family, Value, Variant
from tunekit.kernels.registry import BUILT_IN, built_in, supporting
from tunekit.kernels.target import INTERPRETER, Target
from tunekit.problem import SDPA_FEATURES, Problem, Spec
from tunekit.select.bundled import BundledBinaries
from tunekit.select.fit import Fit
from tunekit.table import TORCH, Choice, Entry, Table
from tunekit.table.distance import BOUND, point


class Pick(NamedTuple):
    """A variant, or None for PyTorch. Reasons hold no sizes: `stats` counts by them."""

    variant: Variant | None
    reason: str
    entry: Entry | None = None
    choice: Choice | None = None  # the entry's winner or runner-up that this is


def reach(
    causal: bool, left: int | None, right: int | None, align: str, seq: int, kv_seq: int
) -> tuple[bool, int | None, int | None]:
    """Causality and the window's sides, less those that hide no key at these lengths or at shorter ones."""
    behind, ahead = (seq, kv_seq) if align == "top_left" else (kv_seq, seq)
    right = 0 if causal else right
    if left is not None and left >= behind - 1:
        left = None
    if right is not None and right >= ahead - 1:
        right = None
    return (True, left, None) if right == 0 else (False, left, right)


def simplified(problem: Problem) -> Problem:
    p = problem
    causal, left, right = reach(p.causal, p.window_left, p.window_right, p.align, p.seq, p.kv_seq)
    if (causal, left, right) == (p.causal, p.window_left, p.window_right):
        return p
    return replace(p, causal=causal, window_left=left, window_right=right)


def padded_dim(dim: int, element_bytes: int) -> int:
    return dim + -dim % (ALIGNMENT // element_bytes)


def padded(problem: Problem) -> Problem:
    """With the head dims that a kernel is given."""
    return replace(problem, dim=padded_dim(problem.dim, problem.spec.qk_bytes), v_dim=padded_dim(problem.v_dim, 2))


def pytorch_fuses(problem: Problem, mask: str | None, lse: bool) -> bool:
    """Whether SDPA's own arguments express this, so that it runs with no score matrix in memory."""
    spec = problem.spec
    if lse or not spec.features <= SDPA_FEATURES or mask == "additive_fp32":
        return False
    return not spec.causal or (mask is None and (problem.align == "top_left" or problem.seq == problem.kv_seq))


class Chooser:
    """One table, with what has been learnt about its configs: nothing that failed is tried or reported twice."""

    def __init__(self, table: Table, *, compile: bool = True, families: Iterable[Family] = ()) -> None:
        self.table, self.compile = table, compile
        self._bundled = BundledBinaries(table.sources)
        self._families = {family.name: family for family in families}
        self._binaries: dict[Variant, Binary | None] = {}
        # By a choice's identity, which lasts as long as the table does.
        self._verdicts: dict[tuple[int, Spec, Target], Variant | None] = {}
        self._fits: dict[int, Fit] = {}
        self._stale: dict[tuple[int, Variant], bool] = {}
        self._broken: set[Variant] = set()
        self._warned: set[str] = set()

    def choose(self, problem: Problem, mask: str | None, lse: bool, target: Target) -> tuple[Pick, Binary | None]:
        """The first of `picks` that can run, with its binary. `mask` is as in `Spec`."""
        for pick in self.picks(problem, mask, lse, target):
            variant = pick.variant
            if variant is None or target == INTERPRETER:
                return pick, None
            if binary := self.binary(variant):
                return pick, binary
            if variant in self._broken:
                continue
            self.warn(f"PyTorch serves the calls of {variant}: its binary is missing or outdated, and compile=False")
            return Pick(None, "the binary is missing or outdated, and compile=False"), None
        return Pick(None, "no kernel serves this problem on this GPU"), None

    def picks(self, problem: Problem, mask: str | None, lse: bool, target: Target) -> Iterator[Pick]:
        """In order of preference, up to PyTorch where it has a fused kernel."""
        plain = simplified(problem)
        fused = pytorch_fuses(plain, mask, lse)
        reason = "the table has no entry near this problem"
        for posed in (plain,) if plain is problem else (plain, problem):
            spec = _with_mask(posed.spec, mask)
            for entry in self.table.candidates(posed, target.gpu, target.arch, target.sms):
                if entry.match == "near" and (pick := self._better_fit(entry, posed, spec, target)):
                    yield pick
                for choice in entry.leaders:
                    beaten = choice is not entry and choice.time_us > (entry.sdpa_us or math.inf)
                    if fused and beaten and entry.problem.spec != posed.spec:
                        break  # its better configs are for other head dims, and a further entry's may fit
                    if fused and (choice.family == TORCH or beaten):
                        rivals = "the configs that work here" if beaten else "every config"
                        yield Pick(None, f"SDPA beat {rivals} in the table's entry", entry)
                        return
                    if variant := self._usable(entry, choice, spec, target):
                        place = "the winner" if choice is entry else "a runner-up"
                        yield Pick(variant, f"{place} of the table's {entry.match} entry", entry, choice)
                reason = "no config of the table's entries works here"
        if fused:
            yield Pick(None, reason)
            return
        spec = _with_mask(plain.spec, mask)
        for name, config in self._defaults(plain, spec, target):
            if isinstance(default := self._variant(name, spec, config, target), Variant):
                yield Pick(default, f"the family's default: {reason}, and PyTorch has no fused kernel for it")

    def binary(self, variant: Variant) -> Binary | None:
        """None if it is not to be had without compiling, or does not build and has been given up."""
        if variant not in self._binaries:
            try:
                self._binaries[variant] = self._bundled.binary(variant) or (build if self.compile else cached)(variant)
            except (BuildError, ImportError) as error:
                self.give_up(variant, error)
        return self._binaries.get(variant)

    def is_stale(self, pick: Pick, binary: Binary | None) -> bool:
        """Whether the config was measured on other templates, or with another compiler, than it now runs with."""
        variant, _, entry, choice = pick
        if variant is None or entry is None or choice is None:
            return False
        if (key := (id(choice), variant)) not in self._stale:
            measured = self._variant(choice.family, entry.problem.spec, choice.config, variant.target)
            source_hash = measured.source_hash if isinstance(measured, Variant) else ""
            compiler = binary.compiler if binary else compiler_version(variant.family.language)
            self._stale[key] = choice.source_hash not in (None, source_hash) or choice.compiler not in (None, compiler)
        return self._stale[key]

    def give_up(self, variant: Variant, error: Exception) -> None:
        self._broken.add(variant)
        self.warn(f"{variant} cannot be used: {str(error).partition(chr(10))[0]}")

    def warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(f"tunekit: {message}", stacklevel=2)

    def stand_ins(self, pick: Pick) -> list[Variant]:
        """What other sizes near the pick's entry can be given."""
        if pick.entry is None or pick.variant is None:
            return []
        entry, spec, target = pick.entry, pick.variant.spec, pick.variant.target
        return [variant for each in self._fit(entry).choices if (variant := self._usable(entry, each, spec, target))]

    def _better_fit(self, entry: Entry, problem: Problem, spec: Spec, target: Target) -> Pick | None:
        best = self._fit(entry).best(problem, target.sms)
        variant = None if best is entry else self._usable(entry, best, spec, target)
        if variant is None or not (self.compile or self.binary(variant)):
            return None
        return Pick(variant, "the runner-up of the table's near entry whose tiles suit these sizes best", entry, best)

    def _fit(self, entry: Entry) -> Fit:
        return self._fits.get(id(entry)) or self._fits.setdefault(id(entry), Fit(entry))

    def _usable(self, entry: Entry, choice: Choice, spec: Spec, target: Target) -> Variant | None:
        if (key := (id(choice), spec, target)) not in self._verdicts:
            self._verdicts[key] = self._accepted(entry, choice, spec, target)
        return None if (variant := self._verdicts[key]) in self._broken else variant

    def _accepted(self, entry: Entry, choice: Choice, spec: Spec, target: Target) -> Variant | None:
        if choice.family == TORCH:
            return None
        variant = self._variant(choice.family, spec, choice.config, target)
        if isinstance(variant, Variant):
            return variant
        # A config that only another head dim rules out is no fault of the table.
        if choice is entry:
            fault = self._variant(choice.family, entry.problem.spec, choice.config, target)
            if isinstance(fault, str):
                self.warn(f"skipping a {choice.family} entry of the table: {fault}")
        return None

    def _defaults(self, problem: Problem, spec: Spec, target: Target) -> Iterator[tuple[str, Config]]:
        """A bundle's first, since they need no compiler; far ones only where nothing else is to be had."""
        bundled = [d for d in self._bundled.defaults if d.arch == target.arch and d.problem.spec == spec]
        distances = [math.dist(point(problem, target.sms), point(d.problem, target.sms)) for d in bundled]
        for distance, default in sorted(zip(distances, bundled, strict=True), key=lambda pair: pair[0]):
            if distance <= BOUND or not self.compile:
                yield default.family, default.config
        for family in _supporting(spec, target):
            yield family.name, family.default(problem, target)

    def _variant(self, name: str, spec: Spec, config: Config, target: Target) -> Variant | str | None:
        """The variant, or why the rules refuse it; None if it has been given up."""
        family = self._families.get(name) or (built_in(name) if name in BUILT_IN else None)
        if family is None:
            return "this tunekit has no such family"
        variant = _checked_variant(family, spec, tuple(config.items()), target)
        return None if variant in self._broken else variant


def _with_mask(spec: Spec, mask: str | None) -> Spec:
    return spec if spec.mask == mask else spec._replace(mask=mask)


_supporting = lru_cache(maxsize=1024)(supporting)


@lru_cache(maxsize=4096)
def _checked_variant(family: Family, spec: Spec, knobs: tuple[tuple[str, Value], ...], target: Target) -> Variant | str:
    try:
        config = family.complete(dict(knobs))
    except TunekitError as error:
        return str(error)
    return family.why_not(spec, config, target) or Variant(family, spec, config, target)
