"""The table of tensors that a kernel can point to.

The checks of users' arguments, the compiled operator's schema and the kernels' parameters are derived from it.
"""

from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor
else:
    Tensor = object  # families read this table where there is no torch

# A fixed type, or the spec's: "q", "k", "v" and "mask" are those tensors' own, and "half" is `Spec.dtype`.
Element = Literal["q", "k", "v", "mask", "half", "float32", "uint8", "int32", "int64"]
Shape = tuple[int | str, ...]  # a word is a size of the call: "batch", "heads" or "kv_heads"


class Declared(NamedTuple):
    element: Element
    meaning: str
    features: tuple[str, ...] = ()  # it can be present only with one of these; none means always
    shapes: tuple[Shape, ...] = ()  # of a small tensor: what users may pass. It is made contiguous, of its `element`
    argument: str = ""  # its name to users, where that differs
    gradient_of: str = ""  # the field of `Operands` that this result is the gradient of


FUNCTIONS = ("score_mod", "mask_mod")
_RAGGED, _BLOCKS = ("padded", "packed"), ("block_mask",)


class Operands(NamedTuple):
    """The inputs of one call. Kernels are given checked, non-empty tensors on one device, and null for an absent one.

    Q, K and V are (batch, heads, rows, dim), or (rows, heads, dim) when packed. A paged K or V is (pages, page size,
    heads, dim). They have contiguous columns and `call.ALIGNMENT`, as have `saved_out` and `d_out`.
    """

    q: Annotated[Tensor, Declared("q", "", argument="query")]
    k: Annotated[Tensor, Declared("k", "", argument="key")]
    v: Annotated[Tensor, Declared("v", "", argument="value")]
    mask: Annotated[
        Tensor | None,
        Declared("mask", "four axes, each full or broadcast; no alignment is promised", ("mask",), (), "attn_mask"),
    ] = None
    alibi_slopes: Annotated[
        Tensor | None,
        Declared("float32", "at batch * slope_stride + head", ("alibi",), (("heads",), ("batch", "heads"))),
    ] = None
    # Padded: either may be absent, and values are clamped to the tensor's rows. Packed: the cumulative offsets.
    # Paged: offsets of the queries, absent where each request has `seq`; and each request's number of keys.
    q_lengths: Annotated[Tensor | None, Declared("int32", "lengths, or offsets", _RAGGED, (("batch",),))] = None
    kv_lengths: Annotated[Tensor | None, Declared("int32", "lengths, or offsets", _RAGGED, (("batch",),))] = None
    q_scale: Annotated[
        Tensor | None,
        Declared("float32", "at head * q_scale_stride; absent means 1", ("qk_dtype",), ((), (1,), ("heads",))),
    ] = None
    k_scale: Annotated[
        Tensor | None,
        Declared("float32", "likewise, by K's head", ("qk_dtype", "kv_dtype"), ((), (1,), ("kv_heads",))),
    ] = None
    v_scale: Annotated[
        Tensor | None, Declared("float32", "likewise, by V's head", ("kv_dtype",), ((), (1,), ("kv_heads",)))
    ] = None
    sinks: Annotated[Tensor | None, Declared("float32", "a logit for each head", ("sinks",), (("heads",),))] = None
    page_table: Annotated[Tensor | None, Declared("int32", "at batch * page_table_stride + page", ("paged",))] = None
    mask_plan: Annotated[Tensor | None, Declared("uint8", "made beforehand; may be absent", ("mask",))] = None
    dropout_seed: Annotated[Tensor | None, Declared("int64", "two random words", ("dropout",), ((2,),))] = None
    saved_out: Annotated[Tensor | None, Declared("half", "the forward's output, by out_strides", ("backward",))] = None
    saved_lse: Annotated[Tensor | None, Declared("float32", "the forward's LSE", ("backward",))] = None
    d_out: Annotated[Tensor | None, Declared("half", "the output's gradient", ("backward",))] = None
    d_lse: Annotated[Tensor | None, Declared("float32", "the LSE's gradient; may be absent", ("backward",))] = None
    # A `BlockMask`'s contiguous lists: for each batch entry, head and row of blocks, a count and that many columns.
    partial_counts: Annotated[Tensor | None, Declared("int32", "a BlockMask's lists", _BLOCKS)] = None
    partial_blocks: Annotated[Tensor | None, Declared("int32", "", _BLOCKS)] = None
    full_counts: Annotated[Tensor | None, Declared("int32", "these two may be absent", _BLOCKS)] = None
    full_blocks: Annotated[Tensor | None, Declared("int32", "", _BLOCKS)] = None
    # The contiguous tensors that a score_mod reads, and then a mask_mod's. Their programs say of which types.
    captured_0: Annotated[Tensor | None, Declared("uint8", "what the functions read", FUNCTIONS)] = None
    captured_1: Annotated[Tensor | None, Declared("uint8", "", FUNCTIONS)] = None
    captured_2: Annotated[Tensor | None, Declared("uint8", "", FUNCTIONS)] = None
    captured_3: Annotated[Tensor | None, Declared("uint8", "", FUNCTIONS)] = None
    captured_4: Annotated[Tensor | None, Declared("uint8", "", FUNCTIONS)] = None
    captured_5: Annotated[Tensor | None, Declared("uint8", "", FUNCTIONS)] = None
    captured_6: Annotated[Tensor | None, Declared("uint8", "", FUNCTIONS)] = None
    captured_7: Annotated[Tensor | None, Declared("uint8", "", FUNCTIONS)] = None


INPUTS: dict[str, Declared] = {name: kind.__metadata__[0] for name, kind in Operands.__annotations__.items()}
CAPTURED = tuple(name for name, declared in INPUTS.items() if declared.features == FUNCTIONS)
BLOCK_LISTS = tuple(name for name, declared in INPUTS.items() if declared.features == _BLOCKS)
RESULTS: dict[str, dict[str, Declared]] = {
    "forward": {
        "out": Declared("half", ""),
        "lse": Declared("float32", "contiguous (batch, heads, seq), or packed (heads, q_rows); may be absent"),
    },
    "backward": {
        "dq": Declared("half", "", gradient_of="q"),
        "dk": Declared("half", "", gradient_of="k"),
        "dv": Declared("half", "", gradient_of="v"),
        "d_mask": Declared(
            "mask", "rows are aligned, and their padding may be written", ("mask_gradient",), gradient_of="mask"
        ),
        "d_learned": Declared("float32", "see functions/learned.py; absent if nothing is learned", ("score_mod",)),
    },
}
# The gradients that every backward kernel gives, by their operand. Each is shaped as that, by `Call.NAME_strides`.
GRADIENTS = {each.gradient_of: name for name, each in RESULTS["backward"].items() if not each.features}
WORKSPACE = Declared("float32", "uninitialised, 256-byte aligned and the call's own")
