"""One of two ranks that share a device and attend with context parallelism: python -m tests.support.two_ranks.

Prints, for each way of running, how far its shard of the output and gradients lies from that of
attention over the whole sequence.
"""

import contextlib
import json
import sys
import warnings

import torch
from torch import distributed
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.experimental import _attention, context_parallel
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import tunekit


def main(rank, folder):
    torch.cuda.set_device(0)
    distributed.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    mesh = DeviceMesh.from_group(distributed.group.WORLD, "cuda")
    _gather_through_the_host()
    torch.manual_seed(0)
    whole = torch.randn(3, 2, 8, 1024, 64, device="cuda", dtype=torch.bfloat16)
    whole.requires_grad_()
    out = functional.scaled_dot_product_attention(*whole)
    gradients = torch.autograd.grad(out.square().sum(), whole)[0]
    wanted = torch.cat([out.detach()[None], gradients]).chunk(2, 3)[rank]
    whole = whole.detach()
    _attention._cp_options.enable_load_balance = False

    warnings.simplefilter("ignore")
    ways = {
        "plain": contextlib.nullcontext,
        "patch": tunekit.patch_sdpa,
        "record": lambda: tunekit.record(f"{folder}/shapes-{rank}.csv"),
    }
    errors = {}
    for name, way in ways.items():
        shards = [tensor.clone() for tensor in whole]
        parallel = context_parallel(mesh, buffers=shards, buffer_seq_dims=[2, 2, 2])
        with way(), sdpa_kernel(SDPBackend.FLASH_ATTENTION), parallel:
            out = functional.scaled_dot_product_attention(*(shard.requires_grad_() for shard in shards))
            found = torch.stack([out.detach(), *torch.autograd.grad(out.square().sum(), shards)])
            errors[name] = float((found - wanted).abs().max())
            for shard in shards:
                shard.requires_grad_(False)  # they are resized when the block ends
    errors["calls on kernels"] = sum(tunekit.stats()["kernels"].values())
    own = functional.scaled_dot_product_attention(*whole.chunk(2, 3)[rank])
    print(json.dumps(errors | {"own shard alone": float((own - wanted[0]).abs().max())}))
    distributed.destroy_process_group()


def _gather_through_the_host():
    """NCCL refuses two ranks on one card, and gloo's flat all-gather takes no CUDA tensors."""

    def all_gather_tensor(tensor, gather_dim, group):
        parts = [torch.empty_like(tensor, device="cpu") for _ in range(2)]
        distributed.all_gather(parts, tensor.cpu())
        return torch.cat(parts, gather_dim).to(tensor.device)

    def permute_tensor(tensor, destinations, group):
        return all_gather_tensor(tensor, 0, group).chunk(2)[destinations.index(distributed.get_rank())]

    distributed._functional_collectives.all_gather_tensor = all_gather_tensor
    distributed._functional_collectives.permute_tensor = permute_tensor


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
