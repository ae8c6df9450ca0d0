"""vLLM's classes for latent attention (MLA).

vLLM divides a step. Short requests attend to the latent cache itself, as one head whose first columns are also V. For
the others it expands the cache into ordinary heads, which takes fewer operations for each query.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonDecodeMetadata,
    MLACommonImpl,
    MLACommonMetadata,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend
from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum

from tunekit.integrations.vllm import NAME
from tunekit.integrations.vllm.backend import Support
from tunekit.integrations.vllm.steps import is_batch_invariant, query_bound, start_builds
from tunekit.runtime.attention import attention_paged, attention_varlen

# With DeepSeek's widths, expanding a key costs as many operations as it saves 170 queries.
_MOST_LATENT_QUERIES = 128


def _most_latent_queries(config: VllmConfig) -> int:
    """The two forms round differently, so batch invariance needs one form for all tokens."""
    return int(config.scheduler_config.max_num_batched_tokens) if is_batch_invariant() else _MOST_LATENT_QUERIES


class LatentBackend(Support, MLACommonBackend):
    @staticmethod
    def get_impl_cls() -> type["LatentImpl"]:
        return LatentImpl

    @staticmethod
    def get_builder_cls() -> type["LatentBuilder"]:
        return LatentBuilder


@dataclass
class LatentDecode(MLACommonDecodeMetadata):
    query_start_loc: Tensor
    max_query_len: int


class LatentBuilder(MLACommonMetadataBuilder[MLACommonMetadata]):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH  # the host divides a mixed step
    query_len_support: ClassVar[QueryLenSupport] = QueryLenSupport.VARLEN

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: VllmConfig, device: torch.device
    ) -> None:
        self.reorder_batch_threshold = _most_latent_queries(vllm_config)
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        for name in layer_names:
            for builds in vllm_config.compilation_config.static_forward_context[name].impl.builds:
                builds.finish()

    def _build_decode(
        self,
        block_table_tensor: Tensor,
        seq_lens_device: Tensor,
        query_start_loc_cpu: Tensor,
        query_start_loc_device: Tensor,
        num_decode_tokens: int,
        max_query_len: int,
        **_: Any,
    ) -> LatentDecode:
        """`max_query_len` counts the step's prompts too, but a request has at most the tokens that the others leave."""
        requests = int((query_start_loc_cpu.diff() > 0).sum())
        longest = min(max_query_len, num_decode_tokens - requests + 1)
        return LatentDecode(block_table_tensor, seq_lens_device, None, query_start_loc_device, query_bound(longest))


class LatentImpl(MLACommonImpl[MLACommonMetadata]):
    supports_pcp = False

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        config = get_current_vllm_config()
        self.is_invariant = is_batch_invariant()
        latent = {"kv_heads": 1, "dim": self.head_size, "v_dim": self.kv_lora_rank, "latent": True}
        most_queries = _most_latent_queries(config)
        self.builds = [start_builds(paged=True, most_queries=most_queries, heads=self.num_heads, causal=True, **latent)]

        if config.attention_config.mla_prefill_backend is None:  # the layer reads this next
            config.attention_config.mla_prefill_backend = MLAPrefillBackendEnum[NAME]
        if config.attention_config.mla_prefill_backend.name == NAME and not self.is_invariant:
            expanded = {"heads": self.num_heads, "dim": self.qk_head_dim, "v_dim": self.v_head_dim}
            self.builds += [start_builds(paged=False, causal=causal, **expanded) for causal in (True, False)]

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, None]:
        step: LatentDecode = attn_metadata.decode
        cache = kv_c_and_k_pe_cache.unsqueeze(2)
        output = attention_paged(
            torch.cat(q, dim=-1) if isinstance(q, tuple) else q,
            cache,
            cache[..., : self.kv_lora_rank],
            step.block_table,
            step.seq_lens,
            cu_seqlens_q=step.query_start_loc,
            max_seqlen_q=step.max_query_len,
            is_causal=True,
            scale=self.scale,
            batch_invariant=self.is_invariant,
        )
        return output, None


class LatentPrefill(MLAPrefillBackend):
    """Attention over the expanded heads. vLLM merges the results for the new tokens and the context by their LSEs."""

    @staticmethod
    def get_name() -> str:
        return NAME

    def run_prefill_new_tokens(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        return_softmax_lse: bool,
        out: Tensor | None = None,
        output_scale: Tensor | None = None,
    ) -> Any:
        """vLLM gives `out` and `output_scale` only to a class that declares them."""
        offsets, longest = self._prefill_metadata.query_start_loc, self._prefill_metadata.max_query_len
        return attention_varlen(
            q, k, v, offsets, offsets, longest, longest, is_causal=True, scale=self.scale, return_lse=return_softmax_lse
        )

    def run_prefill_context_chunk(self, chunk: Any, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None) -> Any:
        offsets, longest = (chunk.query_start_loc, chunk.cu_seq_lens), (chunk.max_query_len, chunk.max_seq_len)
        return attention_varlen(q, k, v, *offsets, *longest, scale=self.scale, return_lse=True)
