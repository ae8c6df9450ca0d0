"""Which entry serves a call, and what happens when it cannot."""

import itertools
import warnings
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from cuda.bindings import driver as cuda

import tunekit
from tests.support.serving import attend_and_check, entry_for
from tunekit.bounded import Bounded
from tunekit.kernels.build.binary import BuildError
from tunekit.kernels.family import Variant
from tunekit.kernels.registry import built_in
from tunekit.problem import Problem
from tunekit.runtime import dispatch, new_lengths, planning, routes
from tunekit.runtime.launch import driver, launcher
from tunekit.runtime.launch.driver import target_of
from tunekit.select.untuned import sdpa_lacks_cudnn
from tunekit.table import Choice, Table, dumps
from tunekit.table.files import standard_folder

PROBLEM = Problem.of(batch=1, heads=2, seq=32, dim=64)


@pytest.fixture
def tensors(kernel_server):
    return kernel_server.qkv(1, 2, 32, 64)


@pytest.fixture
def entry(kernel_server):
    return entry_for(PROBLEM, target_of(torch.device(kernel_server.device)))


def runner_up(entry, time_us=2.0):
    return Choice(family="triton", config=entry.config | {"block_n": 32}, time_us=time_us)


def test_users_cpu_tensors_go_to_pytorch_whatever_the_table_holds():
    q = torch.randn(1, 2, 32, 64).half()
    explanation = tunekit.explain(q, q, q, softcap=5.0, table=Table([entry_for(PROBLEM, target_of(q.device))]))
    assert (explanation.backend, explanation.reason) == ("torch", "the tensors are on cpu")


def test_exact_near_and_far_calls(kernel_server, tensors, entry, tmp_path):
    (tmp_path / "best.json").write_bytes(dumps([entry]))
    tunekit.use_table(tmp_path, shipped=False)
    exact = tunekit.explain(*tensors)
    assert (exact.backend, exact.family, exact.config, exact.match) == ("tunekit", "triton", entry.config, "exact")
    assert tunekit.explain(*kernel_server.qkv(1, 2, 40, 64)).match == "near"
    assert tunekit.explain(*kernel_server.qkv(1, 2, 2048, 64)).backend == "torch"
    assert tunekit.explain(*tensors, is_causal=True).backend == "torch"
    assert tunekit.explain(*tensors, table=Table()).backend == "torch"
    assert "borrowed" in tunekit.explain(*tensors, softcap=5.0).reason
    assert "default" in tunekit.explain(*tensors, softcap=5.0, table=Table()).reason
    assert tunekit.stats() == {"kernels": {}, "fallbacks": {}}


def test_stats_count_calls_and_a_new_table_takes_over_at_once(tensors, entry):
    for table, repeats in ((Table([entry]), 3), (Table(), 2)):
        tunekit.use_table(table)
        for _ in range(repeats):
            attend_and_check(*tensors)
    counts = tunekit.stats(reset=True)
    assert list(counts["kernels"].values()) == [3]
    assert counts["fallbacks"] == {"the table has no entry near this problem": 2}
    assert tunekit.stats() == {"kernels": {}, "fallbacks": {}}


def test_a_repeated_call_is_not_looked_at_again(tensors, monkeypatch):
    mask = tensors[0][0, 0, :, :32] > 0
    wanted = tunekit.attention(*tensors, is_causal=True), tunekit.attention(*tensors, mask)
    monkeypatch.setattr(dispatch, "accepted", None)
    assert torch.equal(tunekit.attention(*tensors, mask.clone()), wanted[1])
    monkeypatch.setattr(dispatch, "_first_route", None)
    assert torch.equal(tunekit.attention(*[x.clone() for x in tensors], is_causal=True), wanted[0])


def test_where_sdpa_won_it_serves_what_it_can(tensors, entry):
    tunekit.use_table(Table([replace(entry, family="torch", config={}, sdpa_us=1.0, runners_up=(runner_up(entry),))]))
    assert tunekit.explain(*tensors).reason == "SDPA beat every config in the table's entry"
    assert tunekit.explain(*tensors, return_lse=True).config["block_n"] == 32


@pytest.mark.parametrize("fault", [{"family": "gone"}, {"config": {"block_m": 7}}, {"family": "../evil.py"}])
@pytest.mark.parametrize(("sdpa_us", "served"), [(3.0, "kernels"), (1.5, "fallbacks")])
def test_an_unusable_winner_warns_once_and_yields_to_the_next_fastest(kernel_server, entry, fault, sdpa_us, served):
    tunekit.use_table(Table([replace(entry, **fault, sdpa_us=sdpa_us, runners_up=(runner_up(entry),))]))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for length in (32, 32, 33):
            attend_and_check(*kernel_server.qkv(1, 2, length, 64))
    assert sum("skipping" in str(warning.message) for warning in caught) == 1
    assert sum(tunekit.stats()[served].values()) == 3


def test_a_variant_that_cannot_be_loaded_is_tried_once(kernel_server, entry, monkeypatch):
    attempts = []

    def refuse(variant, *_):
        attempts.append(variant)
        raise BuildError("its parameters differ")

    monkeypatch.setattr(planning, "make_plan", refuse)
    tunekit.use_table(Table([entry]))
    with pytest.warns(UserWarning, match="its parameters differ"):
        for length in (32, 33):
            attend_and_check(*kernel_server.qkv(1, 2, length, 64))
    assert len(attempts) == 1


def test_a_stale_entry_serves_and_is_reported(tensors, entry):
    current = Variant(built_in("triton"), PROBLEM.spec, entry.config, target_of(tensors[0].device)).source_hash
    for evidence, stale in [
        ({"source_hash": current}, False),
        ({"source_hash": "0"}, True),
        ({"compiler": "old"}, True),
    ]:
        explanation = tunekit.explain(*tensors, table=Table([replace(entry, **evidence)]))
        assert (explanation.backend, explanation.stale, "stale" in explanation.reason) == ("tunekit", stale, stale)


@pytest.mark.parametrize(
    ("source", "command"),
    [
        ("my runs/best.json", "tunekit refresh --table 'my runs/best.json'"),
        ("shipped", "tunekit search --shapes standard"),
    ],
)
def test_the_advice_for_a_stale_entry_opens_the_table_that_holds_it(tensors, entry, source, command):
    stale = replace(entry, source_hash="0", source=source)
    assert tunekit.explain(*tensors, table=Table([stale])).reason.endswith(f"run `{command}`")


def test_causality_that_hides_nothing_finds_either_entry(kernel_server):
    tensors = kernel_server.qkv(1, 2, 1, 64, keys=300)
    for causal in (False, True):
        problem = replace(PROBLEM, seq=1, kv_seq=300, causal=causal, align="bottom_right")
        tunekit.use_table(Table([entry_for(problem, target_of(tensors[0].device))]))
        attend_and_check(*tensors, is_causal=True, align="bottom_right")
    kernel_server.assert_served()


def test_a_long_decode_needs_few_binaries_and_bounded_memory(kernel_server, monkeypatch):
    variants = set()

    def plan(variant, *_):
        variants.add(variant.source_hash)
        return SimpleNamespace(variant=variant, __call__=lambda q, *_: q)

    for module in (planning, new_lengths):
        monkeypatch.setattr(module, "make_plan", plan)
    q, k, v = kernel_server.qkv(1, 2, 1, 64, keys=2000)
    for keys in range(1, 2001):
        tunekit.attention(q, k[:, :, :keys], v[:, :, :keys], is_causal=True, align="bottom_right")
    assert 0 < len(variants) <= 4
    assert len(routes.ROUTES) == routes.MAX_KEYS


def test_warmup_prepares_the_standard_table_only_if_there_is_no_other(kernel_server, entry, tmp_path):
    other = replace(entry.problem, batch=7)
    standard = replace(entry, problem=other, source=str(standard_folder() / "best.json"))
    for entries in ([entry, standard], [standard]):
        tunekit.use_table(Table(entries))
        assert len(tunekit.warmup(device=kernel_server.device)) == 1


def test_warmup_prepares_each_row_or_each_entry(kernel_server, entry, tmp_path):
    tunekit.use_table(Table([entry, replace(entry, gpu="another")]))
    (tmp_path / "shapes.csv").write_text("batch,heads,seq,dim,softcap\n1,2,32,64,\n1,2,32,31,5\n1,2,32,256,\n")
    prepared = tunekit.warmup(tmp_path / "shapes.csv", device=kernel_server.device)
    assert [(one.backend, one.match) for one in prepared] == [("tunekit", "exact"), ("tunekit", None), ("torch", None)]
    assert [one.match for one in tunekit.warmup(device=kernel_server.device)] == ["exact"]


@pytest.mark.parametrize(
    ("status", "error"), [("OUT_OF_MEMORY", torch.OutOfMemoryError), ("ILLEGAL_ADDRESS", driver.DriverError)]
)
def test_a_passing_failure_is_raised_and_the_next_call_is_served(kernel_server, monkeypatch, status, error):
    tensors = kernel_server.qkv(1, 2, 32, 64)
    failure = (getattr(cuda.CUresult, f"CUDA_ERROR_{status}"), None)
    with monkeypatch.context() as patch, pytest.raises(error, match=status):
        patch.setattr(planning, "make_plan", lambda *_: driver.checked(failure, "loading the cubin"))
        tunekit.attention(*tensors)
    attend_and_check(*tensors)
    kernel_server.assert_served()


def test_a_binary_that_the_driver_refuses_is_a_build_error():
    with pytest.raises(BuildError, match="INVALID_IMAGE"):
        driver.checked((cuda.CUresult.CUDA_ERROR_INVALID_IMAGE, None), "loading the cubin")


def test_kept_arguments_have_one_bound_over_all_sizes_and_addresses(gpu_server, monkeypatch):
    monkeypatch.setattr(launcher, "_bound", Bounded(20))
    q, k, v = gpu_server.qkv(1, 2, 64, 64)
    for first, keys in itertools.product(range(8), range(20, 28)):
        attend_and_check(q, k[:, :, first : first + keys], v[:, :, first : first + keys])
    assert len(launcher._bound) == (20 if gpu_server.family else 0)


def test_each_layout_has_one_route(kernel_server):
    q, k, v = kernel_server.qkv(1, 2, 32, 64)
    for query in (q, q + 1, q.transpose(1, 2).contiguous().transpose(1, 2), q.view(1, 2, 16, 128)[..., :64]):
        attend_and_check(query, k, v)
    assert sorted(map(len, routes.ROUTES.values())) == [1, 2]
    kernel_server.assert_served()


def test_warmup_knows_masked_backward_and_paged_rows(kernel_server, entry, tmp_path):
    tunekit.use_table(Table([entry]))
    rows = ["mask,backward,softcap,page", "bool,,,", ",yes,,", ",yes,5,", ",,,16"]
    sizes = ["batch,heads,seq,dim", *["1,2,32,64"] * 4]
    (tmp_path / "shapes.csv").write_text("\n".join(map(",".join, zip(sizes, rows, strict=True))))
    masked, untuned, capped, paged = tunekit.warmup(tmp_path / "shapes.csv", device=kernel_server.device)
    source = "default" if sdpa_lacks_cudnn(target_of(torch.device(kernel_server.device))) else "borrowed"
    assert source in masked.reason and source in paged.reason
    assert untuned.backend == "torch" and "for the backward pass" in untuned.reason
    assert capped.family.endswith("_backward")


ODD_TENSORS = {
    "nested": lambda x: torch.nested.nested_tensor(list(x)),
    "coo": torch.Tensor.to_sparse,
    "csr": torch.Tensor.to_sparse_csr,
}


@pytest.mark.filterwarnings("ignore:.*(prototype|beta)")
@pytest.mark.parametrize("kind", ODD_TENSORS)
@pytest.mark.parametrize("length", [32, 33], ids=["same length", "new length"])
@pytest.mark.parametrize("masked", [False, True])
def test_an_odd_tensor_is_treated_alike_before_and_after_a_dense_call(kernel_server, kind, length, masked):
    def arguments(length):
        return kernel_server.qkv(1, 2, length, 16) + kernel_server.tensors((1, 2, length, length)) * masked

    def outcome(odd_places):
        tensors = [ODD_TENSORS[kind](x) if place in odd_places else x for place, x in enumerate(arguments(length))]
        try:
            return tunekit.attention(*tensors).is_nested
        except (RuntimeError, NotImplementedError) as error:
            return type(error)

    places = [(0, 1, 2), (0,), (1,), (2,), (3,)]
    before = list(map(outcome, places[:-1] + places[-1:] * masked))
    attend_and_check(*arguments(32))
    assert list(map(outcome, places[:-1] + places[-1:] * masked)) == before
    assert kind != "nested" or masked or kernel_server.device != "cpu" or before[0] is True


@pytest.mark.parametrize("length", [8, 9], ids=["same length", "new length"])
def test_a_float_is_refused_also_after_an_equal_whole_number(kernel_server, length):
    q, k, v = kernel_server.qkv(1, 2, 9, 16)
    rows, cache = q[0].transpose(0, 1), k.transpose(1, 2)
    offsets, pages, keys = (torch.tensor(x, dtype=torch.int32, device=q.device) for x in ([0, 9], [[0]], [9]))
    calls = [
        lambda n: tunekit.attention(q[:, :, : length if type(n) is float else 8], k, v, window_size=(n, 0)),
        lambda n: tunekit.attention_varlen(rows, rows, rows, offsets, offsets, 9, 9, window_size=(0, n)),
        lambda n: tunekit.attention_varlen(rows, rows, rows, offsets, offsets, 9, n),
        lambda n: tunekit.attention_paged(rows[None], cache, cache, pages, keys, window_size=(n, 0)),
        lambda n: tunekit.attention_paged(rows, cache, cache, pages, keys, cu_seqlens_q=offsets, max_seqlen_q=n),
    ]
    for call in calls:
        call(9)
        with pytest.raises(tunekit.TunekitError, match="whole numbers"):
            call(9.0)


@pytest.mark.parametrize("extra", [{}, {"return_lse": True}, {"score_mod": None}], ids=str)
@pytest.mark.parametrize("training", [False, True])
def test_a_head_that_no_kernel_takes_is_not_said_to_lack_an_entry(kernel_server, extra, training):
    q, k, v = kernel_server.qkv(1, 1, 16, 576)
    assert "a head dim is above 512" in tunekit.explain(q.requires_grad_(training), k, v, **extra).reason


def test_nor_is_a_latent_cache_whose_v_is_too_wide(kernel_server):
    q, cache = kernel_server.tensors((1, 1, 2, 640), (1, 16, 1, 640))
    pages = torch.zeros(1, 1, dtype=torch.int32, device=q.device)
    assert tunekit.explain(q, cache, cache[..., :576], pages, pages[0] + 9).reason == "a head dim is above 512"
