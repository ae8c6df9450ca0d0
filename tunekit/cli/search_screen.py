"""Internal: what `tunekit search` shows: progress on stderr, and the last screen on stdout."""

import json
import os
import statistics
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from rich import progress
from rich.console import Console

from tunekit.cli.columns import print_columns
from tunekit.kernels.family import format_config
from tunekit.kernels.target import INTERPRETER
from tunekit.problem import Problem
from tunekit.table import TABLE_FILE
from tunekit.terminal import printable
from tunekit.tuning.search.search import Observer, Task
from tunekit.tuning.store.log import TORCH, Contestant, Final

_SLOW_TO_INTERPRET = 2048 * 2048  # (query, key) pairs


class Progress(Observer):
    """A bar for each running problem on a terminal; elsewhere, a line as each one ends."""

    def __init__(self) -> None:
        console = Console(file=getattr(sys.stderr, "unfiltered", sys.stderr), soft_wrap=True)
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TextColumn("{task.fields[note]}", markup=False),
            progress.TimeElapsedColumn(),
            console=console,
            transient=True,
            redirect_stdout=False,
            disable=not console.is_terminal,
        )
        self._rows: dict[Task, progress.TaskID] = {}
        self._planned = self._finished = 0

    def __enter__(self) -> "Progress":
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def waiting(self) -> None:
        _say("Waiting for the cluster's first worker.")

    def planned(self, tasks: Sequence[Task]) -> None:
        self._planned += len(tasks)
        if tasks[0].target != INTERPRETER:
            return _say(f"Tuning {_count(len(tasks), 'problem')} on {tasks[0].target.gpu}.")
        _say("These times tell nothing about a GPU: Triton's CPU interpreter runs one batch entry and one head.")
        if any(task.shape.problem.seq * task.shape.problem.kv_seq > _SLOW_TO_INTERPRET for task in tasks):
            _say("The interpreter needs minutes for each trial of a long sequence; --seq 1024 takes seconds.")

    def started(self, task: Task) -> None:
        if task.resumed:
            _say(f"Resuming {task.shape}: {task.resumed} of {_count(task.total, 'trial')} are done.")
        if task.outdated:
            _say(f"{task.shape}: {_count(task.outdated, 'earlier trial')} of another template or compiler set aside.")
        if task not in self._rows:
            self._rows[task] = self._bar.add_task(str(task.shape)[:60], total=task.total, note="")
        self.measured(task)

    def measured(self, task: Task) -> None:
        best = min(((trial.time_us, trial.family) for trial in task.trials if trial.time_us), default=None)
        note = f"best {best[0]:,.1f} us ({best[1]})" if best else "compiling"
        final = ", final" if len(task.trials) >= task.total else ""
        self._bar.update(self._rows[task], completed=len(task.trials), note=note + final)

    def finished(self, task: Task) -> None:
        self._finished += 1
        if task in self._rows:
            self._bar.remove_task(self._rows.pop(task))
        if task.error:
            named = str(task.error).startswith(f"{task.shape} ")
            _say(f"error: {task.error}" if named else f"error: {task.shape}: {task.error}")
        elif self._planned > 1 and task.final and (winner := task.final.winner):
            _say(f"[{self._finished}/{self._planned}] {task.shape}: {winner.family}, {winner.time_us:,.1f} us")

    def interrupted(self) -> None:
        # From a signal handler, which may have interrupted a write to sys.stderr.
        os.write(2, b"\nFinishing with the best so far. Ctrl-C again quits at once; the trials are kept.\n")


def show_results(tasks: Sequence[Task], results: Path, sources: Mapping[str, str]) -> None:
    """`sources` are the searched families' names or paths, by name."""
    decided = [(task, task.final) for task in tasks if task.final and not task.error]
    if len(tasks) == 1 and decided:
        _show_final(*decided[0])
    else:
        for gpu in dict.fromkeys(final.gpu for _, final in decided):
            _show_winners([(task, final) for task, final in decided if final.gpu == gpu])
    cut = [f"after {len(task.trials)} of {task.total} trials of {task.shape}" for task, _ in decided if task.cut_short]
    if left := [task for task in tasks if not task.final and not task.error]:
        cut.append(f"before {_count(len(left), 'problem')}")
    if cut:
        print(f"Stopped {', and '.join(cut)}. The same command goes on from here.\n")
    if decided:
        table = json.dumps(str(results / TABLE_FILE), ensure_ascii=False)
        raced = {each.family for _, final in decided for each in final.ranking}
        if own := [source for name, source in sources.items() if name in raced and source != name]:
            table += f", families={json.dumps(own, ensure_ascii=False)}"
        cpu = all(task.target == INTERPRETER for task, _ in decided)
        print("The interpreter's entries never serve a GPU. After a search on one:" if cpu else "To use the result:")
        print(f"  import tunekit\n  tunekit.use_table({table})\n  out = {_call(decided[0][1].problem)}")


def _show_final(task: Task, final: Final) -> None:
    winner, failed = final.ranking[0], sum(trial.status != "ok" for trial in task.trials)
    print(f"{task.shape} on {final.gpu}: {_count(len(task.trials), 'trial')}, {failed} failed\n")
    rows = []
    for each in final.ranking:
        changes = {knob: value for knob, value in each.config.items() if winner.config.get(knob) != value}
        config = (
            f"the winner with {format_config(changes)}" if each.family == winner.family else format_config(each.config)
        )
        notes = ", ".join(["winner"] * (each is winner) + ["tie"] * each.tied + list(each.roles))
        spread = f"{each.spread or 0:.1%}"
        rows.append([_name(each), *_figures(final, each), spread, notes, "" if each is winner else config])
    print_columns(["", *_FIGURES, "spread", "", "config"], rows)
    print(f"\nWinner: {_name(winner)} {format_config(winner.config)}".rstrip())
    if ties := sum(each.tied for each in final.ranking):
        kept = ", so the incumbent keeps its entry" if "incumbent" in winner.roles else ""
        print(f"It ties with {_count(ties, 'other')} within the noise{kept}.")
    if winner.family == TORCH:
        print("No kernel beat SDPA, so tunekit.attention will call SDPA for this problem.")
    for each in final.contestants[len(final.ranking) :]:
        print(f"Out of the final as {each.status}: {each.family} {format_config(each.config)}: {each.reason}")
    if final.telemetry.get("throttling"):
        print(f"The card was throttled during the final ({final.telemetry['throttling']}).")
    if task.unchanged:
        print("This is the earlier final. A larger --trials searches further, and `tunekit refresh` times it again.")
    _show_saving([(task, final)])
    print()


def _show_winners(decided: Sequence[tuple[Task, Final]]) -> None:
    print(f"{_count(len(decided), 'problem')} on {decided[0][1].gpu}\n")
    rows, speedups = [], []
    for task, final in decided:
        winner, ties = final.ranking[0], sum(each.tied for each in final.ranking)
        rows.append([_name(winner), *_figures(final, winner), f"{len(task.trials)}", f"{ties}", str(task.shape)])
        if final.baseline and final.baseline.time_us and winner.time_us:
            speedups.append(final.baseline.time_us / winner.time_us)
    print_columns(["winner", *_FIGURES, "trials", "ties", "problem"], rows)
    print()
    if speedups:
        print(f"Geometric mean over SDPA: {statistics.geometric_mean(speedups):.2f}x")
    _show_saving(decided)
    print()


def _show_saving(decided: Sequence[tuple[Task, Final]]) -> None:
    before_ms = after_ms = 0.0
    for task, final in decided:
        if final.baseline and final.baseline.time_us and (ours := final.ranking[0].time_us):
            before_ms += (task.shape.calls or 0) * final.baseline.time_us / 1000
            after_ms += (task.shape.calls or 0) * min(ours, final.baseline.time_us) / 1000
    if before_ms:
        saved = before_ms - after_ms
        print(
            f"Estimated time saved on the recorded calls: {saved:,.2f} of {before_ms:,.2f} ms ({saved / before_ms:.0%})"
        )


_FIGURES = ("us", "TFLOP/s", "vs SDPA", "vs default")


def _figures(final: Final, contestant: Contestant) -> list[str]:
    def speedup(other: Contestant | None) -> str:
        if not (other and other.time_us):
            return "-"
        return f"{ratio:.2f}x" if (ratio := other.time_us / time_us) >= 0.1 else f"{ratio:.3f}x"

    time_us = contestant.time_us or float("nan")
    default = next((each for each in final.ranking if "default" in each.roles), None)
    tflops = final.problem.flops / time_us / 1e6
    return [f"{time_us:,.1f}", f"{tflops:.{1 if tflops >= 1 else 4}f}", speedup(final.baseline), speedup(default)]


def _call(p: Problem) -> str:
    """The call that poses this problem."""
    packed, window = (
        p.ragged == "packed",
        tuple(-1 if side is None else side for side in (p.window_left, p.window_right)),
    )
    arguments = {
        "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k": packed,
        "attn_mask=mask": p.mask,
        "is_causal=True": p.causal,
        "enable_gqa=True": p.kv_heads != p.heads and not packed,
        f"window_size={window}": p.spec.window,
        "alibi_slopes=slopes": p.alibi,
        f"softcap={p.softcap}": p.softcap,
        f'align="{p.align}"': p.align != ("bottom_right" if packed else "top_left"),
        "q_lengths=q_lengths, kv_lengths=kv_lengths": p.ragged == "padded",
        "q_scale=q_scale, k_scale=k_scale": p.qk_dtype,
    }
    listed = ", ".join(["q, k, v", *(text for text, needed in arguments.items() if needed)])
    return f"tunekit.attention{'_varlen' if packed else ''}({listed})"


def _name(contestant: Contestant) -> str:
    return "SDPA" if contestant.family == TORCH else contestant.family


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _say(line: str) -> None:
    print(printable(line), file=sys.stderr, flush=True)
