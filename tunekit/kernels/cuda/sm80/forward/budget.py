"""What a `cuda_sm80` config takes of an SM. Each function reads as few knobs as it can."""

from tunekit.kernels.call import ceil_div
from tunekit.kernels.family import Config
from tunekit.kernels.target import Target
from tunekit.problem import Spec

MAX_REGISTERS = 255
_REGISTERS_PER_SCHEDULER, _SCHEDULERS = 16384, 4
_MAX_WARPS_PER_SM = 16  # more would leave a thread under 128 registers
_FEATURE_REGISTERS = 6  # for each slab, of a mask or of dropout


def v_tile(spec: Spec, config: Config) -> int:
    """The output columns of one tile."""
    return 8 * ceil_div(spec.v_dim, 8 * int(config["v_splits"]))


def slabs(config: Config) -> int:
    """The slabs of 16 rows that one warp owns."""
    return int(config["block_m"]) // (16 * int(config["warps"]))


def buffers(config: Config) -> int:
    """How many tiles, of K or of V, shared memory holds."""
    return int(config["stages"]) * (1 if config["share_kv"] else 2)


def bias_stages(spec: Spec, config: Config, target: Target) -> int:
    """A config is tuned with a 16-bit mask. An fp32 one, which is the same problem, gets its buffer if that fits."""
    stages = int(config["bias_stages"]) if spec.additive else 0
    if spec.mask == "additive_fp32" and _shared_bytes(spec, config, stages) > target.shared_per_block:
        return 0
    return stages


def shared_bytes(spec: Spec, config: Config, target: Target) -> int:
    """The layout is in sm80/forward/shared_tile.cuh, which asserts this size."""
    return _shared_bytes(spec, config, bias_stages(spec, config, target))


def _shared_bytes(spec: Spec, config: Config, bias_buffers: int) -> int:
    rows, keys, columns = int(config["block_m"]), int(config["block_n"]), v_tile(spec, config)
    v_buffer = keys * (max(spec.dim, columns) if config["share_kv"] else columns)
    ring = int(config["stages"]) * (v_buffer if config["share_kv"] else v_buffer + keys * spec.dim)
    q_start = ring - v_buffer if config["q_in_registers"] else ring
    bias = bias_buffers * rows * (keys + 8) * spec.mask_bytes
    return max(2 * max(ring, q_start + rows * spec.dim) + bias, 2 * rows * columns)


def registers(spec: Spec, config: Config) -> int:
    """About how many registers a thread needs so as not to spill."""
    keys, columns = int(config["block_n"]), v_tile(spec, config)
    each_slab = (columns + keys) // 2 + (spec.dim // 4 if config["q_in_registers"] else 4) + 10
    k_fragments = keys * spec.dim // 64 if config["k_fragments"] == "all" else 8
    held = 0 if config["async_copy"] else keys * (spec.dim + columns) // (64 * int(config["warps"]))
    each_slab += _FEATURE_REGISTERS * (bool(spec.mask) + bool(spec.dropout))
    list_walks = 12 if spec.mask else 0
    return slabs(config) * each_slab + k_fragments + held + list_walks + 28


def blocks_per_sm(spec: Spec, config: Config, target: Target) -> int:
    """As many as registers and shared memory allow. The compiler is told, and spends what registers that leaves."""
    per_warp = 32 * 8 * ceil_div(min(registers(spec, config), MAX_REGISTERS), 8)
    warps = min(_SCHEDULERS * (_REGISTERS_PER_SCHEDULER // per_warp), _MAX_WARPS_PER_SM)
    return min(warps // int(config["warps"]), target.blocks_that_fit(shared_bytes(spec, config, target)))
