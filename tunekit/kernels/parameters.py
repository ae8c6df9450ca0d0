"""The parameters of a built-in family's kernels, derived from the table of tensors and from `Call`."""

from collections.abc import Sequence
from functools import cache
from operator import attrgetter
from typing import NamedTuple, get_args

from tunekit.kernels.call import Call
from tunekit.kernels.functions.program import number_codes
from tunekit.kernels.launch import Pointer
from tunekit.kernels.tensors import INPUTS, RESULTS, WORKSPACE

_CODES = {int: "i", bool: "i", float: "f"}
_AXES = ("batch", "head", "row", "key")


class TensorParameter(NamedTuple):
    name: str
    element: str  # as `tensors.Element`
    written: bool
    meaning: str


class NumberParameter(NamedTuple):
    name: str  # a field of `Call`; the strides `q_strides` are `q_batch`, `q_head` and `q_row`
    code: str  # as in `launch.Scalar`


class Parameters:
    """Pointers, then 64-bit strides, then 32-bit numbers: in this order a C struct needs no padding between them."""

    def __init__(self, features: frozenset[str], function_codes: str) -> None:
        def is_used(readers: Sequence[str]) -> bool:
            return not readers or not features.isdisjoint(readers)

        written = RESULTS["backward" if "backward" in features else "forward"] | {"workspace": WORKSPACE}
        self.tensors = [
            TensorParameter(name, declared.element, name in written, declared.meaning)
            for name, declared in (INPUTS | written).items()
            if is_used(declared.features)
        ]
        self.pointers = tuple(Pointer(tensor.name) for tensor in self.tensors)

        strides, scalars = {}, {}
        for name, annotation in Call.__annotations__.items():
            kind, *readers = get_args(annotation) if hasattr(annotation, "__metadata__") else (annotation,)
            if name in ("lse", "numbers") or not is_used(readers):  # a null pointer says that the LSE is not wanted
                continue
            if kind in _CODES:
                scalars[name] = _CODES[kind]
            else:
                strides[name] = _AXES[: len(get_args(kind))]
        self.numbers = [
            *(NumberParameter(name.replace("strides", axis), "q") for name, axes in strides.items() for axis in axes),
            *(NumberParameter(name, code) for name, code in scalars.items()),
            *(NumberParameter(f"number_{slot}", code) for slot, code in enumerate(function_codes)),
        ]
        self.codes = "".join(number.code for number in self.numbers)
        self._strides, self._scalars = attrgetter(*strides), attrgetter(*scalars)

    def values(self, call: Call) -> tuple[float, ...]:
        """One for each of `numbers`."""
        values: tuple[float, ...] = sum(self._strides(call), ()) + self._scalars(call) + call.numbers
        return values


@cache
def parameters(features: frozenset[str], score_mod: str | None = None, mask_mod: str | None = None) -> Parameters:
    """All that these features read: a spec's own, or all that a family supports. Functions bring their numbers."""
    return Parameters(features, number_codes(score_mod) + number_codes(mask_mod))
