"""Tensors whose memory is not their value: negated on reading, standing for zeros, or wrapping another tensor."""

import pytest
import torch

from support.sites import leaves, operands

HALF = torch.float16


def negated(values):
    return torch._neg_view(-values)


def zeros_with_no_memory(values):
    """At an offset, so that its address is not even null."""
    found = torch._efficientzerotensor((2, *values.shape), dtype=values.dtype, device=values.device)[1]
    assert found._is_zerotensor()
    return found


def wrapped(values):
    return torch._to_functional_tensor(values)


each_kind = pytest.mark.parametrize("lazy", [negated, zeros_with_no_memory])


def value_of(tensor):
    return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)


@each_kind
@pytest.mark.parametrize("name", ["query", "key", "value", "d_output"])
def test_an_operand_on_a_first_and_a_repeated_call(site, lazy, name):
    given = {label: torch.randn(1, 2, 20, 64).half() for label in ("query", "key", "value", "d_output")}
    special = lazy(given[name])
    for _ in range(2):  # the second finds the plain call's plan, whose strides are the same
        found = site.run(**given | {name: special})
        torch.testing.assert_close(found, site.run(**given | {name: value_of(special)}), atol=2e-3, rtol=2e-3)


@each_kind
@pytest.mark.parametrize("name", ["bias", "sinks", "alibi", "d_lse"])
def test_an_option(own_site, lazy, name):
    shapes = {"bias": (20, 20), "sinks": (2,), "alibi": (2,), "d_lse": (1, 2, 20)}
    inputs, given = operands(1, 2, 20, 20, 16, HALF), {label: torch.rand(shape) for label, shape in shapes.items()}
    special = lazy(given[name])
    found = own_site.run(*inputs, **given | {name: special})
    torch.testing.assert_close(found, own_site.run(*inputs, **given | {name: value_of(special)}))


def test_a_mask_with_no_memory(own_site):
    mask = zeros_with_no_memory(torch.ones(20, 20, dtype=torch.bool))
    assert not any(x.any() for x in own_site.run(*operands(1, 2, 20, 20, 16, HALF), mask=mask).values())


def test_a_wrapped_operand(site):
    inputs = operands(1, 2, 20, 20, 64, HALF)
    expected = site.attention(*inputs)
    torch.testing.assert_close(torch._from_functional_tensor(site.attention(*map(wrapped, inputs))), expected)


def test_the_gradient_of_a_sign(site):
    inputs = leaves(*operands(1, 2, 20, 20, 64, HALF))
    for _ in range(2):
        assert not any(x.clone().any() for x in torch.autograd.grad(site.attention(*inputs).sgn().sum(), inputs))


def test_saved_tensors_that_come_back_negated_on_reading(site):
    inputs = operands(1, 2, 20, 20, 64, HALF)
    expected = site.run(*inputs)
    with torch.autograd.graph.saved_tensors_hooks(torch.neg, torch._neg_view):
        torch.testing.assert_close(site.run(*inputs), expected, atol=2e-3, rtol=2e-3)
