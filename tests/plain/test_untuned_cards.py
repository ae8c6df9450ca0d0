"""What serves on an architecture with no entries, and the check that comes first."""

from dataclasses import replace

import pytest

from tests.support.serving import entry_for
from tunekit.errors import TunekitError
from tunekit.kernels.build.binary import Binary, BuildError
from tunekit.kernels.call import Call
from tunekit.kernels.target import for_arch, posed
from tunekit.problem import Problem
from tunekit.runtime import planning
from tunekit.runtime.inputs.operands import Description
from tunekit.select import first_check
from tunekit.select.choice import Chooser
from tunekit.select.first_check import require_sound
from tunekit.table import Choice, Table
from tunekit.table.gpus import architecture
from tunekit.tuning.workers import first_check as checker

BINARY = Binary({"attention": b"code"}, "nvrtc 13.0")
HOPPER = for_arch("sm_90")._replace(gpu="NVIDIA H200")


def first_pick(arch, **flags):
    problem = Problem.of(**{"seq": 1000, "dim": 64} | flags)
    return next(Chooser(Table()).picks(problem, False, for_arch(arch)))


BIAS = {"mask": "additive", "mask_axes": "hqk"}
CHUNK = {"causal": True, "align": "bottom_right", "kv_seq": 4000}


@pytest.mark.parametrize(
    ("flags", "by_default"),
    [
        ({"causal": True}, False),
        (CHUNK, False),
        (CHUNK | {"backward": True, "kv_heads": 2}, False),
        ({"mask": "bool"}, True),
        ({"mask": "bool", "backward": True}, True),
        ({"mask": "bool", "backward": True, "seq": 100}, False),
        (BIAS, True),
        (BIAS | {"backward": True, "seq": 2000}, False),
        (BIAS | {"backward": True, "kv_heads": 4}, True),
        (BIAS | {"backward": True, "dtype": "bf16"}, False),
        ({"dim": 192, "v_dim": 128}, True),
        ({"dim": 512}, False),
        ({"dim": 512, "kv_heads": 2}, True),
        ({"dim": 512, "backward": True}, True),
    ],
)
def test_a_default_serves_where_sdpa_has_only_a_slow_back_end(flags, by_default):
    for arch in ("sm_80", "sm_86", "sm_89", "sm_120"):
        assert bool(first_pick(arch, **flags).variant) == by_default, arch
    assert first_pick("sm_100", **flags).variant is None


@pytest.mark.parametrize(
    ("dtype", "is_patched", "by_kernels"), [("bf16", False, True), ("bf16", True, False), ("fp16", False, False)]
)
def test_biased_training_gets_kernels_only_where_the_fallback_would_take_a_guard(
    monkeypatch, dtype, is_patched, by_kernels
):
    monkeypatch.setattr(planning, "target_of", lambda _: for_arch("sm_80"))
    monkeypatch.setattr(planning, "by_flash_attention", lambda *_: None)
    monkeypatch.setattr(planning, "require_sound", lambda *_: None)
    monkeypatch.setattr(planning, "make_plan", lambda *_: "plan")
    monkeypatch.setattr(Chooser, "binary", lambda *_: BINARY)
    backward = Problem.of(seq=128, dim=64, dtype=dtype, backward=True, **BIAS)
    forward = Description(backward.forward, Call.typical(backward.forward)._replace(lse=False))
    _, plan = planning.plan_for_training(Chooser(Table()), forward, backward, None, is_patched)
    assert bool(plan) == by_kernels


PACKED_BACKWARD = {"ragged": "packed", "batch": 4, "causal": True, "backward": True}


@pytest.mark.parametrize(
    ("flags", "by_flash"),
    [
        ({}, True),
        ({"kv_heads": 2, "window_left": 100, "dim": 256}, True),
        ({"causal": False, "align": "top_left"}, True),
        ({"align": "top_left"}, False),
        ({"causal": False, "window_left": 9, "kv_seq": 500}, False),
        ({"deterministic": True}, False),
        ({"dropout": 0.1}, False),
        ({"softcap": 30}, False),
        ({"dim": 192, "v_dim": 128}, False),
        ({"dim": 224}, False),
        ({"batch": 256, "seq": 16, "heads": 32, "dim": 128}, True),
        ({"batch": 8192, "seq": 16, "heads": 32, "dim": 128}, False),  # it would take 16 GiB beside a Q of 1 GiB
        ({"backward": False}, False),
    ],
)
def test_flash_attention_takes_the_packed_backward_passes_that_it_can_express(flags, by_flash):
    for arch in ("sm_80", "sm_86", "sm_120"):
        assert (first_pick(arch, **PACKED_BACKWARD | flags).variant is None) == by_flash, arch
    assert first_pick("sm_90", **PACKED_BACKWARD | flags).variant


@pytest.mark.parametrize(("sdpa_us", "exact", "near"), [(200, True, True), (104, True, False)])
@pytest.mark.parametrize("flags", [{"causal": True}, PACKED_BACKWARD], ids=["forward", "packed backward"])
def test_a_tuned_card_leaves_flash_attention_the_calls_that_are_predicted_to_be_close(flags, sdpa_us, exact, near):
    card, problem = for_arch("sm_80")._replace(gpu="A100"), Problem.of(seq=1024, dim=64, **flags)
    family = "triton_backward" if problem.backward else "cuda_sm80"
    chooser = Chooser(Table([entry_for(problem, card, family, time_us=100, sdpa_us=sdpa_us)]))
    for posed_problem, by_kernel in (
        (problem, exact),
        (replace(problem, dtype="bf16", heads=problem.heads + 1, kv_heads=problem.heads + 1), near),
    ):
        assert bool(next(chooser.picks(posed_problem, False, card)).variant) == by_kernel


@pytest.mark.parametrize(
    ("changes", "by_kernel"), [({"batch": 17}, True), ({"seq": 200, "kv_seq": 200}, False), ({"dim": 56}, False)]
)
def test_a_kernel_needs_a_larger_lead_over_flash_attention_the_further_its_entry_is(changes, by_kernel):
    card, flags = for_arch("sm_80")._replace(gpu="A100"), {"batch": 16, "seq": 1024, "dim": 64}
    chooser = Chooser(Table([entry_for(Problem.of(**flags), card, "cuda_sm80", time_us=100, sdpa_us=118)]))
    assert bool(next(chooser.picks(Problem.of(**flags | changes), False, card)).variant) == by_kernel


@pytest.mark.parametrize(("seq", "family", "source"), [(1, "cuda_sm80_decode", "default"), (512, "triton", "borrowed")])
def test_pages_borrow_tritons_contiguous_entry_only_where_no_faster_family_suits_them(seq, family, source):
    card, problem = for_arch("sm_80")._replace(gpu="A100"), Problem.of(seq=seq, kv_seq=1024, dim=64)
    chooser = Chooser(Table([entry_for(problem, card, "triton", time_us=100, sdpa_us=200)]))
    pick = next(chooser.picks(Problem.of(seq=seq, kv_seq=1024, dim=64, page=16), False, card))
    assert pick.variant.family.name == family
    assert source in pick.reason


@pytest.mark.parametrize(("kv_heads", "by_kernel"), [(8, False), (1, False), (2, True)])
def test_a_win_on_repeated_heads_gives_sdpa_no_call_for_which_it_would_keep_all_scores(kv_heads, by_kernel):
    card, problem = (
        for_arch("sm_80")._replace(gpu="A100"),
        Problem.of(heads=8, kv_heads=kv_heads, seq=512, dim=64, **BIAS),
    )
    chooser = Chooser(Table([entry_for(problem, card, "torch")]))
    assert bool(next(chooser.picks(problem, False, card)).variant) == by_kernel


def test_a_masked_call_keeps_its_default_where_only_plain_calls_are_tuned():
    card, plain = for_arch("sm_86")._replace(gpu="A10"), Problem.of(seq=1024, dim=64)
    chooser = Chooser(Table([entry_for(plain, card, "triton", sdpa_us=3.0)]))
    pick = next(chooser.picks(replace(plain, **BIAS), False, card))
    assert (pick.variant.family.name, pick.entry) == ("cuda_sm80", None)


def test_wins_over_the_slow_back_end_give_no_default_the_calls_of_the_fast_one():
    card = for_arch("sm_80")._replace(gpu="A100")
    masked = [Problem.of(seq=1024, dim=dim, mask="bool", backward=True) for dim in (32, 64, 96, 128)]
    chooser = Chooser(Table([entry_for(each, card, "triton_backward", sdpa_us=3.0) for each in masked]))
    assert next(chooser.picks(Problem.of(seq=1024, dim=64, backward=True), False, card)).variant is None


def test_a_posed_card_has_the_others_shared_memory_and_a_name_and_binaries_of_its_own(monkeypatch):
    variant = first_pick("sm_86", mask="bool").variant
    real = variant.source_hash
    monkeypatch.setenv("TUNEKIT_POSE", "sm_86")
    card = posed(HOPPER)
    assert (card.arch, card.shared_per_sm, card.sms) == ("sm_86", 100 * 1024, HOPPER.sms)
    assert architecture(card.gpu) == "sm_86"
    assert replace(variant).source_hash != real
    with pytest.raises(TunekitError, match="needs a Hopper card"):
        posed(for_arch("sm_80"))
    monkeypatch.setenv("TUNEKIT_POSE", "sm_100")
    with pytest.raises(TunekitError, match="must be sm_80 or sm_86"):
        posed(HOPPER)


@pytest.fixture
def program(monkeypatch, tmp_path):
    """Makes a checker whose `fault_of` is this line. The result counts its runs."""

    def make(line, set_up_line="pass"):
        runs = tmp_path / "runs"
        runs.touch()
        set_up = f"def set_up(*_): open({str(runs)!r}, 'a').write('x'); {set_up_line}; return ['easy', 'hard']"
        (tmp_path / "checker.py").write_text(f"{set_up}\ndef fault_of(case, *_): {line}\n")
        return lambda: len(runs.read_text())

    monkeypatch.setenv("TUNEKIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("TUNEKIT_FIRST_CHECK")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(first_check, "_CHECKER", "checker")
    yield make
    first_check._passed.clear()


def test_a_fault_is_kept_for_those_very_bytes(program):
    runs, pick = program("return 'off by 3'"), first_pick("sm_80", window_left=9)
    for binary, count in ((BINARY, 1), (BINARY, 1), (Binary({"attention": b"other"}, BINARY.compiler), 2)):
        with pytest.raises(BuildError, match=r"failed its check .* off by 3"):
            require_sound(pick, binary)
        assert runs() == count


def test_a_binary_that_hangs_is_refused(program, monkeypatch):
    monkeypatch.setattr(first_check, "_HANG_SECONDS", 1)
    program("__import__('time').sleep(60 * case)")
    with pytest.raises(BuildError, match=r"failed its check .* it hangs \(hard inputs\)"):
        require_sound(first_pick("sm_80", window_left=9), BINARY)


def test_a_checker_that_never_gets_ready_is_given_up_and_leaves_no_verdict(program, monkeypatch, tmp_path):
    monkeypatch.setattr(first_check, "_SET_UP_SECONDS", 0.2)
    program("return ''", set_up_line="__import__('time').sleep(60)")
    with pytest.raises(BuildError, match=r"could not check it .*no answer"):
        require_sound(first_pick("sm_80", window_left=9), BINARY)
    assert not list(tmp_path.rglob("*.verdict"))


def test_a_binary_that_passed_is_not_checked_again_by_a_later_process(program, monkeypatch):
    runs, pick = program("return ''"), first_pick("sm_80", window_left=9)
    require_sound(pick, BINARY)
    first_check._passed.clear()
    monkeypatch.setattr("filelock.FileLock", lambda _: pytest.fail("it would wait for the checks of other binaries"))
    require_sound(pick, BINARY)
    assert runs() == 1


def test_a_cache_that_takes_no_lock_or_verdict_has_each_process_check_once(program, monkeypatch):
    def no_locks(_):
        raise NotImplementedError

    runs, pick = program("return ''"), first_pick("sm_80", window_left=9)
    monkeypatch.setattr("filelock.FileLock", no_locks)
    for _ in range(2):
        require_sound(pick, BINARY)
    assert runs() == 1


def test_a_check_that_cannot_run_refuses_the_binary_and_keeps_no_verdict(program):
    runs, pick = program("raise SystemExit('the card is busy')"), first_pick("sm_80", window_left=9)
    for count in (1, 2):
        with pytest.raises(BuildError, match=r"could not check it \(.*the card is busy\)"):
            require_sound(pick, BINARY)
        assert runs() == count


@pytest.mark.parametrize(
    ("message", "is_a_fault"),
    [
        ("CUDA error: out of memory", False),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", False),
        ("CUDA error: an illegal memory access was encountered", True),
    ],
)
def test_a_lack_of_memory_is_no_fault_of_the_binary(monkeypatch, message, is_a_fault):
    def examine(*_, **__):
        raise RuntimeError(message)

    monkeypatch.setattr(checker.device, "examine", examine)
    variant = first_pick("sm_80", window_left=9).variant
    request = (variant.family.name, variant.spec, variant.config, variant.target, BINARY)
    if is_a_fault:
        assert checker.fault_of(0, *request) == message
    else:
        with pytest.raises(RuntimeError):
            checker.fault_of(0, *request)


def test_a_check_that_finds_no_room_runs_again_once_torch_has_let_go_of_its_cache(program, monkeypatch, tmp_path):
    cache = tmp_path / "torchs cache"
    cache.touch()
    runs = program("return ''", set_up_line=f"assert not __import__('os').path.exists({str(cache)!r})")
    monkeypatch.setattr("torch.cuda.is_current_stream_capturing", lambda: False)
    monkeypatch.setattr("torch.cuda.memory_reserved", lambda _: cache.exists())
    monkeypatch.setattr("torch.cuda.empty_cache", cache.unlink)
    planning._check_with_room(first_pick("sm_80", window_left=9), BINARY, "cuda")
    assert runs() == 2


def test_hoppers_binaries_and_those_that_a_search_has_checked_serve_at_once(program):
    runs, pick = program("return ''"), first_pick("sm_80", window_left=9)
    measured = {"family": "cuda_sm80", "config": {}, "time_us": 1.0, "compiler": BINARY.compiler}
    require_sound(first_pick("sm_90", window_left=9), BINARY)
    require_sound(pick._replace(choice=Choice(**measured, source_hash=pick.variant.source_hash)), BINARY)
    assert runs() == 0
    require_sound(pick._replace(choice=Choice(**measured, source_hash="of another dtype")), BINARY)
    assert runs() == 1


def test_a_python_that_knows_no_executable_refuses_the_binary(program, monkeypatch):
    monkeypatch.setattr("sys.executable", None)
    with pytest.raises(BuildError, match="could not check it"):
        require_sound(first_pick("sm_80", window_left=9), BINARY)
