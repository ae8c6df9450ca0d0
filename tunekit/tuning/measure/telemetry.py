"""A card's clocks, temperature and company, from NVML. A figure that it cannot give is left out."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from tunekit.tuning.workers.outcomes import Conditions

# Bits of nvmlDeviceGetCurrentClocksEventReasons.
_THROTTLING = {"power": 0x04 | 0x80, "thermal": 0x20 | 0x40, "hardware": 0x08}


def read_conditions(device: torch.device) -> Conditions:
    def read(query: Callable[[Any, Any], Any]) -> Any:
        try:
            return query(*_card(device))
        except Exception:  # no library, no permission in a container, a card or driver that lacks the query
            return None

    reasons = read(lambda nvml, card: nvml.nvmlDeviceGetCurrentClocksEventReasons(card))
    # In a container NVML gives the host's process ids, so ours is not looked for: it is one of them.
    processes = read(lambda nvml, card: len(nvml.nvmlDeviceGetComputeRunningProcesses(card)))
    return Conditions(
        sm_clock_mhz=read(lambda nvml, card: nvml.nvmlDeviceGetClockInfo(card, nvml.NVML_CLOCK_SM)),
        memory_clock_mhz=read(lambda nvml, card: nvml.nvmlDeviceGetClockInfo(card, nvml.NVML_CLOCK_MEM)),
        temperature_c=read(lambda nvml, card: nvml.nvmlDeviceGetTemperature(card, nvml.NVML_TEMPERATURE_GPU)),
        throttling=None if reasons is None else ", ".join(name for name, bits in _THROTTLING.items() if reasons & bits),
        other_processes=processes - 1 if processes else None,
    )


@cache
def _card(device: torch.device) -> tuple[Any, Any]:
    """Found by its UUID, since NVML's numbering ignores CUDA_VISIBLE_DEVICES."""
    import pynvml

    pynvml.nvmlInit()
    return pynvml, pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(device).uuid}")
