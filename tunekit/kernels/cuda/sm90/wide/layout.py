"""How a variant for wide heads lays out its shared memory."""

from typing import NamedTuple

from tunekit.problem import Spec

PANEL_COLUMNS = 128
SHARED_BYTES = 227 * 1024  # all that a thread block can have
_CHUNKS, _WEIGHT_CHUNKS = 28, 2  # of 64 rows by 64 columns: those that fit, and those that hold the weights
Q_PANELS = 2  # that lie in registers


class Stages(NamedTuple):
    """Buffers in each ring: for panels of K, for panels of V, and for the last 64 columns of a latent head."""

    k_stages: int
    v_stages: int
    tail_stages: int


def stages(spec: Spec) -> Stages:
    """The rings take all the room that there is."""
    q_chunks = (spec.dim - Q_PANELS * PANEL_COLUMNS) // 64
    tail_chunks = int(spec.latent)
    panels = (_CHUNKS - _WEIGHT_CHUNKS - q_chunks - tail_chunks) // 2
    v_panels = 0 if spec.latent else panels // 4 * 2  # an even number, so that each buffer has one reader
    return Stages(panels - v_panels, v_panels, tail_chunks)
