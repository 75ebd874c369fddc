import gc
import os

import hypothesis
import numpy as np
import pytest

from kgen.runtime.gpu import has_gpu
from kgen.runtime.libraries import load_cupy
from kgen.verify.devices import Mirror

# Planning makes many small objects, and each full collection would walk through all of PyTorch.
gc.set_threshold(100_000)

_quiet = {"deadline": None, "database": None, "suppress_health_check": list(hypothesis.HealthCheck)}
hypothesis.settings.register_profile("quick", max_examples=80, derandomize=True, **_quiet)
hypothesis.settings.register_profile("long", max_examples=2000, derandomize=False, **_quiet)
hypothesis.settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """One cache for all the workers of a run, and not the user's own."""
    base = tmp_path_factory.getbasetemp()
    os.environ.setdefault(
        "KGEN_CACHE_DIR", str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache")
    )


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, and do not skip, without a GPU")


def pytest_runtest_setup(item):
    if item.config.getoption("require_gpu"):
        load_cupy()
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("no GPU")


@pytest.fixture(params=["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=["cpu", "emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def run(request):
    """As `call`, and on the CPU too."""
    return (
        (lambda op, *args, **keywords: op(*args, **keywords))
        if request.param == "cpu"
        else _caller(request.param)
    )


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def normal(request):
    """Makes random tensors on each device."""
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    return lambda *shape, **options: torch.randn(shape, device=request.param, **options)


@pytest.fixture
def call(device):
    """Calls an op with NumPy arguments on each device, keeping their strides and alignment."""
    return _caller(device)


def _caller(device):
    def on_gpu(op, *args, **keywords):
        mirror = Mirror()

        def moved(value):
            return mirror.view(value) if isinstance(value, np.ndarray) else value

        results = op(*map(moved, args), **{name: moved(value) for name, value in keywords.items()})
        return op.pack([result.get() for result in (results if isinstance(results, tuple) else [results])])

    return on_gpu if device == "gpu" else lambda op, *args, **keywords: op.emulate(*args, **keywords)
