"""Graphs, streams and devices."""

import pytest
import torch

import tunekit
from tests.support.serving import assert_attention


@pytest.mark.parametrize("arguments", [{}, {"is_causal": True, "window_size": (40, 0)}], ids=["plain", "window"])
def test_a_first_call_can_be_captured_and_replayed(gpu_server, arguments):
    tensors = gpu_server.qkv(2, 4, 200, 48)  # a head dim of its own, so that the kernel is loaded during the capture
    if gpu_server.family is None:  # PyTorch's libraries cannot start up during a capture
        torch.nn.functional.scaled_dot_product_attention(*gpu_server.qkv(1, 1, 128, 64))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = tunekit.attention(*tensors, **arguments)
    for seed in (1, 2):
        for tensor, values in zip(tensors, gpu_server.qkv(2, 4, 200, 48, seed=seed), strict=True):
            tensor.copy_(values)
        graph.replay()
        assert_attention(out, *tensors, **arguments)
    gpu_server.assert_served()


def test_calls_wait_for_their_own_stream(gpu_server):
    sources = [gpu_server.qkv(1, 8, 1, 64, keys=4096, seed=seed) for seed in (1, 2)]
    tunekit.attention(*sources[0])
    torch.cuda.synchronize()
    outs = []
    for source in sources:
        with torch.cuda.stream(torch.cuda.Stream()):
            tensors = [torch.zeros_like(tensor) for tensor in source]
            torch.cuda._sleep(10**7)
            for tensor, values in zip(tensors, source, strict=True):
                tensor.copy_(values)
            outs.append([tunekit.attention(*tensors) for _ in range(8)])
    torch.cuda.synchronize()
    for repeats, source in zip(outs, sources, strict=True):
        for out in repeats:
            assert_attention(out, *source)
    gpu_server.assert_served()


def test_no_call_synchronises(gpu_server):
    q, k, v = gpu_server.qkv(2, 2, 64, 64)
    offsets = torch.tensor([0, 20, 64], dtype=torch.int32, device="cuda")
    packed = [tensor[0].transpose(0, 1) for tensor in (q, k, v)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        for dropout_p in (0.0, 0.1):
            tunekit.attention(q, k, v, q[0, 0] > 0, dropout_p)
            tunekit.attention(q, k, v, None, dropout_p, kv_lengths=offsets[1:], return_lse=True)
            tunekit.attention_varlen(*packed, offsets, offsets, 44, 44, dropout_p=dropout_p)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum(calls for counts in tunekit.stats().values() for calls in counts.values()) == 6


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_another_gpu_than_the_current(gpu_server):
    tensors = gpu_server.qkv(1, 2, 130, 64)
    for device in ("cuda:0", "cuda:1", "cuda:1"):
        moved = [tensor.to(device) for tensor in tensors]
        assert_attention(tunekit.attention(*moved), *moved)
    assert torch.cuda.current_device() == 0
