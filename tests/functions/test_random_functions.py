"""Random score and mask functions, with every other mask and option, held to the accuracy rule."""

import random

import pytest
import torch

from snugattn._backends.tiled import blocks, rule_cells

from support.caches import forget_plans
from support.draws import Draws, random_operands, random_options, random_pattern, sometimes
from support.functions import with_random_functions
from support.sites import Site, or_half


def check_a_random_call(site, number, longest):
    chance = random.Random(number)
    torch.manual_seed(number)
    kinds = [(torch.float16, 24, 40), (torch.float32, 5, 16), (torch.float16, 64, 64)]
    if site.device == "cuda":
        kinds += [(or_half(torch.bfloat16), 128, 128), (or_half(torch.bfloat16), 80, 80), (torch.float16, 272, 8)]
    dtype, *heads = chance.choice(kinds)
    batches, key_heads, group = (chance.randint(1, 2) for _ in range(3))
    if site.interpreted:  # its time goes by the tile
        batches, key_heads = (1, 1) if group > 1 else (batches, 1)
    queries = chance.randint(1, 16) if sometimes(chance, 5) else chance.randint(longest // 2, longest)
    draws, scores = Draws(chance, chance), (batches, key_heads * group, queries, chance.randint(longest // 2, longest))
    options = random_options(draws, scores, dtype, 4)
    if sometimes(chance):
        options["mask"] = random_pattern(draws, scores, site.device)
    *inputs, d_output = random_operands(chance, scores, key_heads, heads, dtype)
    site.check(*inputs, d_output=d_output, **with_random_functions(draws, options, dtype))


@pytest.mark.parametrize("run", range(8))  # apart, so that several processes can share the compiles
def test_random_functions(own_site, run):
    for number in range(run, 8 if own_site.interpreted else 48 if own_site.backend == "triton" else 96, 8):
        check_a_random_call(own_site, number, 100 if own_site.interpreted else 200 if own_site.device == "cpu" else 500)


def test_tiled_with_small_blocks_and_cells(monkeypatch):
    monkeypatch.setattr(blocks, "_CPU_BLOCK", 3000)
    monkeypatch.setattr(blocks, "_FEWEST_CPU_QUERIES", 8)
    monkeypatch.setattr(rule_cells, "_LEAST_SIDE", {True: 8})
    forget_plans(monkeypatch)
    for number in range(100, 130):
        check_a_random_call(Site("cpu", "tiled"), number, 60)
