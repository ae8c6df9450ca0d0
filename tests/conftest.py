import os
import signal

import pytest


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    needing = [item for item in items if "gpu" in item.path.parent.parts[-1:] or item.get_closest_marker("gpu")]
    if not needing:
        return
    import torch

    from tunekit.tuning.measure.peers import hold_sdpa_to_the_pose

    hold_sdpa_to_the_pose()
    for item in needing:
        item.add_marker(pytest.mark.gpu)
        if not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Tests neither read nor fill the user's cache, and build nothing in the background. Processes share one cache."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TUNEKIT_CACHE", str(shared / "cache"))
        patch.setenv("TUNEKIT_BUILD_CORES", "0")
        patch.setenv("TUNEKIT_FIRST_CHECK", "0")
        patch.delenv("TUNEKIT_TABLE", raising=False)
        patch.delenv("TUNEKIT_BATCH_INVARIANT", raising=False)
        yield


@pytest.fixture(scope="session", autouse=True)
def _ctrl_c_works():
    """A shell's background job ignores Ctrl-C, and the tests that press it must pass there too."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
