"""Small checkpoints for vLLM. Their weights are large enough that attention is far from uniform."""

import torch
import transformers
from vllm import ModelRegistry
from vllm.utils.import_utils import resolve_obj_by_qualname

from tunekit.integrations.vllm import register

VOCABULARY, MOST_TOKENS = 512, 2048
_COMMON = {"vocab_size": VOCABULARY, "hidden_size": 512, "num_hidden_layers": 2, "num_attention_heads": 8}
_SIZES = _COMMON | {"intermediate_size": 512, "max_position_embeddings": MOST_TOKENS, "initializer_range": 0.06}
_GROUPED = _SIZES | {"num_key_value_heads": 2, "head_dim": 128}
# The class's name, its module in vLLM, and its config.
MODELS = {
    "llama": ("LlamaForCausalLM", "llama", _GROUPED),
    "gemma": ("Gemma2ForCausalLM", "gemma2", _GROUPED | {"sliding_window": 96, "attn_logit_softcapping": 3.0}),
    "bloom": ("BloomForCausalLM", "bloom", _COMMON | {"initializer_range": 0.06}),
    "bert": ("BertModel", "bert", _SIZES),
    "deepseek": ("DeepseekV3ForCausalLM", "deepseek_v2", _SIZES | {"num_key_value_heads": 8, "q_lora_rank": 256}),
}


def saved(model, folder, *, weights=True):
    """The arguments of an engine that loads this model from the folder."""
    name, module, sizes = MODELS[model]
    architecture = getattr(transformers, name)
    config = architecture.config_class(**sizes, architectures=[name])
    if weights:
        torch.manual_seed(0)
        architecture(config).bfloat16().save_pretrained(folder)
    else:
        config.save_pretrained(folder)
    needs_tokenizer = model == "bert"  # in vLLM's entry point for embeddings, even for prompts of token ids
    if needs_tokenizer:
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *map(str, range(5, VOCABULARY))]
        transformers.BertTokenizer(vocab={word: n for n, word in enumerate(words)}).save_pretrained(folder)
    # vLLM would start a process to inspect a class that it has not imported.
    in_vllm = "BertEmbeddingModel" if model == "bert" else name
    ModelRegistry.register_model(name, resolve_obj_by_qualname(f"vllm.model_executor.models.{module}.{in_vllm}"))
    register()
    return {"model": str(folder), "skip_tokenizer_init": not needs_tokenizer, "max_model_len": MOST_TOKENS}
