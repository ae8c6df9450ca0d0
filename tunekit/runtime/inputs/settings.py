"""Users' arguments in their plain types. torch.compile traces this module."""

import operator
import os
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tunekit.errors import TunekitError, unknown
from tunekit.kernels.tensors import INPUTS, Operands
from tunekit.problem import CHOICES, Problem
from tunekit.table import Table

HALF = (torch.float16, torch.bfloat16)
EIGHT_BIT = (torch.int8, torch.float8_e4m3fn)
FLEX = "flex_attention"
Result = Tensor | tuple[Tensor, Tensor]
_NAMES = tuple(INPUTS)
_SCALES = ("q_scale", "k_scale", "v_scale")  # each may be given as a number
_AUTOCAST = ("q", "k", "v", "mask")


class Settings(NamedTuple):
    """The arguments that are not tensors. The public functions spell out this order."""

    dropout_p: float = 0.0
    is_causal: bool = False
    scale: Any = None  # a float once normalised
    enable_gqa: bool = False
    window_size: tuple[int, int] | None = None
    softcap: float | None = None
    align: str = "top_left"
    return_lse: bool = False
    max_seqlens: tuple[int, int] | None = None  # a paged call's second is 0 until it is normalised
    table: Any = None  # a `TableSource`
    deterministic: bool | None = None
    batch_invariant: bool | None = None  # a bool once normalised
    shared_prefix: int = 0
    score_mod: str | None = None  # a digest
    numbers: tuple[float, ...] = ()  # as in `Call`
    kernels_only: bool = False  # the fallback cannot compute it: it is a call of flex_attention
    mask_gradient: bool = False  # whether a backward pass gives one
    mask_mod: str | None = None  # a digest
    mask_rows: int | None = None  # the size of a `BlockMask`'s blocks
    mask_keys: int | None = None
    is_patched: bool = False  # it is a call of SDPA, which then serves in the fallback's place

    @classmethod
    def of(cls, problem: Problem) -> "Settings":
        """Those that a problem's flags say."""
        return cls(
            dropout_p=problem.dropout or 0.0,
            is_causal=problem.causal,
            enable_gqa=True,
            window_size=window_size(problem.window_left, problem.window_right),
            softcap=problem.softcap,
            align=problem.align,
            deterministic=problem.deterministic,
            batch_invariant=problem.batch_invariant,
            mask_gradient=problem.mask_gradient,
            mask_rows=problem.mask_rows,
            mask_keys=problem.mask_keys,
            shared_prefix=problem.shared_prefix or 0,
        )

    @property
    def interface(self) -> str:
        """As in `Tally`."""
        return FLEX if self.kernels_only else ""

    @property
    def window_left(self) -> int | None:
        return None if self.window_size is None or self.window_size[0] < 0 else self.window_size[0]

    @property
    def window_right(self) -> int | None:
        return None if self.window_size is None or self.window_size[1] < 0 or self.is_causal else self.window_size[1]


def window_size(left: int | None, right: int | None) -> tuple[int, int] | None:
    if left is None and right is None:
        return None
    return -1 if left is None else left, -1 if right is None else right


def accepted(given: Operands, settings: Settings) -> tuple[Operands, Settings]:
    """Tensors on one device, cast by autocast as SDPA's are, and settings that can be hashed and never change."""
    for name, required in (("query", given.q), ("key", given.k), ("value", given.v)):
        if not isinstance(required, Tensor):
            raise TunekitError(f"{name} must be a tensor, not {type(required).__name__}")
    settings, device = _plain(settings), given.q.device
    if is_causal_bias(given.mask):
        align = "bottom_right" if given.mask.variant.name == "LOWER_RIGHT" else "top_left"  # type: ignore[union-attr]
        settings = settings._replace(is_causal=True, align=align)
        given = given._replace(mask=None)

    autocast = autocast_dtype(device.type)
    changed: dict[str, Any] = {}
    for name, tensor in present(given):
        if isinstance(tensor, Tensor):
            if tensor.device != device:
                raise TunekitError(f"{argument(name, given, settings)} is on {tensor.device}, but query is on {device}")
            if autocast is not None and name in _AUTOCAST and given.page_table is None:  # a cache is never copied
                changed[name] = _cast(tensor, autocast)
        elif name in _SCALES and isinstance(tensor, (int, float)):
            changed[name] = torch.full((1,), tensor, dtype=torch.float32, device=device)
        else:
            raise TunekitError(f"{argument(name, given, settings)} must be a tensor, not {type(tensor).__name__}")
    return given._replace(**changed) if changed else given, settings


def present(given: Operands) -> list[tuple[str, Any]]:
    """The names and values of the operands that are given."""
    return [(_NAMES[place], tensor) for place, tensor in enumerate(given) if tensor is not None]


def as_key(pair: Any) -> Any:
    """A pair of whole numbers on its way to the routes, where 2.0 would find what was kept for 2.

    Any other tuple becomes a list, which finds nothing, and so is checked.
    """
    if isinstance(pair, tuple) and not (len(pair) == 2 and type(pair[0]) is type(pair[1]) is int):
        return list(pair)
    return pair


def argument(name: str, given: Operands, settings: Settings) -> str:
    """What users call this field of `Operands`."""
    return f"cu_seqlens_{name[0]}" if holds_offsets(name, given, settings) else INPUTS[name].argument or name


def holds_offsets(name: str, given: Operands, settings: Settings) -> bool:
    if settings.max_seqlens is None:
        return False
    return name == "q_lengths" or (name == "kv_lengths" and given.page_table is None)


def autocast_dtype(device_type: str) -> torch.dtype | None:
    if device_type != "meta" and torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return None


def check_table(table: object) -> None:
    if table is not None and not isinstance(table, (Table, str, os.PathLike)):
        raise TunekitError(f"table must be a Table or a path, not {type(table).__name__}")


def is_causal_bias(mask: object) -> bool:
    """Whether it is a `torch.nn.attention.bias.CausalBias`, a mask that holds no data."""
    return mask is not None and type(mask).__name__ == "CausalBias"


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype) if tensor.dtype in (*HALF, torch.float32) else tensor


def _plain(settings: Settings) -> Settings:
    dropout_p = _number("dropout_p", settings.dropout_p)
    if not 0 <= dropout_p <= 1:
        raise TunekitError(f"dropout_p must be between 0 and 1, not {dropout_p}")
    softcap = 0.0 if settings.softcap is None else _number("softcap", settings.softcap)
    if not 0 <= softcap < 1e30:
        raise TunekitError(f"softcap must be a positive number, not {softcap}")
    if settings.align not in CHOICES["align"]:
        raise unknown("align", settings.align, CHOICES["align"])
    check_table(settings.table)
    shortest = None if torch.compiler.is_dynamo_compiling() else 0  # a graph may learn the lengths only when it runs
    return settings._replace(
        dropout_p=dropout_p,
        is_causal=bool(settings.is_causal),
        scale=None if settings.scale is None else _number("scale", settings.scale),
        enable_gqa=bool(settings.enable_gqa),
        window_size=_pair("window_size", settings.window_size, least=-1),
        softcap=softcap or None,
        return_lse=bool(settings.return_lse),
        max_seqlens=_pair("max_seqlen_q and max_seqlen_k", settings.max_seqlens, shortest),
        deterministic=None if settings.deterministic is None else bool(settings.deterministic),
        batch_invariant=None if settings.batch_invariant is None else bool(settings.batch_invariant),
        shared_prefix=whole_number("shared_prefix", settings.shared_prefix),
    )


def _number(name: str, value: Any) -> float:
    if isinstance(value, (int, float)) or (hasattr(value, "__float__") and not getattr(value, "is_cuda", False)):
        return float(value)
    raise TunekitError(f"{name} must be a number on the host, not {type(value).__name__}")


def whole_number(name: str, value: Any) -> Any:
    if isinstance(value, bool) or not _is_whole(value) or value < 0:
        raise TunekitError(f"{name} must be a whole number on the host, at least 0, not {value!r}")
    return value if isinstance(value, (int, torch.SymInt)) else operator.index(value)


def _pair(name: str, values: Any, least: int | None) -> tuple[Any, Any] | None:
    if values is None:
        return None
    two = isinstance(values, (tuple, list)) and len(values) == 2
    if two and all(_is_whole(n) and (least is None or n >= least) for n in values):
        first, second = (n if isinstance(n, (int, torch.SymInt)) else operator.index(n) for n in values)
        return first, second
    raise TunekitError(f"{name} must be two whole numbers on the host, each at least {least or 0}, not {values!r}")


def _is_whole(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.is_cpu and value.numel() == 1 and not value.is_floating_point()
    return isinstance(value, (int, torch.SymInt)) or hasattr(value, "__index__")
