"""A chart of benchmark results: python benchmarks/chart.py [TITLE=]BENCH.csv... OUT.svg

Each file, as `tunekit bench --csv` or masks.py writes it, is one panel. For example:
    python benchmarks/chart.py Forward=forward.csv Masks=masks.csv Training=train.csv Serving=serve.csv docs/speed.svg
"""

import math
import sys
from pathlib import Path

import matplotlib as mpl
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

PEERS = {
    "sdpa": ("default SDPA", "#2a6fb0"),
    "flex": ("flex_attention", "#d98324"),
    "varlen": ("varlen_attn", "#4a9463"),
}


def read(argument: str) -> tuple[str, pd.DataFrame]:
    title, _, path = argument.rpartition("=")
    rows = pd.read_csv(path).dropna(subset="ratio")
    return title or Path(path).stem, rows[rows["peer"].isin(PEERS)].sort_values("ratio", ignore_index=True)


def draw(axes: Axes, title: str, rows: pd.DataFrame) -> None:
    bars = axes.barh(rows.index, rows["ratio"], color=[PEERS[peer][1] for peer in rows["peer"]])
    axes.bar_label(bars, fmt="%.2fx", padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(rows.index, rows["name"], fontsize=9)
    axes.margins(x=0.14, y=0.01)
    axes.set_title(title, fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)


def main(*arguments: str) -> None:
    *sources, destination = arguments
    panels = dict(map(read, sources))
    sizes, columns = [len(rows) for rows in panels.values()], min(len(panels), 2)
    heights = [max(sizes[first : first + columns]) for first in range(0, len(sizes), columns)]
    figure = Figure(figsize=(5 + 2.5 * columns, 1.6 + 0.22 * sum(heights)), layout="constrained")
    grid = figure.add_gridspec(math.ceil(len(panels) / columns), columns, height_ratios=heights)
    for number, (title, rows) in enumerate(panels.items()):
        draw(figure.add_subplot(grid[number]), title, rows)
    everything = pd.concat(panels.values())
    figure.suptitle(f"The peer's time over tunekit's, on an {' and an '.join(everything['gpu'].unique())}", fontsize=11)
    met = [PEERS[peer] for peer in PEERS if peer in set(everything["peer"])]
    handles = [Patch(color=colour, label=f"against {label}") for label, colour in met]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles), frameon=False)
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(destination, metadata={"Date": None} if destination.endswith(".svg") else None)


if __name__ == "__main__":
    main(*sys.argv[1:])
