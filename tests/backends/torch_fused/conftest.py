import pytest
import torch

from support.caches import forget_plans
from support.cuda_kernels import pretending
from support.sites import Site

CARDS = ["GTX 1080 Ti", "RTX 3060"]


@pytest.fixture(params=[*CARDS, *(pytest.param(f"real {card}", marks=pytest.mark.gpu) for card in CARDS)])
def card(request, monkeypatch):
    """The torch back end as a card without flash and one with it, on stand-in operators and on a real GPU's."""
    if request.param in CARDS:
        with pretending(monkeypatch, request.param):
            yield Site("cpu", "torch")
    else:
        monkeypatch.setenv("SNUGATTN_PRETEND_GPU", request.param.removeprefix("real "))
        with torch.device("cuda"):
            yield Site("cuda", "torch")


@pytest.fixture(params=["CPU", CARDS[0], pytest.param("GPU", marks=pytest.mark.gpu)])
def anywhere(request, monkeypatch):
    """The torch back end on a CPU, on a card's stand-in operators, and on this machine's GPU."""
    forget_plans(monkeypatch)
    if request.param in CARDS:
        with pretending(monkeypatch, request.param):
            yield Site("cpu", "torch")
    else:
        with torch.device(device := "cpu" if request.param == "CPU" else "cuda"):
            yield Site(device, "torch")
