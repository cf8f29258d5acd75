"""On-chip memory, unusual hardware and head sizes."""

import pytest
import torch

import snugattn
from snugattn import _dispatch, masks
from snugattn._core.problem import Inputs, Needs, Options, Problem
from snugattn._hardware import devices

from support.caches import forget_plans
from support.memory import peak_bytes
from support.sites import Site, leaves, operands, served, tokens

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def check_large_head(site, size, dtype, with_bias):
    length = 40 if site.interpreted else 256
    bias = torch.randn(length, length).to(dtype) if with_bias else None
    site.check(*operands(1, 2, length, length, size, dtype), bias=bias)


@pytest.mark.parametrize("with_bias", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("size", [80, 160, 192, 256, 512])
class TestOnChipMemory:
    def test_on_this_card(self, site, size, dtype, with_bias):
        check_large_head(site, size, dtype, with_bias)

    @pytest.mark.gpu
    def test_within_64_kib(self, monkeypatch, size, dtype, with_bias):
        monkeypatch.setenv("SNUGATTN_PRETEND_GPU", "RX 7900 XTX")
        with torch.device("cuda"):
            check_large_head(Site("cuda", "triton"), size, dtype, with_bias)


@pytest.mark.parametrize("dtype", DTYPES)
def test_head_of_1024(site, dtype):
    site.check(*operands(1, 1, 32, 32, 1024, dtype))


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype(site, dtype):
    site.check(*operands(1, 2, 128, 128, 64, dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [64, 512])
@pytest.mark.parametrize("card", ["GTX 1080 Ti", "GTX 1660"])
def test_cards_without_tensor_core_code(monkeypatch, card, size, dtype):
    monkeypatch.setenv("SNUGATTN_PRETEND_GPU", card)
    with torch.device("cuda"), served() as calls:
        Site("cuda", None).check(*operands(1, 2, 128, 128, size, dtype))
    assert calls == {"tiled" if dtype == torch.float64 else "torch": 1}


def test_an_architecture_newer_than_any_known(monkeypatch, device):
    future = devices.Device("a future card", "sm_990", 1 << 20, 200)
    monkeypatch.setattr(devices, "describe", lambda _: future)
    forget_plans(monkeypatch)
    monkeypatch.setattr(_dispatch, "_warned", set())
    with torch.device(device), served() as calls, pytest.warns(RuntimeWarning, match="does not know sm_990"):
        Site(device, None).check(*operands(1, 2, 128, 128, 64, torch.float16))
    assert calls == {"tiled": 1}


@pytest.mark.parametrize("size", [1, 8, 40, 72, 100, 129])
def test_head_sizes(site, size):
    site.check(*operands(1, 2, 33, 33, size, torch.float16))


@pytest.mark.parametrize(("size", "value_size"), [(192, 128), (16, 200), (16, 300)])
def test_a_different_value_width(site, size, value_size):
    site.check(*operands(1, 2, 33, 33, size, torch.float16, value_size=value_size))


OPTIONS = {
    "plain": lambda length: {},
    "causal": lambda length: {"mask": masks.Causal("bottom_right")},
    "dense mask": lambda length: {"mask": torch.ones(length, length, dtype=torch.bool)},
    "bias and dropout": lambda length: {"bias": torch.zeros(length, requires_grad=True), "dropout": 0.5},
}


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize(("backend", "dtype"), [(None, torch.float16), (None, torch.float64), ("tiled", torch.float32)])
def test_memory_is_linear_in_the_length(device, backend, dtype, options):
    def peak(length):
        with torch.device(device):
            inputs = leaves(*operands(1, 1, length, length, 16, dtype))
            settings = OPTIONS[options](length)
            found = peak_bytes(
                lambda: snugattn.attention(*inputs, backend=backend, **settings).sum().backward(), device
            )
        return found - (length * length // 8 if options == "dense mask" else 0)  # the mask's bits, kept for backward

    length = 8192 if device == "cuda" else 2048
    assert peak(2 * length) < 2.1 * peak(length)


def test_plans_hold_no_tensors():
    query = tokens(1, 2, 8, 8)
    problem = Problem.of(Inputs(query, query, query), Options(1.0), Needs())
    assert problem == Problem.of(Inputs(*[query.clone()] * 3), Options(1.0), Needs())
    assert len({problem, problem._replace(needs=Needs(query=True))}) == 2
