"""Internal: how a Hopper variant lays out its registers, shared memory and tensor maps."""

from typing import NamedTuple

from tunekit.kernels.call import Call, Strides, ceil_div
from tunekit.kernels.cuda.common import Work
from tunekit.kernels.family import Config, Variant
from tunekit.kernels.launch import TensorMap
from tunekit.problem import Spec

_ROW = 128  # bytes in a row of a swizzled chunk
_SLOT_BYTES, _TILES_BYTES = 16, 4 * 48  # sizeof(Slot) and sizeof(Shared::tiles)


class Registers(NamedTuple):
    producer: int
    consumer: int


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
    return {"qk_loaded": qk, "v_loaded": v, "edge_maps": any(size > _ROW and size % _ROW > 0 for size in (qk, v))}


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
    block_m, block_n, stages, q_stages = (int(config[name]) for name in ("block_m", "block_n", "stages", "q_stages"))
    qk_chunks = ceil_div(spec.dim * spec.qk_bytes, _ROW)
    v_chunks = ceil_div(2 * v_tile(spec, config) + 16 * int(config["sum_in_matmul"]), _ROW)
    kv_chunks = max(qk_chunks, v_chunks) if config["share_kv"] else qk_chunks + v_chunks
    rows = block_m * (q_stages * qk_chunks + int(config["tma_store"])) + block_n * stages * kv_chunks
    return rows * _ROW + (q_stages + 2 * stages) * _SLOT_BYTES + _TILES_BYTES


def tensor_maps(variant: Variant, call: Call, work: Work) -> list[TensorMap]:
    """The maps of Q, K, V and the output, then any edge maps. For ragged tensors, see `clipped` in shared.cuh."""
    spec, constants = variant.spec, variant.constants
    block_m, block_n, qk, v = constants["block_m"], constants["block_n"], constants["qk_loaded"], constants["v_loaded"]
    element, packed = spec.qk_bytes, spec.ragged == "packed"
    batches, pack_size, shift = 1 if packed else call.batch, work.pack_size, work.pack_shift
    keys, slides, back = (block_n, call.kv_rows + 1, block_n) if spec.ragged else (call.kv_rows, 1, 0)

    def by_query(tensor: str, dim: int, element: int, strides: Strides, width: int, rows: int, clip: bool) -> TensorMap:
        """Axes: column, head in its pack, query, pack, and batch or the sliding axis."""
        batch, head, row, queries = strides[0] * element, strides[1] * element, strides[2] * element, rows >> shift
        length, last, stride = (queries, call.q_rows + 1, row) if clip else (call.q_rows, batches, batch)
        sizes, box = (dim, pack_size, length, work.packs, last), (width // element, 1 << shift, queries, 1, 1)
        return TensorMap(
            tensor, element, sizes, (head, row, head * pack_size, stride), box, _ROW, -queries * row * clip
        )

    def by_key(tensor: str, dim: int, element: int, strides: Strides, width: int) -> TensorMap:
        """Axes: column, key, the sliding axis, head, batch."""
        batch, head, row = strides[0] * element, strides[1] * element, strides[2] * element
        sizes, box = (dim, keys, slides, call.kv_heads, batches), (width // element, block_n, 1, 1, 1)
        return TensorMap(tensor, element, sizes, (row, row, head, batch), box, _ROW, -back * row)

    def inputs(qk_width: int, v_width: int) -> list[TensorMap]:
        return [
            by_query("q", spec.dim, element, call.q_strides, qk_width, block_m, False),
            by_key("k", spec.dim, element, call.k_strides, qk_width),
            by_key("v", spec.v_dim, 2, call.v_strides, v_width),
        ]

    maps = [*inputs(min(qk, _ROW), min(v, _ROW)), by_query("out", spec.v_dim, 2, call.out_strides, _ROW, 16, packed)]
    return maps + inputs(qk % _ROW or _ROW, v % _ROW or _ROW) if constants["edge_maps"] else maps
