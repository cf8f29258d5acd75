"""Random combinations of masks, options, shapes and strides, held to the accuracy rule."""

import pytest
import torch
from hypothesis import Phase, given, note, seed, settings
from hypothesis import strategies as st

from snugattn._backends.tiled import blocks

from support.caches import forget_plans
from support.draws import Draws, random_derivatives, random_operands, random_options, random_pattern, sometimes
from support.sites import Site

HALF = torch.float16


def check_a_random_call(site, chance, longest, tangents=False):
    torch.manual_seed(chance.randint(0, 1000))
    dtype, *heads = chance.choice([(HALF, 24, 40), (torch.float32, 5, 16), (HALF, 272, 8)])
    batches, key_heads, group = (chance.randint(1, 2) for _ in range(3))
    if site.interpreted and sometimes(chance):  # its time goes by the tile, so it gets either length or heads
        batches = key_heads = 1
    elif site.interpreted:
        longest //= 3
    lengths = [(longest // 2, longest), (1, longest)]
    queries, keys = chance.randint(*chance.choice([*lengths, (1, 20)])), chance.randint(*chance.choice(lengths))
    draws, scores = Draws(chance, chance), (batches, key_heads * group, queries, keys)
    options = random_options(draws, scores, dtype, 3) | {"mask": random_pattern(draws, scores, site.device)}
    *inputs, d_output = random_operands(chance, scores, key_heads, heads, dtype)
    note(f"scores {scores}, heads {heads}, {dtype}, {options}")
    site.check(*inputs, d_output=d_output, **options, **random_derivatives(chance, options) if tangents else {})


@pytest.mark.parametrize("run", range(4))  # apart, so that several processes can share the compiles
def test_random_calls(site, run):
    examples = (
        4 if site.interpreted else 8 if site in (("cuda", "hopper"), ("cuda", "triton"), ("cuda", "torch")) else 30
    )
    longest = 160 if site.interpreted or site == ("cpu", "torch") else 400  # only our own tiles need long calls
    phases = [Phase.generate, *[Phase.shrink] * (site.device == "cpu")]  # on a GPU each try may be a compile

    @seed(run)
    @settings(max_examples=examples, phases=phases)
    @given(st.randoms())
    def check(chance):
        check_a_random_call(site, chance, longest)

    check()


@pytest.mark.parametrize("run", range(2))
def test_random_tangents_and_second_derivatives(own_site, run):
    @seed(run)
    @settings(max_examples=30 if own_site.backend == "tiled" else 3, phases=[Phase.generate])
    @given(st.randoms())
    def check(chance):
        check_a_random_call(own_site, chance, 100 if own_site.interpreted else 300, tangents=True)

    check()


@pytest.mark.parametrize("block", [1, 3000, 40000])
@pytest.mark.parametrize("readable", [True, False])
def test_tiled_with_any_block_size(monkeypatch, block, readable):
    """Unless they are readable, the masks are treated as on a GPU."""
    monkeypatch.setattr(blocks, "_CPU_BLOCK", block)
    monkeypatch.setattr(blocks, "_FEWEST_CPU_QUERIES", 8)
    monkeypatch.setattr(blocks, "on_host", lambda tensor: readable or tensor.is_floating_point())
    forget_plans(monkeypatch)

    @settings(max_examples=30)
    @given(st.randoms())
    def check(chance):
        check_a_random_call(Site("cpu", "tiled"), chance, 60, tangents=sometimes(chance, 3))

    check()
