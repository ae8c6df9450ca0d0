"""What the patches in force ask for, and whose dropout each recent call had.

Kernels drop other weights than PyTorch does. Checkpointing runs a call again in the backward pass, when a patch may
have begun or ended, after it has put the generator back. So the generator's state tells which call is being replayed.
"""

import threading
from collections.abc import Callable

import torch

from tunekit.bounded import Bounded
from tunekit.runtime.inputs.operands import Operands
from tunekit.runtime.inputs.settings import Settings
from tunekit.runtime.policy import KERNEL_DEVICES
from tunekit.runtime.torch_private.sdpa_operator import in_backward_pass, saving_is_hooked

MAX_DRAWS = 2**12  # calls with dropout between a forward pass and its backward pass: layers times microbatches

Listener = Callable[[Operands, Settings], None]

LOCK = threading.RLock()
serving = False
serving_all = False  # the other interfaces too, and not only SDPA
listeners: tuple[Listener, ...] = ()
dropout_may_be_replayed = False  # with no error if by PyTorch, so the overrides stay when the last patch has ended
knows_all_draws = True  # of this patch: none was captured in a CUDA graph, or has made room for a later one

_draws: Bounded[object, bool] = Bounded(MAX_DRAWS)  # whether a call was open to kernels, by the state before it


def serves_dropout(device: torch.device, wanted: bool) -> bool:
    """Whether this call with dropout is open to kernels: as wanted, or in a backward pass as its first run was."""
    global dropout_may_be_replayed, knows_all_draws
    if device.type not in KERNEL_DEVICES:
        return wanted
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        knows_all_draws = False
        return wanted
    draw = _generator_state(device)
    if in_backward_pass():
        return _draws.get(draw, wanted and not knows_all_draws)  # an unknown call was made before the patch
    with LOCK:
        knows_all_draws &= draw in _draws or len(_draws) < _draws.limit
        _draws.keep(draw, wanted)
        may_be_checkpointed = not torch.is_grad_enabled() or saving_is_hooked()  # with and without `use_reentrant`
        dropout_may_be_replayed |= wanted and may_be_checkpointed
    return wanted


def _generator_state(device: torch.device) -> object:
    if device.type == "cpu":
        return hash(tuple(torch.get_rng_state().tolist()))
    generator = torch.cuda.default_generators[device.index]
    return device.index, generator.initial_seed(), generator.get_offset()
