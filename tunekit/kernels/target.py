"""The limits of the GPU that a variant is built for."""

from functools import cache
from typing import NamedTuple

from tunekit.errors import TunekitError
from tunekit.table import gpus

KB = 1024
RESERVED_SHARED = KB  # the driver keeps this much of an SM's shared memory for each resident block


class Target(NamedTuple):
    """A card's limits: read from the device, or from `ARCHITECTURES` when building without one."""

    arch: str
    shared_per_sm: int
    sms: int
    l2_bytes: int
    gpu: str = ""

    @property
    def capability(self) -> int:
        """90 for sm_90; 0 for the interpreter."""
        return int(self.arch[3:]) if self.arch.startswith("sm_") else 0

    @property
    def shared_per_block(self) -> int:
        return self.shared_per_sm - RESERVED_SHARED

    def blocks_that_fit(self, shared_bytes: int) -> int:
        """How many blocks of this size an SM's shared memory holds."""
        return self.shared_per_sm // (shared_bytes + RESERVED_SHARED)


# Shared memory is the architecture's (NVIDIA's cuda_occupancy.h and tuning guides). SM counts and L2 sizes
# are a typical card's: they guide defaults and never reach a binary.
ARCHITECTURES = {
    target.arch: target
    for target in (
        Target("sm_80", 164 * KB, 108, 40 * KB * KB),  # A100
        Target("sm_86", 100 * KB, 72, 6 * KB * KB),  # A10
        Target("sm_87", 164 * KB, 16, 4 * KB * KB),  # Jetson AGX Orin
        Target("sm_89", 100 * KB, 58, 48 * KB * KB),  # L4
        Target("sm_90", 228 * KB, 132, 50 * KB * KB),  # H100
        Target("sm_100", 228 * KB, 148, 126 * KB * KB),  # B200
        Target("sm_103", 228 * KB, 148, 126 * KB * KB),  # B300
        Target("sm_110", 228 * KB, 20, 32 * KB * KB),  # Jetson Thor
        Target("sm_120", 100 * KB, 170, 96 * KB * KB),  # RTX 5090
        Target("sm_121", 100 * KB, 48, 24 * KB * KB),  # GB10
    )
}
INTERPRETER = Target("cpu", 228 * KB, 4, KB * KB, "cpu-interpreter")


def posed(target: Target) -> Target:
    """A real card under `TUNEKIT_POSE`. It keeps its SMs and its L2, and has the other architecture's shared memory."""
    gpu, arch, _ = gpus.as_posed(gpus.Card(target.gpu, target.arch))
    if arch is None or arch == target.arch:
        return target
    return target._replace(gpu=gpu, arch=arch, shared_per_sm=ARCHITECTURES[arch].shared_per_sm)


@cache
def target_at(index: int) -> Target:
    shared, sms, l2 = (gpus.attribute(index, limit) for limit in (gpus.SHARED_PER_SM, gpus.SM_COUNT, gpus.L2_BYTES))
    gpu, arch, _ = gpus.card_at(index)
    return posed(Target(str(arch), shared, sms, l2, gpu))


def machine_arch(arch: str) -> str:
    """Whose machine code a binary for this architecture holds."""
    return gpus.HOPPER if arch == gpus.posed_arch() else arch


def known_target(arch: str) -> Target | None:
    """A typical card of a listed architecture; for any other, this machine's card if it is one."""
    if arch in ARCHITECTURES:
        return ARCHITECTURES[arch]
    return target_at(0)._replace(gpu="") if gpus.local_card().arch == arch else None


def for_arch(arch: str) -> Target:
    if target := known_target(arch):
        return target
    raise TunekitError(
        f"unknown architecture {arch!r}: choose from {', '.join(ARCHITECTURES)}, or run this on such a card"
    )
