"""The heuristics are pure, so any card's choices can be examined here. On a GPU, each tile that ships is run."""

import pytest
import torch

from snugattn import masks
from snugattn._backends.triton.heuristics import kernel_choice, tile_choice, tile_tables
from snugattn._backends.triton.heuristics.splits import splits_of
from snugattn._backends.triton.variant import LISTS, SCANNED_TILES, Role, pieces
from snugattn._core.problem import Needs, Problem
from snugattn._front import api
from snugattn._hardware import devices

from support.functions import Formula
from support.patterns import Pattern, random_layout
from support.sites import Site, operands

CARDS = {name: devices.named(name)._replace(sm_count=sm_count) for name, sm_count in (("H100", 132), ("RTX 3060", 28))}


def problem(queries, keys, size=64, dtype=torch.float16, masked=False, training=True, mask=None, heads=8):
    query, key = (
        torch.empty(1, length, heads, size, dtype=dtype, device="meta").transpose(1, 2) for length in (queries, keys)
    )
    if masked:
        mask = torch.empty(1, 1, queries, keys, dtype=torch.bool, device="meta")
    return Problem.of(*api.normalise(query, key, key, mask=mask), Needs(*[training] * 3))


def builds(found, device):
    """The first choice for each of the problem's kernels."""
    roles = kernel_choice.roles(found, device)
    chosen = {role: next(tile_choice.candidates(role, found, device)) for role in roles if role not in LISTS}
    return chosen | {build.role: build for build in tile_choice.list_builds(roles, chosen)}


@pytest.mark.parametrize("card", ["H100", "RTX 3060"])
@pytest.mark.parametrize(
    ("make", "most"),
    [
        (lambda n: problem(1, n, training=False), 3),
        (lambda n: problem(1, n, masked=True, training=False), 4),
        (lambda n: problem(n, n, masked=True, training=False), 5),
        (lambda n: problem(n, n), 4),
        (lambda n: problem(n, 77), 6),
        (lambda n: problem(n, n, mask=masks.Window(n // 2, 0)), 6),
        (lambda n: problem(200 + n, 200 + n, mask=masks.Packed([0, n // 3, n]) & masks.Causal()), 5),
    ],
    ids=["decode", "masked decode", "masked", "training", "cross training", "window", "packed"],
)
def test_500_lengths_need_a_handful_of_kernels(card, make, most):
    assert len({build for length in range(1, 501) for build in builds(make(length), CARDS[card]).values()}) <= most


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("mask", [None, masks.Causal()])
def test_a_large_batch_has_two_more_tiles_for_short_sequences(card, mask):
    found = [builds(problem(n, n, mask=mask, heads=1000), CARDS[card]) for n in range(1, 501)]
    for role in (Role.FORWARD, Role.BACKWARD):
        assert len({one[role] for one in found}) <= 3
        assert [found[n - 1][role].tile.queries for n in (16, 32, 33)] == [16, 16, 64]
    assert found[196][Role.FORWARD].tile.one_loop
    if card == "H100":  # where no tile is at an edge, two loops cost nothing
        assert [found[n - 1][Role.BACKWARD].tile.one_loop for n in (256, 257)] == [bool(mask), True]


def test_two_pieces_cover_a_head_with_little_waste():
    assert [pieces(size) for size in (1, 16, 17, 40, 72, 80, 100, 160, 192, 200)] == [
        (16, 0), (16, 0), (32, 0), (32, 16), (64, 16), (64, 16), (128, 0), (128, 32), (128, 64), (256, 0),
    ]  # fmt: skip
    assert all(size <= sum(pieces(size)) for size in range(1, 257))


@pytest.mark.parametrize("card", ["H100", "RTX 3060"])
@pytest.mark.parametrize("role", [Role.FORWARD, Role.BACKWARD, Role.D_BIAS])
def test_candidates_shrink_to_the_smallest_tile(card, role):
    found = [build.tile for build in tile_choice.candidates(role, problem(4096, 4096), devices.named(card))]
    costs = [(tile.queries * tile.keys, tile.stages) for tile in found]
    assert costs == sorted(costs, reverse=True)
    assert costs[-1] == (16 * 16, 1)


def splits(found):
    return splits_of(found, CARDS["H100"], builds(found, CARDS["H100"]))


def test_only_few_keys_split_the_queries():
    assert [splits(problem(*lengths)).queries for lengths in ((4096, 77), (256, 77), (4096, 4096))] == [8, 1, 1]


def test_a_small_causal_call_shares_out_a_groups_heads():
    def prompt(heads, key_heads, length):
        query, key = (torch.empty(1, n, length, 128, dtype=torch.half, device="meta") for n in (heads, key_heads))
        return splits(Problem.of(*api.normalise(query, key, key, mask=masks.Causal()), Needs(True, True, True))).queries

    assert [prompt(32, 8, 200), prompt(28, 4, 200), prompt(8, 8, 200), prompt(32, 8, 8192)] == [4, 7, 1, 1]
    assert [prompt(28, 4, 500), prompt(28, 4, 1000), prompt(4, 2, 1024)] == [7, 4, 4]


def test_a_call_lists_its_tiles_only_where_that_repays_the_launch():
    def listed(length, heads, card="H100", **options):
        found = problem(length, length, heads=heads, **({"masked": True} | options))
        return [role not in splits_of(found, CARDS[card], builds(found, CARDS[card])).unlisted for role in LISTS]

    assert [listed(256, heads) for heads in (12, 192, 384)] == [[False] * 3, [False, True, True], [True] * 3]
    assert all(listed(2048, 1))  # one long loop
    assert all(listed(256, 48, "RTX 3060") + listed(256, 48, dtype=torch.float32))
    assert all(
        listed(
            256,
            1,
            masked=False,
            mask=masks.BlockSparse(torch.eye(8) > 0, 32) & torch.empty(256, dtype=bool, device="meta"),
        )
    )


def grouped(batches, heads, key_heads, queries, keys, size, mask=None, bias=None):
    query, key = (
        torch.empty(batches, *axes, size, dtype=torch.half, device="meta")
        for axes in ((heads, queries), (key_heads, keys))
    )
    return Problem.of(*api.normalise(query, key, key, mask=mask, bias=bias), Needs())


def test_decoding_fills_the_card_and_shares_keys_within_a_group():
    def decoding(batches, heads, queries, keys, mask=None):
        return splits(grouped(batches, heads, 2, queries, keys, 128, mask))[:2]

    assert decoding(1, 8, 1, 65536) == (4, 128)
    assert decoding(1, 8, 1, 1024) == (4, 16)
    assert decoding(1, 8, 1, 200) == decoding(1, 8, 1, 20) == (4, 1)
    assert decoding(128, 8, 1, 65536) == (4, 1)
    assert decoding(1, 48, 5, 1024) == (12, 16)
    assert decoding(1, 8, 1, 65536, masks.Window(1023, 0, "bottom_right")) == (4, 16)
    assert decoding(1, 8, 4096, 65536) == (1, 1)


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("keys", [4000, 16000])
def test_no_batch_size_leaves_decoding_short_of_reads_in_flight(size, keys):
    """An H100 draws its bandwidth once two thirds of its SMs each have 32 KB of keys and values in a tile."""
    for batches in range(12, 70):
        found = grouped(batches, 28, 4, 1, keys, size)
        ctas, step = 4 * batches * splits(found).keys, builds(found, CARDS["H100"])[Role.DECODE].tile.keys
        assert ctas * step * size >= 88 * 64 * 128, batches


@pytest.mark.parametrize("size", [64, 128, 256])
def test_a_growing_cache_keeps_its_kernels(size):
    for batches in (1, 4, 10, 16, 20, 64, 80):
        found = [grouped(batches, 32, 8, 1, keys, size) for keys in (129, 300, 1000, 3000, 10000, 100000)]
        assert len({build for one in found for build in builds(one, CARDS["H100"]).values()}) == 2, batches


@pytest.mark.parametrize(("size", "keys"), [(64, 64), (128, 64), (256, 32)])
def test_other_cards_decode_with_one_tile_at_every_batch_size(size, keys):
    found = [builds(grouped(batches, 32, 8, 1, 4000, size), CARDS["RTX 3060"]) for batches in range(1, 40)]
    assert {one[Role.DECODE].tile[:4] for one in found} == {(16, keys, 4, 3)}


def test_decoding_with_a_bias_for_each_head_is_split_until_it_fills_the_card():
    for batches in range(17, 33):
        bias = torch.empty(batches, 32, 1, 4000, dtype=torch.half, device="meta")
        found = grouped(batches, 32, 8, 1, 4000, 64, bias=bias)
        assert 8 * batches * splits(found).keys >= 4 * 132, batches


def test_a_fourth_wave_of_decoding_get_a_tile_of_which_four_fit():
    found = [builds(grouped(batches, 32, 8, 1, 2000, 128), CARDS["H100"]) for batches in (24, 32, 49, 50, 66, 67)]
    assert [one[Role.DECODE].tile.stages for one in found] == [3, 3, 3, 2, 2, 3]


def test_a_fifth_and_sixth_wave_of_small_heads_get_a_tile_of_which_six_fit():
    found = [builds(grouped(batches, 32, 8, 1, 2000, 64), CARDS["H100"]) for batches in (66, 67, 99, 100)]
    assert [one[Role.DECODE].tile.keys for one in found] == [64, 32, 32, 64]


@pytest.mark.parametrize("card", CARDS)
def test_decoding_under_padding_needs_no_list_unless_its_splits_would_take_much_memory(card):
    def padded(batches, queries, keys):
        return grouped(batches, 32, 8, queries, keys, 128, torch.empty(batches, 1, 1, keys, dtype=bool, device="meta"))

    for found in (padded(1, 1, 300), padded(64, 1, 32000), padded(1, 4, 10**6)):
        chosen = builds(found, CARDS[card])
        assert list(chosen) == [Role.DECODE, Role.COMBINE]
        assert splits_of(found, CARDS[card], chosen).keys * SCANNED_TILES * chosen[Role.DECODE].tile.keys >= found.keys
    assert Role.KEY_LIST in builds(padded(512, 16, 10**5), CARDS[card])


@pytest.mark.parametrize("card", ["H100", "RTX 3060"])
@pytest.mark.parametrize(
    ("block", "side"), [(16, 16), (17, 16), (32, 32), (48, 16), (64, 64), (96, 32), (100, 64), (4096, 128)]
)
def test_a_layouts_blocks_bound_the_tile_but_do_not_dictate_it(card, block, side):
    count = -(-8192 // block)
    mask = masks.BlockSparse(torch.ones(count, count, dtype=torch.bool), block)
    found = builds(problem(8192, 8192, mask=mask), devices.named(card))
    forward, backward = found[Role.FORWARD].tile, found[Role.BACKWARD].tile
    assert min(side, 64) <= max(*forward[:2], *backward[:2], *backward.dkdv) <= side


FAMILIES = {
    ("H100", "float16"): tile_tables.HOPPER_HALF,
    ("H100", "float32"): tile_tables.HOPPER_FLOAT32,
    ("RTX 3060", "float16"): tile_tables.PORTABLE_HALF,
    ("RTX 3060", "float32"): tile_tables.PORTABLE_FLOAT32,
    ("T4", "float16"): tile_tables.TURING_HALF,
}


def table_rows(card, dtype):
    """(role, kind of problem, head, tile) for every row of forward's and backward's tables."""
    family = FAMILIES[card, dtype]
    return [
        (role, kind, *row)
        for role, choices in ((Role.FORWARD, family.forward), (Role.BACKWARD, family.backward))
        for kind, table in choices._asdict().items()
        for row in table
    ]


def calls_for_row(dtype, kind, size):
    shapes = {"large": (40, 701, 701), "few_keys": (2, 1201, 77), "short": (200, 101, 197), "tiny": (200, 25, 41)}
    heads, queries, keys = shapes.get(kind, (2, 301, 333))
    choices = {
        "busy": [{"bias": torch.randn(queries, keys)}, {"dropout": 0.25}],
        "masked": [{"mask": Pattern(tensors=[torch.rand(queries, keys) < 0.9])}],
        "sparse": [{"mask": Pattern([(200, 9, "top_left")])}],
        "functions": [{"mask": Pattern(formulas=[Formula("(j <= i) | (j < 70)")])}],
        "learning": [{"score": Formula("s + table[i - j]", learnt={"table": torch.randn(700, requires_grad=True)})}],
    }.get(kind, [{}])
    if dtype == "float32" and size > 96:  # only a sparse call is fused
        choices = [{"mask": Pattern(layouts=[random_layout(queries, keys, 128, density=0.7)])}]
    return [(operands(1, heads, queries, keys, size, getattr(torch, dtype)), options) for options in choices]


@pytest.mark.parametrize(("card", "dtype"), FAMILIES)
def test_the_calls_for_a_row_reach_its_tile(card, dtype):
    device = devices.named(card)._replace(sm_count=132)  # as on Hopper, where the other cards are a pretence

    def tile_of(role, inputs, options):
        options = options | ({"mask": options["mask"].mask()} if "mask" in options else {})
        options |= {"score": score.function(score.learnt)} if (score := options.get("score")) else {}
        needs = Needs(True, True, True, learnt=score is not None)
        return builds(Problem.of(*api.normalise(*inputs, **options), needs), device)[role].tile

    for role, kind, size, tile in table_rows(card, dtype):
        assert tile in [tile_of(role, *call) for call in calls_for_row(dtype, kind, size)], (role, kind, size)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "kind", "size"),
    sorted({(dtype, kind, size) for card, dtype in FAMILIES for _, kind, size, _ in table_rows(card, dtype)}),
)
def test_every_tile_in_the_tables(dtype, kind, size):
    """The card decides which family they reach."""
    with torch.device("cuda"):
        for inputs, options in calls_for_row(dtype, kind, size):
            Site("cuda", "triton").check(*inputs, **options, needs=["query", "key", "value"])


@pytest.mark.gpu
@pytest.mark.parametrize("step", range(1, 8))
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_every_step_down(monkeypatch, dtype, step):
    candidates = tile_choice.candidates
    monkeypatch.setattr(tile_choice, "candidates", lambda *arguments: iter([*candidates(*arguments)][: step + 1][-1:]))
    with torch.device("cuda"):
        Site("cuda", "triton").check(*operands(1, 40, 601 + step, 333, 40, dtype))
