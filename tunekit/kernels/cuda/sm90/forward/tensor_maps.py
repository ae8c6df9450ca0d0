"""The tensor maps of a Hopper launch. For those of ragged tensors, see `clipped` in copy_engine.cuh."""

from tunekit.kernels.call import Call, Strides
from tunekit.kernels.cuda.forward.work import Work
from tunekit.kernels.cuda.sm90.aligned_bias import suits_copy_engine
from tunekit.kernels.cuda.sm90.common import ROW, rows_map
from tunekit.kernels.cuda.sm90.forward.layout import bias_box_bytes
from tunekit.kernels.family import Variant
from tunekit.kernels.launch import TensorMap


def packs_map(
    tensor: str,
    element: int,
    shape: tuple[int, int, int],
    strides: Strides,
    box: tuple[int, int],
    work: Work,
    ragged: bool = False,
) -> TensorMap:
    """The same for a (batch, queries, dim) whose heads are taken in packs.

    Axes: column, head in its pack, query, pack, and batch or the sliding axis.
    """
    batches, queries, dim = shape
    box_queries = box[0] >> work.pack_shift
    batch, head, row = strides[0] * element, strides[1] * element, strides[2] * element
    length, last, last_stride = (box_queries, queries + 1, row) if ragged else (queries, batches, batch)
    return TensorMap(
        tensor,
        element,
        (dim, work.pack_size, length, work.packs, last),
        (head, row, head * work.pack_size, last_stride),
        (box[1] // element, 1 << work.pack_shift, box_queries, 1, 1),
        ROW,
        -box_queries * row if ragged else 0,
    )


def tensor_maps(variant: Variant, call: Call, work: Work) -> list[TensorMap]:
    """The maps of Q, K, V and the output, then any of the bias, then any edge maps."""
    spec, constants = variant.spec, variant.constants
    block_m, block_n, qk, v = constants["block_m"], constants["block_n"], constants["qk_loaded"], constants["v_loaded"]
    ragged, packed = bool(spec.ragged), spec.ragged == "packed"
    batches = 1 if packed else call.batch
    keys = (batches, call.kv_heads, call.kv_rows)

    def inputs(qk_bytes: int, v_bytes: int) -> list[TensorMap]:
        return [
            packs_map("q", spec.qk_bytes, (batches, call.q_rows, spec.dim), call.q_strides, (block_m, qk_bytes), work),
            rows_map("k", spec.k_bytes, (*keys, spec.dim), call.k_strides, (block_n, qk_bytes), ragged),
            rows_map("v", spec.v_bytes, (*keys, spec.v_dim), call.v_strides, (block_n, v_bytes), ragged),
        ]

    maps = inputs(min(qk, ROW), min(v, ROW))
    maps.append(packs_map("out", 2, (batches, call.q_rows, spec.v_dim), call.out_strides, (16, ROW), work, packed))
    if constants["bias_stages"]:
        maps.append(_bias_map(variant, call, work) if suits_copy_engine(spec, call) else maps[0])
    if constants["edge_maps"]:
        maps += inputs(qk % ROW or ROW, v % ROW or ROW)
    return maps


def _bias_map(variant: Variant, call: Call, work: Work) -> TensorMap:
    spec, config = variant.spec, variant.config
    shape, box = (call.batch, call.seq, call.kv_seq), (int(config["block_m"]), bias_box_bytes(spec, config))
    tensor_map = packs_map("mask", spec.mask_bytes, shape, call.mask_strides[:3], box, work)
    return tensor_map._replace(swizzle=ROW if box[1] == ROW else 0, any_address=True)
