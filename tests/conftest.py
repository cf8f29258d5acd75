import os

import pytest
import torch
from hypothesis import HealthCheck, settings

HAS_GPU = torch.cuda.is_available()

# Triton reads this once, on import. So a process either interprets or compiles, and the fit tier uses children.
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

pytest.register_assert_rewrite("support")

from support.sites import SITES  # noqa: E402

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True)
def seeded_and_poisoned(monkeypatch):
    """In deterministic mode torch fills every fresh buffer with NaN, so an element that nobody wrote shows."""
    monkeypatch.delenv("SNUGATTN_BACKEND", raising=False)
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(params=SITES)
def site(request):
    """Each back end on each device. Tensors are made on that device unless a test says otherwise."""
    with torch.device(request.param.device):
        yield request.param


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
