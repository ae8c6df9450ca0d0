"""Internal: runs a user's function on symbolic values, which write down its steps. torch.compile traces this module.

A trace takes microseconds for each operation, so every call makes one, and sees what the function captures just then.
kernels/functions/program.py has the format.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tunekit.kernels.functions.program import ARGUMENTS, ELEMENTS, KINDS

_INT_LIMIT = 2**31
_ELEMENT_NAMES = {getattr(torch, name): name for name in ELEMENTS}
_DTYPES = {"bool": torch.bool, "int": torch.int32, "long": torch.int64, "float": torch.float32}
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_OF_FLOATS = ("exp", "exp2", "log", "log2", "sin", "cos", "tanh", "sqrt", "erf")


class UntranslatableError(Exception):
    """Its message names the operation."""


class Traced(NamedTuple):
    text: str
    numbers: tuple[Any, ...]
    tensors: tuple[Tensor, ...]


def trace_score_mod(function: Callable[..., Any], device: torch.device | None) -> Traced:
    """With no device, the captured tensors may be on any."""
    trace = Trace(device)
    return trace.through(function, trace.arguments, "float")


def trace_mask_mod(function: Callable[..., Any], device: torch.device) -> Traced:
    trace = Trace(device)
    return trace.through(function, trace.arguments[1:], "bool")


class Trace:
    def __init__(self, device: torch.device | None) -> None:
        self.device = device
        self.lines: list[str] = []
        self.numbers: list[Any] = []
        self.tensors: list[Tensor] = []
        self.arguments = [self.step("float" if name == "score" else "int", name) for name in ARGUMENTS]

    def through(self, function: Callable[..., Any], arguments: list["Value"], kind: str) -> Traced:
        try:
            if torch.compiler.is_dynamo_compiling():
                with _ValuesFirst():
                    result = function(*arguments)
            else:
                result = function(*arguments)
        except (TypeError, AttributeError, IndexError, RuntimeError) as error:  # torch may know a meaning for it
            raise UntranslatableError(f"a function that raised {error!r} when traced") from None
        self.step(kind, "cast", self.value(result).place)
        return Traced("\n".join(self.lines), tuple(self.numbers), tuple(self.tensors))

    def step(self, kind: str, operation: str, *operands: int) -> "Value":
        self.lines.append(" ".join([kind, operation, *[str(operand) for operand in operands]]))
        return Value(self, len(self.lines) - 1, kind)

    def apply(self, operation: str, *operands: Any, least: str = "bool") -> "Value":
        """On the operands in their common kind, which is at least `least`."""
        kind = KINDS[max([KINDS.index(kind) for kind in (least, *[_kind_of(operand) for operand in operands])])]
        places = [self.cast(operand, kind).place for operand in operands]
        return self.step("bool" if operation in _COMPARISONS else kind, operation, *places)

    def cast(self, operand: Any, kind: str) -> "Value":
        if kind == "float" and isinstance(operand, (int, float)):  # so that a factor of 1 and one of 0.5 trace alike
            return self.number(operand, kind)
        value = self.value(operand)
        return value if value.kind == kind else self.step(kind, "cast", value.place)

    def value(self, operand: Any) -> "Value":
        if isinstance(operand, Value):
            return operand
        kind = _kind_of(operand)
        if not isinstance(operand, Tensor):
            return self.cast(self.number(operand, "float" if kind == "float" else "int"), kind)
        if operand.ndim:
            raise UntranslatableError("a whole tensor as an operand")
        if operand.is_cpu and not operand.requires_grad and (self.device is None or self.device.type != "cpu"):
            return self.value(operand.item())
        return self.load(operand, ())

    def number(self, number: Any, kind: str) -> "Value":
        if kind == "int" and not -_INT_LIMIT <= number < _INT_LIMIT:
            raise UntranslatableError("a whole number beyond 32 bits")
        self.numbers.append(int(number) if isinstance(number, bool) else number)
        return self.step(kind, "number", len(self.numbers) - 1)

    def index(self, tensor: Tensor, indices: tuple[Any, ...]) -> "Value | Part":
        if len(indices) > tensor.ndim:
            raise UntranslatableError(f"{len(indices)} indices into a tensor of {tensor.ndim} axes")
        return self.load(tensor, indices) if len(indices) == tensor.ndim else Part(self, tensor, indices)

    def load(self, tensor: Tensor, indices: tuple[Any, ...]) -> "Value":
        kind = _kind_of(tensor)
        is_elsewhere = self.device is not None and tensor.device != self.device
        if is_elsewhere or tensor.numel() == 0 or type(tensor) not in (Tensor, torch.nn.Parameter):
            raise UntranslatableError("a tensor that is empty, of a subclass or on another device")
        offset_kind = "int" if tensor.numel() < _INT_LIMIT else "long"
        offset = None if indices else self.number(0, "int")
        for axis, index in enumerate(indices):
            if _kind_of(index) not in ("int", "long"):
                raise UntranslatableError("an index that is not a whole number")
            size = self.number(tensor.shape[axis], "int")
            position = self.apply("position", self.cast(index, "int"), size)
            if offset is not None:
                position = self.apply("add", self.apply("mul", offset, size, least=offset_kind), position)
            offset = position
        assert offset is not None
        return self.step(kind, _ELEMENT_NAMES[tensor.dtype], offset.place, self._slot(tensor))

    def _slot(self, tensor: Tensor) -> int:
        for slot, other in enumerate(self.tensors):
            if other is tensor:
                return slot
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def call(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """The torch function, method or operator of this name."""
        name = _ALIASES.get(name, name)
        if name not in _OPERATIONS:
            raise UntranslatableError(name)
        return _OPERATIONS[name](self, *args, **kwargs)


def _kind_of(operand: Any) -> str:
    if isinstance(operand, Value):
        return operand.kind
    if isinstance(operand, Tensor):
        return _kind_of_dtype(operand.dtype)
    if isinstance(operand, (bool, int, float)):
        return "bool" if isinstance(operand, bool) else "int" if isinstance(operand, int) else "float"
    raise UntranslatableError("part of a tensor" if isinstance(operand, Part) else f"a {type(operand).__name__}")


def _kind_of_dtype(dtype: Any) -> str:
    if dtype not in _ELEMENT_NAMES:
        raise UntranslatableError(str(dtype))
    return ELEMENTS[_ELEMENT_NAMES[dtype]]


class Value:
    """Stands for a tensor of one element. Its methods and operators are added below."""

    def __init__(self, trace: Trace, place: int, kind: str) -> None:
        self.trace, self.place, self.kind = trace, place, kind
        self.dtype, self.device = _DTYPES[kind], trace.device

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        name, kwargs = _name_of(function), kwargs or {}
        if name == "where" and function is Tensor.where:
            name = "where_method"
        trace = _trace_among(args, kwargs)
        if trace is None:
            raise UntranslatableError(name)
        return trace.call(name, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise UntranslatableError(name)

    def __bool__(self) -> bool:
        raise UntranslatableError("a branch on a tensor's value")


class _ValuesFirst(torch.overrides.TorchFunctionMode):
    """Without a mode, Dynamo asks no `Value` what it means as a tensor's index."""

    def __torch_function__(self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if _trace_among(args, kwargs or {}) is None:
            return function(*args, **(kwargs or {}))
        return Value.__torch_function__(function, types, args, kwargs)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _name_of(function: Any) -> str:
    return str(function.__name__).strip("_")


def _trace_among(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Trace | None:
    for argument in (*args, *kwargs.values()):
        for each in argument if isinstance(argument, (tuple, list)) else (argument,):
            if isinstance(each, Value):
                return each.trace
    return None


class Part:
    """A tensor with some of its indices given, as `table[h]` in `table[h][j]`."""

    def __init__(self, trace: Trace, tensor: Tensor, indices: tuple[Any, ...]) -> None:
        self.trace, self.tensor, self.indices = trace, tensor, indices

    def __getitem__(self, indices: Any) -> "Value | Part":
        return self.trace.index(self.tensor, self.indices + _as_tuple(indices))


def _as_tuple(indices: Any) -> tuple[Any, ...]:
    return indices if isinstance(indices, tuple) else (indices,)


# ---- torch's operations, as steps. Each takes the trace, and then torch's own arguments ----


def _plain(operation: str, least: str = "bool") -> Callable[..., Value]:
    return lambda t, *operands: t.apply(operation, *operands, least=least)


def _logical(operation: str) -> Callable[..., Value]:
    return lambda t, *operands: t.apply(operation, *[t.cast(operand, "bool") for operand in operands])


def _rounding(operation: str) -> Callable[..., Value]:
    return lambda t, x: t.apply(operation, x) if x.kind == "float" else x


def _of_bools_or_numbers(of_bools: str, of_numbers: str) -> Callable[..., Value]:
    return lambda t, x, y: t.apply(of_bools if _kind_of(x) == _kind_of(y) == "bool" else of_numbers, x, y)


def _div(t: Trace, x: Any, y: Any, rounding_mode: str | None = None) -> Value:
    whole = "float" not in (_kind_of(x), _kind_of(y))
    if rounding_mode is not None and whole:
        return t.apply(f"{rounding_mode}_divide", x, y, least="int")
    if rounding_mode == "floor":  # torch takes the exact remainder off first
        raise UntranslatableError("floor division of floats")
    quotient = t.apply("divide", x, y, least="float")
    return quotient if rounding_mode is None else t.apply(rounding_mode, quotient)


def _remainder(t: Trace, x: Any, y: Any, rounding_mode: str = "floor") -> Value:
    if "float" in (_kind_of(x), _kind_of(y)):
        raise UntranslatableError("a remainder of floats")
    return t.apply("sub", x, t.apply("mul", _div(t, x, y, rounding_mode), y))


def _pow(t: Trace, x: Any, y: Any) -> Value:
    """A whole exponent is multiplied out, so it is part of the program."""
    if isinstance(x, (int, float)) and x > 0 and "float" in (_kind_of(x), _kind_of(y)):
        return t.apply("exp2", t.apply("mul", y, t.apply("log2", x, least="float")))
    if isinstance(y, (int, float)):
        base = t.cast(x, "float") if isinstance(y, float) or y < 0 else t.value(x)
        if y % 1:
            return t.apply("exp2", t.apply("mul", t.apply("log2", base), y))
        if 1 <= abs(y) <= 8:
            power = base
            for _ in range(int(abs(y)) - 1):
                power = t.apply("mul", power, base)
            return power if y > 0 else _div(t, 1, power)
    raise UntranslatableError("pow with these operands")


def _where(t: Trace, condition: Any, x: Any, y: Any) -> Value:
    kind = KINDS[max(KINDS.index(_kind_of(x)), KINDS.index(_kind_of(y)))]
    return t.step(kind, "where", t.cast(condition, "bool").place, t.cast(x, kind).place, t.cast(y, kind).place)


def _clamp(t: Trace, x: Any, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else _where(t, t.apply("lt", x, min), min, x)
    return x if max is None else _where(t, t.apply("gt", x, max), max, x)


def _full(t: Trace, like: Value, number: Any, dtype: Any = None) -> Value:
    return t.cast(number, like.kind if dtype is None else _kind_of_dtype(dtype))


def _new_full(t: Trace, like: Value, size: Any, number: Any, dtype: Any = None, device: Any = None) -> Value:
    if len(size):
        raise UntranslatableError("a new tensor with axes")
    return _full(t, like, number, dtype)


def _sigmoid(t: Trace, x: Any) -> Value:
    return t.apply("sigmoid", x, least="float")


def _softplus(t: Trace, x: Any) -> Value:
    return _where(t, t.apply("gt", x, 20), x, t.apply("log", t.apply("add", t.apply("exp", x, least="float"), 1)))


_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: _plain(name) for name in (*_COMPARISONS, "and", "or", "xor", "not")},
    **{name: _plain(name, "int") for name in ("sub", "neg", "abs", "lshift", "rshift")},
    **{name: _plain(name, "float") for name in _OF_FLOATS},
    **{f"logical_{name}": _logical(name) for name in ("and", "or", "xor", "not")},
    **{name: _rounding(name) for name in ("floor", "ceil", "trunc")},
    **{name: partial(Trace.cast, kind=name) for name in KINDS},
    "add": _of_bools_or_numbers("or", "add"),
    "mul": _of_bools_or_numbers("and", "mul"),
    "maximum": _of_bools_or_numbers("or", "maximum"),
    "minimum": _of_bools_or_numbers("and", "minimum"),
    "div": _div,
    "floordiv": lambda t, x, y: _div(t, x, y, "floor"),
    "mod": _remainder,
    "fmod": lambda t, x, y: _remainder(t, x, y, "trunc"),
    "pow": _pow,
    "square": lambda t, x: _pow(t, x, 2),
    "reciprocal": lambda t, x: _div(t, 1, x),
    "rsqrt": lambda t, x: _div(t, 1, t.apply("sqrt", x, least="float")),
    "log1p": lambda t, x: t.apply("log", t.apply("add", x, 1.0)),
    "sign": lambda t, x: t.cast(t.apply("sub", t.apply("gt", x, 0), t.apply("lt", x, 0), least="int"), x.kind),
    "sigmoid": _sigmoid,
    "silu": lambda t, x, inplace=False: t.apply("mul", x, _sigmoid(t, x)),
    "softplus": _softplus,
    "relu": lambda t, x, inplace=False: _where(t, t.apply("le", x, 0), 0, x),
    "where": _where,
    "where_method": lambda t, x, condition, y: _where(t, condition, x, y),
    "masked_fill": lambda t, x, condition, y: _where(t, condition, y, x),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda t, x, max: _clamp(t, x, None, max),
    "to": lambda t, x, dtype: t.cast(x, _kind_of_dtype(dtype)),
    "type_as": lambda t, x, other: t.cast(x, _kind_of(other)),
    "full_like": _full,
    "zeros_like": lambda t, x, dtype=None: _full(t, x, 0, dtype),
    "ones_like": lambda t, x, dtype=None: _full(t, x, 1, dtype),
    "new_full": _new_full,
    "new_zeros": lambda t, x, size, **kwargs: _new_full(t, x, size, 0, **kwargs),
    "new_ones": lambda t, x, size, **kwargs: _new_full(t, x, size, 1, **kwargs),
    "getitem": lambda t, tensor, indices: t.index(tensor, _as_tuple(indices)),
}
_ALIASES = {"truediv": "div", "true_divide": "div", "floor_divide": "floordiv", "remainder": "mod", "clip": "clamp"}
_ALIASES |= {"invert": "not", **{f"bitwise_{name}": name for name in ("and", "or", "xor", "not")}}
_ALIASES |= {"max": "maximum", "min": "minimum"}
_BINARY_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")


def _method(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: self.trace.call(name, self, *args, **kwargs)


def _reflected(name: str) -> Callable[..., Any]:
    return lambda self, other: self.trace.call(name, other, self)


for _name in (*_OPERATIONS, *_ALIASES):
    setattr(Value, _name, _method("where_method" if _name == "where" else _name))
for _name in (*_BINARY_OPERATORS, *_COMPARISONS, "neg", "abs", "invert"):
    setattr(Value, f"__{_name}__", _method(_name))
for _name in _BINARY_OPERATORS:
    setattr(Value, f"__r{_name}__", _reflected(_name))
