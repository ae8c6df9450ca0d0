"""The options that commands share."""

import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import typer

from tunekit.errors import TunekitError
from tunekit.problem import FIELDS, FLAGS, Problem
from tunekit.shapes import INTERPRETED_SIZES, Shape, expand, parse_value, read_shapes
from tunekit.table.gpus import INTERPRETER

TableOption = Annotated[
    str | None,
    typer.Option(
        "--table",
        metavar="FILE",
        help="A table, a results folder or a bundle; A:B lays A over B. Default: TUNEKIT_TABLE, if it is set.",
    ),
]
ResultsOption = Annotated[
    list[Path] | None, typer.Option(metavar="DIR", help="A results folder. Repeat it to merge. Default: results.")
]
SetOption = Annotated[list[str] | None, typer.Option("--set", metavar="KNOB=V", help="Set a knob. Repeatable.")]

_METAVARS = {
    "digest": "DIGEST",
    "size": "N[,N]",
    "side": "N[,N]",
    "count": "N[,N]",
    "positive": "X",
    "share": "X",
    "axes": "AXES",
    "requests": "GROUPS",
}


@dataclass(frozen=True)
class ProblemFlags:
    """The problem flags of a command line. False if there were none."""

    given: dict[str, list[Any]]  # only the flags that were given, each with its checked values
    file: Path | None = None  # --shapes

    def __bool__(self) -> bool:
        return bool(self.given or self.file)

    def shapes(self, **defaults: Any) -> list[Shape]:
        """The file's rows, with the flags in place of its values; else every combination of flags over `defaults`."""
        if self.file:
            return read_shapes(self.file, **self.given)
        if "requests" in self.given:  # which gives these sizes itself
            defaults = {name: value for name, value in defaults.items() if name not in ("batch", "seq", "kv_seq")}
        required = ("dim",) if "requests" in self.given else ("seq", "dim")
        if missing := [name for name in required if name not in defaults | self.given]:
            raise TunekitError(f"give {' and '.join('--' + name for name in missing)}, or --shapes FILE")
        return [Shape(problem) for problem in expand(**defaults | self.given)]

    def one(self, **defaults: Any) -> Problem:
        first, *others = self.shapes(**defaults)
        if others:
            raise TunekitError(f"this command takes one problem, and these flags name {len(others) + 1}")
        return first.problem

    def selects(self, problem: Problem, gpu: str) -> bool:
        """As a filter: whether the problem is in the file or, with no file, agrees with each flag that was given.

        The interpreter's results stand for any batch and heads, since a search there sets them all to 1.
        """
        free = INTERPRETED_SIZES if gpu == INTERPRETER else {}
        if self.file:
            return replace(problem, **free) in self._interpreted if free else problem in self._listed
        wanted = {name: [None if value == -1 else value for value in values] for name, values in self.given.items()}
        return all(getattr(problem, name) in values for name, values in wanted.items() if name not in free)

    @functools.cached_property
    def _listed(self) -> set[Problem]:
        return {shape.problem for shape in self.shapes()}

    @functools.cached_property
    def _interpreted(self) -> set[Problem]:
        return {replace(problem, **INTERPRETED_SIZES) for problem in self._listed}


def problem_flags(command: Callable[..., None], *, as_filters: bool = False) -> Callable[..., None]:
    """Give a command the problem flags and --shapes, which it receives as its first argument, a `ProblemFlags`."""

    @functools.wraps(command)
    def run(shapes: Path | None = None, **options: Any) -> None:
        typed = {name: options.pop(name, None) for name in FIELDS}
        given = {name: _values(name, value) for name, value in typed.items() if value not in (None, False)}
        command(ProblemFlags(given, shapes), **options)

    _, *own = inspect.signature(command, eval_str=True).parameters.values()
    parameters = [
        _problem_option(name, as_filters) for name in sorted(FLAGS, key=lambda name: name not in ("seq", "dim"))
    ]
    parameters.append(_option("shapes", Path | None, "FILE", "A CSV file with these flags as its columns."))
    parameters += [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in own]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


# For a command in which they narrow results, so that one which is left out has no default.
problem_filters = functools.partial(problem_flags, as_filters=True)


def _problem_option(name: str, as_filter: bool) -> inspect.Parameter:
    flag = FLAGS[name]
    text = flag.help.partition(" Default: ")[0] if as_filter else flag.help
    if flag.kind == "switch":
        return _option(name, bool, None, text)
    return _option(name, str | None, _METAVARS.get(flag.kind) or "|".join(flag.choices), text)


def _option(name: str, kind: Any, metavar: str | None, text: str) -> inspect.Parameter:
    option = typer.Option("--" + name.replace("_", "-"), metavar=metavar, help=text)
    default = False if kind is bool else None
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option])


def _values(name: str, typed: str | bool) -> list[Any]:
    if isinstance(typed, bool):
        return [typed]
    try:
        if not all(word.strip() for word in typed.split(",")):
            raise TunekitError(f"a value is missing in {typed!r}")
        if re.search(r"\d,0\d", typed):
            raise TunekitError(f"commas part the values of a list, so write {typed!r} without a thousands separator")
        return [parse_value(name, word) for word in typed.split(",")]
    except TunekitError as error:
        raise TunekitError(f"--{name.replace('_', '-')}: {str(error).removeprefix(name + ' ')}") from None
