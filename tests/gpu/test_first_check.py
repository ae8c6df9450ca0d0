"""A planted fault, on a card whose architecture the shipped table was not measured on."""

import json
import os
import subprocess
import sys

import pytest
import torch

PROGRAM = """
import dataclasses, json, sys, warnings
import torch, tunekit
from tests.support.serving import assert_attention
from tunekit.kernels.build import nvrtc

def faulty(variant, source, compiler, compile_source=nvrtc.compile_source):
    assert source.count(sys.argv[1]) == 1
    return compile_source(variant, source.replace(*sys.argv[1:]), compiler)

nvrtc.compile_source = faulty
q = torch.randn(1, 2, 300, 64, device="cuda", dtype=torch.float16)
graph = torch.cuda.CUDAGraph()
with warnings.catch_warnings(record=True) as warned, torch.cuda.graph(graph):
    warnings.simplefilter("always")
    outputs = [tunekit.attention(x, x, x, window_size=(40, 0)) for x in (q, q[:, :, :299])]
graph.replay()
assert_attention(outputs[0], q, q, q, window_size=(40, 0))
refusals = [str(each.message) for each in warned if "cannot be used" in str(each.message)]
print(json.dumps([refusals, list(tunekit.stats()["kernels"])]))
"""
RIGHT = "pack(low * inverse_sum, high * inverse_sum)"
FAULTS = {"wrong": "pack(low * inverse_sum, low * inverse_sum)", "crash": "(__trap(), 0)"}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_binary_draws_one_warning_and_the_next_serves_even_in_a_capture(fault, tmp_path):
    environment = os.environ | {"TUNEKIT_CACHE": str(tmp_path), "TUNEKIT_FIRST_CHECK": "1"}
    if torch.cuda.get_device_capability() == (9, 0):
        environment["TUNEKIT_POSE"] = "sm_86"
    command = [sys.executable, "-c", PROGRAM, RIGHT, FAULTS[fault]]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    (refusal,), kernels = json.loads(done.stdout)
    assert "cuda_sm80" in refusal and "failed its check" in refusal
    assert {kernel.split()[0] for kernel in kernels} == {"triton"}
    verdicts = {path.parent.name.split("-")[0]: json.loads(path.read_text()) for path in tmp_path.glob("*/*.verdict")}
    assert {compiler: any(faults.values()) for compiler, faults in verdicts.items()} == {"nvrtc": True, "triton": False}
