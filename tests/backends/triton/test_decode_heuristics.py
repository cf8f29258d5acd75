"""Decoding's search for a tile and its splits. test_heuristics.py has the choices for whole problems."""

import pytest
import torch

import snugattn
from snugattn._backends.triton.heuristics import decode
from snugattn._core.symbolic import Trace

from support.caches import forget_plans
from support.sites import Site, needs_hopper, operands

WIDEST_ROW = 512
SHARED_BYTES_OF_AN_SM = 228 * 1024
ROWS = [(kind, min(width, WIDEST_ROW), found) for kind, rows in decode.OPTIONS.items() for width, found in rows.items()]
CHOICES = [(kind, width, option) for kind, width, options in ROWS if len(options) > 1 for option in options]


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize(("kind", "width", "option"), CHOICES, ids=[f"{a} {b} {c[:3]}" for a, b, c in CHOICES])
@pytest.mark.parametrize("splits", [1, 7])
def test_every_tile(monkeypatch, kind, width, option, splits):
    forget_plans(monkeypatch)
    monkeypatch.setattr(decode, "_options", lambda *_: (option,))
    monkeypatch.setattr(decode, "key_splits", lambda *_: splits)
    with torch.device("cuda"):
        heads = {"plain": 0, "shared bias": 1, "bias by row": 6}[kind]
        table = {"bias": torch.randn(3, heads, 1, 1103).bfloat16()} if heads else {}
        inputs = operands(3, 6, 1, 1103, width // 2, torch.bfloat16, key_heads=2)
        tile = f"16 x {option.keys} tiles, {option.warps} warps, {option.stages} stages"
        assert tile in str(snugattn.explain(*inputs, backend="triton", **table))
        Site("cuda", "triton").check(*inputs, needs=[], **table)


def test_an_sm_has_room_for_the_keys_and_values_of_its_resident_ctas():
    for kind, width, options in ROWS:
        for option in options:
            buffers = 2 * (option.stages - 1) * option.keys * width
            assert option.resident * buffers <= SHARED_BYTES_OF_AN_SM, (kind, width, option)


def work(ctas, width=256, kind="plain", uneven=False):
    return decode.Work(decode.OPTIONS[kind][width], ctas, 132, 4, width, uneven)


def splits_for(work, keys):
    return decode.cheapest(work, keys)[1]


@pytest.mark.parametrize("kind", ["plain", "shared bias", "bias by row"])
def test_a_few_more_ctas_than_sms_have_long_caches_split(kind):
    assert splits_for(work(136, 192, kind), 8000) > 1
    assert splits_for(work(136, 192, kind), 130) == 1


@pytest.mark.parametrize(("ctas_per_sm", "resident"), [(4, 4), (6, 3), (8, 4), (9, 3)])
def test_the_tile_whose_waves_are_full_needs_no_splits(ctas_per_sm, resident):
    found = work(132 * ctas_per_sm)
    index, splits = decode.cheapest(found, 1000)
    assert (found.options[index].resident, splits) == (resident, 1)


def test_unknown_lengths_are_split_further():
    assert splits_for(work(128), 4000) == 1 < splits_for(work(128, uneven=True), 4000)


@pytest.mark.parametrize(("kind", "width", "options"), ROWS, ids=[f"{kind} {width}" for kind, width, _ in ROWS])
def test_each_split_is_worth_a_cta(kind, width, options):
    for ctas in (*range(1, 133, 7), *range(133, 2000, 97)):
        for keys in (0, 1, 129, 300, 5000, 10**6):
            splits = splits_for(decode.Work(options, ctas, 132, 4, width, False), keys)
            assert splits == 1 or (1 < splits <= 128 and keys // splits >= 56), (ctas, keys)


def test_a_generation_searches_eight_times_in_each_doubling():
    decode._search.cache_clear()
    for keys in range(1025, 8193):
        decode.cheapest(work(8), keys)
    assert decode._search.cache_info().misses == 3 * 8


def test_one_trace_of_the_search_serves_every_batch_and_length():
    trace = Trace([(8, 300)])
    ((ctas, keys),) = trace.inputs
    replay = trace.function(decode.cheapest(work(ctas), keys))
    for ctas, keys in ((8, 300), (8, 9000), (80, 4000), (528, 1000)):
        assert replay([(ctas, keys)]) == decode.cheapest(work(ctas), keys)
