"""How the Hopper backward pass for wide heads cuts a call into panels."""

import pytest

from tunekit.kernels.call import Call, ceil_div
from tunekit.kernels.cuda.sm90.wide_backward.panels import BLOCK, CELL_BYTES, panels_of, piece
from tunekit.kernels.registry import built_in, supporting
from tunekit.kernels.target import for_arch
from tunekit.problem import Problem

FAMILY = built_in("cuda_sm90_wide_backward")
HOPPER = for_arch("sm_90")


def panels(problem):
    return panels_of(problem.spec, Call.typical(problem), FAMILY.default(problem, HOPPER), HOPPER)


@pytest.mark.parametrize(("seq", "kv_seq"), [(1, 1), (100, 9000), (4097, 77), (3000, 3000), (131072, 131072)])
@pytest.mark.parametrize(("batch", "group"), [(1, 1), (3, 7), (2, 71)])
def test_panels_cover_the_call_and_fit_in_a_warp_and_in_bounded_memory(batch, group, seq, kv_seq):
    cut = panels(Problem.of(batch=batch, heads=group, kv_heads=1, seq=seq, kv_seq=kv_seq, dim=512, backward=True))
    assert cut.query_splits == ceil_div(seq, BLOCK * cut.span_blocks)
    assert cut.key_splits == ceil_div(kv_seq, BLOCK * cut.span_tiles)
    assert cut.head_parts == ceil_div(group, cut.fold)
    assert cut.rounds == ceil_div(batch * cut.query_splits * cut.key_splits * cut.head_parts, cut.section)
    assert max(cut.lines, cut.span_tiles) <= 32
    assert cut.cells * CELL_BYTES <= 256 << 20


@pytest.mark.parametrize(("dim", "columns"), [(256, 256), (264, 192), (384, 192), (392, 256), (512, 256)])
def test_a_head_is_cut_into_even_pieces(dim, columns):
    assert piece(Problem.of(seq=1, dim=dim, backward=True).spec) == columns


@pytest.mark.parametrize(
    ("dim", "v_dim", "name"),
    [(192, 128, "cuda_sm90_backward"), (256, 256, FAMILY.name), (264, 8, FAMILY.name), (512, 512, FAMILY.name)],
)
def test_it_comes_first_where_dk_and_dv_do_not_fit_in_the_registers(dim, v_dim, name):
    assert supporting(Problem.of(seq=1, dim=dim, v_dim=v_dim, backward=True).spec, HOPPER)[0].name == name
