"""Internal: a user's own inputs, from a safetensors file whose names are those of `attention`'s arguments."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from tunekit.errors import TunekitError, unknown
from tunekit.problem import Problem, Spec
from tunekit.runtime.inputs.layout import for_kernel
from tunekit.runtime.inputs.normalise import normalised
from tunekit.runtime.inputs.operands import Operands, Options, describe
from tunekit.runtime.inputs.settings import HALF, Settings

_ALIASES = {"query": "q", "key": "k", "value": "v", "attn_mask": "mask"}
_ALIASES |= {"cu_seqlens_q": "q_lengths", "cu_seqlens_k": "kv_lengths"}
_NAMES = (*_ALIASES, *Operands._fields, "scale")
_NOT_IN_TENSORS = ("causal", "align", "window_left", "window_right", "softcap", "layout")


def describe_file(path: Path, flags: Mapping[str, Any]) -> tuple[Problem, Spec]:
    """The flags give what tensors cannot. Any other flag must agree with the tensors."""
    tensors = _load(path)
    ragged = "packed" if _is_packed(tensors) else None
    features = Problem.of(seq=1, dim=1, ragged=ragged, **{name: flags.get(name) for name in _NOT_IN_TENSORS})
    problem, spec, _ = describe(*_inputs(path, tensors, features))
    for name, value in flags.items():
        if name not in _NOT_IN_TENSORS and value != (found := getattr(problem, name)):
            raise TunekitError(f"--{name.replace('_', '-')} is {value}, but the tensors of {path} make it {found}")
    return problem, spec


def read_inputs(path: Path, problem: Problem, device: torch.device) -> tuple[Operands, Options]:
    operands, options = _inputs(path, _load(path), problem)
    return Operands._make(None if tensor is None else tensor.to(device) for tensor in operands), options


def _load(path: Path) -> dict[str, Tensor]:
    try:
        stored = load_file(path)
    except (OSError, SafetensorError) as error:
        raise TunekitError(f"cannot read {path} as safetensors: {error}") from None
    tensors: dict[str, Tensor] = {}
    for name, tensor in stored.items():
        if name not in _NAMES:
            raise TunekitError(f"{path}: {unknown('tensor', name, _NAMES)}")
        if tensors.setdefault(_ALIASES.get(name, name), tensor) is not tensor:
            raise TunekitError(f"{path} holds {_ALIASES.get(name, name)} under two names")
    for name in "qkv":
        if name not in tensors or not tensors[name].numel():
            raise TunekitError(f"{path} must hold a tensor {name} that is not empty")
    if tensors["v"].dtype not in HALF:
        raise TunekitError(f"{path}: kernels take float16 or bfloat16, and v is {tensors['v'].dtype}")
    if "scale" in tensors and not (tensors["scale"].numel() == 1 and tensors["scale"].float().isfinite().all()):
        raise TunekitError(f"{path}: scale must be one finite number")
    return tensors


def _is_packed(tensors: Mapping[str, Tensor]) -> bool:
    return tensors["q"].dim() == 3 and "q_lengths" in tensors and "kv_lengths" in tensors


def _inputs(path: Path, tensors: Mapping[str, Tensor], features: Problem) -> tuple[Operands, Options]:
    p, given = features, Operands._make(map(tensors.get, Operands._fields))
    left, right = (-1 if side is None else side for side in (p.window_left, p.window_right))
    scale = float(tensors["scale"]) if "scale" in tensors else None
    try:
        longest = None
        if _is_packed(tensors):
            if given.mask is not None:
                raise TunekitError("a packed batch takes no mask")
            longest = (_longest(tensors["q_lengths"], len(given.q)), _longest(tensors["kv_lengths"], len(given.k)))
        settings = Settings(0.0, p.causal, scale, True, (left, right), p.softcap, p.align, False, longest)
        operands, options, _ = normalised(given, settings)
    except TunekitError as error:
        raise TunekitError(f"{path}: {error}") from None
    operands = for_kernel(Operands._make(None if tensor is None else tensor.contiguous() for tensor in operands))
    if p.layout == "blhd" and longest is None:
        q, k, v = (tensor.transpose(1, 2).contiguous().transpose(1, 2) for tensor in operands[:3] if tensor is not None)
        operands = operands._replace(q=q, k=k, v=v)
    return operands, options


def _longest(offsets: Tensor, rows: int) -> int:
    values = offsets.flatten().tolist()
    if len(values) < 2 or values != sorted(values) or not 0 <= values[0] < values[-1] <= rows:
        raise TunekitError(f"the offsets of a packed batch must rise, and stay within its {rows} rows")
    return int(offsets.flatten().diff().max())
