"""How a paged variant lays out its registers and shared memory, where that differs from a contiguous one."""

from collections import ChainMap
from typing import cast

from tunekit.kernels.call import ceil_div
from tunekit.kernels.cuda.sm90.common import ROW, Registers
from tunekit.kernels.cuda.sm90.forward import layout as contiguous
from tunekit.kernels.family import Config, Value
from tunekit.kernels.target import RESERVED_SHARED, Target
from tunekit.problem import Spec

_MOST_NARROW_STAGES = 4
_SLOT_BYTES, _SCHEDULER_BYTES = 16, 96  # sizeof(Slot), and what `PagedShared` always adds

# Where they differ from `contiguous.REGISTERS`: these producers have more to do.
_REGISTERS = contiguous.REGISTERS | {(64, 2): Registers(56, 200)}
# The same, where the warpgroup that widens an 8-bit cache has as many as the producer's.
_WIDENING_REGISTERS = {(64, 1): Registers(120, 248), (64, 2): Registers(40, 160), (128, 1): Registers(40, 216)}


def as_contiguous(config: Config, **changes: Value) -> Config:
    """The config of the contiguous kernel with the same consumers. Separate warps load K and V, into a ring each.

    It reads no knob itself: a search learns from those that a rule reads.
    """
    return ChainMap({"share_kv": False, "bias_stages": 0, **changes}, cast(dict[str, Value], config))


def registers(spec: Spec, config: Config) -> Registers | None:
    table = _WIDENING_REGISTERS if spec.kv_dtype else _REGISTERS
    return table.get((int(config["block_m"]), int(config["blocks_per_sm"])))


def narrow_stages(spec: Spec, config: Config, target: Target) -> int:
    """Buffers for K in 8 bits, and as many for V: they take the shared memory that is left."""
    if not spec.kv_dtype:
        return 0
    room = target.shared_per_sm // int(config["blocks_per_sm"]) - RESERVED_SHARED - _fixed_bytes(spec, config)
    return max(1, min(room // _narrow_stage_bytes(spec, config), _MOST_NARROW_STAGES))


def shared_bytes(spec: Spec, config: Config, target: Target) -> int:
    return _fixed_bytes(spec, config) + narrow_stages(spec, config, target) * _narrow_stage_bytes(spec, config)


def _fixed_bytes(spec: Spec, config: Config) -> int:
    return contiguous.shared_bytes(spec, as_contiguous(config)) + _SCHEDULER_BYTES


def _narrow_stage_bytes(spec: Spec, config: Config) -> int:
    chunks = ceil_div(spec.dim, ROW) + ceil_div(contiguous.v_tile(spec, config), ROW)
    return chunks * int(config["block_n"]) * ROW + 2 * _SLOT_BYTES


def row_bytes(spec: Spec, config: Config) -> tuple[int, int, int]:
    """What is loaded of each row of Q, K and V."""
    return 2 * spec.dim, spec.k_bytes * spec.dim, spec.v_bytes * contiguous.v_tile(spec, config)
