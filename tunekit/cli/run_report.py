"""The closing lines of `tunekit run`: what served the script's attention calls, and what to do about the rest."""

import json
import sys
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from tunekit.problem import Problem

# What to do about calls that PyTorch served, by a part of the reason. The first that matches is given.
ADVICE = {
    "no entry": "tune these problems with `tunekit run --tune`",
    "no config": "tune these problems with `tunekit run --tune`",
    "SDPA beat": "nothing to do, as SDPA was measured to be faster",
    "SDPA is faster": "nothing to do, or have it measured with `tunekit run --tune`",
    "has the faster backward pass": "nothing to do, or have it measured with `tunekit run --tune`",
    "torch.float": "run the model in fp16 or bf16, or under autocast",
    "tensors are on": "move the model to an NVIDIA GPU",
    "needs a gradient": "no kernel trains that tensor. If you are not training, use torch.no_grad()",
    "is nested": "pass plain tensors, to varlen_attn if their lengths differ",
    "need_weights=True": "call nn.MultiheadAttention with need_weights=False",
    "no kernel can be generated": "keep the function to the operations that tunekit.flex_attention takes",
    "head dim is above": "nothing to do, as no kernel takes such a head, and tuning cannot add one",
    "turned off": "let `sdpa_kernel` allow a fused back end",
    "differ on": "give either attn_mask, with two axes or more, or is_causal",
    "keeps the calls": "nothing to do, as the patch leaves these alone",
    "compile=False": "export the bundle again, or allow compiling",
}

# Ways around SDPA, by a module that a script has loaded if it may have taken them.
BYPASSES = {
    "flash_attn.flash_attn_interface": (
        "if the script uses flash_attn_with_kvcache, or a flash-attn before 2.7, add --flash-attn"
    ),
    "xformers.ops": "the script uses xformers: turn that off, so that the model calls SDPA",
    "torch._dynamo.backends.debugging": (
        "the script uses torch.compile, whose graphs count only the calls of SDPA's fused back ends: "
        "run it with TORCH_COMPILE_DISABLE=1 to learn why PyTorch serves the others"
    ),
    "transformers.modeling_utils": (
        'the script uses transformers: load the model with attn_implementation="sdpa". '
        'If it refuses that, call tunekit.register_transformers() and give "tunekit"'
    ),
}
OTHER_BYPASSES = (
    "where attention is written with matmuls, call scaled_dot_product_attention instead. For torch.nn's attention "
    "layers, pass need_weights=False"
)


@dataclass
class Counts:
    """Summed over the script's processes that imported torch."""

    kernels: Counter[str] = field(default_factory=Counter)
    fallbacks: Counter[str] = field(default_factory=Counter)
    # The part of those two that came through each interface other than SDPA and tunekit's own.
    interfaces: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    problems: Counter[Problem] = field(default_factory=Counter)
    modules: set[str] = field(default_factory=set)
    processes: int = 0
    cut_off: int = 0  # processes that did not write their counts at their end


def read_counts(folder: Path) -> Counts:
    counts = Counts()
    for path in folder.glob("*.json"):
        found = json.loads(path.read_text())
        for name, by_kernel, interface, calls in found["calls"]:
            (counts.kernels if by_kernel else counts.fallbacks)[name] += calls
            if interface:
                counts.interfaces[interface]["kernels" if by_kernel else "fallbacks"] += calls
        for flags, calls in found["problems"]:
            counts.problems[Problem(**flags)] += calls
        counts.modules.update(found["modules"] or ())
        counts.processes += 1
        counts.cut_off += found["modules"] is None
    return counts


def report(counts: Counts, has_failed: bool) -> None:
    served, total = counts.kernels.total(), counts.kernels.total() + counts.fallbacks.total()
    if not total:
        _report_no_calls(counts, has_failed)
        return
    say(f"kernels served {served} of {total} attention calls ({100 * served // total}%)")
    for interface, its in sorted(counts.interfaces.items()):
        say(f"  {interface}: {its['kernels']} of {its.total()}")
        served, total = served - its["kernels"], total - its.total()
    if counts.interfaces and total:
        say(f"  SDPA and tunekit's own functions: {served} of {total}")
    for reason, calls in counts.fallbacks.most_common():
        advice = next((advice for part, advice in ADVICE.items() if part in reason), "only PyTorch can serve these")
        say(f"PyTorch served {calls}, since {reason}: {advice}")


def _report_no_calls(counts: Counts, has_failed: bool) -> None:
    opening = "no attention call was counted, since"
    if not counts.processes:
        say(f"{opening} the script did not import torch. A Python that it starts needs tunekit and our PYTHONPATH")
    elif counts.cut_off:
        say(f"{opening} the script was killed, called os._exit or could not write its counts: let it end by itself")
    elif has_failed:
        say(f"{opening} the script failed before any was served")
    else:
        say(f"{opening} none reached scaled_dot_product_attention or tunekit")
        for advice in [advice for module, advice in BYPASSES.items() if module in counts.modules] or [OTHER_BYPASSES]:
            say(advice)


def report_gain(problems: int, untuned_us: float, tuned_us: float) -> None:
    if not problems:
        say("the gain was not measured, since no problem was timed both ways on a GPU")
        return
    speedup = round(untuned_us / tuned_us, 2)
    gained = f"{speedup:.2f}x" if speedup > 1 else "nothing"
    say(
        f"tuning gained {gained}: this run's calls of the tuned problems take "
        f"{tuned_us / 1000:,.3f} ms, against {untuned_us / 1000:,.3f} ms"
    )


def say(message: str) -> None:
    print(f"tunekit: {message}", file=sys.stderr, flush=True)
