import signal
import subprocess
import sys

import pytest
import torch

from tests.support.checks import SIDES, isolated
from tunekit.tuning.check.isolated import POISON, Isolated

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("side", SIDES)
def test_a_copy_keeps_its_values_and_strides_and_touches_the_edge(device, side):
    tensor = torch.randn(1, 5, 3, 16, device=device).half()[..., :8].expand(2, -1, -1, -1).transpose(1, 2)
    copy = isolated(tensor, side)
    assert torch.equal(copy, tensor)
    assert copy.stride() == tensor.stride()
    edge = copy.data_ptr() if side == "start" else copy[-1, -1, -1, -1].data_ptr() + 2
    assert edge % 4096 == 0


@pytest.mark.parametrize("device", DEVICES)
def test_the_rest_of_the_mapping_is_poisoned_and_alignment_is_kept(device):
    placed = Isolated((3,), (1,), torch.float32, torch.device(device), "end", alignment=256)
    assert placed.tensor.isnan().all()
    assert placed.tensor.data_ptr() % 256 == 0
    assert (torch.cat(placed.slack) == POISON).all()


_STRAY_READS = """
import ctypes, os, torch
from tunekit.tuning.check.isolated import Isolated
for side, offset in (("start", 0), ("start", -1), ("end", 7), ("end", 8)):
    tensor = Isolated((2,), (1,), torch.float32, torch.device("cpu"), side).tensor
    if not os.fork():
        ctypes.string_at(tensor.data_ptr() + offset, 1)
        os._exit(0)
    print(os.wait()[1] & 127)
"""


def test_a_read_one_byte_outside_faults():
    signals = subprocess.run([sys.executable, "-c", _STRAY_READS], capture_output=True, text=True, check=True).stdout
    assert list(map(int, signals.split())) == [0, signal.SIGSEGV, 0, signal.SIGSEGV]
