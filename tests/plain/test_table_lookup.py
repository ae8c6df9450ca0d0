import pytest

from tests.support.results import H100, entry, problem
from tunekit import Table, TunekitError
from tunekit.table.gpus import architecture, local_card

HOPPERS = [H100, "NVIDIA H100 PCIe", "NVIDIA H200", "NVIDIA H200 NVL", "NVIDIA H20"]
SIZES = {
    "short": {"batch": 64, "heads": 12, "seq": 192},
    "medium": {"batch": 16, "heads": 12, "seq": 1024},
    "medium, few heads": {"batch": 1, "heads": 8, "seq": 1024},
    "long": {"batch": 2, "heads": 16, "seq": 8192},
    "cross": {"batch": 4, "heads": 10, "seq": 4096, "kv_seq": 77},
    "decode": {"batch": 32, "heads": 32, "kv_heads": 8, "seq": 1, "kv_seq": 4096},
    "decode alone": {"batch": 1, "heads": 32, "kv_heads": 8, "seq": 1, "kv_seq": 16384},
}


def served(table, **flags):
    found = table.lookup(**{"seq": 1024, "dim": 64, "gpu": H100} | flags)
    return found and (found.name, found.match)


@pytest.mark.parametrize("tuned", HOPPERS)
@pytest.mark.parametrize("asked", HOPPERS)
def test_another_model_serves_only_on_request_and_never_as_exact(tuned, asked):
    table = Table([entry(gpu=tuned)])
    assert served(table, gpu=asked) == (("", "exact") if asked == tuned else None)
    assert served(table, gpu=asked, same_arch=True) == ("", "exact" if asked == tuned else "near")


def test_the_same_model_comes_before_others_and_other_architectures_never_serve():
    table = Table([entry(gpu="NVIDIA H200", name="other"), entry(problem(seq=2048), name="own")], same_arch=True)
    assert [found.name for found in table.candidates(problem(), H100)] == ["own", "other"]
    assert served(table, gpu="NVIDIA A100-SXM4-80GB") is None
    assert served(table, gpu="h100  80GB hbm3", seq=2048) == ("own", "exact")
    with pytest.raises(TunekitError, match="architecture of 'Z9' is not known"):
        served(table, gpu="Z9")


def test_architectures_by_name():
    names = ["A10", "A100-PCIE-40GB", "RTX A1000", "RTX 5000 Ada Generation", "GeForce RTX 5090", "GH200 480GB", "T4"]
    assert list(map(architecture, names)) == ["sm_86", "sm_80", "sm_86", "sm_89", "sm_120", "sm_90", None]


def test_the_interpreter_and_gpus_never_serve_each_other():
    interpreter = entry(problem(batch=1, heads=1), gpu="cpu-interpreter", sms=4)  # even under a GPU's architecture
    assert served(Table([interpreter]), batch=1, heads=1, same_arch=True) is None
    assert served(Table([entry()]), gpu="cpu-interpreter", same_arch=True) is None
    assert served(Table([interpreter]), gpu="cpu-interpreter") == ("", "near")


def test_without_a_name_the_gpu_is_this_machines():
    table = Table([entry(gpu="Other"), entry(gpu=local_card().gpu, name="here")])
    assert served(table, gpu=None) == ("here", "exact")


@pytest.mark.parametrize(
    "feature",
    [
        {"causal": True},
        {"window_left": 5000},
        {"alibi": True},
        {"softcap": 30},
        {"ragged": "padded"},
        {"mask": "bool"},
        {"qk_dtype": "int8"},
    ],
    ids=str,
)
def test_features_must_be_equal(feature):
    assert served(Table([entry()]), **feature) is None
    assert served(Table([entry(problem(**feature))])) is None


@pytest.mark.parametrize(
    ("flags", "nearest"),
    [
        ({"batch": 8, "heads": 20, "seq": 1500, "layout": "blhd"}, "medium"),
        ({"batch": 256, "heads": 16, "seq": 577}, "medium"),
        ({"batch": 32, "heads": 16, "seq": 257}, "short"),
        ({"batch": 512, "heads": 8, "seq": 77}, "short"),
        ({"batch": 1, "heads": 12, "seq": 512}, "medium, few heads"),
        ({"batch": 1, "heads": 32, "kv_heads": 8, "seq": 131072}, "long"),
        ({"batch": 2, "heads": 24, "seq": 16384, "kv_seq": 128}, "cross"),
        ({"batch": 128, "heads": 64, "kv_heads": 8, "seq": 1, "kv_seq": 1000}, "decode"),
        ({"batch": 2, "heads": 28, "kv_heads": 4, "seq": 2, "kv_seq": 100_000}, "decode alone"),
    ],
    ids=str,
)
def test_real_shapes_find_the_entry_of_their_kind(flags, nearest):
    table = Table(entry(problem(**sizes), name=name) for name, sizes in SIZES.items())
    assert served(table, **flags) == (nearest, "near")


def test_far_lengths_miss():
    tiny = Table(entry(problem(seq=seq)) for seq in range(1, 9))
    assert served(tiny, seq=2048) is None
    assert served(tiny, seq=1, kv_seq=2000) is None
    assert served(Table([entry()]), seq=1, kv_seq=1024) is None


def test_a_window_counts_by_the_keys_that_it_shows():
    table = Table(entry(problem(seq=8192, causal=True, window_left=keys), name=str(keys)) for keys in (127, 4095))
    assert served(table, seq=8192, causal=True, window_left=255) == ("127", "near")
    assert served(table, seq=32768, causal=True, window_left=3000) == ("4095", "near")


def test_a_close_head_dim_serves_but_the_same_one_is_preferred():
    table = Table([entry(problem(seq=2048, batch=4), name="64"), entry(problem(dim=72), name="72")])
    assert [found.name for found in table.candidates(problem(), H100)] == ["64", "72"]
    assert served(table, dim=80) == ("72", "near")
    assert served(table, dim=128) is None
    assert served(table, dim=96, v_dim=48) == ("72", "near")
    assert served(table, v_dim=256) is None


def test_layout_and_sizes_break_ties():
    table = Table(
        entry(problem(seq=seq, layout=layout), name=f"{seq} {layout}")
        for seq in (32768, 131072)
        for layout in ("bhld", "blhd")
    )
    assert served(table, seq=100_000, layout="blhd") == ("131072 blhd", "near")
    assert served(table, seq=40_000) == ("32768 bhld", "near")


def test_a_misspelt_flag_is_an_error_and_no_miss():
    with pytest.raises(TunekitError, match="did you mean 'causal'"):
        served(Table(), casual=True)
