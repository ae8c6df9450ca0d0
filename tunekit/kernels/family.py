"""What a kernel family provides, and the variants made from one."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from tunekit.errors import TunekitError, unknown
from tunekit.kernels.build import identity
from tunekit.kernels.build.binary import Binary
from tunekit.kernels.call import Call
from tunekit.kernels.functions.program import why_unknown
from tunekit.kernels.launch import Launch
from tunekit.kernels.target import Target
from tunekit.kernels.tiling import Load, Tiling
from tunekit.paths import TEMPLATES
from tunekit.problem import Problem, Spec

API_VERSION = 1
Value = int | bool | str
Config = Mapping[str, Value]
SWITCH = (False, True)  # the values of a knob that is on or off


class Knob(NamedTuple):
    name: str
    values: tuple[Value, ...] | range  # all that the template can express; a search space picks from these
    meaning: str
    absent: Value | None = None  # what a stored config without this knob meant: set it on a knob added later

    def checked(self, value: object) -> Value:
        """`value` in the knob's own type. Text, as from a command line, is parsed."""
        word, kind = str(value).strip().lower(), type(self.values[0])
        if kind is bool:
            if word in ("true", "yes", "on", "1", "false", "no", "off", "0"):
                return word in ("true", "yes", "on", "1")
        elif kind is int:
            if re.fullmatch(r"\d{1,9}(\.0*)?", word) and int(float(word)) in self.values:
                return int(float(word))
        elif word in self.values:
            return word
        allowed = ", ".join(str(choice).lower() for choice in self.values)
        raise TunekitError(f"{self.name} cannot be {value!r}: choose from {allowed}")


class Family(ABC):
    """One template with its rules and launch geometry. Rules yield the reasons that users see."""

    api_version: int
    name: str
    language: str  # "cuda" or "triton"
    template: Path
    space: Path
    knobs: tuple[Knob, ...]
    cpp_host: str | None = None  # the template in templates/cpp that launches it from C++, if it can be exported
    planner_version: int = 1  # raise it when `launch` divides the work in another way: measurements then go stale
    operation: str = "forward"  # or "backward"
    # As in `Spec.features`. A spec with any other is refused. These are the ones that a user's family is asked for.
    features: frozenset[str] = frozenset(
        {"causal", "window", "alibi", "softcap", "padded", "packed", "mask", "qk_dtype"}
    )
    required_features: frozenset[str] = frozenset()  # a spec that lacks one of these is refused too

    @abstractmethod
    def unsupported(self, spec: Spec, target: Target) -> Iterator[str]:
        """Why no config at all serves this spec on this card, though the family has its features."""

    @abstractmethod
    def violations(self, spec: Spec, config: Config, target: Target) -> Iterator[str]:
        """Why this config cannot work. One with no violation is right for every call of the spec."""

    def suits(self, problem: Problem) -> bool:
        """Whether it is meant for these sizes. Elsewhere it is right but slow, and other families come first."""
        return True

    def redundancies(self, problem: Problem, config: Config, target: Target) -> Iterator[str]:
        """Why a search should skip this working config: on this problem it equals another, or cannot win."""
        return iter(())

    @abstractmethod
    def default(self, problem: Problem, target: Target) -> Config:
        """A config that fits, for any problem that the family supports."""

    def pinned(self, spec: Spec) -> Config:
        """The knobs that this spec fixes, such as those that would change the bits of a batch-invariant call.

        A config with other values is refused. A borrowed one is given these, and a search varies only the rest.
        """
        return {}

    def adapted(self, spec: Spec, config: Config, target: Target) -> Iterator[Config]:
        """What to make of a config that was tuned without some of this spec's features. The first that works serves."""
        yield config

    def at_other_sizes(self, config: Config) -> Config:
        """What to make of a config for any problem but the one that it was measured on."""
        return config

    def tiling(self, load: Load, config: Config) -> Tiling:
        """How a working config divides a problem. This goes by the usual names of knobs, where the family has them."""
        block_m, block_n = (config.get(name) for name in ("block_m", "block_n"))
        return load.plain_tiling(
            block_m if isinstance(block_m, int) and block_m else 128,
            block_n if isinstance(block_n, int) and block_n else 64,
            bool(config.get("pack_heads")),
            bool(config.get("split_keys")),
        )

    def kind_of_tile(self, config: Config) -> tuple[object, ...]:
        """What configs share that fill the card alike at any size. An entry keeps the best of each kind."""
        return ()

    @abstractmethod
    def constants(self, spec: Spec, config: Config, target: Target) -> dict[str, Any]:
        """The template's variables, as JSON values. Configs with equal constants share a binary."""

    @abstractmethod
    def launch(self, variant: "Variant", binary: Binary, call: Call) -> Launch:
        """The grid and arguments for one call. It runs for each new shape in production, so keep it cheap."""

    def compiler_target(self, arch: str) -> str:
        """What a CUDA kernel is compiled for on such a card. Only the target with an "a" has Hopper's wgmma."""
        return "sm_90a" if arch == "sm_90" else arch

    def checked(self, config: Mapping[str, object]) -> dict[str, Value]:
        """These knob values in their own types and the family's order; an unknown knob or value is an error."""
        known = [knob.name for knob in self.knobs]
        for name in config:
            if name not in known:
                raise unknown(f"{self.name} knob", name, known)
        return {knob.name: knob.checked(config[knob.name]) for knob in self.knobs if knob.name in config}

    def complete(self, config: Mapping[str, object]) -> dict[str, Value]:
        """`checked`, for a stored config, which must come to a value for every knob."""
        values = self.checked({knob.name: knob.absent for knob in self.knobs if knob.absent is not None} | {**config})
        if missing := [knob.name for knob in self.knobs if knob.name not in values]:
            raise TunekitError(f"the {self.name} config has no value for {', '.join(missing)}")
        return values

    def borrowed(self, spec: Spec, config: Config, target: Target) -> Iterator[Config]:
        """`adapted`, with the knobs that the spec fixes."""
        pinned = self.pinned(spec)
        return ({**each, **pinned} for each in self.adapted(spec, {**config, **pinned}, target))

    def why_unsupported(self, spec: Spec, target: Target) -> str | None:
        """The first reason why no config serves this spec on this card, if there is one."""
        if spec.operation != self.operation:
            return f"{self.name} computes the {self.operation} pass"
        if missing := spec.features - self.features - {"backward"}:
            return f"{self.name} does not support {', '.join(sorted(missing))}"
        if missing := self.required_features - spec.features:
            return f"{self.name} serves only calls that are {', '.join(sorted(missing))}"
        unknown_function = why_unknown(spec.score_mod) or why_unknown(spec.mask_mod)
        return unknown_function or next(self.unsupported(spec, target), None)

    def why_not(self, spec: Spec, config: Config, target: Target) -> str | None:
        """The first reason why this config cannot serve this spec on this card, if there is one."""
        return self.why_unsupported(spec, target) or self.why_invalid(spec, config, target)

    def why_invalid(self, spec: Spec, config: Config, target: Target) -> str | None:
        """`why_not`, for a spec that the family is known to support."""
        if moved := {name: value for name, value in self.pinned(spec).items() if config[name] != value}:
            return f"this problem fixes {format_config(moved)}"
        return next(self.violations(spec, config, target), None)

    @property
    def template_folders(self) -> tuple[Path, ...]:
        """Where the template's includes are looked for."""
        return (self.template.parent, TEMPLATES / self.language)


@dataclass(frozen=True, eq=False)
class Variant:
    """A family, a config and the compile-time part of a problem, for one kind of card."""

    family: Family
    spec: Spec
    config: Config
    target: Target

    @cached_property
    def constants(self) -> dict[str, Any]:
        return self.family.constants(self.spec, self.config, self.target)

    @cached_property
    def source_hash(self) -> str:
        return identity.source_hash(self)

    def __str__(self) -> str:
        return f"{self.family.name} {format_config(self.config)}"


def format_config(config: Config) -> str:
    """As `--set` takes it."""
    return " ".join(f"{name}={str(value).lower()}" for name, value in config.items())
