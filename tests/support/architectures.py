"""Every architecture of the installed transformers, with attn_implementation="tunekit" against "eager".

    python -m tests.support.architectures sweep.jsonl --jobs 4

Each is built small and run unpadded, padded on each side, with a cache, with several documents in a row, and by
`generate_batch`. A sweep that is stopped goes on from its file. The exit status is 1 if any is wrong or crashes.
"""

import argparse
import contextlib
import gc
import inspect
import json
import multiprocessing
import os
import resource
import signal
import sys
import warnings
from collections import Counter
from multiprocessing.connection import wait
from pathlib import Path
from unittest import mock

os.environ["HF_HUB_OFFLINE"] = "1"  # some default configs name a checkpoint

import torch
import transformers
from torch.nn.functional import pad
from torch.overrides import TorchFunctionMode

import tunekit
from tests.support import small_models, token_batches
from tests.support.small_models import BATCH, LENGTH
from tunekit.integrations.huggingface.masks import LazyMask

MATCHES, OWN_ATTENTION, REFUSED = "matches", "matches, with attention of its own or none", "refused"
READS_PADDING = "matches, if padding rows that see no key give zeros: the model reads them"
WRONG, CRASHES, NOT_RUN = "wrong", "crashes", "not run: transformers itself fails when built small"
TOLERANCE = 1e-3  # of the largest value of an output, in fp32
SECONDS, MEMORY = 60, 5 * 2**30  # for one architecture
SEQUENCES = ("input_ids", "inputs_embeds", "input_values", "input_features")  # what attention_mask refers to

# Settings that change how an architecture attends, tried beside its default.
VARIANTS = {
    "bert+decoder": {"is_decoder": True},
    "roformer+decoder": {"is_decoder": True},
    "gemma2+bidirectional": {"use_bidirectional_attention": True},
    "gemma3_text+bidirectional": {"use_bidirectional_attention": True},
    "llama+bidirectional": {"is_causal": False},
    "mllama_text_model+cross": {"cross_attention_layers": [1]},
}
WINDOWED = ["doge", "minimax", "ministral3", "mixtral", "phi3", "phi4_multimodal", "phimoe", "starcoder2"]
VARIANTS |= {f"{kind}+window": {"sliding_window": 4} for kind in WINDOWED}
# Where eager attention and "sdpa" differ, eager is taken to be right, except here.
AS_SDPA = {
    "blt_global_transformer",  # an inner part that is always given a mask. With none, only eager is not causal
    "gemma4_audio",  # in 5.17 it reads eager's mask inverted
    "moshi",  # in 5.17 it makes no causal mask unless it is given a padding mask, so eager sees the future
}
SDPA_IS_WRONG = {"doge"}  # in 5.17 its "sdpa" sees the future when nothing is padded


def names():
    return small_models.architectures() + list(VARIANTS)


class NotRun(Exception):
    """A small model could not be run with transformers' own attention."""


def compare(name):
    """The verdict on one architecture, and its details."""
    tunekit.register_transformers()
    try:
        eager, config, inputs = _working_eager_model(name)
        tunekit.stats(reset=True)
        errors = _errors(name, eager, config, inputs)
        reads_padding = max(errors.values()) > TOLERANCE
        if reads_padding:
            errors = _errors(name, eager, config, inputs, _ZerosForEmptyRows)
        errors |= token_batches.errors(eager, config, inputs, TOLERANCE)
    except NotRun as error:
        return NOT_RUN, str(error)
    except tunekit.TunekitError as error:
        return REFUSED if "use " in str(error) else CRASHES, str(error)
    except Exception as error:
        return CRASHES, _line(error)
    if wrong := [case for case, error in errors.items() if error > TOLERANCE]:
        return WRONG, ", ".join(f"{case}: off by {errors[case]:.1e}" for case in wrong)
    if reads_padding:
        return READS_PADDING, ", ".join(errors)
    return MATCHES if any(tunekit.stats().values()) else OWN_ATTENTION, ", ".join(errors)


class _ZerosForEmptyRows(TorchFunctionMode):
    """For a padding row that sees no key, eager attention averages all values, and fused kernels give zeros."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func.__name__ == "softmax" and args[0].ndim >= 3:
            return result * (args[0].amax(-1, keepdim=True) > -1e30)
        return result


def _errors(name, reference, config, inputs, eager_mode=contextlib.nullcontext):
    """For each case that transformers itself can run."""
    ours = small_models.build(type(reference), config, "tunekit")
    ours.load_state_dict(reference.state_dict())
    errors = {}
    for case, run in _cases(reference, inputs).items():
        try:
            with eager_mode():
                wanted = _by_transformers(run, reference, sdpa=name in AS_SDPA)
        except Exception:
            continue
        with mock.patch.object(LazyMask, "dense", autospec=True, side_effect=LazyMask.dense) as written:
            errors[case] = _difference(_seeded(run, ours), wanted)
        # A model that computes with its mask may be right with only one kind, and that need not be eager's.
        if written.called and reference._supports_sdpa and name not in SDPA_IS_WRONG:
            errors[f"{case} (sdpa)"] = _difference(_by_transformers(run, reference, sdpa=True), wanted)
    return errors


def _by_transformers(run, model, sdpa=False):
    """With one of eager attention and "sdpa", or else with the other."""
    implementations = ["eager", "sdpa"][:: -1 if sdpa else 1] if model._supports_sdpa else ["eager"]
    for implementation in implementations:
        model.config._attn_implementation = implementation
        try:
            return _seeded(run, model)
        except Exception:
            if implementation == implementations[-1]:
                raise


def _working_eager_model(name):
    kind, failures = name.partition("+")[0], []

    @contextlib.contextmanager
    def attempt():
        try:
            yield
        except Exception as error:
            failures.append(_line(error))

    model = buildable = None
    with attempt():
        model = small_models.model_class(kind)
    for make_config in small_models.small_configs(kind, **VARIANTS.get(name, {})) if model else ():
        with attempt():
            config = make_config()
            parameters = small_models.count_parameters(model, config, "eager")
            buildable = config
            assert parameters <= small_models.MOST_PARAMETERS, "too large"
            eager = small_models.build(model, config, "eager")
            guesses = list(small_models.input_sets(eager))
            for inputs in guesses:
                with attempt():
                    outputs = _by_transformers(_cases(eager, inputs)["unpadded"], eager)
                    assert outputs and not any(output.isnan().any() for output in outputs), "no output, or NaN"
                    return eager, config, inputs
            if not guesses:
                failures.append("its inputs are not known")
                break
    if buildable:  # it must at least be built, or refused
        small_models.count_parameters(model, buildable, "tunekit")
    raise NotRun(" | ".join(dict.fromkeys(failures))[:500] or "no model takes this config alone")


def _cases(model, inputs):
    """By name, functions that run a model and return its outputs at the real tokens."""
    arguments = inspect.signature(model.forward).parameters
    no_cache = {"use_cache": False} if "use_cache" in arguments else {}
    cases = {"unpadded": lambda model: _outputs(model(**inputs, **no_cache))}
    main = next(
        (inputs[name] for name in ("input_ids", "inputs_embeds", "input_values", "input_features") if name in inputs),
        None,
    )
    if main is None or "attention_mask" not in arguments:
        return cases
    length = main.shape[1]
    masks = {side: torch.ones(BATCH, length, dtype=torch.long) for side in ("all real", "left", "right")}
    masks["left"][0, : length // 3] = 0
    masks["right"][0, -(length // 3) :] = 0
    for side, mask in masks.items():
        cases[side] = lambda model, mask=mask: _outputs(model(**inputs, **no_cache, attention_mask=mask), mask)

    cache = next((name for name in ("past_key_values", "cache") if name in arguments), None)
    tokens = "decoder_input_ids" if "decoder_input_ids" in inputs else "input_ids"
    if cache and tokens in inputs:

        def in_steps(model):
            outputs, past = [], None
            for first, end in ((0, 8), (8, 11), (11, 12)):
                mask = masks["left"][:, :end] if tokens == "input_ids" else masks["left"]
                step = inputs | {tokens: inputs[tokens][:, first:end], cache: past}
                result = model(**step, attention_mask=mask, use_cache=True)
                past = result["past_key_values" if "past_key_values" in result else "cache"]
                outputs += _outputs(result, mask[:, first:end])
            return outputs

        cases["cache"] = in_steps
    if "position_ids" in arguments and list(inputs) == ["input_ids"]:
        positions = torch.cat([torch.arange(5), torch.arange(LENGTH - 5)]).expand(BATCH, -1)
        cases["packed"] = lambda model: _outputs(model(**inputs, **no_cache, position_ids=positions))
    return cases


def _outputs(result, mask=None):
    values = result.values() if isinstance(result, dict) else result if isinstance(result, tuple) else [result]
    tensors = [value for value in values if isinstance(value, torch.Tensor) and value.is_floating_point()]
    if mask is None:
        return tensors
    real = mask.bool()
    with_class_token = pad(real, (1, 0), value=True) & pad(real, (0, 1), value=True)
    by_token = [x[rows] for x in tensors for rows in (real, with_class_token) if x.shape[:2] == rows.shape]
    return by_token or tensors


@torch.no_grad()
def _seeded(run, model):
    torch.manual_seed(3)
    return run(model)


def _difference(ours, wanted):
    errors = [0.0]
    for got, right in zip(ours, wanted, strict=True):
        finite = right.isfinite()
        if finite.any():
            error = (got - right)[finite].abs().nan_to_num(torch.inf).max()
            errors.append(float(error / right[finite].abs().max().clamp(min=1e-20)))
    return max(errors)


def _line(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"


def _in_child(name, path):
    signal.alarm(SECONDS)
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    _write(path, name, *compare(name))


def _write(path, name, verdict, detail):
    with path.open("a") as file:
        print(json.dumps({"name": name, "verdict": verdict, "detail": detail}), file=file)


def sweep(wanted, path, jobs):
    """Each in a fork of this process, which has paid for the imports."""
    context, running = multiprocessing.get_context("fork"), {}
    while wanted or running:
        while wanted and len(running) < jobs:
            name = wanted.pop(0)
            process = context.Process(target=_in_child, args=(name, path), name=name)
            process.start()
            running[process.sentinel] = process
        for sentinel in wait(list(running)):
            process = running.pop(sentinel)
            process.join()
            if process.exitcode == -signal.SIGALRM:
                _write(path, process.name, NOT_RUN, f"took over {SECONDS} s")
            elif process.exitcode:
                _write(path, process.name, CRASHES, f"exit status {process.exitcode}")


def _read(path):
    lines = path.read_text().splitlines() if path.exists() else []
    return {row["name"]: row for row in map(json.loads, lines)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path, help="a JSON Lines file; the architectures in it are not run again")
    parser.add_argument("--only", nargs="+", help="run these, whether they are in the file or not")
    parser.add_argument("--jobs", type=int, default=1)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)
    compare("llama")  # imports what all of them need
    gc.freeze()  # or each fork's first collection copies the whole heap

    done = _read(args.results)
    sweep(args.only or [name for name in names() if name not in done], args.results, args.jobs)
    rows = _read(args.results).values()
    faults = [row for row in rows if row["verdict"] in (WRONG, CRASHES)]
    for row in faults:
        print(f"{row['name']} {row['verdict']}: {row['detail']}")
    print(f"transformers {transformers.__version__}, {len(rows)} architectures")
    for verdict, count in Counter(row["verdict"] for row in rows).most_common():
        print(f"{count:5}  {verdict}")
    sys.exit(1 if faults else 0)


if __name__ == "__main__":
    main()
