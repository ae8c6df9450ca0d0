"""The most that a card can compute and move, and how close a time comes to it."""

import math
import re
from typing import NamedTuple

from tunekit.errors import TunekitError
from tunekit.problem import Problem
from tunekit.table.gpus import model


class Ceilings(NamedTuple):
    tflops: float  # dense 16-bit matmul with fp32 accumulation
    tbps: float  # memory bandwidth in TB/s

    @classmethod
    def parse(cls, text: str) -> "Ceilings":
        try:
            tflops, tbps = map(float, text.split(","))
        except ValueError:
            tflops = tbps = 0.0
        if not (0 < tflops < math.inf and 0 < tbps < math.inf):
            raise TunekitError(f"--ceilings takes TFLOP/s and TB/s, such as 989,3.35, not {text!r}")
        return cls(tflops, tbps)

    def shares(self, problem: Problem, time_us: float) -> tuple[float, float]:
        """The fractions of the compute and memory ceilings that this time reaches. 8-bit QK runs twice as fast."""
        cost = (problem.dim * problem.spec.qk_bytes / 2 + problem.v_dim) / (problem.dim + problem.v_dim)
        return cost * problem.flops / time_us / 1e6 / self.tflops, problem.bytes_moved / time_us / 1e6 / self.tbps


# The maker's nominal peaks, at boost clocks that long kernels do not hold.
_NOMINAL = {
    "h100 pcie": Ceilings(756, 2.0),
    "h100 nvl": Ceilings(835, 3.9),
    "h100 80gb hbm3": Ceilings(989, 3.35),
    "h200 nvl": Ceilings(835, 4.8),
    "h200": Ceilings(989, 4.8),
    "a100-sxm4-80gb": Ceilings(312, 2.039),
    "a100 80gb pcie": Ceilings(312, 1.935),
    "a100-(sxm4|pcie)-40gb": Ceilings(312, 1.555),
    "a10": Ceilings(125, 0.6),
    "l4": Ceilings(121, 0.3),
    "l40s": Ceilings(362, 0.864),
    "geforce rtx 3090": Ceilings(71, 0.936),
    "geforce rtx 4090": Ceilings(165, 1.008),
}


def nominal(gpu: str) -> Ceilings | None:
    return next((peaks for name, peaks in _NOMINAL.items() if re.fullmatch(name, model(gpu))), None)
