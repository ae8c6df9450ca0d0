"""The kernels of one Hopper backward call."""

from tunekit.kernels.build.binary import Binary
from tunekit.kernels.call import Call, ceil_div
from tunekit.kernels.cuda.backward import parts
from tunekit.kernels.cuda.backward.work import (
    BackwardWork,
    Extents,
    Offsets,
    Sums,
    divide,
    extents_of,
    piece,
    workspace,
)
from tunekit.kernels.cuda.sm90.aligned_bias import launch_with_copy, needs_copy, suits_copy_engine
from tunekit.kernels.cuda.sm90.common import ROW, rows_map
from tunekit.kernels.family import Variant
from tunekit.kernels.launch import Argument, Launch, Step, TensorMap

OWN_FIELDS = (*Extents._fields, *BackwardWork._fields, *Offsets._fields, "bias_has_map")
_WARPGROUP = 128  # threads
_STRIP = 32  # columns that a thread block of `add_shares` takes


def launch(variant: Variant, binary: Binary, call: Call) -> Launch:
    spec, config = variant.spec, variant.config
    wants_a_copy = variant.constants["stages_bias"] and needs_copy(spec, call)
    if wants_a_copy and (with_copy := launch_with_copy(variant, binary, call)):
        return with_copy
    block_m, block_n = int(config["block_m"]), int(config["block_n"])
    work, extents = divide(spec, call, config, variant.target), extents_of(spec, call, block_m, block_n)
    kv_sums = work.parts if work.shares_apart else int(work.parts > 1)
    sums = Sums(piece(spec, config), of_dq=call.kv_seq > block_n, of_kv=kv_sums)
    space = workspace(spec, call, block_m, block_n, extents, sums)
    struct = parts.struct(variant, call, space, (*extents, *work, *space, suits_copy_engine(spec, call)))

    batches = 1 if spec.ragged == "packed" else call.batch
    items = batches * call.kv_heads * work.parts * extents.key_tiles
    grid = (min(variant.target.sms * int(config["blocks_per_sm"]), items), 1, 1)
    threads = _WARPGROUP * (1 + block_n // 64 + bool(config["dq_group"]))
    arguments: list[Argument] = [*_tensor_maps(variant, call), struct]
    steps = parts.first_steps(variant, call, extents, struct)
    steps.append(Step("attention", grid, threads, binary.shared_bytes, arguments, early=True))
    if config["dq_sum"] == "unordered" and sums.of_dq:
        pieces = block_m // 64 * ceil_div(spec.dim, sums.piece)
        grid = (parts.query_blocks(spec, call, extents), pieces, 1)
        steps.append(Step("finish", grid, _WARPGROUP, 0, (struct,), early=True))
    if work.shares_apart:
        strips = ceil_div(spec.dim, _STRIP) + ceil_div(spec.v_dim, _STRIP)
        grid = (call.batch * call.kv_heads * ceil_div(call.kv_seq, 64) * strips, 1, 1)
        steps.append(Step("add_shares", grid, _WARPGROUP, 0, (struct,), early=True))
    return Launch([*steps, *parts.last_steps(spec, call, struct)], space.bytes)


def _tensor_maps(variant: Variant, call: Call) -> list[TensorMap]:
    """The maps of Q, K, V and dO, then any edge maps, then any of the bias."""
    spec, block_m, block_n = variant.spec, int(variant.config["block_m"]), int(variant.config["block_n"])
    q, k, v, d_out = parts.matrices(spec, call)
    maps = []
    for is_edge in (False, True) if variant.constants["edge_maps"] else (False,):
        for (name, shape, strides), rows in ((q, block_m), (k, block_n), (v, block_n), (d_out, block_m)):
            width = 2 * shape[3] % ROW or ROW if is_edge else min(2 * shape[3], ROW)
            maps.append(rows_map(name, 2, shape, strides, (rows, width), bool(spec.ragged)))
    if variant.constants["stages_bias"]:
        bias = rows_map("mask", 2, (*q.shape[:3], call.kv_seq), call.mask_strides[:3], (block_m, ROW), ragged=False)
        maps.append(bias._replace(any_address=True) if suits_copy_engine(spec, call) else maps[0])
    return maps
