"""How `triton_backward` sums the gradients of the tensors that a score_mod learns: see backward/learned.py.j2."""

from tunekit.kernels.build.binary import Binary
from tunekit.kernels.call import Call, ceil_div
from tunekit.kernels.functions.learned import learned_elements, learned_loads
from tunekit.kernels.launch import Launch, Pointer, Workspace
from tunekit.kernels.triton import common
from tunekit.problem import Spec

FIELDS: common.OwnFields = {
    "learned_sums": ("the whole numbers of a deterministic call", "int64"),
    "fraction_bits": ("those below a largest term's first bit", ""),
    "finds_largest": ("whether this is the first run of `key_gradients`", ""),
}
_BLOCK = 1024  # elements for each program that clears or finishes the sums
_SUM_BITS = 62


def constants(spec: Spec) -> dict[str, int]:
    return {"deterministic": spec.deterministic, "learned_block": _BLOCK}


def launch(
    spec: Spec,
    binary: Binary,
    call: Call,
    programs: dict[str, int],
    own: common.OwnFields,
    values: dict[str, int | Pointer],
    workspace: Workspace,
) -> Launch:
    """`common.launch`, with these kernels between those that clear and finish the sums."""
    elements = learned_elements(spec.score_mod, call.numbers)
    most_terms = call.batch * call.heads * call.seq * call.kv_seq * len(learned_loads(spec.score_mod))
    sums = workspace.reserve(8 * elements if spec.deterministic else 0)
    values = {**values, "learned_sums": sums, "fraction_bits": _SUM_BITS - most_terms.bit_length()}
    programs = {"zero_learned": ceil_div(elements, _BLOCK), **programs}
    if not spec.deterministic:
        return common.launch(spec, binary, call, programs, own, {**values, "finds_largest": 0}, workspace)

    programs["finish_learned"] = programs["zero_learned"]
    finding, adding = (
        common.launch(spec, binary, call, programs, own, {**values, "finds_largest": finds}, Workspace(workspace.bytes))
        for finds in (1, 0)
    )
    at = [step.kernel for step in adding.steps].index("key_gradients")
    return adding._replace(steps=[*adding.steps[:at], finding.steps[at], *adding.steps[at:]])
