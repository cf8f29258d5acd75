"""vmap gives what a loop gives, in one call."""

from functools import partial

import pytest
import torch
from torch import func

import snugattn
from snugattn import _serve, masks

from support.memory import peak_bytes
from support.sites import Site, leaves, operands, or_tiled, served

HALF = torch.float16
COUNT, QUERIES, KEYS = 3, 18, 21
CLOSE = {"atol": 2e-4, "rtol": 1e-4}


def stacked(make):
    return torch.stack([make() for _ in range(COUNT)])


def assert_like_a_loop(function, arguments, axes, looped=None, **tolerances):
    with served() as calls:
        found = func.vmap(function, axes)(*arguments)
    assert calls.total() == 1
    for index in range(COUNT):
        own = [x if axis is None else x.select(axis, index) for x, axis in zip(arguments, axes, strict=True)]
        torch.testing.assert_close([x[index] for x in found], list((looped or function)(*own)), **tolerances)


def with_gradients(attend, count):
    """A function that returns the output, then the gradients of the first `count` arguments."""

    def loss(*arguments):
        output, lse = attend(*arguments)
        return output.float().sin().sum() + lse.clamp(min=-9).sum(), output

    def function(*arguments):
        gradients, output = func.grad(loss, tuple(range(count)), has_aux=True)(*arguments)
        return output, *gradients

    return function


def assert_site_like_a_loop(site, attend, arguments, axes, **tolerances):
    """Checks `attend(site, *arguments)` and three gradients. The interpreter is slow, so `tiled` runs its loop."""
    sites = site, Site("cpu", "tiled") if site.interpreted else site
    mapped, looped = (with_gradients(partial(attend, one), 3) for one in sites)
    assert_like_a_loop(mapped, arguments, axes, looped, **tolerances)


@pytest.mark.parametrize("axes", [(0, 0, 0), (2, None, None), (None, 4, None)])
def test_a_shared_mask(site, axes):
    def attend(site, *inputs):
        return site.attention(*inputs, mask=masks.Causal()), torch.zeros(())

    inputs = operands(2, 2, QUERIES, QUERIES, 40, HALF, key_heads=1)
    inputs = [
        x if axis is None else stacked(lambda x=x: torch.randn_like(x)).movedim(0, axis)
        for x, axis in zip(inputs, axes, strict=True)
    ]
    assert_site_like_a_loop(site, attend, inputs, axes, atol=8e-3, rtol=2e-3)


@pytest.fixture
def tables_seen(monkeypatch):
    """How many elements of memory each mask and bias has when it reaches a back end."""
    found, forward = [], _serve.forward

    def record(route, inputs, keep_statistics):
        tables = [x for x in (inputs.bias, *inputs.masks) if x is not None]
        found.extend(x.untyped_storage().nbytes() // x.itemsize for x in tables)
        return forward(route, inputs, keep_statistics)

    monkeypatch.setattr(_serve, "forward", record)
    return found


@pytest.mark.parametrize("outer", [(1, 1), (2, 1), (1, 4), (2, 4)])
@pytest.mark.parametrize("axis", [None, 0], ids=["shared", "mapped"])
def test_no_mask_or_bias_is_copied(device, tables_seen, outer, axis):
    def attend(query, bias, sinks, visible, slopes):
        options = {"mask": visible, "bias": bias, "sinks": sinks, "alibi": slopes}
        return snugattn.attention(query, key, value, return_lse=True, **options)

    with torch.device(device):
        query, key, value = operands(2, 4, QUERIES, KEYS, 8, key_heads=2)
        bias = torch.randn(*[COUNT] * (axis == 0), *outer, QUERIES, KEYS)
        arguments = stacked(lambda: torch.randn_like(query)), bias, torch.randn(4), bias < 1, torch.rand(COUNT, 2, 4)
    assert_like_a_loop(with_gradients(attend, 3), arguments, (0, axis, None, axis, 0), **CLOSE)
    assert tables_seen[:2] == [bias.numel()] * 2


STRUCTURED = {
    "lengths": (2, masks.KeyLengths, lambda: torch.randint(KEYS + 1, (2,))),
    "offsets": (1, masks.Packed, lambda: torch.randint(QUERIES + 1, (4,)).sort().values),
    "layout": (2, lambda layout: masks.BlockSparse(layout, 16), lambda: torch.rand(2, 2, 2) < 0.6),
}


@pytest.mark.parametrize("kind", STRUCTURED)
@pytest.mark.parametrize("axis", [None, 0], ids=["shared", "mapped"])
def test_structured_masks(own_site, kind, axis):
    def attend(site, query, bias, sinks, numbers):
        mask = make(numbers) & masks.Causal("bottom_right")
        return site.attention(query, key, value, mask=mask, bias=bias, sinks=sinks, return_lse=True)

    batches, make, draw = STRUCTURED[kind]
    query, key, value = operands(batches, 2, QUERIES, KEYS, 8)
    numbers = draw() if axis is None else stacked(draw)
    arguments = stacked(lambda: torch.randn_like(query)), torch.randn(KEYS), torch.randn(COUNT, 2), numbers
    assert_site_like_a_loop(own_site, attend, arguments, (0, None, 0, axis), **CLOSE)


def test_two_maps(device):
    def attend(query, lengths, sinks):
        return snugattn.attention(query, query, query, mask=masks.KeyLengths(lengths), sinks=sinks, return_lse=True)

    with torch.device(device):
        arguments = torch.randn(COUNT, 2, 2, 2, 5, 4), torch.randint(6, (2, 2)), torch.randn(COUNT, 2)
    assert_like_a_loop(func.vmap(with_gradients(attend, 1), (0, 0, None)), arguments, (0, None, 0), **CLOSE)


@pytest.fixture
def float32_site(own_site):
    """`tiled` in place of kernels that take no float32. Under a transform their refusal would use up a seed."""
    return own_site._replace(backend=or_tiled(own_site.backend, torch.float32))


def test_dropout_follows_the_randomness_that_is_asked_for(float32_site):
    def weights(value):
        return float32_site.attention(zeros, zeros, value, mask=visible, dropout=0.5)

    def step(value):
        found, pull = func.vjp(weights, value)
        return found, pull(value)[0]

    zeros, identities = torch.zeros(2, 2, 16, 16), torch.eye(16).repeat(COUNT, 2, 2, 1, 1)
    visible = torch.ones(2, 1, 16, 16, dtype=torch.bool)  # so that the map is folded into the heads
    with pytest.raises(RuntimeError, match="randomness"):
        func.vmap(step)(identities)
    for randomness, patterns in (("same", 4), ("different", 4 * COUNT)):
        torch.manual_seed(3)
        found, d_value = func.vmap(step, randomness=randomness)(identities)
        assert len(found.flatten(0, 2).unique(dim=0)) == patterns
        torch.testing.assert_close(d_value, found.mT)
        torch.manual_seed(3)
        assert randomness != "same" or torch.equal(found[-1], weights(identities[0]))


def test_a_jacobian_has_forwards_dropout(float32_site):
    def attend(scales):
        torch.manual_seed(3)
        return float32_site.attention(query * scales[0], key, value * scales[1], dropout=0.4).sum((2, 3)).flatten()

    query, key, value = operands(2, 2, 5, 7, 8)
    scales = torch.ones(2)
    expected = torch.autograd.functional.jacobian(attend, scales)
    with served() as calls:
        torch.testing.assert_close(func.jacrev(attend)(scales), expected, **CLOSE)
        torch.testing.assert_close(func.jacfwd(attend, randomness="same")(scales), expected, **CLOSE)
        torch.testing.assert_close(
            torch.autograd.functional.jacobian(attend, scales, vectorize=True), expected, **CLOSE
        )
    assert calls.total() == 3


def test_a_map_over_an_ordinary_backward(site):
    inputs = leaves(*operands(1, 2, 9, 9, 40, HALF))
    output = site.attention(*inputs)

    def gradients(d_output):
        return torch.autograd.grad(output, inputs, d_output, retain_graph=True)

    incoming = stacked(lambda: torch.randn_like(output))
    expected = [torch.stack(found) for found in zip(*map(gradients, incoming), strict=True)]
    torch.testing.assert_close(list(func.vmap(gradients)(incoming)), expected, atol=4e-3, rtol=2e-3)


def test_an_empty_map():
    query = torch.randn(0, 1, 2, 3, 4)
    assert func.vmap(func.grad(lambda x: snugattn.attention(x, x, x).sum()))(query).shape == query.shape


def test_memory_is_linear():
    query = torch.randn(2, 1, 1, 4096, 8)
    assert peak_bytes(lambda: func.vmap(snugattn.attention)(query, query, query), "cpu") < 4096**2
