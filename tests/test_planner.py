"""The planner is pure, so any card's choices can be examined here. On a GPU, each tile that ships is run."""

import pytest
import torch

from snugattn import _devices
from snugattn._backends.triton import planner, tiles
from snugattn._backends.triton.variant import Role, pieces
from snugattn._problem import Inputs, Needs, Options, Problem

from support.sites import Site, operands


def problem(queries, keys, size=64, dtype=torch.float16, masked=False, training=True):
    query, key = (
        torch.empty(1, length, 8, size, dtype=dtype, device="meta").transpose(1, 2) for length in (queries, keys)
    )
    mask = torch.empty(1, 1, queries, keys, dtype=torch.bool, device="meta") if masked else None
    return Problem.of(Inputs(query, key, key, None, mask), Options(0.1), Needs(*[training] * 3))


@pytest.mark.parametrize("card", ["H100", "RTX 3060"])
@pytest.mark.parametrize(
    ("make", "most"),
    [
        (lambda n: problem(1, n, training=False), 1),
        (lambda n: problem(1, n, masked=True, training=False), 1),
        (lambda n: problem(n, n, masked=True, training=False), 3),
        (lambda n: problem(n, n), 4),
        (lambda n: problem(n, 77), 6),
    ],
    ids=["decode", "masked decode", "masked", "training", "cross training"],
)
def test_500_lengths_need_a_handful_of_kernels(card, make, most):
    problems = [make(length) for length in range(1, 501)]
    device = _devices.named(card)
    assert len({next(planner.candidates(role, p, device)) for p in problems for role in planner.roles(p)}) <= most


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


def test_only_few_keys_split_the_queries():
    device = _devices.named("H100")._replace(processors=132)

    def parts(queries, keys):
        found = problem(queries, keys)
        return planner.query_parts(found, device, next(planner.candidates(Role.BACKWARD, found, device)).tile)

    assert [parts(4096, 77), parts(256, 77), parts(4096, 4096)] == [8, 1, 1]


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
        mask = torch.rand(queries, keys) < 0.9 if kind == "busy" else None
        Site("cuda", "triton").check(*operands(1, heads, queries, keys, size, getattr(torch, dtype)), mask=mask)


@pytest.mark.gpu
@pytest.mark.parametrize("step", range(1, 8))
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_every_step_down(monkeypatch, dtype, step):
    candidates = planner.candidates
    monkeypatch.setattr(planner, "candidates", lambda *arguments: iter([*candidates(*arguments)][: step + 1][-1:]))
    with torch.device("cuda"):
        Site("cuda", "triton").check(*operands(1, 40, 601 + step, 333, 40, dtype))
