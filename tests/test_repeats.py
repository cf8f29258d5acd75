"""A repeated call skips validation and dispatch, so everything that either looks at must tell calls apart."""

import pytest
import torch

import snugattn
from snugattn import _api, masks

from support.sites import Site, leaves, operands, served

HALF = torch.float16


@pytest.fixture
def inputs(device):
    """Of a call that has been made."""
    with torch.device(device):
        found = operands(2, 2, 33, 33, 64, HALF)
    snugattn.attention(*found)
    return found


def test_a_repeated_call_is_not_validated_again(monkeypatch, inputs):
    site, trained = Site(inputs[0].device.type, None), leaves(*inputs)
    expected = site.check(*inputs, causal="top_left", d_output=torch.ones_like(inputs[0]))
    monkeypatch.setattr(_api, "_normalise", None)
    with served() as calls:
        snugattn.attention(*inputs)
        output = snugattn.scaled_dot_product_attention(*trained, is_causal=True)
    assert calls.total() == 2
    found = [output, *torch.autograd.grad(output, trained, torch.ones_like(output))]
    assert all(map(torch.equal, found, expected.values()))


@pytest.mark.parametrize("which", range(3))
@pytest.mark.parametrize(
    "change",
    [torch.Tensor.float, lambda x: x.to("meta"), lambda x: x[:1], lambda x: x.to_sparse(), torch.Tensor.tolist],
    ids=["dtype", "device", "shape", "layout", "type"],
)
def test_what_is_wrong_is_still_refused(inputs, which, change):
    with pytest.raises((TypeError, ValueError), match=r"query|key|value"):
        snugattn.attention(*(change(x) if index == which else x for index, x in enumerate(inputs)))


def test_each_option_and_gradient_makes_another_call(inputs):
    site = Site(inputs[0].device.type, None)
    for options in ({}, {"scale": 0.3}, {"causal": "top_left"}, {"d_lse": inputs[0][..., 0].float()}):
        for needs in ([], ["key"], ["query", "value"]):
            site.check(*inputs, needs=needs, **options)
    assert not torch.equal(*(snugattn.attention(*inputs, mask=masks.Window(n, 0)) for n in (3, 4)))


def test_settings_around_the_call_count(monkeypatch, inputs):
    trained = leaves(*inputs)
    assert snugattn.attention(*trained).requires_grad
    with torch.no_grad():
        assert not snugattn.attention(*trained).requires_grad
    for dtype in (HALF, torch.bfloat16, torch.bfloat16):
        with torch.autocast(inputs[0].device.type, dtype):
            assert snugattn.attention(*inputs).dtype == dtype
    monkeypatch.setenv("SNUGATTN_BACKEND", "tiled")
    with served() as calls:
        snugattn.attention(*inputs)
    assert calls == {"tiled": 1}


@pytest.mark.gpu
def test_an_unaligned_tensor_with_the_same_strides_is_copied():
    with torch.device("cuda"):
        memory = torch.randn(3 * 2 * 33 * 64 + 8).half()
        for start in (0, 1, 8):
            Site("cuda", None).check(*memory[start:][: -8 + start or None].view(3, 1, 2, 33, 64))


@pytest.mark.gpu
@pytest.mark.parametrize("size", [40, 80, 512])
def test_lower_precision_is_used_only_while_it_is_allowed(size):
    with torch.device("cuda"):
        site, inputs = Site("cuda", "triton"), operands(1, 2, 300, 300, size)
        settings = {"d_output": torch.randn_like(inputs[0])}
        exact = site.check(*inputs, **settings)
        torch.set_float32_matmul_precision("high")
        try:
            quick = site.run(*inputs, **settings)
        finally:
            torch.set_float32_matmul_precision("highest")
        assert all(1e-5 < (quick[name] - exact[name]).norm() / exact[name].norm() < 1e-3 for name in exact)
        assert all(map(torch.equal, site.run(*inputs, **settings).values(), exact.values()))
