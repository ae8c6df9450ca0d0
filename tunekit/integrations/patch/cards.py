"""The cards on which a patch takes over the interfaces whose times no table holds."""

import torch

from tunekit.runtime.launch.driver import target_of
from tunekit.runtime.policy import KERNEL_DEVICES

OTHER_CARD = "a GPU other than Hopper"


def is_known_to_gain(device: torch.device) -> bool:
    """True also where no kernel runs at all, for which the dispatch gives a better reason."""
    return device.type != "cuda" or device.type not in KERNEL_DEVICES or target_of(device).arch == "sm_90"
