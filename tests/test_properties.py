"""Random combinations of shapes, strides and options, held to the accuracy rule."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from snugattn import _dispatch
from snugattn._backends import tiled

from support.sites import Site


def scrambled(data, shape, make):
    """A tensor of this shape, with its axes in any order, and perhaps a slice of a larger one."""
    order, margin = data.draw(st.permutations(range(4))), data.draw(st.sampled_from([0, 1, 8]))
    whole = make([shape[axis] + margin * (axis >= 2) for axis in order]).permute(
        [order.index(axis) for axis in range(4)]
    )
    return whole[:, :, margin:, margin:]


def check_a_random_call(site, data, longest):
    torch.manual_seed(data.draw(st.integers(0, 1000)))
    dtype, size, value_size = data.draw(
        st.sampled_from([(torch.float16, 24, 40), (torch.float32, 5, 16), (torch.float16, 272, 8)])
    )
    batches, key_heads, group = (data.draw(st.integers(1, 2)) for _ in range(3))
    queries, keys = (data.draw(st.integers(1, longest)) for _ in range(2))
    scores = (batches, key_heads * group, queries, keys)

    def normal(*shape):
        return scrambled(data, shape, lambda sizes: torch.randn(sizes).to(dtype))

    def broadcast():
        return [data.draw(st.sampled_from([full, 1])) for full in scores]

    options = {"causal": data.draw(st.sampled_from([None, "top_left", "bottom_right"]))}
    if data.draw(st.booleans()):
        options["mask"] = scrambled(data, broadcast(), lambda sizes: torch.rand(sizes) < 0.7)
    if data.draw(st.booleans()):
        options["bias"] = normal(*broadcast())
    if data.draw(st.booleans()):
        options["d_lse"] = torch.randn(scores[:3])
    inputs = (
        normal(*scores[:3], size),
        normal(batches, key_heads, keys, size),
        normal(batches, key_heads, keys, value_size),
    )
    site.check(*inputs, d_output=normal(*scores[:3], value_size), **options)


def test_random_calls(site):
    @settings(max_examples=15 if site.backend == "triton" or site == ("cuda", "torch") else 60)
    @given(st.data())
    def check(data):
        check_a_random_call(site, data, 90 if site.interpreted else 200)

    check()


@pytest.mark.parametrize("block", [1, 3000, 40000])
def test_tiled_with_any_block_size(monkeypatch, block):
    monkeypatch.setattr(tiled, "_CPU_BLOCK", block)
    monkeypatch.setattr(_dispatch, "_routes", {})

    @settings(max_examples=30)
    @given(st.data())
    def check(data):
        check_a_random_call(Site("cpu", "tiled"), data, 60)

    check()
