import pytest
import torch

from support.int8_sites import GPU_SITES, INT8_SITES


@pytest.fixture(params=INT8_SITES)
def site(request):
    with torch.device(request.param.device):
        yield request.param


@pytest.fixture(params=GPU_SITES)
def gpu_site(request):
    with torch.device("cuda"):
        yield request.param
