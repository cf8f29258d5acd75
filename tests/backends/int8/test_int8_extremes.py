"""Finite inputs give finite outputs in int8, and what a query does not see cannot spoil its output."""

import itertools

import pytest
import torch

from snugattn import masks
from snugattn._backends.triton.variant import HALF_SUM_KEYS

from support.int8_sites import relative_error
from support.sites import operands


def extreme_rows(kind, like):
    limits = torch.finfo(like.dtype)
    exponents = torch.empty(*like.shape[:3], 1).uniform_(*torch.tensor([limits.tiny, limits.max]).log2().tolist())
    found = {
        "usual": like,
        "zero": like * 0,
        "subnormal": like * limits.tiny / 8,
        "largest": like.sign() * limits.max,
        "one sign": like * 0 + limits.max,
        "every magnitude": (like.double() * exponents.double().exp2()).clamp(-limits.max, limits.max),
    }
    return found[kind].to(like.dtype)


KINDS = ["usual", "zero", "subnormal", "largest", "one sign", "every magnitude"]


@pytest.mark.parametrize("softcap", [None, 30.0])
def test_finite_inputs_give_outputs_within_the_values_range(site, softcap):
    """Each head has another mixture of extremes."""
    mixtures = list(itertools.product(KINDS, repeat=3))[:: 19 if site.interpreted else 1]
    for dtype in site.dtypes:
        usual = operands(1, 1, 16, 70 if site.interpreted else 1300, 128, dtype)
        heads = [list(map(extreme_rows, mixture, usual)) for mixture in mixtures]
        query, key, value = (torch.cat(each, 1) for each in zip(*heads, strict=True))
        output = site.attention(query, key, value, softcap=softcap)
        is_within = output.abs().amax((0, 2, 3)) <= value.abs().amax((0, 2, 3))
        assert [mixture for mixture, holds in zip(mixtures, is_within, strict=True) if not holds] == []


def test_equal_weights_on_the_largest_values_overflow_no_sum(site):
    for dtype in site.dtypes:
        query, key, value = operands(1, 1, 16, HALF_SUM_KEYS * (1 if site.interpreted else 20) + 64, 128, dtype)
        value = (value * 0 + torch.finfo(dtype).max) * value[:, :, :1].sign()
        value[:, :, ::2] /= 2
        assert relative_error(site.attention(query * 0, key, value), query * 0, key, value) < 0.01


def test_the_error_is_the_same_at_any_magnitude(site):
    for dtype in site.dtypes:
        query, key, value = operands(1, 1, 64, 200, 128, dtype)
        for factor in (2.0**-10, 2.0**10) if dtype == torch.float16 else (2.0**-40, 2.0**40, 2.0**90):
            inputs = query * factor, key / factor, value * factor
            assert relative_error(site.attention(*inputs), *inputs) < 0.015, (dtype, factor)


def test_keys_and_values_behind_a_mask_may_be_huge(site):
    visible = (torch.arange(200) % 7 != 0)[None, None, None]
    for dtype in site.dtypes:
        query, key, value = operands(1, 1, 64, 200, 128, dtype)
        inputs = query, key + 8, value / 256
        hidden = [x.masked_fill(~visible.mT, torch.finfo(dtype).max) for x in inputs[1:]]
        assert relative_error(site.attention(query, *hidden, mask=visible), *inputs, visible=visible) < 0.015


@pytest.mark.parametrize("spoiler", [torch.nan, torch.inf])
def test_what_is_not_finite_shows_where_it_is_read_and_nowhere_else(site, spoiler):
    query, key, value = inputs = operands(1, 3, 140, 140, 128, torch.float16)
    mask = masks.Packed([0, 70, 140])
    clean = site.attention(*inputs, mask=mask)
    query[0, 0, 3, 5] = key[0, 1, 3, 5] = value[0, 2, 73, 5] = spoiler
    output = site.attention(*inputs, mask=mask)
    assert not any(part.isfinite().any() for part in (output[0, 0, 3], output[0, 1, :70], output[0, 2, 70:, 5]))
    for untouched in ((0, 0, slice(4, None)), (0, 1, slice(70, None)), (0, 2, slice(70))):
        assert torch.equal(output[untouched], clean[untouched])
