"""The report as one page that needs no script and no network."""

import itertools
from collections import defaultdict
from collections.abc import Sequence

import jinja2

from tunekit.kernels.family import format_config
from tunekit.kernels.registry import BUILT_IN
from tunekit.paths import TEMPLATES
from tunekit.reports import analysis, charts
from tunekit.reports.analysis import GpuResults
from tunekit.reports.ceilings import Ceilings, nominal
from tunekit.reports.wording import baseline_name, changes, count, family_name, number, phrases, ratio, role_name
from tunekit.table import TORCH
from tunekit.table.gpus import INTERPRETER
from tunekit.version import __version__

MOST_DETAILED = 60  # problems of one GPU that get plots of their own
_PALETTE = "#1f6fd0 #d9730d #1d9a6c #9b51c4 #c93c5b #8a7a12 #12808a #e377c2 #7a4a2b #4cb8e8 #3b3a8f #86b817"


def page(gpus: Sequence[GpuResults], ceilings: Ceilings | None = None) -> str:
    """`ceilings` replace the cards' nominal peaks."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES / "report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(config=format_config, number=number, times=ratio, error=_error)
    environment.filters.update(whole="{:,}".format, percent="{:.0%}".format)
    environment.globals.update(
        analysis=analysis,
        charts=charts,
        baseline_name=baseline_name,
        changes=changes,
        count=count,
        family_name=family_name,
        phrases=phrases,
        role_name=role_name,
        colours=_colours(),
        ceilings_of=lambda gpu: ceilings or nominal(gpu),
        ceilings_given=ceilings is not None,
        interpreter=INTERPRETER,
        most_detailed=MOST_DETAILED,
    )
    return environment.get_template("page.html.j2").render(gpus=gpus, version=__version__)


def _colours() -> dict[str, str]:
    """By family. The built-in ones keep theirs from report to report, and a user's gets the next."""
    palette = itertools.cycle(_PALETTE.split())
    return defaultdict(palette.__next__, {family: next(palette) for family in BUILT_IN} | {TORCH: "#6b7482"})


def _error(value: float | None) -> str:
    return "\N{EN DASH}" if value is None else f"{value:.1e}"
