"""The sweep's cases in which several sequences share a row. Each must give what eager attention gives it alone."""

from unittest import mock

import torch
import transformers
from torch.overrides import TorchFunctionMode
from transformers.models.auto import modeling_auto

import tunekit
from tests.support import small_models
from tunekit.integrations.huggingface import backend

SEQUENCES = [torch.randint(4, 20, (n,), generator=torch.Generator().manual_seed(n)).tolist() for n in (3, 21, 9)]
NEW_TOKENS = 4


@torch.no_grad()
def errors(eager, config, inputs, tolerance):
    """By name, for each case that this model can run."""
    found = {}
    if "input_ids" not in inputs or "decoder_input_ids" in inputs:
        return found
    for name, case in (("offsets", _with_offsets), ("generate_batch", _generate_batch)):
        try:
            error = case(type(eager), config, tolerance)
        except tunekit.TunekitError as refusal:
            if "use " not in str(refusal):
                raise
            name, error = f"{name} (refused)", 0.0
        if error is not None:
            found[name] = error
    return found


class _WithinDocuments(TorchFunctionMode):
    """Keeps eager attention from looking into another document."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        documents = torch.cat([torch.full((len(tokens),), number) for number, tokens in enumerate(SEQUENCES)])
        if func.__name__ == "softmax" and args[0].ndim == 4 and args[0].shape[2] == len(documents):
            scores = args[0].clone()
            scores[..., : len(documents)].masked_fill_(documents[:, None] != documents, -torch.inf)  # sinks may follow
            args = (scores, *args[1:])
        return func(*args, **kwargs or {})


def _with_offsets(model_class, config, tolerance):
    """None where the model mixes its tokens outside attention too, or does not pass the offsets to its layers."""
    batch = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)(
        [{"input_ids": x} for x in SEQUENCES]
    )
    del batch["labels"]
    try:
        eager = small_models.build(model_class, config, "eager")
        wanted = torch.cat([eager(input_ids=torch.tensor([tokens]))[0] for tokens in SEQUENCES], 1)
        with _WithinDocuments():
            if _distance(eager(**batch)[0], wanted) > tolerance:
                return None
    except Exception:
        return None
    with mock.patch.object(backend, "has_documents", side_effect=backend.has_documents) as asked:
        out = _with_tunekit(eager, config)(**batch)[0]
    passed_on = any("cu_seq_lens_q" in call.args[-1] for call in asked.call_args_list)
    return _distance(out, wanted) if passed_on else None


def _generate_batch(_, config, tolerance):
    """None where continuous batching fails alike with transformers' own attention."""
    try:
        model_class = getattr(transformers, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config.model_type])
        eager = small_models.build(model_class, config, "eager")
        eager(input_ids=torch.tensor([SEQUENCES[0]]))
    except Exception:
        return None
    model = _with_tunekit(eager, config)
    try:
        ours = _generated(model)
    except tunekit.TunekitError:
        raise
    except Exception:
        if _generated_by_transformers(model_class, config):
            raise
        return None
    error = _distance(_logprobs(ours), _eager_logprobs(eager, ours))
    theirs = _generated_by_transformers(model_class, config) if error > tolerance else None
    return None if theirs and _distance(_logprobs(ours), _logprobs(theirs)) <= tolerance else error


def _generated_by_transformers(model_class, config):
    try:
        return _generated(small_models.build(model_class, config, "paged|eager"))
    except Exception:
        return None


def _generated(model):
    """The longest prompt comes in two pieces. transformers catches errors in its thread, so they are raised again."""
    generation = transformers.GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1)
    batching = transformers.ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=16, return_logprobs=True)
    manager = transformers.generation.continuous_batching.ContinuousBatchingManager
    handle = manager._handle_critical_error
    with (
        known_memory(),
        mock.patch.object(manager, "_handle_critical_error", autospec=True, side_effect=handle) as failed,
    ):
        results = list(model.generate_batch(SEQUENCES, generation, batching, progress_bar=False).values())
    if failed.called:
        raise failed.call_args.args[1]
    assert [len(result.generated_tokens) for result in results] == [NEW_TOKENS] * len(SEQUENCES)
    return results


def known_memory():
    """On a CPU with no psutil, transformers 5.17 finds no memory for its cache."""
    name = "transformers.generation.continuous_batching.cache.get_device_and_memory_breakdown"
    return mock.patch(name, return_value=(torch.device("cpu"), 2**32, 0, 0), create=True)


def _logprobs(results):
    return torch.tensor([result.logprobs for result in results])


def _eager_logprobs(eager, results):
    """Of the likeliest token at each step."""
    found = []
    for prompt, result in zip(SEQUENCES, results, strict=True):
        logits = eager(input_ids=torch.tensor([prompt + result.generated_tokens])).logits
        found.append(logits[0, len(prompt) - 1 : -1].log_softmax(-1).amax(-1))
    return torch.stack(found)


def _with_tunekit(eager, config):
    ours = small_models.build(type(eager), config, "tunekit")
    ours.load_state_dict(eager.state_dict())
    return ours


def _distance(got, wanted):
    return float((got - wanted).abs().nan_to_num(torch.inf).max() / wanted.abs().max().clamp(min=1))
