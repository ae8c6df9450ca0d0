"""The report's plots, as SVG to set in a page."""

import io
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import Bbox

from tunekit.reports.analysis import ProblemResults
from tunekit.reports.ceilings import Ceilings

_INK, _FAINT = "#1c2430", "#c9cfd8"
_MOST_DOTS = 500  # of one family in one plot
_MOST_LABELS = 30


def progress(results: ProblemResults, colours: Mapping[str, str]) -> str:
    """Each trial's time, and the best so far. SDPA is left out: it runs only in the final, which is another race."""
    with _axes(5.6, 2.7, "trial", "time (\N{MICRO SIGN}s)") as axes:
        timed = results.timed
        best = timed["time_us"].min()
        top = min(timed["time_us"].max(), 2 * best) * 1.04
        for family, trials in results.families.items():
            shown = trials[:: 1 + len(trials) // _MOST_DOTS]
            slower = shown.loc[shown["time_us"] > top, "number"]
            style: dict[str, Any] = {"color": colours[family], "linestyle": "none", "markeredgewidth": 0, "alpha": 0.55}
            axes.plot(shown["number"], shown["time_us"], "o", markersize=3.5, **style)
            axes.plot(slower, [top] * len(slower), "^", markersize=4.5, clip_on=False, **style)
        steps = timed.assign(best=timed["time_us"].cummin()).drop_duplicates("best")
        numbers, times = [*steps["number"], len(results.trials)], [*steps["best"], best]
        axes.step(numbers, times, where="post", color=_INK, linewidth=1.6, label="best so far")
        axes.set_ylim(0.94 * best, top)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.legend(loc="lower right", bbox_to_anchor=(1, 1), frameon=False, borderpad=0)
        return _svg(axes)


def roofline(group: Sequence[ProblemResults], ceilings: Ceilings | None, colours: Mapping[str, str]) -> str:
    """Each winner's rate against its operations for each byte, under the card's ceilings."""
    with _axes(11.2, 4.4, "operations for each byte that the pass must move", "TFLOP/s") as axes:
        points = [
            (each.problem.flops / each.problem.bytes_moved, each.entry.tflops, each)
            for each in group
            if each.entry and each.problem.flops
        ]
        for x, y, each in points:
            assert each.entry
            axes.plot(x, y, "o", color=colours[each.entry.family], markeredgecolor="white", markersize=7)
        if ceilings and points:
            ridge = ceilings.tflops / ceilings.tbps
            ends = (min(ridge, *(x for x, *_ in points)) / 2, max(ridge, *(x for x, *_ in points)) * 2)
            xs = [ends[0], ridge, ends[1]]
            axes.plot(xs, [min(ceilings.tflops, x * ceilings.tbps) for x in xs], color=_INK, linewidth=1.4)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("")
        axes.set_ylim(10 ** math.floor(math.log10(axes.get_ylim()[0])), 1.2 * axes.get_ylim()[1])
        if len(points) <= _MOST_LABELS:
            _label(axes, [(x, y, each.name[:24]) for x, y, each in points])
        return _svg(axes)


def _label(axes: Axes, points: Sequence[tuple[float, float, str]]) -> None:
    """Put each name to the right of its dot or below it, if there it hides no dot and no other name."""
    axes.autoscale_view()
    dots = [axes.transData.transform((x, y)) for x, y, _ in points]  # in pixels, at 100 an inch
    taken = [Bbox.from_bounds(left - 5, low - 5, 10, 10) for left, low in dots]
    for (x, y, name), (left, low) in zip(points, dots, strict=True):
        width = 6.8 * len(name) + 6
        for dx, dy in ((6, -6), (-width / 2, -19)) if name else ():
            if not (box := Bbox.from_bounds(left + dx, low + dy, width, 12)).count_overlaps(taken):
                taken.append(box)
                middle = (0.72 * (dx + width / 2), 0.72 * (dy + 6))
                axes.annotate(name, (x, y), middle, textcoords="offset points", ha="center", va="center", fontsize=8)
                break


@contextmanager
def _axes(width: float, height: float, x_label: str, y_label: str) -> Iterator[Axes]:
    """Text stays text, which the browser sets in the page's font; a `$` in a user's name is no mathematics."""
    style: Any = {"svg.fonttype": "none", "svg.hashsalt": "tunekit", "text.parse_math": False, "font.size": 9}
    with matplotlib.rc_context(style):
        left, bottom = 0.9 / width, 0.45 / height
        axes = Figure((width, height), dpi=100).add_axes((left, bottom, 0.98 - left, 1 - bottom - 0.25 / height))
        axes.set(xlabel=x_label, ylabel=y_label, axisbelow=True)
        axes.spines[["top", "right"]].set_visible(False)
        axes.spines[["left", "bottom"]].set_color(_FAINT)
        axes.tick_params(color=_FAINT)
        axes.grid(axis="y", color=_FAINT, linewidth=0.4)
        yield axes


def _svg(axes: Axes) -> str:
    buffer, figure = io.StringIO(), axes.get_figure(root=True)
    assert figure is not None
    figure.savefig(
        buffer, format="svg", transparent=True, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
    )
    return "<svg" + buffer.getvalue().partition("<svg")[2]
