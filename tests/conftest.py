import gc
import os
from pathlib import Path

import pytest

# Workers share the cores, and oversubscribed OpenMP threads are slower than one. Set before torch is imported.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import torch
from support import sampling

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_addoption(parser):
    parser.addoption("--sample", type=float, default=1.0, help="the share of each sweep to run; 0 skips `long` too")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("kernel"):
        pytest.importorskip("triton")


def pytest_runtest_logfinish():
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**30:  # other workers share the GPU
        gc.collect()
        torch.cuda.empty_cache()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("kernel") and torch.cuda.is_available():
            item.add_marker("gpu")
    sweeps = [item.nodeid for item in items if item.get_closest_marker("sweep")]
    long = [item.nodeid for item in items if item.get_closest_marker("long") and not item.get_closest_marker("sweep")]
    if share := config.getoption("sample"):
        seed = sampling.commit()
        dropped = sampling.left_out(sweeps, share, seed) | sampling.left_out(long, max(share, 0.5), seed)
    else:
        dropped = {*sweeps, *long}
    config.hook.pytest_deselected(items=[item for item in items if item.nodeid in dropped])
    items[:] = [item for item in items if item.nodeid not in dropped]


@pytest.fixture(scope="session", autouse=True)
def _private_token_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        # Models that were downloaded before stay where they are.
        cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", str(cache / "huggingface")))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def assets():
    if not os.environ.get("HALFSTEP_TEST_ASSETS"):
        pytest.skip("HALFSTEP_TEST_ASSETS is not set")
    return Path(os.environ["HALFSTEP_TEST_ASSETS"])


@pytest.fixture
def dirty_memory(monkeypatch):
    """Fills every uninitialised allocation with NaN, so that an element that nothing wrote shows."""

    def poisoned(allocate):
        def allocate_poisoned(*args, **kwargs):
            tensor = allocate(*args, **kwargs)
            if tensor.is_floating_point():
                tensor.detach().fill_(torch.nan)
            return tensor

        return allocate_poisoned

    with torch.device("cpu"):
        torch.empty(0)  # `with device:` lists the factory functions once, and must not list ours
    torch._dynamo.trace_rules.get_torch_obj_rule_map()  # likewise
    for owner, name in ((torch, "empty"), (torch, "empty_like"), (torch.Tensor, "new_empty")):
        monkeypatch.setattr(owner, name, poisoned(getattr(owner, name)))
