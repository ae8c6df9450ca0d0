"""The two forms of `tunekit search` that measure nothing: --dry-run and --replay."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from tunekit.cli.options import ProblemFlags
from tunekit.errors import TunekitError
from tunekit.kernels.target import INTERPRETER, for_arch, target_at
from tunekit.reports.wording import count
from tunekit.shapes import Shape
from tunekit.table.gpus import device_count
from tunekit.terminal import print_columns
from tunekit.tuning.search.candidates import Candidates
from tunekit.tuning.search.replay import BATCH, CLOSE, TRIALS, Recording, read_recordings
from tunekit.tuning.search.search import tuning_order
from tunekit.tuning.search.settings import SearchSettings
from tunekit.tuning.search.study import SAMPLERS


def show_dry_run(shapes: Sequence[Shape], settings: SearchSettings, arch: str | None) -> None:
    target = for_arch(arch) if arch else target_at(0) if device_count() else INTERPRETER
    if target == INTERPRETER:
        print("There is no GPU here, so these counts are the interpreter's. Give --arch sm_90, say, for a GPU's.\n")
    for shape in tuning_order(shapes, target):
        print(f"{shape} on {target.gpu or target.arch}")
        for candidates in settings.candidates(shape.problem, target).values():
            _show_census(candidates)


def _show_census(candidates: Candidates) -> None:
    counts, exact = candidates.census()

    def stated(configs: int) -> int:
        return configs if exact else int(float(f"{configs:.2g}"))

    valid = stated(counts[None]) or int(not exact and candidates.any())  # a sample can miss a rare one
    about = "" if exact else "about "
    print(f"  {candidates.family.name}: {about}{valid:,} of {math.prod(candidates.shape):,} configs are valid")
    for reason, configs in _grouped(counts).most_common():
        print(f"    {stated(configs):>11,}  {reason}")


def _grouped(counts: Counter[str | None]) -> Counter[str]:
    """Reasons that differ only in their figures count as the commonest of them, as a report's failures do."""
    commonest: dict[str, str] = {}
    grouped: Counter[str] = Counter()
    for reason, configs in counts.most_common():
        if reason:
            grouped[commonest.setdefault(re.sub(r"[\d,.]", "", reason), reason)] += configs
    return grouped


def show_replay(
    source: Path, flags: ProblemFlags, trials: int | None, seed: int, seeds: int | None, sampler: str | None
) -> None:
    """Compares all the samplers, unless one is named."""
    if (trials := TRIALS if trials is None else trials) < 1:
        raise TunekitError(f"trials must be a whole number from 1, not {trials}")
    if not (recordings := [each for each in read_recordings(source) if flags.selects(each.problem, each.gpu)]):
        raise TunekitError(f"no recording in {source} matches these flags")
    samplers = SAMPLERS if sampler is None else (sampler,)
    if seeds:
        _show_hit_rates(recordings, samplers, trials, range(seed, seed + seeds))
    else:
        _show_finds(recordings, samplers, trials, seed)


def _show_hit_rates(recordings: Sequence[Recording], samplers: Sequence[str], trials: int, seeds: range) -> None:
    rows = []
    for each in recordings:
        rates = [each.hit_rate(trials, seeds, sampler) for sampler in samplers]
        rates.append(each.hit_rate(trials, seeds, samplers[0], with_default=False) if each.default else rates[0])
        rows.append([each.name, each.gpu, f"{len(each.times)}", *(f"{rate:.0%}" for rate in rates)])
    searches = count(len(seeds), "search", "searches")
    print(f"The share of {searches} that end within {CLOSE - 1:.0%} of the best recorded time.")
    print(f"Each has {count(trials, 'trial')} in batches of {BATCH}, and starts from the default config.")
    print_columns(["recording", "gpu", "configs", *samplers, f"{samplers[0]}, no default"], rows)


def _show_finds(recordings: Sequence[Recording], samplers: Sequence[str], trials: int, seed: int) -> None:
    rows = []
    for each, sampler in itertools.product(recordings, samplers):
        tried = each.search(trials, seed, sampler)
        best, found = each.best(), each.best(tried)
        row = [each.name, each.gpu, sampler, f"{len(tried)} of {len(each.times)}", f"{best[0]:.1f}" if best else ""]
        if best and found:
            row += [f"{found[0]:.1f}", f"{found[0] / best[0] - 1:.1%}", str(found[1])]
        rows.append(row)
    print_columns(["recording", "gpu", "sampler", "trials", "best us", "found us", "behind", "config"], rows)
