import pytest
import torch

from support.sites import served
from support.warpgroups import prefer_warpgroups


@pytest.fixture
def served_by_hopper():
    """Runs the test on the GPU, and fails it if `hopper` declines any of its calls."""
    with torch.device("cuda"), served() as calls:
        yield
    assert calls.keys() == {"hopper"}


@pytest.fixture
def warpgroups(request, monkeypatch):
    prefer_warpgroups(monkeypatch, request.param)
