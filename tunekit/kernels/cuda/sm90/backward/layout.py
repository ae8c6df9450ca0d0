"""How a Hopper backward variant lays out its registers and shared memory."""

from tunekit.kernels.call import ceil_div
from tunekit.kernels.cuda.backward.work import piece, statistics_bytes
from tunekit.kernels.cuda.sm90.common import ROW, Registers
from tunekit.kernels.family import Config
from tunekit.kernels.target import Target
from tunekit.problem import Spec

# By (block_n, blocks_per_sm). A block's warpgroups trade registers, and may not ask for more than it started with.
_REGISTERS = {
    (64, 1): Registers(255, 255),
    (64, 2): Registers(40, 216),
    (64, 3): Registers(24, 136),
    (128, 1): Registers(24, 240),
    (192, 1): Registers(32, 160),
}
_BESIDE_DQ_GROUP, DQ_GROUP_REGISTERS = Registers(24, 208), 72
_ADDRESS_REGISTERS = 16
_SLOT_BYTES, _LINKS = 16, 8
_RECORD_BYTES = 3 * 32 + 4 * 36 + 8 * 28 + _LINKS * 12  # handovers, tiles, steps and links


def registers_of(config: Config) -> Registers | None:
    """None where so many thread blocks cannot share an SM."""
    registers = _REGISTERS.get((int(config["block_n"]), int(config["blocks_per_sm"])))
    return _BESIDE_DQ_GROUP if registers and config["dq_group"] else registers


def live_registers(spec: Spec, config: Config) -> int:
    """A lower bound on a consumer's registers: dK, dV, any K and V, and a step's scores or a piece of dQ."""
    scores = int(config["block_m"]) // 2
    gradients, step = (spec.dim + spec.v_dim) // 2, 2 * scores
    if config["schedule"] == "two_passes":
        gradients = max(spec.dim, spec.v_dim) // 2
    elif config["schedule"] == "overlapped":
        step += scores // 2
    elif config["schedule"] == "frugal" and not (spec.softcap or spec.dropout or spec.score_mod):
        step -= scores // 2
    held = (spec.dim + spec.v_dim) // 4 if config["kv_in_registers"] else 0
    return gradients + held + max(step, piece(spec, config) // 2) + _ADDRESS_REGISTERS


def stages_bias(spec: Spec, config: Config, target: Target) -> bool:
    """Whether blocks of a 16-bit bias come through shared memory, as they do wherever there is room for them."""
    blocks = target.blocks_that_fit(_own_bytes(spec, config) + _bias_bytes(config))
    return spec.mask == "additive" and blocks >= int(config["blocks_per_sm"])


def shared_bytes(spec: Spec, config: Config, target: Target) -> int:
    """sizeof(Shared), as the kernel asserts."""
    return _own_bytes(spec, config) + (_bias_bytes(config) if stages_bias(spec, config, target) else 0)


def _bias_bytes(config: Config) -> int:
    return 2 * int(config["stages"]) * int(config["block_m"]) * int(config["block_n"])


def _own_bytes(spec: Spec, config: Config) -> int:
    block_m, block_n = int(config["block_m"]), int(config["block_n"])
    stages, kv_stages, ds_stages = int(config["stages"]), int(config["kv_stages"]), int(config["ds_stages"])
    chunks = ceil_div(2 * spec.dim, ROW) + ceil_div(2 * spec.v_dim, ROW)
    matrices = (kv_stages * block_n + stages * block_m) * chunks * ROW + ds_stages * block_m * block_n * 2
    staging = block_n // 64 * (256 * piece(spec, config) if config["dq_staged"] else 16)
    slots = (kv_stages + 2 * stages + ds_stages + _LINKS) * _SLOT_BYTES
    return 16 * ceil_div(matrices + staging + stages * statistics_bytes(spec, block_m) + slots + _RECORD_BYTES, 16)
