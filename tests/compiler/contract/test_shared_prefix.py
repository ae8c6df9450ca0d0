"""Keys that all requests have in common, which a kernel reads once."""

import pytest
import torch

from tests.support.contract import named
from tunekit.tuning.check.reference import reference

pytestmark = pytest.mark.needs("page", "shared_prefix")
DECODE = "1x1/700 40x1/1030 3x1/2900"  # the first ends within the prefix
MIXED = "1x0/0 1x90/1050 20x3/1200 1x150/1400 9x1/1025"  # the second one's queries begin within it


def sharing(kernel, requests, kind="peaked", **flags):
    usual = {"causal": True, "heads": 8, "kv_heads": 2, "page": 16, "shared_prefix": 1024}
    return kernel.inputs(kind, batch=None, requests=requests, **usual | flags)


@pytest.mark.parametrize(
    "flags",
    [
        {"causal": False, "page": 1, "shared_prefix": 1001},
        {"alibi": True, "softcap": 20.0, "window_left": 1100},
        {"sinks": True, "kv_dtype": "e4m3", "dtype": "bf16", "dim": 128},
        {"heads": 14, "dim": 72, "v_dim": 200},
    ],
    ids=named,
)
def test_features(kernel, flags):
    for requests in (DECODE, MIXED):
        kernel.check(*sharing(kernel, requests, **flags))


@pytest.mark.parametrize("knobs", [{"split_keys": 0}, {"v_splits": 2, "pack_heads": False}], ids=named)
def test_knobs(kernel, knobs):
    for requests in (DECODE, MIXED):
        kernel.check(*sharing(kernel, requests, dim=128), **knobs)


def test_the_prefix_is_read_through_one_request(kernel):
    operands, settings = sharing(kernel, "30x1/1100")
    table = operands.page_table.clone()
    table[1:, : 1024 // 16] = -1
    results = kernel.run(operands._replace(page_table=table), settings)
    assert all(map(torch.equal, results, kernel.check(operands, settings)))


def test_a_bad_page_of_the_prefix_spoils_the_requests_that_share_it(kernel):
    operands, settings = sharing(kernel, DECODE)
    operands.page_table[1:, 5] = -1
    out, _ = kernel.run(operands, settings)
    assert out[0].isfinite().all() and out[1:].isnan().all()


def test_the_join_loses_no_accuracy(kernel):
    operands, settings = sharing(kernel, "64x1/2048", "normal", dtype="bf16")
    exact, _ = reference(operands, settings)
    apart, shared = (kernel.run(operands, settings._replace(shared_prefix=keys))[0] for keys in (0, 1024))
    assert (shared - exact).norm() < 1.03 * (apart - exact).norm()
