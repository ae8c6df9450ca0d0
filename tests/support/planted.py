"""The example family with a knob, `fault`, that plants one fault in its kernel."""

import shutil
from pathlib import Path

from tunekit.tuning.workers.outcomes import Candidate

EXAMPLE = Path(__file__).parents[2] / "examples" / "my_family"
_SCORES = "        scores = tl.where(visible"
_STORE = "    tl.store(rows_of(out"
_END = "    if wants_lse != 0:"
_TOP = "KERNELS = "

# Each fault is a line of code, and the place before which it goes.
WRONG = {
    "skips_last_tile": (_SCORES, "        visible = visible & (key[None, :] < (keys - 1) // 64 * 64)"),
    "mask_off_by_one": (
        _SCORES,
        "        visible = (key[None, :] < keys) & (key[None, :] <= query[:, None] + shift + 1)",
    ),
    "too_large": (_STORE, "    result = result * 1.05"),
    "no_rescale": ("        total = total * rescale", "        rescale = tl.full([BLOCK_M], 1.0, tl.float32)"),
    "writes_zeros": (_STORE, "    result = result * 0.0"),
    "writes_nothing": (_STORE, "    queries = queries * 0"),
    "writes_past_output": (_END, "    tl.store(out + heads * queries * DIM, tl.full([], 1.0, DTYPE))"),
    "changes_input": (_END, "    tl.store(v, tl.full([], 1.0, DTYPE))"),
}
# Faults that no call of the default problem shows, though the same binary serves calls that do.
_BEFORE_THE_LOOP = "    tiles = tl.cdiv"
HIDDEN = {
    "ignores_scale": (_BEFORE_THE_LOOP, "    scale = DIM**-0.5"),
    "ignores_bottom_right": (_BEFORE_THE_LOOP, "    shift = shift * 0"),
    "maps_groups_wrongly": ("    query = first_query", "    kv_head = head % (heads // group)"),
    "no_empty_row_guard": ("    result = result / tl.where", "    result = result + 0.0 / total[:, None]"),
    "keeps_a_rounding_residue": (
        "        total = total * rescale",
        "        exact = tl.dot(q_tile, k_tile.T).to(tl.float64) * scale - base[:, None]\n"
        "        weights = tl.where(visible, tl.exp(exact.to(tl.float32)), 0.0)",
    ),
    "ignores_strides": (_BEFORE_THE_LOOP, "    v_strides = k_strides"),
}
STRAYING = {
    "reads_before_v": (_STORE, "    result += 0.0 * (tl.load(v - 1, volatile=True) == 1.0)"),
    "reads_after_q": (
        _STORE,
        "    beyond = rows_of(q, q_strides, batch, head, tl.full([1], 0, tl.int32) + queries)\n"
        "    result += 0.0 * (tl.load(beyond, volatile=True) == 1.0)",
    ),
}
BREAKING = {
    "does_not_compile": (_TOP, "def broken(:"),
    "aborts": (_TOP, "__import__('os').abort()"),
    "illegal_access": (_END, "    tl.store(out + (queries.to(tl.int64) << 44), tl.full([], 1.0, DTYPE))"),
    "never_returns": (
        _STORE,
        "    while tl.load(q, volatile=True) == tl.load(q, volatile=True):\n        total += 1.0",
    ),
}
OTHERS = {
    "none": (_TOP, ""),
    "hangs_the_compiler": (_TOP, "__import__('time').sleep(3600)"),
    "wrong_off_tile": (_STORE, "    result = result * (1 + queries % 2)"),
}


def plant(folder):
    """Write the family into `folder`, and return its path."""
    folder = Path(shutil.copytree(EXAMPLE, folder / "planted"))
    faults = WRONG | HIDDEN | STRAYING | BREAKING | OTHERS
    for name, (place, line) in faults.items():
        _insert(folder / "attention.py.j2", place, f'{{% if fault == "{name}" %}}\n{line}\n{{% endif %}}\n')
    subclass = f"""class Planted(MyFamily):
    name = "planted"
    knobs = (Knob("block_m", (32, 64), ""), Knob("block_n", (64, 1024), ""), Knob("fault", {tuple(faults)}, ""))

    def default(self, problem, target):
        return {{"block_m": 64, "block_n": 64, "fault": "none"}}


"""
    module = folder / "family.py"
    _insert(module, "FAMILY = ", subclass)
    module.write_text(module.read_text().replace("FAMILY = MyFamily()", "FAMILY = Planted()"))
    (folder / "space.yaml").write_text("version: 1\nfamily: planted\nknobs:\n  block_m: [32, 64]\n")
    return str(folder)


def planted(family, fault, **knobs):
    return Candidate(family, {"block_m": 64, "block_n": 64, "fault": fault} | knobs)


def _insert(path, place, text):
    source = path.read_text()
    assert source.count(place) == 1, f"{place!r} is no longer once in {path.name}"
    path.write_text(source.replace(place, text + place))
