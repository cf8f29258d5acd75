"""The planner is pure, so any card's choices can be examined here. On a GPU, each tile that ships is run."""

import pytest
import torch

from snugattn import _api, _devices, masks
from snugattn._backends.triton import planner, tiles
from snugattn._backends.triton.parts import parts_of
from snugattn._backends.triton.variant import LISTS, Role, pieces
from snugattn._problem import Needs, Problem

from support.patterns import Pattern
from support.sites import Site, operands


def problem(queries, keys, size=64, dtype=torch.float16, masked=False, training=True, mask=None):
    query, key = (
        torch.empty(1, length, 8, size, dtype=dtype, device="meta").transpose(1, 2) for length in (queries, keys)
    )
    if masked:
        mask = torch.empty(1, 1, queries, keys, dtype=torch.bool, device="meta")
    return Problem.of(*_api._normalise(query, key, key, mask=mask), Needs(*[training] * 3))


def builds(found, device):
    """The first choice for each of the problem's kernels."""
    roles = planner.roles(found, device)
    chosen = {role: next(planner.candidates(role, found, device)) for role in roles if role not in LISTS}
    return chosen | {build.role: build for build in planner.list_builds(roles, chosen)}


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
    device = _devices.named(card)
    assert len({build for length in range(1, 501) for build in builds(make(length), device).values()}) <= most


def test_two_pieces_cover_a_head_with_little_waste():
    assert [pieces(size) for size in (1, 16, 17, 40, 72, 80, 100, 160, 192, 200)] == [
        (16, 0), (16, 0), (32, 0), (32, 16), (64, 16), (64, 16), (128, 0), (128, 32), (128, 64), (256, 0),
    ]  # fmt: skip
    assert all(size <= sum(pieces(size)) for size in range(1, 257))


@pytest.mark.parametrize("card", ["H100", "RTX 3060"])
@pytest.mark.parametrize("role", [Role.FORWARD, Role.BACKWARD, Role.D_BIAS])
def test_candidates_shrink_to_the_smallest_tile(card, role):
    found = [build.tile for build in planner.candidates(role, problem(4096, 4096), _devices.named(card))]
    costs = [(tile.queries * tile.keys, tile.stages) for tile in found]
    assert costs == sorted(costs, reverse=True)
    assert costs[-1] == (16 * 16, 1)


def parts(found):
    device = _devices.named("H100")._replace(processors=132)
    return parts_of(found, device, builds(found, device))


def test_only_few_keys_split_the_queries():
    assert [parts(problem(*lengths)).queries for lengths in ((4096, 77), (256, 77), (4096, 4096))] == [8, 1, 1]


def test_decoding_fills_the_card_and_shares_keys_within_a_group():
    def decoding(batches, heads, queries, keys, mask=None):
        query, key = (
            torch.empty(batches, *axes, 128, dtype=torch.half, device="meta") for axes in ((heads, queries), (2, keys))
        )
        return parts(Problem.of(*_api._normalise(query, key, key, mask=mask), Needs()))[:2]

    assert decoding(1, 8, 1, 65536) == (4, 66)
    assert decoding(1, 8, 1, 1024) == (4, 4)
    assert decoding(128, 8, 1, 65536) == (4, 1)
    assert decoding(1, 48, 5, 1024) == (12, 4)
    assert decoding(1, 8, 1, 65536, masks.Window(1023, 0, "bottom_right")) == (4, 4)
    assert decoding(1, 8, 4096, 65536) == (1, 1)


@pytest.mark.parametrize("card", ["H100", "RTX 3060"])
@pytest.mark.parametrize(
    ("block", "side"), [(16, 16), (17, 16), (32, 32), (48, 16), (64, 64), (96, 32), (100, 64), (4096, 128)]
)
def test_a_layouts_blocks_bound_the_tile_but_do_not_dictate_it(card, block, side):
    count = -(-8192 // block)
    mask = masks.BlockSparse(torch.ones(count, count, dtype=torch.bool), block)
    found = builds(problem(8192, 8192, mask=mask), _devices.named(card))
    forward, backward = found[Role.FORWARD].tile, found[Role.BACKWARD].tile
    assert min(side, 64) <= max(*forward[:2], *backward[:2], *backward.key_pass) <= side


def table_rows():
    """(dtype, kind of problem, head) for every row of every table. The card decides which family they reach."""
    families = {
        "float16": (tiles.HOPPER_HALF, tiles.PORTABLE_HALF),
        "float32": (tiles.HOPPER_SINGLE, tiles.PORTABLE_SINGLE),
    }
    return sorted(
        {
            (dtype, kind, widest)
            for dtype, pair in families.items()
            for choices in (*pair[0], *pair[1])
            for kind, table in choices._asdict().items()
            for widest, _ in table
        }
    )


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "kind", "size"), table_rows())
def test_every_tile_in_the_tables(dtype, kind, size):
    heads, queries, keys = {"large": (40, 601, 333), "few_keys": (2, 1201, 77)}.get(kind, (2, 301, 333))
    with torch.device("cuda"):
        options = {
            "busy": {"bias": torch.randn(queries, keys), "needs": ["query", "key", "value"]},
            "masked": {"mask": torch.rand(queries, keys) < 0.9},
            "sparse": {"mask": Pattern([(200, 9, "top_left")])},
        }.get(kind, {})
        Site("cuda", "triton").check(*operands(1, heads, queries, keys, size, getattr(torch, dtype)), **options)


@pytest.mark.gpu
@pytest.mark.parametrize("step", range(1, 8))
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_every_step_down(monkeypatch, dtype, step):
    candidates = planner.candidates
    monkeypatch.setattr(planner, "candidates", lambda *arguments: iter([*candidates(*arguments)][: step + 1][-1:]))
    with torch.device("cuda"):
        Site("cuda", "triton").check(*operands(1, 40, 601 + step, 333, 40, dtype))
