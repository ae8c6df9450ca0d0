"""A user's own inputs, from a safetensors file whose names are those of `attention`'s arguments."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from tunekit.errors import TunekitError, unknown
from tunekit.problem import Problem
from tunekit.runtime.attention import FIELD_NAMES
from tunekit.runtime.inputs.layout import for_kernel
from tunekit.runtime.inputs.normalise import normalised
from tunekit.runtime.inputs.operands import Operands, describe, with_latent_v
from tunekit.runtime.inputs.settings import HALF, Settings
from tunekit.runtime.packed import rows_of
from tunekit.tuning.check.inputs import with_saved_results

_DERIVED = ("saved_out", "saved_lse", "mask_plan")
_NAMES = (*FIELD_NAMES, *(name for name in Operands._fields if name not in _DERIVED), "scale")
_NOT_IN_TENSORS = {"causal", "align", "window_left", "window_right", "softcap", "layout", "dropout"}
_NOT_IN_TENSORS |= {"deterministic", "mask_gradient", "batch_invariant", "shared_prefix"}


def describe_file(path: Path, flags: Mapping[str, Any]) -> Problem:
    """The flags give what tensors cannot. Any other flag must agree with the tensors."""
    tensors = _load(path)
    if flags.get("backward") and "d_out" not in tensors:
        raise TunekitError(f"--backward needs a tensor d_out in {path}: the gradient of the output")
    implied: dict[str, Any] = {"ragged": "packed" if _is_packed(tensors) else None, "backward": "d_out" in tensors}
    implied["page"] = 1 if "page_table" in tensors else None
    if "mask" in tensors and tensors["mask"].is_floating_point() and flags.get("mask_gradient"):
        implied["mask"] = "additive"
    implied["latent"] = flags.get("latent")
    implied["kv_seq"] = flags.get("shared_prefix")
    features = Problem.of(seq=1, dim=2, v_dim=1, **implied, **{name: flags.get(name) for name in _NOT_IN_TENSORS})
    problem = describe(*_inputs(path, tensors, features)).problem
    for name, value in flags.items():
        if name not in _NOT_IN_TENSORS and value != (found := getattr(problem, name)):
            raise TunekitError(f"--{name.replace('_', '-')} is {value}, but the tensors of {path} make it {found}")
    return problem


def read_inputs(path: Path, problem: Problem, device: torch.device) -> tuple[Operands, Settings]:
    operands, settings = _inputs(path, _load(path), problem)
    operands = Operands._make(None if tensor is None else tensor.to(device) for tensor in operands)
    if problem.latent:
        operands = with_latent_v(operands)
    return with_saved_results(operands, settings) if problem.backward else operands, settings


def _load(path: Path) -> dict[str, Tensor]:
    try:
        stored = load_file(path)
    except (OSError, SafetensorError) as error:
        raise TunekitError(f"cannot read {path} as safetensors: {error}") from None
    tensors: dict[str, Tensor] = {}
    for name, tensor in stored.items():
        if name not in _NAMES:
            raise TunekitError(f"{path}: {unknown('tensor', name, _NAMES)}")
        if tensors.setdefault(FIELD_NAMES.get(name, name), tensor) is not tensor:
            raise TunekitError(f"{path} holds {FIELD_NAMES.get(name, name)} under two names")
    for name in "qkv":
        if name not in tensors or not tensors[name].numel():
            raise TunekitError(f"{path} must hold a tensor {name} that is not empty")
    of_output = "q" if "page_table" in tensors else "v"
    if tensors[of_output].dtype not in HALF:
        raise TunekitError(f"{path}: kernels take float16 or bfloat16, and {of_output} is {tensors[of_output].dtype}")
    if "scale" in tensors and not (tensors["scale"].numel() == 1 and tensors["scale"].float().isfinite().all()):
        raise TunekitError(f"{path}: scale must be one finite number")
    return tensors


def _is_packed(tensors: Mapping[str, Tensor]) -> bool:
    return tensors["q"].dim() == 3 and "q_lengths" in tensors and "kv_lengths" in tensors


def _inputs(path: Path, tensors: Mapping[str, Tensor], features: Problem) -> tuple[Operands, Settings]:
    p, given = features, Operands._make(map(tensors.get, Operands._fields))
    if p.dropout and given.dropout_seed is None:
        given = given._replace(dropout_seed=torch.tensor([1, 2]))
    try:
        given, longest = _with_longest(given, tensors)
        scale = float(tensors["scale"]) if "scale" in tensors else None
        settings = Settings.of(p)._replace(scale=scale, max_seqlens=longest)
        operands, settings, _ = normalised(given, settings)
        _check_gradients(operands)
    except TunekitError as error:
        raise TunekitError(f"{path}: {error}") from None
    operands = Operands._make(None if tensor is None else tensor.contiguous() for tensor in operands)
    operands = for_kernel(operands._replace(saved_out=operands.d_out))  # it stands in until a device computes it
    if p.latent:  # a file cannot hold a view
        within_k = with_latent_v(operands)
        if not torch.equal(within_k.v.view(torch.uint8), operands.v.view(torch.uint8)):
            raise TunekitError(f"--latent needs the v_cache of {path} to equal the first columns of its k_cache")
        operands = within_k
    if p.layout == "blhd" and longest is None:
        q, k, v = (tensor.transpose(1, 2).contiguous().transpose(1, 2) for tensor in operands[:3] if tensor is not None)
        operands = operands._replace(q=q, k=k, v=v)
    return operands, settings


def _with_longest(given: Operands, tensors: Mapping[str, Tensor]) -> tuple[Operands, tuple[int, int] | None]:
    """`Settings.max_seqlens`, and the queries of a paged call as (total, heads, dim)."""
    if given.page_table is None and not _is_packed(tensors):
        return given, None
    if given.mask is not None:
        raise TunekitError("a packed batch takes no mask")
    if given.q.dim() == 4 and given.q_lengths is None:
        rows, longest = rows_of(given.q, tensors["page_table"], None, None)
        return given._replace(q=rows), longest
    if given.q.dim() != 3 or given.q_lengths is None:
        raise TunekitError("q must be (batch, length, heads, dim), or (total, heads, dim) with cu_seqlens_q")
    keys = 0 if given.page_table is not None else _longest(tensors["kv_lengths"], len(given.k))
    return given, (_longest(given.q_lengths, len(given.q)), keys)


def _check_gradients(operands: Operands) -> None:
    rows = operands.q.shape[:-1]
    forms = {
        "d_out": ((*rows, operands.v.shape[-1]), operands.v.dtype),
        "d_lse": (tuple(rows[::-1] if len(rows) == 2 else rows), torch.float32),
    }
    for name, (shape, dtype) in forms.items():
        if (tensor := getattr(operands, name)) is not None and (tensor.shape, tensor.dtype) != (shape, dtype):
            raise TunekitError(f"{name} must be {shape} {dtype}, not {tuple(tensor.shape)} {tensor.dtype}")


def _longest(offsets: Tensor, rows: int) -> int:
    values = offsets.flatten().tolist()
    if len(values) < 2 or values != sorted(values) or not 0 <= values[0] < values[-1] <= rows:
        raise TunekitError(f"the offsets of a packed batch must rise, and stay within its {rows} rows")
    return int(offsets.flatten().diff().max())
