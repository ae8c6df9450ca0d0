"""Four kinds of attention, each written as a small function: python examples/flex_patterns.py

Each result is compared with that of torch's own flex_attention in float32. With no GPU, torch serves both.
"""

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import tunekit

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HEADS, SIDE, PREFIX = 4, 32, 100
TOKENS = SIDE * SIDE

document = torch.arange(TOKENS, device=DEVICE) // 300
bias_by_distance = torch.randn(HEADS, 2 * TOKENS, device=DEVICE)


def documents(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    """Causal within each document. The next batch's documents compile nothing."""
    return (key <= query) & (document[query] == document[key])


def prefix(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    """Every token sees the whole prompt, and the rest is causal."""
    return (key <= query) | (key < PREFIX)


def neighbourhood(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    """The 7 x 7 pixels around each pixel of an image."""
    rows_apart = (query // SIDE - key // SIDE).abs()
    columns_apart = (query % SIDE - key % SIDE).abs()
    return (rows_apart <= 3) & (columns_apart <= 3)


def learned_bias(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    """In training, the table gets its gradient too."""
    return score + bias_by_distance[head, key - query + TOKENS]


def main() -> None:
    q, k, v = torch.randn(3, 2, HEADS, TOKENS, 64, device=DEVICE, dtype=torch.bfloat16)
    patterns = {
        mask.__name__: {"block_mask": create_block_mask(mask, None, None, TOKENS, TOKENS, DEVICE)}
        for mask in (documents, prefix, neighbourhood)
    }
    for name, functions in {**patterns, "learned_bias": {"score_mod": learned_bias}}.items():
        out = tunekit.flex_attention(q, k, v, **functions)
        exact = flex_attention(q.float(), k.float(), v.float(), **functions)
        torch.testing.assert_close(out.float(), exact, atol=0.03, rtol=0.02)
        print(f"{name}: {tunekit.explain(q, k, v, **functions)}")


if __name__ == "__main__":
    main()
