"""The run-time part of a problem, as plain numbers."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

from tunekit.kernels.functions.program import number_codes
from tunekit.problem import Problem

Strides = tuple[int, int, int]  # batch, head, row; in elements. Columns are contiguous.
MaskStrides = tuple[int, int, int, int]  # batch, head, row, key
UNBOUNDED = 2**30  # a window side that hides nothing; lengths stay below it, so position + side fits an int32
MAX_DIM = 512  # the widest head that any built-in kernel takes. A latent K may be wider, but not its V
ALIGNMENT = 16  # bytes: of the address and of every stride of Q, K, V, the output and their gradients
LINE_BYTES = 128  # of L2


class Call(NamedTuple):
    """Everything about a launch but its spec and its addresses. All sizes are at least 1.

    A kernel writes every row of the output and LSE, with zeros and -inf for rows that see no key and for the rows of
    a padded batch beyond `q_lengths`. Built-in ones give the same to packed rows that belong to no sequence.
    A backward kernel writes every row of the gradients, those too, with zeros for what takes no part.

    A field's annotation names the features that read it.
    """

    batch: int
    heads: int
    kv_heads: int
    seq: int  # packed: the longest sequence
    kv_seq: int  # paged: the most that the page table can hold
    q_rows: int  # rows of the tensor: `seq`, or all tokens when packed
    kv_rows: int  # paged: the page size
    q_strides: Strides  # packed: the batch stride is 0. Q, K and V may have strides of 0 anywhere
    k_strides: Strides  # paged: page, head, row
    v_strides: Strides
    out_strides: Strides
    scale: float  # any finite number, 0 and negative ones included
    bottom_right: bool = False
    window_left: int = UNBOUNDED
    window_right: int = UNBOUNDED  # 0 when causal
    softcap: Annotated[float, "softcap"] = 0.0
    mask_strides: Annotated[MaskStrides, "mask", "block_mask"] = (0, 0, 0, 0)  # or of the mask that lists stand for
    slope_stride: Annotated[int, "alibi"] = 0
    q_scale_stride: Annotated[int, "qk_dtype"] = 0
    k_scale_stride: Annotated[int, "qk_dtype", "kv_dtype"] = 0
    lse: bool = False
    v_scale_stride: Annotated[int, "kv_dtype"] = 0
    mask_planned: Annotated[bool, "mask"] = False  # `mask_plan` is given, so the launch need not make it
    dropout: Annotated[float, "dropout"] = 0.0  # above 0 and below 1 where the feature is on
    page_size: Annotated[int, "paged"] = 0
    pages: Annotated[int, "paged"] = 0  # of the pool
    page_table_stride: Annotated[int, "paged"] = 0
    shared_prefix: Annotated[int, "shared_prefix"] = 0  # keys, in whole pages, which all requests that long share
    d_out_strides: Annotated[Strides, "backward"] = (0, 0, 0)  # may be 0 on any axis
    dq_strides: Annotated[Strides, "backward"] = (0, 0, 0)
    dk_strides: Annotated[Strides, "backward"] = (0, 0, 0)
    dv_strides: Annotated[Strides, "backward"] = (0, 0, 0)
    d_mask_strides: Annotated[MaskStrides, "mask_gradient"] = (0, 0, 0, 0)  # 0 where it is summed, or the size is 1
    list_rows: Annotated[int, "block_mask"] = 0  # rows of blocks that have lists. Any further ones are hidden
    partial_width: Annotated[int, "block_mask"] = 0  # the room in each list
    full_width: Annotated[int, "block_mask"] = 0
    # Those that the functions capture, and the sizes of their tensors. The score_mod's come first.
    numbers: Annotated[tuple[float, ...], "score_mod", "mask_mod"] = ()

    @property
    def group(self) -> int:
        """Query heads for each K/V head."""
        return self.heads // self.kv_heads

    @property
    def mask_shape(self) -> tuple[int, ...]:
        return self._shape_of(self.mask_strides)

    @property
    def d_mask_shape(self) -> tuple[int, ...]:
        return self._shape_of(self.d_mask_strides)

    def _shape_of(self, strides: MaskStrides) -> tuple[int, ...]:
        """That of the scores, with 1 along each axis whose stride is 0."""
        sizes = (self.batch, self.heads, self.seq, self.kv_seq)
        return tuple(size if stride else 1 for size, stride in zip(sizes, strides, strict=True))

    @classmethod
    def typical(cls, problem: Problem) -> "Call":
        """The call that dense tensors of this problem make, for planning with no tensors at hand."""
        p, packed = problem, problem.ragged == "packed"
        q_rows, kv_rows = p.tokens if packed else (p.seq, p.kv_seq)
        kv_rows = p.page or kv_rows
        kv_packed, rows_outside = packed and not p.paged, p.layout == "blhd"
        call = cls(
            *(p.batch, p.heads, p.kv_heads, p.seq, p.kv_seq, q_rows, kv_rows),
            q_strides=dense_strides(p.heads, q_rows, p.dim, rows_outside, packed),
            k_strides=dense_strides(p.kv_heads, kv_rows, p.dim, rows_outside, kv_packed),
            v_strides=dense_strides(p.kv_heads, kv_rows, p.dim if p.latent else p.v_dim, rows_outside, kv_packed),
            out_strides=dense_strides(p.heads, q_rows, p.v_dim, rows_outside, packed),
            scale=p.dim**-0.5,
            bottom_right=p.align == "bottom_right",
            window_left=window_side(p.window_left),
            window_right=0 if p.causal else window_side(p.window_right),
            softcap=p.softcap or 0.0,
            mask_strides=mask_strides_of(p.mask_shape),
            dropout=p.dropout or 0.0,
            numbers=(1,) * len(number_codes(p.score_mod) + number_codes(p.mask_mod)),
        )
        if p.page:
            width = ceil_div(p.kv_seq, p.page)
            pages = sum(group.entries * ceil_div(group.keys, p.page) for group in p.groups)
            call = call._replace(kv_seq=width * p.page, page_size=p.page, pages=pages, page_table_stride=width)
            return call._replace(shared_prefix=p.shared_prefix or 0)
        if p.mask_gradient:
            call = call._replace(d_mask_strides=mask_strides_of(p.mask_shape, ALIGNMENT // p.spec.mask_bytes))
        if p.backward:
            return call._replace(
                d_out_strides=call.out_strides,
                dq_strides=call.q_strides,
                dk_strides=call.k_strides,
                dv_strides=call.v_strides,
            )
        return call


def dense_strides(heads: int, rows: int, dim: int, rows_outside: bool, packed: bool) -> Strides:
    """Of a tensor with no gaps, whose rows lie outside its heads in memory, or inside them."""
    batch = 0 if packed else heads * rows * dim
    return (batch, dim, heads * dim) if rows_outside else (batch, rows * dim, dim)


def mask_strides_of(shape: Sequence[int], row_multiple: int = 1) -> MaskStrides:
    """Of a mask with no gaps but the padding of its rows to a multiple of so many elements. 0 on an axis of size 1."""
    _, heads, rows, keys = shape
    row = ceil_div(keys, row_multiple) * row_multiple
    steps = (heads * rows * row, rows * row, row, 1)
    by_batch, by_head, by_row, by_key = (step if size > 1 else 0 for size, step in zip(shape, steps, strict=True))
    return by_batch, by_head, by_row, by_key


def window_side(keys: int | None) -> int:
    return UNBOUNDED if keys is None else min(keys, UNBOUNDED)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
