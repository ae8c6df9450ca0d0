"""llama-8k with bf16, int8 and e4m3 Q and K, by the default table, in one race: python benchmarks/eight_bit.py"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

import tunekit
from tunekit.problem import Problem
from tunekit.runtime.inputs.operands import Operands
from tunekit.tuning.check.inputs import make_inputs
from tunekit.tuning.measure.effort import BENCH
from tunekit.tuning.measure.timing import rotation, timer_on

PROBLEM = Problem.of(batch=1, heads=32, kv_heads=8, seq=8192, dim=128, dtype="bf16", causal=True)
QK_DTYPES = (None, "int8", "e4m3")


def call(function: Callable[..., Any], *tensors: Any) -> Any:
    x = Operands(*tensors)
    return function(x.q, x.k, x.v, is_causal=True, enable_gqa=True, q_scale=x.q_scale, k_scale=x.k_scale)


def main() -> None:
    device = torch.device("cuda", torch.cuda.current_device())
    problems = [replace(PROBLEM, qk_dtype=qk_dtype) for qk_dtype in QK_DTYPES]
    rotations = [rotation(problem, make_inputs(problem, device)[0]) for problem in problems]
    timer = timer_on(device)
    timings, _ = timer.race([timer.prepare(partial(call, tunekit.attention), inputs) for inputs in rotations], 1, BENCH)
    times = [timing.time_us / len(inputs) for timing, inputs in zip(timings, rotations, strict=True)]
    for qk_dtype, inputs, time_us in zip(QK_DTYPES, rotations, times, strict=True):
        reason = call(tunekit.explain, *inputs[0]).reason
        print(f"{qk_dtype or 'bf16'}: {time_us:.1f} us, {times[0] / time_us:.3f}x, {reason}")


if __name__ == "__main__":
    main()
