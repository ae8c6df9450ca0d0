"""How problem flags bear on each other: defaults, what needs or rules out what, and each problem's one spelling."""

from typing import Any

from tunekit.errors import TunekitError
from tunekit.flags import Flag, parse_requests

ADDITIVE = ("additive", "additive_fp32")
_USUAL_MASK_BLOCK = 128  # torch's default
_SIZE = Flag("size", "")

# A flag that is on, and the one that it has no meaning without.
_NEEDS = {"deterministic": "backward", "mask_axes": "mask", "mask_hidden": "mask", "kv_dtype": "page"}
_NEEDS |= {"mask_gradient": "backward", "latent": "page", "shared_prefix": "page"}
_EXCLUDES = {"page": ("mask", "qk_dtype", "backward", "dropout"), "backward": ("qk_dtype",)}
_EXCLUDES |= {"score_mod": ("alibi", "softcap", "ragged", "qk_dtype", "dropout", "sinks", "page")}
# Dropout and a score_mod know a token's place in the batch, and the keys that a mask hides move the others.
_EXCLUDES |= {"batch_invariant": ("dropout", "score_mod", "mask")}


def check_shared_prefix(keys: int, page: int, most_keys: int) -> None:
    if keys > most_keys:
        raise TunekitError(f"shared_prefix is {keys}, but a request's pages hold at most {most_keys} keys")
    if keys % page:
        raise TunekitError(f"shared_prefix must be whole pages, but {keys} is no multiple of the page size {page}")


def fill_in_sizes(values: dict[str, Any]) -> None:
    if "requests" in values:
        _take_sizes_from_requests(values)
    for name in ("seq", "dim"):
        if name not in values:
            raise TunekitError(f"{name} is required")
    values.setdefault("batch", 16)
    values.setdefault("heads", 12)
    for name, source in (("kv_heads", "heads"), ("kv_seq", "seq"), ("v_dim", "dim")):
        values.setdefault(name, values[source])
    if values["heads"] % values["kv_heads"]:
        raise TunekitError(f"heads ({values['heads']}) must be a multiple of kv_heads ({values['kv_heads']})")


def _take_sizes_from_requests(values: dict[str, Any]) -> None:
    groups = parse_requests(values["requests"])
    entries, queries, keys = zip(*groups, strict=True)
    has_room = "page" in values and values.get("kv_seq", 0) > max(keys)  # the page table is wider than any request
    kv_seq = values["kv_seq"] if has_room else max(keys)
    for name, size in (("batch", sum(entries)), ("seq", max(queries)), ("kv_seq", kv_seq)):
        if values.setdefault(name, _SIZE.checked(f"the {name} of requests", size)) != size:
            raise TunekitError(f"{name} is {values[name]}, but requests makes it {size}: leave {name} out")
    if "page" in values and len(groups) == 1 and not has_room:
        del values["requests"]  # a paged batch has equal lengths unless it says otherwise
    values.setdefault("ragged", "packed")


def _reconcile_block_mask(values: dict[str, Any]) -> None:
    if values.get("mask") != "blocks":
        for name in ("mask_rows", "mask_keys", "mask_mod"):
            if name in values:
                raise TunekitError(f"{name} needs mask blocks")
        return
    for other in ("causal", "window_left", "window_right", *_EXCLUDES["score_mod"]):
        if values.get(other, False) is not False:
            raise TunekitError(f"mask blocks does not combine with {other}")
    values.setdefault("mask_rows", _USUAL_MASK_BLOCK)
    values.setdefault("mask_keys", _USUAL_MASK_BLOCK)


def reconcile_features(values: dict[str, Any]) -> None:
    for name, needed in _NEEDS.items():
        if values.get(name) and not values.get(needed):
            raise TunekitError(f"{name} needs {needed}")
    _reconcile_block_mask(values)
    for name, others in _EXCLUDES.items():
        for other in others:
            if values.get(name) and values.get(other):
                raise TunekitError(f"{name} does not combine with {other}")
    if values.get("score_mod") and values.get("mask") in ADDITIVE:
        raise TunekitError("score_mod does not combine with an additive mask: let the function add it")
    if values.get("mask_gradient") and values.get("mask") not in ADDITIVE:
        raise TunekitError("mask_gradient needs an additive mask")
    if values.get("latent") and values["v_dim"] >= values["dim"]:
        raise TunekitError(f"latent needs a v_dim below dim ({values['dim']}): V is the first columns of K")
    if values.get("shared_prefix"):
        check_shared_prefix(values["shared_prefix"], values["page"], values["kv_seq"])
    if values.get("batch_invariant"):  # where the keys are divided must not depend on the other requests
        values["shared_prefix"] = None
    if values.get("causal"):
        values["window_right"] = None
    if values.get("mask_axes") == "bqk":
        values["mask_axes"] = None
    if "page" in values:
        if values.setdefault("ragged", "packed") != "packed":
            raise TunekitError("a paged batch is packed: leave ragged out")
        if values.setdefault("align", "bottom_right") != "bottom_right":
            raise TunekitError("a paged batch aligns bottom_right: leave align out")
    if values.get("ragged") == "packed":
        if values.get("mask"):
            raise TunekitError("a packed batch takes no mask: use ragged padded")
        values["layout"] = "blhd"
        values.setdefault("align", "bottom_right")
