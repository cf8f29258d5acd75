"""Strides, broadcasting and alignment, of every input and of the incoming gradient."""

import itertools

import pytest
import torch

from support.memory import peak_bytes
from support.sites import Site, leaves, operands, tokens
from support.values import assert_values, base_case

HALF = torch.float16


def some_mask(*shape):
    return torch.rand(shape) < 0.7


def off_boundary(tensor):
    """The same values, starting one element into their storage."""
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


@pytest.mark.parametrize("keys", [5, 77])
@pytest.mark.parametrize("shape", [(-1,), (3, -1), (2, 3, -1), (2, 1, 1, -1), (2, 1, 3, 1), ()])
def test_masks_broadcast(site, shape, keys):
    site.check(*operands(2, 2, 3, keys, 8, HALF), mask=some_mask(*(keys if size == -1 else size for size in shape)))


@pytest.mark.parametrize("shape", [(2, 3, 5), (2, 5), (1, 2, 4, 3, 5)])
def test_masks_that_do_not_broadcast(site, shape):
    with pytest.raises(ValueError, match=r"mask must broadcast to .* \(2, 4, 3, 5\)"):
        site.attention(*operands(2, 4, 3, 5, 8), mask=some_mask(*shape))


TABLE_LAYOUTS = {
    "dense": lambda make: make(2, 2, 19, 80),
    "transposed": lambda make: make(2, 2, 80, 19).mT,
    "sliced": lambda make: make(2, 2, 21, 83)[:, :, 1:20, 3:],
    "every other key": lambda make: make(19, 160)[:, ::2],
    "expanded": lambda make: make(2, 1, 1, 80).expand(2, 2, 19, 80),
    "heads innermost": lambda make: make(1, 19, 80, 2).permute(0, 3, 1, 2),
    "off a boundary": lambda make: off_boundary(make(2, 2, 19, 80)),
}


@pytest.mark.parametrize("layout", TABLE_LAYOUTS)
def test_mask_and_bias_layouts(site, layout):
    mask, bias = TABLE_LAYOUTS[layout](some_mask), TABLE_LAYOUTS[layout](lambda *shape: torch.randn(shape).half())
    site.check(*operands(2, 2, 19, 80, 8, HALF), mask=mask, bias=bias)


@pytest.mark.parametrize("dtype", [torch.float32, HALF])
def test_a_bias_narrower_than_the_query(site, dtype):
    results = site.check(*operands(1, 2, 19, 33, 8, dtype), bias=torch.randn(19, 33).bfloat16())
    assert results["bias"].dtype == torch.bfloat16


def test_a_bias_gradient_for_one_query(site):
    site.check(*operands(2, 2, 1, 80, 8, HALF), bias=torch.randn(2, 1, 80).half())


def test_a_mask_is_not_copied_to_full_size(site):
    heads, length = (2, 256) if site.interpreted else (64, 2048 if site.device == "cuda" else 512)
    inputs, mask = operands(1, heads, length, length, 8, HALF), some_mask(length, length).mT
    site.attention(*inputs, mask=mask)
    assert peak_bytes(lambda: site.attention(*inputs, mask=mask), site.device) < heads * length * length


def test_a_bool_mask_selects_and_a_float_one_is_added(site):
    table = torch.tensor([1.0, 1.0, 0.0, 0.0])
    assert_values(site.attention(*base_case(), mask=table.bool()), 1.7311)
    assert_values(site.attention(*base_case(), bias=table), 3.1932)


def test_only_the_bias_needs_a_gradient(site):
    results = site.run(*base_case(), bias=torch.zeros(4), needs=["bias"])
    assert_values(results["bias"], [-0.0799, -0.1301, -0.1167, 0.3267])


@pytest.mark.parametrize("shape", [(1, 3, 33, 33), (2, 1, 1, 33), (2, 1, 33, 33), (2, 3, 33, 33), (33, 1), (3, 1, 1)])
def test_a_bias_gradient_is_summed_where_it_broadcasts(site, shape):
    results = site.check(*operands(2, 3, 33, 33, 16, HALF), bias=torch.randn(shape), d_lse=torch.randn(2, 3, 33))
    assert results["bias"].dtype == torch.float32


@pytest.mark.parametrize("shape", [(1, 130), (70, 1)])
def test_a_bias_gradient_is_summed_across_tiles(site, shape):
    site.check(*operands(1, 1, 70, 130, 16, HALF), bias=torch.randn(shape), d_lse=torch.randn(1, 1, 70))


@pytest.mark.parametrize("size", [64, 264])
@pytest.mark.parametrize("needs", [[], ["query"], ["key"], ["value"], ["key", "value"]], ids=str)
def test_any_inputs_may_need_gradients(site, needs, size):
    assert set(site.check(*operands(1, 2, 33, 33, size, HALF), needs=needs)) == {"output", *needs}


def test_three_layouts_in_one_call(site):
    fused, cache, one_head = leaves(
        *(torch.randn(s).half() for s in ((2, 33, 3, 4, 64), (2, 4, 64, 64), (2, 1, 33, 64)))
    )
    views = fused[:, :, 0].transpose(1, 2), cache[:, :, :33], one_head.expand(2, 4, 33, 64)
    results = site.check(*views, d_output=torch.ones(2, 4, 33, 64, dtype=HALF))
    site.attention(*views).sum().backward()
    torch.testing.assert_close(cache.grad[:, :, :33], results["key"])
    assert not cache.grad[:, :, 33:].any()


ODD_LAYOUTS = {
    "off a boundary": off_boundary,
    "every other feature": lambda x: x.repeat_interleave(2, 3)[..., ::2],
    "features outermost": lambda x: x.mT.contiguous().mT,
    "odd row stride": lambda x: torch.cat([x, x[..., :1]], 3)[..., :-1],
    "one row expanded": lambda x: x[:, :, :1].expand(x.shape),
    "one batch expanded": lambda x: x[:1].expand(x.shape),
}


@pytest.mark.parametrize("layout", ODD_LAYOUTS)
def test_an_odd_layout_right_after_a_usual_one(site, layout):
    usual = [torch.randn(2, 1, 33, 64).half() for _ in range(4)]  # the query, the key, the value and d_output
    for which in range(4):
        if which == 0 or not site.interpreted:  # the call cache keeps it, and the interpreter is slow to repeat it
            site.run(*usual[:3], d_output=usual[3])
        tensors = [ODD_LAYOUTS[layout](x) if place == which else x for place, x in enumerate(usual)]
        before = [tensor.clone() for tensor in tensors]
        site.check(*tensors[:3], d_output=tensors[3])
        assert all(map(torch.equal, tensors, before))


def test_the_gradient_of_a_plain_sum(site):
    site.check(*operands(2, 4, 33, 33, 64, HALF), d_output=torch.ones((), dtype=HALF).expand(2, 4, 33, 64))


@pytest.mark.parametrize("order", [*itertools.permutations(range(4))][::2], ids=str)
@pytest.mark.parametrize("value_size", [8, 16])
def test_the_output_has_the_querys_memory_order(site, order, value_size):
    shape = (2, 2, 7, 8)
    query = torch.randn([shape[axis] for axis in order]).half().permute([order.index(axis) for axis in range(4)])
    output = site.check(query, tokens(2, 2, 5, 8, HALF), tokens(2, 2, 5, value_size, HALF))["output"]
    assert output.permute(order).is_contiguous()


def test_saved_tensors_may_come_back_with_other_strides(site):
    inputs, mask = leaves(*operands(2, 2, 19, 80, 8, HALF)), some_mask(2, 2, 80, 19).mT
    expected = site.check(*inputs, mask=mask, d_output=torch.ones(2, 2, 19, 8, dtype=HALF))
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().contiguous(), lambda x: x):
        site.attention(*inputs, mask=mask).sum().backward()
    for name, tensor in zip(("query", "key", "value"), inputs, strict=True):
        torch.testing.assert_close(tensor.grad, expected[name])


def test_keys_whose_features_are_apart_lose_no_accuracy(device):
    with torch.device(device):
        query, key, value = operands(4, 3, 8, 747, 354, value_size=32)
        Site(device, "tiled").check(query, key.mT.contiguous().mT, value)
