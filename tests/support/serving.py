"""Tables and fixtures that decide who serves `tunekit.attention` in a test."""

import math
from typing import NamedTuple

import pytest
import torch

import tunekit
from tests.support.checks import assert_right
from tunekit.kernels.registry import BUILT_IN, built_in, specialised
from tunekit.runtime.inputs.operands import Operands
from tunekit.runtime.inputs.settings import Settings
from tunekit.runtime.launch.driver import target_of
from tunekit.runtime.policy import KERNEL_DEVICES
from tunekit.table import Entry, Table


def entry_for(problem, target, family="triton", knobs=(), **fields):
    """An entry that holds the family's default config, changed by `knobs`."""
    config = {**built_in(family).default(problem, target), **dict(knobs)} if family in BUILT_IN else {}
    card = {"gpu": target.gpu, "arch": target.arch, "sms": target.sms}
    return Entry(**card | {"problem": problem, "family": family, "config": config, "time_us": 1.0} | fields)


class Everywhere(Table):
    """Has an entry of one family for every problem that the family supports."""

    def __init__(self, family, target):
        super().__init__()
        self.family, self.target = family, target

    def get(self, problem, gpu):
        family = specialised(self.family, problem.spec)
        if problem.backward and family == self.family:
            family = "triton_backward"
        if family in BUILT_IN and not built_in(family).why_unsupported(problem.spec, self.target):
            return entry_for(problem, self.target, family)
        return None


class Server(NamedTuple):
    device: str
    family: str | None  # None: the table is empty

    def tensors(self, *shapes, dtype=torch.float16, seed=0):
        generator = torch.Generator().manual_seed(seed)
        return [torch.randn(shape, generator=generator).to(self.device, dtype) for shape in shapes]

    def qkv(self, *shape, keys=None, **options):
        kv_shape = (*shape[:-2], shape[-2] if keys is None else keys, shape[-1])
        return self.tensors(shape, kv_shape, kv_shape, **options)

    def assert_served(self):
        """That a family's test has not passed on PyTorch."""
        if self.family:
            counts = tunekit.stats()
            assert {name.split()[0] for name in counts["kernels"] if "_backward" not in name} == {self.family}, counts
            assert not counts["fallbacks"], counts


def serving(device, family, monkeypatch):
    server, target = Server(device, family), target_of(torch.device(device))
    if family == "cuda_sm90" and target.arch != "sm_90":
        pytest.skip("needs a Hopper GPU")
    if device == "cpu" and family:
        KERNEL_DEVICES.add("cpu")
    tunekit.use_table(Everywhere(family, target) if family else Table())
    tunekit.stats(reset=True)
    yield server
    KERNEL_DEVICES.discard("cpu")
    tunekit.use_table(Table())


def servers(*pairs):
    marks = {"cpu": (), "cuda": pytest.mark.gpu}
    return [pytest.param(pair, id=f"{pair[0]}-{pair[1] or 'empty'}", marks=marks[pair[0]]) for pair in pairs]


ON_GPU = [("cuda", family) for family in (None, "cuda_sm90", "cuda_sm80", "triton")]


@pytest.fixture(params=servers(("cpu", None), ("cpu", "triton"), *ON_GPU))
def server(request, monkeypatch):
    """PyTorch on the CPU, the interpreter, and a GPU with an empty table and with each family."""
    yield from serving(*request.param, monkeypatch)


@pytest.fixture(params=servers(*ON_GPU))
def gpu_server(request, monkeypatch):
    yield from serving(*request.param, monkeypatch)


@pytest.fixture(params=servers(("cpu", "triton"), ("cuda", "triton")))
def kernel_server(request, monkeypatch):
    yield from serving(*request.param, monkeypatch)


@pytest.fixture(params=servers(("cpu", "triton"), ("cuda", "cuda_sm90")))
def invariant_server(request, monkeypatch):
    """The families that a card's batch-invariant calls go to, whatever the table holds."""
    yield from serving(*request.param, monkeypatch)


def assert_attention(result, q, k, v, attn_mask=None, *, is_causal=False, scale=None, align="top_left", **extra):
    """Judge the result of `attention` on four-axis tensors with these arguments."""
    window = extra.pop("window_size", None)
    scale = 1 / math.sqrt(q.shape[-1]) if scale is None else scale
    settings = Settings(
        is_causal=is_causal, scale=scale, window_size=window, softcap=extra.pop("softcap", None), align=align
    )
    tensors = {name: value for name, value in extra.items() if name not in ("enable_gqa", "return_lse", "table")}
    assert_right(result, Operands(q, k, v, attn_mask, **tensors), settings)


def attend_and_check(*args, **kwargs):
    result = tunekit.attention(*args, **kwargs)
    assert_attention(result, *args, **kwargs)
    return result
