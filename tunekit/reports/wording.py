"""Problems, counts and figures in plain words, the same on every screen and page."""

from dataclasses import replace

from tunekit.kernels.family import Config
from tunekit.kernels.target import INTERPRETER, known_target
from tunekit.problem import FIELDS, Problem
from tunekit.select.untuned import sdpa_serves
from tunekit.table import TORCH

_SIZES = ("batch", "heads", "kv_heads", "seq", "kv_seq", "dim", "v_dim", "dtype", "backward", "requests")
_ROLES = {"incumbent": "previous winner", "default": "default config"}
_USUAL = {"align": "top_left", "layout": "bhld"}
# A flag that is not here is shown by its name and value.
_FEATURES = {
    "align": "aligned {}",
    "window_left": "window of {:,} to the left",
    "window_right": "window of {:,} to the right",
    "alibi": "ALiBi",
    "ragged": "{} batch",
    "mask": "{} mask",
    "qk_dtype": "{} Q and K",
    "mask_axes": "mask axes {}",
    "mask_hidden": "{:.0%} hidden",
    "mask_gradient": "the mask's gradient",
    "batch_invariant": "batch-invariant",
    "latent": "V within K",
    "page": "pages of {:,}",
    "shared_prefix": "{:,} keys in common",
    "kv_dtype": "{} cache",
}


def phrases(problem: Problem) -> list[str]:
    """The whole problem, with the sizes that are at their defaults too."""
    words = [f"{problem.spec.operation} pass", problem.dtype, f"batch {problem.batch:,}", count(problem.heads, "head")]
    if problem.kv_heads != problem.heads:
        words.append(count(problem.kv_heads, "K/V head"))
    if problem.requests:
        words.append(f"requests {problem.requests:.60}{'...' if len(problem.requests) > 60 else ''}")
    else:
        bound = "up to " if problem.ragged and not problem.paged else ""
        words += [bound + count(problem.seq, "query", "queries"), bound + count(problem.kv_seq, "key")]
    words.append(f"head dim {problem.dim}")
    if problem.v_dim != problem.dim:
        words.append(f"V dim {problem.v_dim}")
    usual = {"align": "bottom_right", "layout": "blhd"} if problem.ragged == "packed" else _USUAL
    for name in FIELDS:
        value = getattr(problem, name)
        if name not in _SIZES and value is not False and value not in (None, usual.get(name)):
            words.append(_FEATURES.get(name, name if value is True else name + " {}").format(value))
    return words


def changes(winner: Config, other: Config) -> Config:
    """The knobs in which another config of its family differs from the winner."""
    return {knob: value for knob, value in other.items() if winner.get(knob) != value}


def count(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def family_name(family: str) -> str:
    return "SDPA" if family == TORCH else family


def role_name(role: str) -> str:
    """Why a config is in a final, other than for its time."""
    return _ROLES.get(role, role)


def baseline_name(problem: Problem, arch: str) -> str:
    """What a problem's kernels are timed against. Where SDPA lacks a feature, it gets inputs prepared beforehand."""
    if sdpa_serves(replace(problem, batch_invariant=False), known_target(arch) or INTERPRETER):
        return "SDPA"
    if problem.paged:
        return "SDPA on gathered K and V"
    return "SDPA on a padded batch" if problem.ragged == "packed" else "SDPA with a mask"


def number(value: float) -> str:
    """With at least two significant digits."""
    return f"{value:,.1f}" if value >= 10 else f"{value:.2f}" if value >= 0.1 else f"{value:.2g}"


def ratio(value: float | None) -> str:
    if not value:
        return "-"
    return f"{value:.2f}x" if value >= 0.1 else f"{value:.3f}x"
