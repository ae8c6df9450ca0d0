"""What the Triton families share: their kernels' parameter, the problem's constants and the mask's plan."""

import math
from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any

from tunekit.kernels.block_mask import BlockMap
from tunekit.kernels.build.binary import Binary
from tunekit.kernels.call import MAX_DIM, Call, ceil_div
from tunekit.kernels.family import Config
from tunekit.kernels.functions.program import ELEMENTS, program_of
from tunekit.kernels.functions.source import mask_constants, score_constants
from tunekit.kernels.launch import Launch, Pointer, Scalar, Workspace
from tunekit.kernels.mask_plan import CELL, PlanLayout
from tunekit.kernels.parameters import parameters
from tunekit.kernels.target import Target
from tunekit.kernels.triton.launch import triton_launch
from tunekit.problem import Spec

REGISTERS_PER_SM = 65536
_BIAS_BYTES = 4  # of a score in shared memory, at most
_PLAN_CELLS = 4
_SPARE_ROWS = 32  # for each program that looks for them
_TYPES = {"fp16": "float16", "bf16": "bfloat16", "int8": "int8", "e4m3": "float8e4nv"}
_NUMBER_TYPES = {"i": "tl.int32", "f": "tl.float32"}

# A family's own fields of the parameter: each one's meaning, and the element that it points to or "" for an int32.
OwnFields = Mapping[str, tuple[str, str]]
_PLAN_FIELDS: OwnFields = {"cells": ("of the mask's plan; absent if it has none", "uint16"), "bits": ("", "int32")}
_MAP_FIELDS: OwnFields = {"states": ("of a BlockMask's blocks", "int8")}


def unsupported(spec: Spec, target: Target) -> Iterator[str]:
    if 0 < target.capability < 80:
        yield f"triton needs sm_80 or later, not {target.arch}"
    if spec.dim % (16 // spec.k_bytes) or spec.v_dim % (16 // spec.v_bytes):
        yield "dim and v_dim must be multiples of 8, and an 8-bit dim of 16"
    if max(spec.dim - spec.v_dim if spec.latent else spec.dim, spec.v_dim) > MAX_DIM:
        yield f"dim and v_dim must be at most {MAX_DIM}, and a latent dim at most that much above v_dim"


def interpreter_redundancies(config: Config, default: Config) -> Iterator[str]:
    if any(config[name] != value for name, value in default.items() if not name.startswith("block_")):
        yield "only the tile sizes matter in the interpreter"
    if min(int(config["block_m"]), int(config["block_n"])) < 64:
        yield "small tiles are slow in the interpreter"


def stages(spec: Spec, config: Config) -> int:
    """Triton's pipeliner fails on a load whose address depends on a matmul, so such a score_mod gets no pipeline."""
    steps = program_of(spec.score_mod) if spec.score_mod else ()
    loads_by_score = any(step.operation in ELEMENTS and "score" in step.arguments for step in steps)
    return 1 if loads_by_score else int(config["stages"])


def staged_bytes(spec: Spec) -> int:
    """What a score takes in each stage of shared memory: its bias, or what the functions load for it."""
    steps = [step for digest in (spec.score_mod, spec.mask_mod) if digest for step in program_of(digest)]
    loads = [step for step in steps if step.operation in ELEMENTS and {"query", "key"} <= step.arguments]
    return _BIAS_BYTES * spec.additive + sum(8 if step.kind == "long" else 4 for step in loads)


def widens(dtype: str | None, target: Target) -> bool:
    """Whether a tensor is loaded as bytes and made fp16, for want of e4m3 on the card."""
    return dtype == "e4m3" and target.capability < 89


def problem_constants(spec: Spec, target: Target, own: OwnFields) -> dict[str, Any]:
    """The variables of parts/problem.py.j2 and of the other shared parts."""
    aligned = [tensor.name for tensor in parameters(spec.features).tensors if tensor.element in ("q", "k", "v", "half")]
    aligned += ["d_mask"] if spec.mask_gradient else []
    return {
        "dim": spec.dim,
        "v_dim": spec.v_dim,
        "dtype": _TYPES[spec.dtype],
        "quantised_qk": spec.qk_dtype is not None,
        "quantised_cache": spec.kv_dtype is not None,
        "left_edge": spec.window,
        "right_edge": spec.window or spec.causal,
        "alibi": spec.alibi,
        "softcap": spec.softcap,
        "sinks": spec.sinks,
        "dropout": spec.dropout,
        "paged": spec.paged,
        "ragged": spec.ragged or "",
        "mask": "bool" if spec.block_mask else (spec.mask or "").removesuffix("_fp32"),
        "block_mask": spec.block_mask,
        "mask_cell": spec.block_mask and math.gcd(spec.block_mask[0], CELL),
        "has_functions": bool(spec.score_mod or spec.mask_mod),
        "mask_mod": mask_constants(spec.mask_mod, spec.score_mod, "triton"),
        "score_mod": score_constants(spec.score_mod, "triton"),
        "plan_cells": _PLAN_CELLS,
        "spare_rows": _SPARE_ROWS,
        "fields": list(_fields(spec, target, own)),
        "aligned_fields": [*aligned, "workspace", *(name for name, (_, element) in own.items() if element)],
    }


def _fields(spec: Spec, target: Target, own: OwnFields) -> Iterator[tuple[str, str, str]]:
    """The name, type and meaning of each field of the parameter."""

    def stored_as(dtype: str | None) -> str:
        return "uint8" if widens(dtype, target) else _TYPES[dtype or spec.dtype]

    elements = {
        "q": stored_as(spec.qk_dtype),
        "k": stored_as(spec.qk_dtype or spec.kv_dtype),
        "v": stored_as(spec.kv_dtype),
        "half": stored_as(None),
        "mask": {"bool": "uint8", "additive_fp32": "float32"}.get(spec.mask or "", stored_as(None)),
    }
    shared = parameters(spec.features, spec.score_mod, spec.mask_mod)
    for tensor in shared.tensors:
        yield tensor.name, f"tl.pointer_type(tl.{elements.get(tensor.element, tensor.element)})", ""
    strides = [number.name for number in shared.numbers if number.code == "q"]
    for tensor_name, _ in groupby(name.rpartition("_")[0] for name in strides):
        yield f"{tensor_name}_strides", "MaskStrides" if tensor_name.endswith("mask") else "Strides", ""
    for number in shared.numbers[len(strides) :]:
        yield number.name, _NUMBER_TYPES[number.code], ""
    for name, (meaning, element) in _with_plan(spec, own).items():
        yield name, f"tl.pointer_type(tl.{elements.get(element, element)})" if element else "tl.int32", meaning


def _with_plan(spec: Spec, own: OwnFields) -> OwnFields:
    if spec.block_mask:
        return {**own, **_MAP_FIELDS}
    return {**own, **_PLAN_FIELDS} if spec.mask else own


def launch(
    spec: Spec,
    binary: Binary,
    call: Call,
    programs: Mapping[str, int],
    own: OwnFields,
    values: Mapping[str, int | Pointer],
    workspace: Workspace,
) -> Launch:
    """These kernels, each with its number of programs, between those that plan a mask and fill spare rows."""
    if spec.ragged == "packed":
        rows = max(call.q_rows, call.kv_rows) if spec.backward else call.q_rows
        programs = {**programs, "spare_rows": ceil_div(rows, _SPARE_ROWS)}
    if spec.block_mask:
        blocks = BlockMap.of(spec, call)
        programs = {"map_blocks": blocks.all_rows, **programs}
        values = {**values, "states": workspace.reserve(blocks.bytes)}
    elif spec.mask:
        layout = PlanLayout.of(spec, call)
        plan = Pointer("mask_plan" if call.mask_planned else None)
        # A pass over a bias for each head and query would cost as much as it could save.
        if not call.mask_planned and (spec.mask == "bool" or layout.heads == 1 or layout.rows == 1):
            plan = workspace.reserve(layout.bytes)
            spans = layout.batches * layout.heads * layout.spans
            programs = {"plan_mask": spans * ceil_div(layout.row_cells, _PLAN_CELLS), **programs}
        values = {**values, "cells": plan, "bits": plan._replace(offset=plan.offset + layout.bits_offset)}
    shared = parameters(spec.features, spec.score_mod, spec.mask_mod)
    arguments: list[Scalar | Pointer] = [*shared.pointers, *map(Scalar, shared.codes, shared.values(call))]
    for name in _with_plan(spec, own):
        value = values[name]
        arguments.append(value if isinstance(value, Pointer) else Scalar("i", value))
    return triton_launch(binary, [(kernel, [count], arguments) for kernel, count in programs.items()], workspace.bytes)


def block_slots(target: Target, warps: int, binary: Binary) -> int:
    """How many blocks of the main kernel the card holds at once."""
    by_registers = REGISTERS_PER_SM // (32 * warps * max(binary.registers, 128))
    return target.sms * max(1, min(target.blocks_that_fit(binary.shared_bytes), by_registers))


def fits_in_registers(floats: int, warps: int) -> bool:
    return floats <= min(32 * warps * 256, REGISTERS_PER_SM)


def power_of_two(size: int, least: int = 16) -> int:
    return max(least, 1 << (size - 1).bit_length())
