"""What serves a problem on a card. Dispatch and the bundle writer ask the same question here."""

import os
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace
from operator import attrgetter

from tunekit.bounded import Bounded
from tunekit.kernels.build import background
from tunekit.kernels.build.binary import Binary, BuildError
from tunekit.kernels.build.cache import build, cache_path, cached
from tunekit.kernels.build.compilers import compiler_version
from tunekit.kernels.family import Family, Variant
from tunekit.kernels.registry import invariant_family
from tunekit.kernels.target import INTERPRETER, Target
from tunekit.problem import FIELDS, Problem
from tunekit.select.ahead import kind_of, likely_problems
from tunekit.select.bundled import BundledBinaries
from tunekit.select.forms import reach, sharing_pays, simplified
from tunekit.select.prediction import Pick
from tunekit.select.ranking import Lengths, Ranking
from tunekit.select.untuned import sdpa_serves
from tunekit.select.variants import MAX_CONFIGS
from tunekit.table import SHIPPED_NAME, Table
from tunekit.table.distance import TILE
from tunekit.terminal import printable

MAX_ANSWERS = 4096  # problems whose choice is remembered
MAX_BINARIES = 1024  # kept in memory; also the bound on warnings given, and on kinds of call built ahead
_MOST_FLAWED = 3  # borrowed configs that are compiled in search of one that does not spill
_LEAST_STEP, _FINE_STEP = 16, 32
_ALIGNED_KEYS = 8  # 16 bytes of a bias
_LIKELY_KEYS = 4096  # of a request whose page table has room for more

_all_but_lengths = attrgetter(*(name for name in FIELDS if name not in ("seq", "kv_seq")))
_sizes = attrgetter("batch", "seq", "kv_seq")
Answer = tuple[Pick, Binary | None]


class Chooser:
    """One table, with what has been learnt about its configs: nothing that failed is tried or reported twice.

    With `ahead`, the first call of a kind that has to compile starts building what such calls choose at other sizes.
    """

    def __init__(
        self, table: Table, *, compile: bool = True, families: Iterable[Family] = (), ahead: bool = False
    ) -> None:
        self.table, self.compile = table, compile
        self._ahead = ahead and compile and background.cores() > 0
        self._bundled = BundledBinaries(table.sources)
        at_hand = None if compile else lambda variant: self.binary(variant) is not None
        self._ranking = Ranking(table, families, self._bundled.defaults, self.warn, at_hand)
        self.stand_ins = self._ranking.stand_ins
        self._tuned_sizes = {_sizes(entry.problem) for entry in table if not _has_room(entry.problem)}
        self._answers: Bounded[tuple[object, ...], Answer] = Bounded(MAX_ANSWERS)
        self._binaries: Bounded[Variant, Binary | None] = Bounded(MAX_BINARIES)
        self._broken: Bounded[str, None] = Bounded(MAX_CONFIGS)  # by source hash
        self._seen: Bounded[object, None] = Bounded(MAX_BINARIES)  # warnings, cards and kinds of call
        self._outdated = [] if compile else self._bundled.outdated()
        for folder in self._outdated:
            self.warn(
                f"the binaries of the bundle {folder} do not fit this release, so with compile=False PyTorch serves "
                f"their calls. Export it again: tunekit export --table {folder} --format bundle --out NEW_FOLDER"
            )

    def choose(self, problem: Problem, lse: bool, target: Target) -> Answer:
        """The first of `picks` that can run, with its binary. `lse` rules SDPA out."""
        p = problem
        key = (_all_but_lengths(p), self.class_of_lengths(p, p.seq, p.kv_seq), lse, target)
        if answer := self._answers.get(key):
            return answer
        if target != INTERPRETER and self._is_first(target):
            self._suggest_tuning(target)

        def before_compiling(variant: Variant) -> None:
            if self._ahead and self._is_first((kind_of(p), lse, target)):
                likely = self.likely_variants(p, lse, target)
                background.build_in_background(each for each in likely if each.source_hash != variant.source_hash)

        return self._answers.keep(key, self._first_that_runs(self.picks(p, lse, target), before_compiling))

    def class_of_lengths(self, problem: Problem, seq: int, kv_seq: int) -> Hashable:
        """Equal for those lengths at which a problem gets the same answer."""
        hidden = reach(problem.causal, problem.window_left, problem.window_right, problem.align, seq, kv_seq)
        is_tuned = (problem.batch, seq, kv_seq) in self._tuned_sizes
        return self._lengths(problem, seq, kv_seq), is_tuned, seq == kv_seq, hidden

    def picks(self, problem: Problem, lse: bool, target: Target) -> Iterator[Pick]:
        """In order of preference, up to PyTorch where it has a fused kernel."""
        if problem.shared_prefix:  # it changes no result, so what serves the call without it comes next
            if sharing_pays(problem) or self._has_own_entry(problem, target):
                shared = self._ranked(problem, lse, target)
                yield from (pick for pick in shared if pick.variant and (self.compile or self.binary(pick.variant)))
            problem = replace(problem, shared_prefix=None)
        yield from self._ranked(problem, lse, target)

    def _has_own_entry(self, problem: Problem, target: Target) -> bool:
        entries = (self.table.exact(form, target.gpu) for form in (simplified(problem), problem))
        return any(entry and entry.source != SHIPPED_NAME for entry in entries)

    def _ranked(self, problem: Problem, lse: bool, target: Target) -> Iterator[Pick]:
        plain = simplified(problem)
        forms = [plain] if plain is problem else [plain, problem]
        fused = sdpa_serves(plain, target, lse)
        picks = self._ranking.picks(forms, fused, target, self._lengths(problem, problem.seq, problem.kv_seq))
        if problem.batch_invariant:
            family = invariant_family(problem.spec, target)
            picks = (pick for pick in picks if pick.variant and pick.variant.family is family)
        for pick in picks:
            if not (self._broken and pick.variant and pick.variant.source_hash in self._broken):
                yield pick

    def likely_variants(self, problem: Problem, lse: bool, target: Target) -> list[Variant]:
        """What this call's model will ask for at other sizes and no bundle holds, the most often chosen first."""
        picks = (next(self.picks(each, lse, target), None) for each in likely_problems(problem))
        variants = [pick.variant for pick in picks if pick and pick.variant]
        counts = Counter(variant.source_hash for variant in variants)
        by_hash = {variant.source_hash: variant for variant in variants}
        return [by_hash[name] for name, _ in counts.most_common() if not self._bundled.holds(by_hash[name])]

    def binary(self, variant: Variant) -> Binary | None:
        """None if it is not to be had without compiling, or does not build and has been given up."""
        try:
            return self._binaries[variant]
        except KeyError:
            pass
        try:
            binary = self._bundled.binary(variant) or (build if self.compile else cached)(variant)
        except (BuildError, ImportError) as error:
            self.give_up(variant, error)
            return None
        return self._binaries.keep(variant, binary)

    def is_stale(self, pick: Pick, binary: Binary | None) -> bool:
        """Whether the config was measured on other templates, or with another compiler, than it now runs with."""
        variant, entry, choice = pick.variant, pick.entry, pick.choice
        if variant is None or entry is None or choice is None:
            return False
        measured = self._ranking.variants.as_stored(choice, entry.problem.spec, variant.target)
        source_hash = measured.source_hash if isinstance(measured, Variant) else ""
        compiler = binary.compiler if binary else compiler_version(variant.family.language)
        return choice.source_hash not in (None, source_hash) or choice.compiler not in (None, compiler)

    def give_up(self, variant: Variant, error: Exception) -> None:
        self._broken.keep(variant.source_hash, None)
        self._answers.clear()
        self.warn(f"{variant} cannot be used: {str(error).partition(chr(10))[0]}")

    def warn(self, message: str) -> None:
        if self._is_first(message):
            warnings.warn(f"tunekit: {printable(message)}", stacklevel=2)

    def _lengths(self, problem: Problem, seq: int, kv_seq: int) -> Lengths:
        """Those that the choice is made for.

        Every decode step has a new length. Close ones share a choice, so nearly all steps find theirs made. Queries
        keep their number of tiles. Sizes that the table holds are never rounded.
        """
        if (problem.batch, seq, kv_seq) in self._tuned_sizes:
            return seq, kv_seq
        if problem.paged:
            kv_seq = min(kv_seq, max(seq, _LIKELY_KEYS))
        if seq <= TILE:
            return seq, kv_seq if kv_seq == seq else _rounded(kv_seq, kv_seq)
        is_unaligned = problem.mask and kv_seq % _ALIGNED_KEYS  # such a bias loads more slowly, so it stays unaligned
        off_step = 1 if is_unaligned and kv_seq > _LEAST_STEP else 0  # fewer keys are not rounded
        return _rounded(seq, _FINE_STEP) - off_step, _rounded(kv_seq, _FINE_STEP) - off_step

    def _first_that_runs(self, picks: Iterator[Pick], before_compiling: Callable[[Variant], None]) -> Answer:
        flawed: list[Answer] = []
        for pick in picks:
            variant = pick.variant
            if variant is None or variant.target == INTERPRETER:
                return pick, None
            if not (variant in self._binaries or self._bundled.holds(variant) or os.path.exists(cache_path(variant))):
                before_compiling(variant)
            binary = self.binary(variant)
            if binary and not (binary.flaw and pick.borrowed):
                return pick, binary
            if binary:  # the call's features left this config too few registers
                flawed.append((pick, binary))
                if len(flawed) == _MOST_FLAWED:
                    break
            elif not flawed and variant.source_hash not in self._broken:
                if not self._outdated:
                    self.warn(f"PyTorch serves the calls of {variant}: no bundle holds its binary, and compile=False")
                return Pick(None, "the binary is missing or outdated, and compile=False"), None
        return flawed[0] if flawed else (Pick(None, "no kernel serves this problem on this GPU"), None)

    def _suggest_tuning(self, target: Target) -> None:
        """Not to one who has put the shipped table or the compilers aside, nor for a card too old for any family."""
        shipped = any(entry.source == SHIPPED_NAME for entry in self.table)
        if shipped and self.compile and target.capability >= 80 and not self.table.serving(target.gpu, target.arch):
            self.warn(
                f"the table has no entries for {target.gpu}, so PyTorch serves the plain calls. "
                "To tune this card: tunekit search --shapes standard"
            )

    def _is_first(self, event: object) -> bool:
        if event in self._seen:
            return False
        self._seen.keep(event, None)
        return True


def _has_room(problem: Problem) -> bool:
    """Whether its page table is wider than its requests, so that `kv_seq` is no length that was timed."""
    return problem.paged and problem.kv_seq > max(group.keys for group in problem.groups)


def _rounded(length: int, widest_step: int) -> int:
    """Up to a multiple of a step, which is 16 or up to a sixteenth of the length."""
    if length <= _LEAST_STEP:
        return length
    step = min(max(_LEAST_STEP, 1 << (length.bit_length() - 5)), widest_step)
    return length + -length % step
