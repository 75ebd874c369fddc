import os

import hypothesis
import pytest

from kgen.runtime.gpu import has_gpu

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


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("no GPU")


@pytest.fixture(params=["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    return request.param
