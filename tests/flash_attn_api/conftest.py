import pytest
import torch

from support.flash_calls import PLACES
from support.sites import Site


@pytest.fixture(params=PLACES)
def place(request, monkeypatch):
    """Each device, where new tensors are then made. flash-attn has no `backend=`, so the variable forces one."""
    if request.param.backend:
        monkeypatch.setenv("SNUGATTN_BACKEND", request.param.backend)
    with torch.device(request.param.device):
        yield request.param


@pytest.fixture
def by_default(device):
    """Each device with its usual back ends, for what does not depend on the kernels."""
    with torch.device(device):
        yield Site(device, None)
