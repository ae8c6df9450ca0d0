from pathlib import Path

import pytest

from tests.support.contract import EVERYWHERE, FALLBACKS, Fallback, Kernel, can_run


def pytest_configure(config):
    config.addinivalue_line("markers", "needs: the flags and knobs that a contract test uses beyond its parameters")


def pytest_generate_tests(metafunc):
    chosen = any(mark.args[0] == "kernel" for mark in metafunc.definition.iter_markers("parametrize"))
    if "kernel" in metafunc.fixturenames and not chosen:
        metafunc.parametrize("kernel", EVERYWHERE, indirect=True)


def pytest_collection_modifyitems(items):
    """Leaves out the cases that their family can never run, so that a skip always means a missing GPU."""
    items[:] = [item for item in items if not is_contract_case(item) or can_run(family_of(item), needs_of(item))]


def is_contract_case(item):
    return item.path.parent == Path(__file__).parent and "kernel" in item.fixturenames


def family_of(item):
    return item.callspec.params["kernel"][0]


def needs_of(item):
    """The flags and knobs that a case uses: its parameters, the keys of those that are dicts, and its `needs` marks."""
    parameters = item.callspec.params
    keys = [key for value in parameters.values() if isinstance(value, dict) for key in value]
    return {*parameters, *keys, *(name for mark in item.iter_markers("needs") for name in mark.args)}


@pytest.fixture
def kernel(request):
    name, device = request.param
    return (Fallback if name in FALLBACKS else Kernel)(name, device)
