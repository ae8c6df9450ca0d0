"""The tensor maps of a Hopper launch. For those of ragged tensors, see `clipped` in copy_engine.cuh."""

from typing import NamedTuple

from tunekit.kernels.call import Call, Strides
from tunekit.kernels.cuda.forward.work import Work
from tunekit.kernels.cuda.sm90.aligned_bias import suits_copy_engine
from tunekit.kernels.cuda.sm90.common import ROW, rows_map
from tunekit.kernels.cuda.sm90.forward.layout import bias_box_bytes
from tunekit.kernels.family import Variant
from tunekit.kernels.launch import TensorMap


class Packing(NamedTuple):
    """The heads as a map has them. Without `pack_heads`, each is a group of its own."""

    groups: int
    group: int
    pack: int

    @classmethod
    def of(cls, variant: Variant, call: Call, work: Work) -> "Packing":
        group = work.group if variant.config["pack_heads"] else 1
        return cls(call.heads // group, group, 1 << work.pack_shift)


def packs_map(
    tensor: str,
    element: int,
    shape: tuple[int, int, int],
    strides: Strides,
    box: tuple[int, int],
    packing: Packing,
    ragged: bool = False,
) -> TensorMap:
    """The same for a (batch, queries, dim) whose heads are taken in packs.

    Axes: column, head in its group, query, group, and batch or the sliding axis.
    """
    batches, queries, dim = shape
    box_heads = min(packing.pack, box[0])
    box_queries = box[0] // box_heads
    batch, head, row = strides[0] * element, strides[1] * element, strides[2] * element
    length, last, last_stride = (box_queries, queries + 1, row) if ragged else (queries, batches, batch)
    return TensorMap(
        tensor,
        element,
        (dim, packing.group, length, packing.groups, last),
        (head, row, head * packing.group, last_stride),
        (box[1] // element, box_heads, box_queries, 1, 1),
        ROW,
        -box_queries * row if ragged else 0,
    )


def tensor_maps(variant: Variant, call: Call, work: Work) -> list[TensorMap]:
    """The maps of Q, K, V and the output, then any of the bias, then any edge maps."""
    spec, constants = variant.spec, variant.constants
    block_m, block_n, qk, v = constants["block_m"], constants["block_n"], constants["qk_loaded"], constants["v_loaded"]
    ragged, packed = bool(spec.ragged), spec.ragged == "packed"
    batches = 1 if packed else call.batch
    keys, packing = (batches, call.kv_heads, call.kv_rows), Packing.of(variant, call, work)

    def inputs(qk_bytes: int, v_bytes: int) -> list[TensorMap]:
        return [
            packs_map(
                "q", spec.qk_bytes, (batches, call.q_rows, spec.dim), call.q_strides, (block_m, qk_bytes), packing
            ),
            rows_map("k", spec.k_bytes, (*keys, spec.dim), call.k_strides, (block_n, qk_bytes), ragged),
            rows_map("v", spec.v_bytes, (*keys, spec.v_dim), call.v_strides, (block_n, v_bytes), ragged),
        ]

    maps = inputs(min(qk, ROW), min(v, ROW))
    maps.append(packs_map("out", 2, (batches, call.q_rows, spec.v_dim), call.out_strides, (16, ROW), packing, packed))
    if constants["bias_stages"]:
        maps.append(_bias_map(variant, call, packing) if suits_copy_engine(spec, call) else maps[0])
    if constants["edge_maps"]:
        maps += inputs(qk % ROW or ROW, v % ROW or ROW)
    return maps


def _bias_map(variant: Variant, call: Call, packing: Packing) -> TensorMap:
    spec, config = variant.spec, variant.config
    shape, box = (call.batch, call.seq, call.kv_seq), (int(config["block_m"]), bias_box_bytes(spec, config))
    tensor_map = packs_map("mask", spec.mask_bytes, shape, call.mask_strides[:3], box, packing)
    return tensor_map._replace(swizzle=ROW if box[1] == ROW else 0, any_address=True)
