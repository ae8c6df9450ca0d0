"""How a Hopper variant lays out its registers and shared memory."""

from tunekit.kernels.call import ceil_div
from tunekit.kernels.cuda.sm90.common import ROW, Registers
from tunekit.kernels.family import Config
from tunekit.kernels.target import for_arch
from tunekit.problem import Spec

_HOPPER = for_arch("sm_90")
_SLOT_BYTES, _LISTED_BYTES, _TILES_BYTES = 16, 8, 4 * 48  # sizeof(Slot), sizeof(ListedBlock), sizeof(Shared::tiles)


# By (block_m, blocks_per_sm). A block starts with an equal share of the SM's 65,536 registers for each thread, rounded
# down to 8. Its warpgroups then trade, and would wait for ever if they asked for more than that in all.
REGISTERS = {
    (64, 1): Registers(255, 255),
    (64, 2): Registers(32, 224),
    (64, 3): Registers(24, 136),
    (64, 4): Registers(24, 104),
    (128, 1): Registers(40, 232),
    (128, 2): Registers(32, 104),
    (192, 1): Registers(32, 160),
    (256, 1): Registers(32, 112),
}


def v_tile(spec: Spec, config: Config) -> int:
    """A tile's output columns. Parts begin at whole chunks, so that a chunk's store stays within its part."""
    splits = int(config["v_splits"])
    return spec.v_dim if splits == 1 else 64 * ceil_div(spec.v_dim, 64 * splits)


def loaded(spec: Spec, config: Config) -> dict[str, int]:
    """The bytes that are loaded of each row, and whether some row's last chunk needs a map of its own."""
    qk, v = spec.dim * spec.qk_bytes, 2 * v_tile(spec, config)
    if config["share_kv"]:  # V overwrites the zeros behind K, so each load must bring them again
        qk += qk % 32
    return {"qk_loaded": qk, "v_loaded": v, "edge_maps": any(size > ROW and size % ROW > 0 for size in (qk, v))}


def live_registers(spec: Spec, config: Config) -> int:
    """A lower bound on a consumer's registers: scores, weights, output, Q, and addresses and softmax state."""
    block_n = int(config["block_n"])
    live = block_n // 2 + block_n // 4 + v_tile(spec, config) // 2 + 4 * int(config["sum_in_matmul"]) + 18
    if config["q_in_registers"]:
        live += 4 * ceil_div(spec.dim * spec.qk_bytes, 32)
    if config["rescale"] == "optimistic" and config["overlap"] != "none":
        live += block_n // 4
    return live


def shared_bytes(spec: Spec, config: Config) -> int:
    """sizeof(Shared), as the kernel asserts."""
    return _shared_bytes(spec, config, bias_stages(spec, config))


def _shared_bytes(spec: Spec, config: Config, bias_buffers: int) -> int:
    block_m, block_n, stages, q_stages = (int(config[name]) for name in ("block_m", "block_n", "stages", "q_stages"))
    qk_chunks = ceil_div(spec.dim * spec.qk_bytes, ROW)
    v_chunks = ceil_div(2 * v_tile(spec, config) + 16 * int(config["sum_in_matmul"]), ROW)
    kv_chunks = max(qk_chunks, v_chunks) if config["share_kv"] else qk_chunks + v_chunks
    rows = block_m * (q_stages * qk_chunks + int(config["tma_store"])) + block_n * stages * kv_chunks
    size = rows * ROW + (q_stages + 2 * stages) * _SLOT_BYTES + _TILES_BYTES
    if spec.mask:
        size += stages * _LISTED_BYTES
    if bias_buffers:
        size += bias_buffers * (block_m * max(bias_box_bytes(spec, config), block_n * spec.mask_bytes) + _SLOT_BYTES)
    return size


def bias_stages(spec: Spec, config: Config) -> int:
    """A config is tuned with a 16-bit mask. An fp32 one, which is the same problem, gets as many of them as fit."""
    stages = int(config["bias_stages"]) if spec.additive else 0
    if spec.mask == "additive_fp32":
        while stages and _HOPPER.blocks_that_fit(_shared_bytes(spec, config, stages)) < int(config["blocks_per_sm"]):
            stages -= 1
    return stages


def warps_can_copy(spec: Spec, config: Config) -> bool:
    """Their own rows of a bias, with cp.async. That takes two buffers, and more registers than four warpgroups have."""
    return bias_stages(spec, config) >= 2 and int(config["block_m"]) < 256


def bias_box_bytes(spec: Spec, config: Config) -> int:
    """StagedBias::PITCH. Only with a box of ROW bytes is the bias swizzled."""
    block_n, element = int(config["block_n"]), spec.mask_bytes
    return ROW if element == 2 and block_n % 64 == 0 else (block_n + 8) * element
