"""Building in parallel all that a server's calls can be given, while the server gets ready."""

from collections.abc import Iterable, Iterator

import torch

from tunekit.kernels.build.background import build_in_background
from tunekit.kernels.build.binary import BuildError
from tunekit.kernels.family import Variant
from tunekit.problem import Problem
from tunekit.runtime.launch.driver import index_of, target_of
from tunekit.runtime.launch.launcher import load
from tunekit.runtime.policy import KERNEL_DEVICES, chooser_for, current_policy
from tunekit.select.first_check import require_sound
from tunekit.select.prediction import Pick
from tunekit.table.distance import is_alike


class Builds:
    """Starts on the binaries for some forward problems, and for the same calls at any sizes between theirs."""

    def __init__(self, problems: Iterable[Problem], device: torch.device) -> None:
        self._chooser, self._target = chooser_for(current_policy(), None), target_of(device)
        picks = [next(self._chooser.picks(problem, False, self._target), None) for problem in problems]
        kernels = [pick for pick in picks if pick and pick.variant]
        self.are_all_served = device.type in KERNEL_DEVICES and len(kernels) == len(picks)
        variants = {variant.source_hash: variant for variant in self._reachable(kernels)}
        self._variants = list(variants.values()) if device.type == "cuda" else []
        self._device, self._picks = device, kernels
        self._builder = build_in_background(self._variants) if self._chooser.compile else None

    def finish(self) -> None:
        """Waits for them, builds what the background process has not, and loads them. A later call does nothing."""
        if self._builder is not None:
            self._builder.join()
        picks = {pick.variant.source_hash: pick for pick in self._picks if pick.variant}
        while self._variants:
            variant = self._variants.pop()
            try:
                if binary := self._chooser.binary(variant):
                    load(variant, index_of(self._device), binary)
                    if pick := picks.get(variant.source_hash):
                        require_sound(pick, binary)
            except BuildError as error:
                self._chooser.give_up(variant, error)

    def _reachable(self, picks: list[Pick]) -> Iterator[Variant]:
        """The picks, and what every entry of the same kind as theirs offers to other sizes."""
        yield from (pick.variant for pick in picks if pick.variant)
        entries = self._chooser.table.serving(self._target.gpu, self._target.arch)
        kinds = {(pick.variant.spec, pick.entry.problem.spec): pick for pick in picks if pick.variant and pick.entry}
        for pick in kinds.values():
            for entry in entries:
                if pick.entry and is_alike(entry.problem, pick.entry.problem):
                    yield from self._chooser.stand_ins(pick._replace(entry=entry))
