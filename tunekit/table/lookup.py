"""A table in memory, and finding the entries that serve a problem."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar
from uuid import uuid4
from weakref import WeakValueDictionary

from tunekit.bounded import Bounded
from tunekit.errors import TunekitError
from tunekit.problem import Problem
from tunekit.table.distance import BOUND, features
from tunekit.table.entry import SHIPPED_NAME, Entry
from tunekit.table.gpus import INTERPRETER, Card, architecture, local_card, model
from tunekit.table.index import Index
from tunekit.terminal import printable

if TYPE_CHECKING:
    import pandas as pd

_MAX_CARDS = 16  # that a table keeps an index for


class Table:
    """For each GPU and problem, the winning kernel and the evidence. Immutable, and safe to share among threads."""

    by_handle: ClassVar[WeakValueDictionary[str, "Table"]] = WeakValueDictionary()

    def __init__(
        self,
        entries: Iterable[Entry] = (),
        *,
        sources: Iterable[Path] = (),
        same_arch: bool | None = None,
        unknown: Iterable[str] = (),
    ) -> None:
        """Of several entries for one GPU and problem, the first is kept."""
        self._take_a_handle()
        self._exact: dict[tuple[str, Problem], Entry] = {}
        hidden = []
        for entry in entries:
            upper = self._exact.setdefault((model(entry.gpu), entry.problem), entry)
            if entry.source == SHIPPED_NAME and upper.source != SHIPPED_NAME:
                hidden.append(entry)
        self.entries = tuple(self._exact.values())
        self.hidden = tuple(hidden)  # shipped entries under others. They serve where those cannot, as on other models
        self.sources = tuple(sources)  # the files of its layers, top first
        self.same_arch = same_arch
        self.unknown = tuple(dict.fromkeys(unknown))  # entries with a later release's features, as lines of JSON
        self._indexes: Bounded[tuple[str, str | None, bool | None], Index] = Bounded(_MAX_CARDS)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._take_a_handle()

    def _take_a_handle(self) -> None:
        self.handle = f"<table {uuid4()}>"  # what a compiled graph calls it
        self.by_handle[self.handle] = self

    def __len__(self) -> int:
        return len(self.entries)

    def __iter__(self) -> Iterator[Entry]:
        return iter(self.entries)

    def __repr__(self) -> str:
        return f"<Table of {len(self)} entries for {printable(', '.join(self.gpus)) or 'no GPU'}>"

    @property
    def gpus(self) -> list[str]:
        return sorted({entry.gpu for entry in self.entries})

    def to_frame(self) -> "pd.DataFrame":
        """A pandas data frame with one row an entry, in the columns of `tunekit export --format csv`."""
        from tunekit.table.frame import entries_frame

        return entries_frame(self)

    def lookup(self, *, gpu: str | None = None, same_arch: bool | None = None, **flags: Any) -> Entry | None:
        """The nearest entry with the features of the problem that `flags` name, or None if none is near.

        `gpu` defaults to this machine's first. `same_arch` overrides that of `load_table`.
        """
        problem = Problem.of(**flags)
        card = local_card() if gpu is None else Card(gpu)
        return next(self.candidates(problem, *card, same_arch=same_arch), None)

    def get(self, problem: Problem, gpu: str) -> Entry | None:
        """The entry of exactly this problem and GPU model."""
        return self._exact.get((model(gpu), problem))

    def exact(self, problem: Problem, gpu: str) -> Entry | None:
        """As `get`, but an entry for an additive mask of 16 bits is also that of an fp32 one."""
        entry = self.get(problem, gpu)
        if entry is None and problem.mask == "additive_fp32":
            return self.get(replace(problem, mask="additive"), gpu)
        return entry

    def candidates(
        self,
        problem: Problem,
        gpu: str,
        arch: str | None = None,
        sms: int | None = None,
        *,
        same_arch: bool | None = None,
        borrow: bool = False,
    ) -> Iterator[Entry]:
        """Every entry within the bound: the exact one, then group by group. With `borrow`, also of fewer features."""
        if exact := self.exact(problem, gpu):
            yield exact
        for *_, group, nearest in self.index(gpu, arch, same_arch).neighbours([problem], sms):
            if borrow or group.features == features(problem):
                places = [place for distance, place in nearest if distance < BOUND]
                yield from (group.as_near[place] for place in places if group.entries[place] is not exact)

    def index(self, gpu: str, arch: str | None = None, same_arch: bool | None = None) -> Index:
        """Of the entries that may serve a card."""
        key = (gpu, arch, same_arch)
        return self._indexes.get(key) or self._indexes.keep(key, Index(self.serving(*key), model(gpu)))

    def entries_for(self, gpu: str, arch: str) -> list[Entry]:
        """A card's own model's entries, and for other problems those of other models that serve it."""
        own = [entry for entry in self.entries if model(entry.gpu) == model(gpu)]
        return own + [entry for entry in self.serving(gpu, arch) if self.get(entry.problem, gpu) is None]

    def serving(self, gpu: str, arch: str | None = None, same_arch: bool | None = None) -> list[Entry]:
        """The entries that may serve a card: its model's, and those of other models of its architecture."""
        own, entries = model(gpu), (*self.entries, *self.hidden)
        same_arch = self.same_arch if same_arch is None else same_arch
        if same_arch is False or own == INTERPRETER:
            return [entry for entry in entries if model(entry.gpu) == own]
        arch = arch or next((entry.arch for entry in entries if model(entry.gpu) == own), None) or architecture(gpu)
        if arch is None and same_arch:
            raise TunekitError(f"the architecture of {gpu!r} is not known: look it up on that GPU's machine")

        def serves_other_models(entry: Entry) -> bool:
            return model(entry.gpu) != INTERPRETER and bool(same_arch or entry.source == SHIPPED_NAME)

        return [e for e in entries if model(e.gpu) == own or (e.arch == arch and serves_other_models(e))]
