"""Trains a small language model with tunekit and with SDPA from one seed: python benchmarks/train_lm.py [STEPS]

The text is the source of Python's own standard library, read as bytes. Prints both losses as they fall, and exits
with 1 if they part, or if any attention call of the first run went to PyTorch.
"""

import statistics
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

import tunekit

Attend = Callable[..., Tensor]
TOLERANCE = 0.02  # of the loss, as a mean over a tenth of the steps


class Sizes(NamedTuple):
    batch: int = 16
    seq: int = 512
    heads: int = 4
    kv_heads: int = 2
    dim: int = 64
    layers: int = 2


class Block(nn.Module):
    def __init__(self, sizes: Sizes, attend: Attend) -> None:
        super().__init__()
        self.sizes, self.attend, width = sizes, attend, sizes.heads * sizes.dim
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, (sizes.heads + 2 * sizes.kv_heads) * sizes.dim))
        self.project = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(x).unflatten(-1, (-1, self.sizes.dim)).transpose(1, 2)
        q, k, v = heads.split([self.sizes.heads, self.sizes.kv_heads, self.sizes.kv_heads], 1)
        x = x + self.project(self.attend(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2).flatten(2))
        out: Tensor = x + self.mlp(x)
        return out


def text(device: torch.device) -> Tensor:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return torch.frombuffer(bytearray(b"".join(file.read_bytes() for file in files)), dtype=torch.uint8).to(device)


def train(attend: Attend, sizes: Sizes, steps: int, device: torch.device) -> list[float]:
    """The loss at each step. Every run starts from the same weights and reads the same batches."""
    torch.manual_seed(0)
    width, data = sizes.heads * sizes.dim, text(device)
    embed, places = nn.Embedding(256, width), nn.Embedding(sizes.seq, width)
    blocks = nn.Sequential(*(Block(sizes, attend) for _ in range(sizes.layers)), nn.LayerNorm(width))
    head = nn.Linear(width, 256)
    parameters = nn.ModuleList([embed, places, blocks, head]).to(device).parameters()
    optimiser = torch.optim.AdamW(parameters, lr=2e-3)
    offsets, losses = torch.arange(sizes.seq + 1, device=device), []
    for starts in torch.randint(len(data) - sizes.seq - 1, (steps, sizes.batch, 1)).to(device):
        tokens = data[starts + offsets].long()
        with torch.autocast(device.type, torch.bfloat16):
            logits = head(blocks(embed(tokens[:, :-1]) + places.weight))
        loss = cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:].flatten())
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.detach())
    return torch.stack(losses).tolist()


def compare(sizes: Sizes, steps: int, device: torch.device) -> list[tuple[float, float]]:
    """Our mean loss and SDPA's over each tenth of the steps."""
    runs = [train(attend, sizes, steps, device) for attend in (tunekit.attention, scaled_dot_product_attention)]
    stretch = max(steps // 10, 1)
    ours, theirs = ([statistics.fmean(run[i : i + stretch]) for i in range(0, steps, stretch)] for run in runs)
    return list(zip(ours, theirs, strict=True))


def main(steps: str = "300") -> None:
    losses = compare(Sizes(), int(steps), torch.device("cuda"))
    print("tenth,tunekit_loss,sdpa_loss")
    for tenth, (ours, theirs) in enumerate(losses, 1):
        print(f"{tenth},{ours:.4f},{theirs:.4f}")
    apart, served = max(abs(ours / theirs - 1) for ours, theirs in losses), tunekit.stats()
    print(f"at most {apart:.2%} apart on an {torch.cuda.get_device_name()}; served by {served}", file=sys.stderr)
    sys.exit(not apart <= TOLERANCE or bool(served["fallbacks"]))


if __name__ == "__main__":
    main(*sys.argv[1:])
