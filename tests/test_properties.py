"""Random combinations of masks, options, shapes and strides, held to the accuracy rule."""

import pytest
import torch
from hypothesis import Phase, given, seed, settings
from hypothesis import strategies as st

from snugattn import _dispatch
from snugattn._backends.tiled import blocks

from support.draws import broadcast, random_pattern, scrambled, sometimes
from support.sites import Site

HALF = torch.float16


def check_a_random_call(site, data, longest, moves=False):
    torch.manual_seed(data.draw(st.integers(0, 1000)))
    dtype, size, value_size = data.draw(st.sampled_from([(HALF, 24, 40), (torch.float32, 5, 16), (HALF, 272, 8)]))
    batches, key_heads, group = (data.draw(st.integers(1, 2)) for _ in range(3))
    if site.interpreted and sometimes(data):  # its time goes by the tile, so it gets either length or heads
        batches = key_heads = 1
    elif site.interpreted:
        longest //= 3
    length = st.integers(longest // 2, longest) | st.integers(1, longest)
    queries, keys = data.draw(length | st.integers(1, 20)), data.draw(length)
    scores = (batches, key_heads * group, queries, keys)

    def normal(*shape):
        return scrambled(data, shape, lambda sizes: torch.randn(sizes).to(dtype))

    # Steeper slopes would let a sink push every output below float16's range; see the limits in docs/accuracy.md.
    makers = {
        "bias": lambda: normal(*broadcast(data, scores)),
        "d_lse": lambda: torch.randn(scores[:3]),
        "softcap": lambda: data.draw(st.sampled_from([1.5, 30.0])),
        "alibi": lambda: torch.rand(scores[data.draw(st.integers(0, 1)) : 2]) * 8 / max(queries, keys),
        "sinks": lambda: torch.randn(scores[1]) + 2,
        "dropout": lambda: 0.25,
    }
    options = {name: make() for name, make in makers.items() if sometimes(data, 3)}
    options |= {"mask": random_pattern(data, scores, site.device), "d_output": normal(*scores[:3], value_size)}
    inputs = (
        normal(*scores[:3], size),
        normal(batches, key_heads, keys, size),
        normal(batches, key_heads, keys, value_size),
    )
    if moves:
        names = ["query", "key", "value", *sorted(options.keys() & {"bias", "sinks"})]
        options["moving"] = data.draw(st.lists(st.sampled_from(names), min_size=1, unique=True))
        options["needs"] = [name for name in names if name != "bias" or sometimes(data)]
    site.check(*inputs, **options)


@pytest.mark.parametrize("run", range(4))  # apart, so that several processes can share the compiles
def test_random_calls(site, run):
    examples = (
        4 if site.interpreted else 8 if site in (("cuda", "hopper"), ("cuda", "triton"), ("cuda", "torch")) else 30
    )
    phases = [Phase.generate, *[Phase.shrink] * (site.device == "cpu")]  # on a GPU each try may be a compile

    @seed(run)
    @settings(max_examples=examples, phases=phases)
    @given(st.data())
    def check(data):
        check_a_random_call(site, data, 160 if site.interpreted else 400)

    check()


@pytest.mark.parametrize("run", range(2))
def test_random_tangents_and_second_derivatives(own_site, run):
    @seed(run)
    @settings(max_examples=30 if own_site.backend == "tiled" else 3, phases=[Phase.generate])
    @given(st.data())
    def check(data):
        check_a_random_call(own_site, data, 100 if own_site.interpreted else 300, moves=True)

    check()


@pytest.mark.parametrize("block", [1, 3000, 40000])
@pytest.mark.parametrize("readable", [True, False])
def test_tiled_with_any_block_size(monkeypatch, block, readable):
    """Unless they are readable, the masks are treated as on a GPU."""
    monkeypatch.setattr(blocks, "_CPU_BLOCK", block)
    monkeypatch.setattr(blocks, "_FEWEST_CPU_QUERIES", 8)
    monkeypatch.setattr(blocks, "on_host", lambda tensor: readable or tensor.is_floating_point())
    monkeypatch.setattr(_dispatch, "_routes", {})

    @settings(max_examples=30)
    @given(st.data())
    def check(data):
        check_a_random_call(Site("cpu", "tiled"), data, 60, moves=sometimes(data, 3))

    check()
