"""Drives one of vLLM's attention layers as its model runner does."""

from contextlib import contextmanager
from itertools import accumulate

import torch
from vllm import EngineArgs
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayout

from tests.support.vllm_models import saved

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPE, PAGE, PAGES_OF_A_REQUEST, MOST_REQUESTS = torch.float16, 16, 12, 4
LAYER = "layers.0.attn"


@contextmanager
def making_a_model(model, folder, **more):
    """Gives the engine's config. Layers that are made in here get the backend by its name."""
    arguments = saved(model, folder, weights=False) | {"max_model_len": PAGE * PAGES_OF_A_REQUEST, "block_size": PAGE}
    arguments |= {"dtype": "float16", "enforce_eager": True, "max_num_seqs": MOST_REQUESTS}
    config = EngineArgs(**arguments | more, attention_backend="TUNEKIT").create_engine_config()
    with set_current_vllm_config(config), set_default_torch_dtype(DTYPE), torch.inference_mode():
        yield config


def random_rows(lengths, *shape, seed=0):
    """One tensor for each request."""
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(length, *shape, generator=generator).to(DEVICE, DTYPE) for length in lengths]


class Runner:
    """Its pool starts as NaN, and the table's unused slots are invalid. Steps are padded as for a CUDA graph."""

    def __init__(self, config, layer, columns, layout=KVCacheLayout.LBHNC):
        self.config, self.layer = config, layer.to(DEVICE)
        pages = MOST_REQUESTS * PAGES_OF_A_REQUEST
        self.table = torch.randperm(pages, generator=torch.Generator().manual_seed(0)).view(MOST_REQUESTS, -1)

        shape = (2, pages, layer.num_kv_heads, PAGE, columns)  # two layers
        is_8_bit = layer.kv_cache_dtype.startswith("fp8")
        dtype, nan = (torch.uint8, 0x7F) if is_8_bit else (DTYPE, torch.nan)
        pool = torch.empty_permuted(shape, layout.stride_order, dtype=dtype, device=DEVICE).fill_(nan)
        layer.bind_kv_cache(pool[1])

        spec = AttentionSpec(block_size=PAGE, num_kv_heads=layer.num_kv_heads, head_size=layer.head_size, dtype=dtype)
        self.builder = layer.get_attn_backend().get_builder_cls()(spec, [LAYER], config, torch.device(DEVICE))

    def step(self, inputs, spans, *, padding=0, causal=True, **keywords):
        """Each request's output for its tokens start, ..., end - 1. `inputs` has each argument's rows by request."""
        counts = [end - start for start, end in spans]
        tokens = sum(counts) + padding
        batch = self.batch(spans + [(0, 0)] * (padding > 0), tokens, causal)
        packed = []
        for rows in inputs:
            pieces = [each[start:end] for each, (start, end) in zip(rows, spans, strict=False)]
            packed.append(torch.cat([*pieces, pieces[0].new_full((padding, *pieces[0].shape[1:]), torch.nan)]))
        *outputs, spare = self.run(batch, *packed, **keywords).split([*counts, padding])
        assert not spare.any()
        return outputs

    def run(self, batch, *arguments, **keywords):
        metadata = {LAYER: self.builder.build(0, batch)}
        with set_forward_context(metadata, self.config, slot_mapping={LAYER: batch.slot_mapping}):
            return self.layer(*arguments, **keywords)

    def batch(self, spans, tokens, causal):
        offsets = torch.tensor([0, *accumulate(end - start for start, end in spans)], dtype=torch.int32)
        lengths = torch.tensor([end for _, end in spans], dtype=torch.int32)
        table = self.table[: len(spans)]
        slots = [table[n, p // PAGE] * PAGE + p % PAGE for n, span in enumerate(spans) for p in range(*span)]
        is_unused = torch.arange(PAGES_OF_A_REQUEST) * PAGE >= lengths[:, None]
        return CommonAttentionMetadata(
            query_start_loc=offsets.to(DEVICE),
            query_start_loc_cpu=offsets,
            seq_lens=lengths.to(DEVICE),
            seq_lens_cpu_upper_bound=lengths,
            num_reqs=len(spans),
            num_actual_tokens=tokens,
            max_query_len=int(offsets.diff().max()),
            max_seq_len=int(lengths.max()),
            block_table_tensor=table.masked_fill(is_unused, -1).to(DEVICE, torch.int32),
            slot_mapping=torch.tensor(slots + [-1] * (tokens - len(slots)), device=DEVICE),
            causal=causal,
        )
