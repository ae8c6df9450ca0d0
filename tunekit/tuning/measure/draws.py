"""Random calls as users make them: a real model's heads, at any batch size and length."""

import math
import random
from collections.abc import Callable
from typing import Any, NamedTuple

from tunekit.flags import Requests
from tunekit.problem import Problem
from tunekit.shapes import Shape


class Model(NamedTuple):
    name: str
    heads: int
    kv_heads: int
    dim: int
    v_dim: int | None = None
    dtype: str = "bf16"


DECODERS = (
    Model("GPT-2", 12, 12, 64, dtype="fp16"),
    Model("GPT-2-XL", 25, 25, 64, dtype="fp16"),
    Model("Pythia-14M", 4, 4, 32, dtype="fp16"),
    Model("GPT-NeoX-20B", 64, 64, 96, dtype="fp16"),
    Model("Llama-2-13B", 40, 40, 128, dtype="fp16"),
    Model("Llama-3-8B", 32, 8, 128),
    Model("Llama-3-70B", 64, 8, 128),
    Model("Llama-3-405B", 128, 8, 128),
    Model("Llama-3.2-1B", 32, 8, 64),
    Model("Llama-3.2-3B", 24, 8, 128),
    Model("Mistral-Large", 96, 8, 128),
    Model("Qwen2-0.5B", 14, 2, 64),
    Model("Qwen2-1.5B", 12, 2, 128),
    Model("Qwen2-7B", 28, 4, 128),
    Model("Qwen3-14B", 40, 8, 128),
    Model("Qwen3-Next", 16, 2, 256),
    Model("SmolLM-135M", 9, 3, 64),
    Model("Falcon-7B", 71, 1, 64),
    Model("StarCoder", 48, 1, 128),
    Model("Phi-2", 32, 32, 80, dtype="fp16"),
    Model("Phi-3-mini", 32, 32, 96),
    Model("MPT-30B", 64, 64, 112),
    Model("Gemma-2B", 8, 1, 256),
    Model("Gemma-2-9B", 16, 8, 256),
    Model("Gemma-4-global", 16, 2, 512),
    Model("Nemotron-4-340B", 96, 8, 192),
    Model("DeepSeek-V2-Lite", 16, 16, 192, 128),
    Model("MiniCPM3", 40, 40, 96, 64),
)
ENCODERS = (
    Model("BERT-base", 12, 12, 64, dtype="fp16"),
    Model("ViT-L", 16, 16, 64),
    Model("ViT-H", 16, 16, 80),
    Model("ViT-g", 16, 16, 88),
    Model("SigLIP", 16, 16, 72),
    Model("Whisper-large", 20, 20, 64, dtype="fp16"),
    Model("MiniLM", 12, 12, 32, dtype="fp16"),
    Model("ESM-2-8M", 20, 20, 16),
    Model("ESM-2-35M", 20, 20, 24),
    Model("AlphaFold-3", 16, 16, 48),
    Model("SD-1.5-outer", 8, 8, 40, dtype="fp16"),
    Model("SD-1.5-inner", 8, 8, 160, dtype="fp16"),
    Model("SD-VAE", 1, 1, 512, dtype="fp16"),
    Model("SD-3.5-large", 38, 38, 64),
    Model("Flux", 24, 24, 128),
    Model("Wan-14B", 40, 40, 128),
    Model("Lumina-2", 24, 8, 96),
    Model("LeViT-384", 12, 12, 32, 64),
)


class Ranges(NamedTuple):
    """Each is drawn log-uniformly between its bounds."""

    length: tuple[int, int]
    tokens: tuple[int, int]  # of a whole batch
    requests: tuple[int, int]  # of a decode step
    context: tuple[int, int]  # the keys of cross-attention


ON_A_GPU = Ranges(length=(100, 12_000), tokens=(1_500, 24_000), requests=(1, 96), context=(64, 1_024))
ON_A_CPU = Ranges(length=(8, 24), tokens=(24, 48), requests=(1, 3), context=(4, 12))
_MOST_BIAS_ELEMENTS = 2**29
_CROSS_SHARE, _WIDE_TABLE_SHARE, _SPECULATIVE_SHARE = 0.15, 0.5, 0.2
_WIDE_TABLE = 10  # times the longest length
Flags = dict[str, Any]


class Dice(random.Random):
    def between(self, bounds: tuple[int, int]) -> int:
        return round(math.exp(self.uniform(*map(math.log, bounds))))


def _batch(dice: Dice, ranges: Ranges, longest: float = math.inf) -> Flags:
    seq = dice.between((ranges.length[0], int(min(ranges.length[1], longest))))
    return {"seq": seq, "batch": max(1, round(dice.between(ranges.tokens) / seq))}


def _plain(dice: Dice, ranges: Ranges, model: Model) -> Flags:
    is_cross = model in ENCODERS and dice.random() < _CROSS_SHARE
    kv_seq = dice.between(ranges.context) if is_cross else None
    return _batch(dice, ranges) | {"causal": model in DECODERS, "kv_seq": kv_seq}


def _padded(dice: Dice, ranges: Ranges, model: Model) -> Flags:
    """As transformers pads: a decoder's mask holds its causality too."""
    padding = dice.uniform(0.05, 0.5)
    hidden, axes = (1 - (1 - padding) ** 2 / 2, "bqk") if model in DECODERS else (padding, "bk")
    return _batch(dice, ranges) | {"mask": "bool", "mask_axes": axes, "mask_hidden": round(hidden, 2)}


def _packed(dice: Dice, ranges: Ranges, model: Model) -> Flags:
    sizes = _batch(dice, ranges)
    sequences = 2 * sizes["batch"]  # they average half of the longest
    return sizes | {"batch": sequences, "ragged": "packed", "causal": model in DECODERS}


def _biased(dice: Dice, ranges: Ranges, model: Model) -> Flags:
    longest = math.sqrt(_MOST_BIAS_ELEMENTS / model.heads)
    return _batch(dice, ranges, longest) | {"mask": "additive", "mask_axes": "hqk"}


def _decode(dice: Dice, ranges: Ranges, model: Model) -> Flags:
    return {"batch": dice.between(ranges.requests), "seq": 1, "kv_seq": dice.between(ranges.length), "layout": "bhld"}


def _paged(dice: Dice, ranges: Ranges, model: Model) -> Flags:
    """The requests are equally long, so that SDPA needs only one call."""
    queries = dice.randint(2, 8) if dice.random() < _SPECULATIVE_SHARE else 1
    requests = Requests(dice.between(ranges.requests), queries, dice.between(ranges.length))
    room = _WIDE_TABLE * ranges.length[1] if dice.random() < _WIDE_TABLE_SHARE else None
    return {"requests": str(requests), "kv_seq": room, "page": dice.choice((16, 16, 64, 256)), "causal": True}


class Kind(NamedTuple):
    name: str
    share: int  # of every 20 draws
    flags: Callable[[Dice, Ranges, Model], Flags]
    models: tuple[Model, ...] = DECODERS + ENCODERS
    trains: bool = False


KINDS = (
    Kind("forward", 3, _plain),
    Kind("training", 4, _plain, trains=True),
    Kind("padded forward", 2, _padded),
    Kind("padded training", 2, _padded, trains=True),
    Kind("packed forward", 1, _packed),
    Kind("packed training", 1, _packed, trains=True),
    Kind("biased forward", 2, _biased),
    Kind("biased training", 1, _biased, trains=True),
    Kind("decode", 2, _decode, DECODERS),
    Kind("paged", 2, _paged, DECODERS),
)
_TURNS = [kind for turn in range(max(kind.share for kind in KINDS)) for kind in KINDS if turn < kind.share]


def draw_shapes(count: int, seed: int, ranges: Ranges = ON_A_GPU) -> list[Shape]:
    """Each is named after its model, with its kind in the column `kind`. More draws of a seed start with the same."""
    dice, shapes = Dice(seed), []
    for number in range(count):
        kind = _TURNS[number % len(_TURNS)]
        model = dice.choice(kind.models)
        flags = model._asdict() | {"layout": "blhd", "backward": kind.trains} | kind.flags(dice, ranges, model)
        del flags["name"]
        shapes.append(Shape(Problem.of(**flags), model.name, extra={"kind": kind.name}))
    return shapes
