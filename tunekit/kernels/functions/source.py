"""A mask function, or a score function and its derivative, as lines of CUDA or Triton.

Both languages take the same expressions. common/operations.cuh and parts/operations.py.j2 define what they call.
"""

import re
from functools import lru_cache
from typing import Any, NamedTuple

from tunekit.kernels.functions.learned import LEARNED, LearnedLoad, follows_diagonals, learned_loads
from tunekit.kernels.functions.program import ARGUMENTS, ELEMENTS, Instruction, Program, behind, program_of


class Rule(NamedTuple):
    """{0}, {1} and {2} are the operands, and {result} is the value."""

    value: str
    # For each operand, its derivative {d} times the partial one; none for a step function.
    partials: tuple[str, ...] = ()


_SYMBOLS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_SYMBOLS |= {"and": "&", "or": "|", "xor": "^", "lshift": "<<", "rshift": ">>"}
_RULES = {
    **{name: Rule(f"{{0}} {symbol} {{1}}") for name, symbol in _SYMBOLS.items()},
    **{name: Rule(f"{name}({{0}})") for name in ("floor", "ceil")},
    **{name: Rule(f"{name}({{0}}, {{1}})") for name in ("floor_divide", "position")},
    "trunc": Rule("where({0} < 0, ceil({0}), floor({0}))"),
    "trunc_divide": Rule("trunc_divide({0}, {1})"),
    "not": Rule("~{0}"),
    **dict.fromkeys(("cast", LEARNED), Rule("{0}", ("{d}",))),
    "add": Rule("{0} + {1}", ("{d}", "{d}")),
    "sub": Rule("{0} - {1}", ("{d}", "-{d}")),
    "neg": Rule("-{0}", ("-{d}",)),
    "mul": Rule("{0} * {1}", ("{d} * {1}", "{d} * {0}")),
    "divide": Rule("divide({0}, {1})", ("fast_divide({d}, {1})", "fast_divide(-{d} * {result}, {1})")),
    "abs": Rule("abs({0})", ("{d} * sign({0})",)),
    "maximum": Rule("maximum({0}, {1})", ("{d} * share({0} - {1})", "{d} * share({1} - {0})")),
    "minimum": Rule("minimum({0}, {1})", ("{d} * share({1} - {0})", "{d} * share({0} - {1})")),
    "where": Rule("where({0}, {1}, {2})", ("", "where({0}, {d}, ZERO)", "where({0}, ZERO, {d})")),
    "exp": Rule("exp({0})", ("{d} * {result}",)),
    "exp2": Rule("exp2({0})", ("fast_divide({d} * {result}, LOG2_E)",)),
    "log": Rule("log({0})", ("fast_divide({d}, {0})",)),
    "log2": Rule("log2({0})", ("fast_divide({d} * LOG2_E, {0})",)),
    "sin": Rule("sin({0})", ("{d} * cos({0})",)),
    "cos": Rule("cos({0})", ("-{d} * sin({0})",)),
    "tanh": Rule("tanh({0})", ("{d} * (1 - {result} * {result})",)),
    "sigmoid": Rule("sigmoid({0})", ("{d} * {result} * (1 - {result})",)),
    "sqrt": Rule("sqrt({0})", ("fast_divide({d}, 2 * {result})",)),
    "erf": Rule("erf({0})", ("{d} * TWO_BY_ROOT_PI * exp(-{0} * {0})",)),
}
_CUDA_TYPES = {"bool": "bool", "int": "int", "long": "i64", "float": "float"}
_TRITON_TYPES = {"int": "tl.int32", "long": "tl.int64", "float": "tl.float32"}
_IN_TRITON = re.compile(r"\b(?=(floor|ceil|where|abs|maximum|minimum|exp2?|log2?|sin|cos|erf|sigmoid)\()")
_PLACES = frozenset({"query", "key"})
_UNIT_SLOPE = "ONE"
_STEEP_AT_ZERO = frozenset({"sqrt", "log", "log2"})  # after a relu, 0 times their infinite slope must give 0


@lru_cache(maxsize=64)
def score_constants(digest: str | None, language: str) -> dict[str, Any] | None:
    """The templates' variable `score_mod`."""
    if digest is None:
        return None
    program = program_of(digest)
    writer, loads = _Writer(program, language), learned_loads(digest)
    # What is learned may depend on the score by a step function, which the slope does not show.
    pairs = zip(program, writer.slopes, strict=True)
    steps_with_the_score = any("score" in step.arguments and not slope for step, slope in pairs)
    return {
        "digest": digest,
        "lines": writer.lines,
        "result": writer.names[-1],
        "slope": writer.slopes[-1] or "ZERO",
        "has_slope": writer.slopes[-1] != _UNIT_SLOPE or (bool(loads) and steps_with_the_score),
        "ranges": writer.ranges,
        "learned": [_learned_constants(program, language, load) for load in loads],
        "learned_end": max(loads, key=lambda load: load.tensor).end if loads else None,
    }


def _learned_constants(program: Program, language: str, load: LearnedLoad) -> dict[str, Any]:
    writer = _Writer(program, language, variable=load.step)
    return {
        "lines": writer.lines,
        "place": writer.names[load.place],
        "slope": writer.slopes[-1] or "ZERO",
        "follows_diagonals": follows_diagonals(program, load.place),
    }


@lru_cache(maxsize=64)
def mask_constants(digest: str | None, score_mod: str | None, language: str) -> dict[str, Any] | None:
    """The templates' variable `mask_mod`. Its numbers and tensors follow those of any score_mod."""
    if digest is None:
        return None
    writer = _Writer(behind(program_of(score_mod) if score_mod else (), program_of(digest)), language)
    return {"lines": writer.lines, "result": writer.names[-1]}


class _Writer:
    """Takes the steps in order, and carries each one's derivative with respect to the score, or another step, along."""

    def __init__(self, program: Program, language: str, variable: int = 0) -> None:
        self._is_cuda = language == "cuda"
        self.lines: list[str] = []
        self.names: list[str] = []
        self.slopes: list[str | None] = []  # None where it is zero
        self.ranges: list[str] = []  # conditions that the linear indices lie within their axes
        self._is_linear: list[bool] = []  # whether a step only adds and subtracts the query and the key
        for step in program:
            self._write(step, [program[operand] for operand in step.operands])
            if len(self.slopes) == variable + 1:
                self.slopes[variable] = _UNIT_SLOPE

    def _write(self, step: Instruction, sources: list[Instruction]) -> None:
        operands = [self.names[operand] for operand in step.operands]
        if step.operation in ARGUMENTS:
            name, slope = step.operation, None
        elif step.operation == "number":
            name, slope = f"{'p' if self._is_cuda else 'call'}.number_{step.slot}", None
        elif step.operation == "cast" and sources[0].kind == step.kind:
            name, slope = operands[0], self.slopes[step.operands[0]]
        else:
            name = self._assign(step.kind, f"x{len(self.names)}", self._value(step, operands))
            slope = self._slope(step, operands, name)
        self.names.append(name)
        self.slopes.append(slope)
        is_sum = step.operation in ("add", "sub", "neg") and all(self._is_linear[each] for each in step.operands)
        self._is_linear.append(is_sum or step.operation in _PLACES or not step.arguments & {"score", *_PLACES})

    def _value(self, step: Instruction, operands: list[str]) -> str:
        if step.operation in ELEMENTS:
            return self._load(step, operands[0])
        if step.operation == "cast" and step.kind == "bool":
            return f"{operands[0]} != 0"
        if step.operation == "cast" and not self._is_cuda:
            return f"{operands[0]}.to({_TRITON_TYPES[step.kind]})"
        if step.operation == "not" and step.kind == "bool":
            return f"{operands[0]} == 0"
        if step.operation == "divide" and "score" in step.arguments:
            return "fast_divide({}, {})".format(*operands)
        value = _RULES[step.operation].value.format(*operands)
        if step.operation == "position" and self._is_cuda and step.arguments & _PLACES:
            index, size = operands
            if self._is_linear[step.operands[0]]:
                self.ranges.append(f"u32({index}) < u32({size})")
                return f"IN_RANGE ? {index} : {value}"
        return value

    def _load(self, step: Instruction, offset: str) -> str:
        if self._is_cuda:
            return f"load_{step.operation}(p.captured_{step.slot}, {offset})"
        element = "uint8" if step.kind == "bool" else step.operation
        loaded = f"load_element(call.captured_{step.slot}, {offset}, tl.{element})"
        return f"{loaded} != 0" if step.kind == "bool" else f"{loaded}.to({_TRITON_TYPES[step.kind]})"

    def _slope(self, step: Instruction, operands: list[str], name: str) -> str | None:
        if step.kind != "float" or step.operation in ELEMENTS:
            return None
        partials = zip(_RULES[step.operation].partials, step.operands, strict=False)
        terms = [
            partial.format(*operands, result=name, d=self.slopes[operand])
            for partial, operand in partials
            if self.slopes[operand]
        ]
        if terms and step.operation in _STEEP_AT_ZERO and (inner := self.slopes[step.operands[0]]) != _UNIT_SLOPE:
            terms = [f"where({inner} == 0, ZERO, {terms[0]})"]
        if not terms or terms == [_UNIT_SLOPE]:
            return _UNIT_SLOPE if terms else None
        return self._assign("float", f"d{name}", " + ".join(terms).replace(f"{_UNIT_SLOPE} * ", ""))

    def _assign(self, kind: str, name: str, value: str) -> str:
        if self._is_cuda:
            self.lines.append(f"const {_CUDA_TYPES[kind]} {name} = {value};")
        else:
            self.lines.append(f"{name} = {_IN_TRITON.sub('tl.', value)}")
        return name
