"""A large head's backward, which takes the scores a block at a time."""

import itertools
import random

import pytest
import torch

pytest.importorskip("triton", minversion="3.4")

import snugattn
from snugattn import _dispatch, masks
from snugattn._backends.base import Saved
from snugattn._backends.compiler.built_kernels import Interpreted
from snugattn._backends.runtime import self_check
from snugattn._backends.triton import signature
from snugattn._backends.triton.constexprs import Dialect
from snugattn._backends.triton.heuristics import kernel_choice, large_head_tiles, score_blocks, tile_choice
from snugattn._backends.triton.heuristics.score_blocks import BlockShape, Work
from snugattn._backends.triton.kernel_set import PORTABLE
from snugattn._backends.triton.passes.score_blocks import Walk, blocks
from snugattn._backends.triton.variant import LARGE_HEAD_BACKWARD, SCORE_CELL, Role, Tile
from snugattn._core.problem import Inputs, Needs, Options, Problem
from snugattn._core.symbolic import map_leaves
from snugattn._core.visibility import Band
from snugattn._hardware import devices

from support.accuracy import Definition, assert_accurate
from support.caches import forget_plans
from support.memory import peak_bytes
from support.patterns import Pattern, causal
from support.recording import record_launches
from support.sites import ON_HOPPER, SITES, Site, leaves, needs_interpreter, operands, or_half
from support.versions import needs_gluon

HALF, MIB = torch.float16, 1 << 20
ALL = Needs(True, True, True)
CPU = devices.describe(torch.device("cpu"))

on_triton = pytest.mark.parametrize("site", [one for one in SITES if one.values[0].backend == "triton"], indirect=True)


def use_tiles(monkeypatch, scores, products):
    monkeypatch.setattr(large_head_tiles, "tiles", lambda role, *_: [scores if role is Role.D_SCORES else products])


@pytest.fixture
def head(monkeypatch, site):
    """A large head that is no multiple of a tile. The interpreter gets a small one that counts as large."""
    forget_plans(monkeypatch)
    if not site.interpreted:
        return 328
    monkeypatch.setattr(kernel_choice, "LARGEST_FUSED_HEAD", 8)
    use_tiles(monkeypatch, Tile(128, 128, 4, 1, features=32), Tile(128, 128, 4, 1, features=32))
    return 24


def use_blocks(monkeypatch, *sides):
    """Returns a list that gains an entry whenever such blocks are planned."""
    planned = []
    monkeypatch.setattr(score_blocks, "block_shape", lambda *_: planned.append(sides) or BlockShape(*sides))
    return planned


@on_triton
@pytest.mark.parametrize("atomics", [False, True], ids=["loaded", "added in memory"])
@pytest.mark.parametrize(("queries", "keys"), [(260, 390), (650, 257)], ids=["keys outside", "queries outside"])
def test_sums_are_carried_from_block_to_block(monkeypatch, site, head, queries, keys, atomics):
    if site.interpreted:
        monkeypatch.setattr(signature, "_dialect", lambda _: Dialect(vector_atomics=atomics))
    elif atomics != ON_HOPPER:
        pytest.skip("the card decides")
    planned = use_blocks(monkeypatch, 1, 1, 1) if keys > queries else use_blocks(monkeypatch, 1, 2, 1)
    site.check(*operands(1, 1, queries, keys, head, HALF, value_size=8), d_lse=torch.randn(1, 1, queries))
    assert planned


@on_triton
@pytest.mark.parametrize(
    ("window", "queries", "keys"),
    [
        (causal("top_left"), 129, 300),  # no query sees the last keys
        (causal("bottom_right"), 300, 130),  # the first queries see no key
        (causal("bottom_right"), 130, 259),
        ((100, 0, "bottom_right"), 140, 400),
        ((1, 1, "top_left"), 390, 130),
    ],
)
def test_a_band_and_a_group_that_blocks_cut_through(monkeypatch, site, head, window, queries, keys):
    use_blocks(monkeypatch, 1, 3, 1)
    site.check(*operands(1, 2, queries, keys, head, HALF, key_heads=1), mask=Pattern([window]))


@on_triton
def test_blocks_of_several_heads_and_sinks(monkeypatch, site, head):
    use_blocks(monkeypatch, 3, 1, 1)
    site.check(*operands(2, 4, 9, 130, head, HALF, key_heads=2, value_size=head + 16), sinks=torch.randn(4))


@on_triton
@pytest.mark.parametrize("needs", [["query"], ["key"], ["value"], ["query", "value"]], ids=" ".join)
def test_only_some_gradients(monkeypatch, site, head, needs):
    use_blocks(monkeypatch, 1, 1, 1)
    site.check(*operands(1, 1, 130, 131, head, HALF), needs=needs)


@on_triton
@pytest.mark.parametrize(
    "tiles",
    [
        (Tile(128, 256, 8, 1, features=16), Tile(128, 64, 8, 1, features=64)),
        (Tile(64, 64, 4, 1, features=32), Tile(64, 32, 4, 1, features=16)),
    ],
    ids=["wider than a cell", "smaller than a cell"],
)
def test_other_tiles(monkeypatch, site, head, tiles):
    use_tiles(monkeypatch, *tiles)
    site.check(*operands(1, 1, 135, 270, head, HALF), causal="bottom_right")


@on_triton
def test_operands_with_any_strides(site, head):
    query, key, value = torch.randn(1, 40, 3, 2, head).to(HALF).permute(2, 0, 3, 1, 4)
    d_output = torch.randn(1, 2, head, 40).to(HALF).mT
    site.check(query, key[:, :1].expand_as(key), value, d_output=d_output)


@on_triton
@pytest.mark.parametrize("size", [40, 3000])
def test_huge_scores(site, head, size):
    """Each query has one key far above the rest. Forward and backward may sum its score in different orders."""
    query, key, value = operands(1, 1, 70, 70, head, HALF)
    site.check(query * size, (query + key / 4) * size, value, needs=["value"])


@on_triton
@pytest.mark.parametrize("size", [1, 16])
def test_after_a_forward_whose_row_max_is_low(site, head, size):
    query, key, value = operands(1, 1, 70, 90, head, HALF)
    inputs, d_output = Inputs(query + size, key + size, value), torch.randn_like(query)
    problem, device = Problem.of(inputs, Options(head**-0.5), ALL), devices.describe(query.device)
    plan = PORTABLE.selected_plan(problem, device, True)
    output, (row_max, row_sum) = plan.forward(inputs, True)
    low = row_max - 10  # as far as `hopper`'s may be
    statistics = torch.stack([low, row_sum * (row_max - low).exp()])
    found = plan.backward(Saved(inputs, output, statistics, d_output, None))
    assert_accurate(Definition(*inputs[:3], d_output), dict(zip(("query", "key", "value"), found, strict=False)))


@pytest.mark.parametrize(
    ("options", "dtype", "size", "is_taken"),
    [
        ({}, HALF, 512, True),
        ({"band": Band(right=0), "return_lse": True}, torch.bfloat16, 264, True),
        ({}, HALF, 256, False),
        ({}, HALF, 260, False),
        ({}, torch.float32, 512, False),
        ({"softcap": 9.0}, HALF, 512, False),
        ({"dropout": 0.1}, HALF, 512, False),
        ({"scale": -1.0}, HALF, 512, False),
    ],
)
def test_the_calls_that_it_takes(options, dtype, size, is_taken):
    problem = Problem.of(Inputs(*operands(1, 1, 9, 9, size, dtype)), Options(**{"scale": 0.1} | options), ALL)
    assert (Role.D_PRODUCTS in kernel_choice.roles(problem, CPU)) == is_taken


def test_blocks_hold_each_visible_cell_once_and_none_is_hidden(monkeypatch):
    draw, side = random.Random(0), 4
    monkeypatch.setattr("snugattn._backends.triton.passes.score_blocks.SCORE_CELL", side)
    for _ in range(300):
        group, queries, keys = draw.choice([1, 3]), draw.randint(1, 30), draw.randint(1, 30)
        low, high = draw.choice([-99, draw.randint(-16, 16)]), draw.choice([99, draw.randint(-16, 16)])
        visible = torch.ones(queries, keys).triu(low).tril(high)
        cells = torch.max_pool2d(visible[None], side, ceil_mode=True).repeat_interleave(group, 1).expand(3, -1, -1)
        shape = BlockShape(*(draw.randint(1, most) for most in cells.shape))
        walk = Walk(BlockShape(*cells.shape), shape, draw.random() < 0.5, group, queries, keys, low, high)
        visits = torch.zeros(cells.shape)
        for block in blocks(walk):
            place = tuple(slice(first, first + count) for first, count in zip(block[::2], block[1::2], strict=True))
            assert visits[place].shape == block[1::2], walk
            assert cells[place].any(), walk
            visits[place] += 1
        assert torch.equal(visits * cells, cells), walk


@pytest.mark.parametrize("whole", [(1, 128, 128), (4, 32, 32), (2, 512, 64), (999, 2, 2), (1, 1, 9999), (1, 999, 999)])
def test_scratch_is_a_float32_dq_and_a_bounded_block(whole):
    heads, rows, columns = whole
    inputs = [torch.empty(heads, 1, n * SCORE_CELL, 512, dtype=HALF, device="meta") for n in (rows, columns, columns)]
    problem, work = Problem.of(Inputs(*inputs), Options(0.1), ALL), Work(BlockShape(*whole), 512, 512, 512)
    for features, sm_count in itertools.product((128, 256), (28, 132)):
        shape = score_blocks.block_shape(problem, Tile(128, 64, 8, 3, features=features), sm_count)
        assert score_blocks.scratch_bytes(work, shape) <= 44 * MIB + 4 * inputs[0].numel()


@needs_gluon
@pytest.mark.parametrize("mask", [None, masks.Causal("bottom_right")], ids=["plain", "causal"])
def test_a_replayed_plan_launches_what_a_new_one_does(monkeypatch, mask):
    torch.use_deterministic_algorithms(False)  # filling the buffers would take all the time
    launches = record_launches(monkeypatch, "RTX 3060")
    monkeypatch.setattr(score_blocks, "_BLOCK_BYTES", 8 * MIB)

    def launches_of(queries, keys):
        inputs = Inputs(
            *(torch.empty(1, heads, n, 512, dtype=HALF) for heads, n in ((2, queries), (1, keys), (1, keys)))
        )
        options = Options(0.1, band=Band(end_right=0) if mask else Band())
        plan = _dispatch.route(Problem.of(inputs, options, ALL), inputs.query.device, "triton").plan
        launches.clear()
        plan.backward(Saved(inputs, inputs.query, torch.empty(2, 1, 2, queries), inputs.query, None))
        return map_leaves(tuple(launches), lambda x: (x.shape, x.stride()) if isinstance(x, torch.Tensor) else x)

    lengths = [(2100, 2200), (2101, 2250), (2500, 2700), (3000, 3100), (200, 300), (130, 350)]
    replayed = [launches_of(*pair) for pair in lengths]
    assert sum(len(family.traces) for family in _dispatch.families.values()) <= 4
    assert len(replayed[0]) > len(replayed[-1]) == 3
    for pair, found in zip(lengths, replayed, strict=True):
        forget_plans(monkeypatch)
        assert found == launches_of(*pair)


class ForgetsItsSums(Interpreted):
    """Keeps the sums of all cells in one place, which only a call with several blocks can show."""

    def bind(self, ctas, operands, block, totals, *others):
        return super().bind(ctas, operands, block, totals._replace(key=totals.key._replace(cells=1)), *others)


@needs_interpreter
@pytest.mark.parametrize("broken", [None, Role.D_PRODUCTS])
def test_the_first_use_check_has_several_blocks(broken):
    """A fused forward comes before it here, as another kernel set's may."""
    inputs = Inputs(*operands(1, 2, 9, 9, 16, HALF, key_heads=1))
    problem, kernels = Problem.of(inputs, Options(0.1, band=Band(right=0)), Needs(query=True)), {}
    for role in (Role.FORWARD, *LARGE_HEAD_BACKWARD):
        build = next(tile_choice.candidates(role, problem, CPU))
        build = build._replace(tile=Tile(128, 128, 4, 1, features=16))
        kernels[role] = (ForgetsItsSums if role is broken else Interpreted)(build, PORTABLE.recipe(build, None))
    assert self_check.first_wrong(PORTABLE.trials(problem, CPU, kernels), CPU) is broken


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [HALF, torch.bfloat16])
@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((1, 1, 5001, 4500, 512), {}),
        ((1, 4, 2500, 3001, 384), {"key_heads": 1, "causal": "bottom_right"}),
        ((3, 2, 2048, 2048, 576), {"value_size": 512, "causal": "top_left"}),
    ],
)
def test_the_blocks_that_the_card_gets(dtype, sizes, options):
    options = dict(options)
    align = options.pop("causal", None)
    with torch.device("cuda"):
        Site("cuda", "triton").check(*operands(*sizes, or_half(dtype), **options), causal=align)


@pytest.mark.gpu
def test_a_captured_backward_gives_the_same_bits():
    with torch.device("cuda"):
        inputs, d_output = leaves(*operands(1, 2, 4500, 4500, 512, HALF)), torch.randn(1, 2, 4500, 512).to(HALF)

    def gradients():
        return torch.autograd.grad(snugattn.attention(*inputs, mask=masks.Causal(), backend="triton"), inputs, d_output)

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        eager = gradients()
    with torch.cuda.graph(graph, stream=stream):
        captured = gradients()
    graph.replay()
    assert all(map(torch.equal, eager, captured))


@pytest.mark.gpu
@pytest.mark.parametrize(("batches", "length"), [(1, 16384), (4, 4096)])
def test_backward_takes_little_more_than_a_float32_dq(batches, length):
    with torch.device("cuda"):
        inputs = leaves(*operands(batches, 1, length, length, 512, HALF))
    output = snugattn.attention(*inputs, backend="triton")
    peak = peak_bytes(lambda: torch.autograd.grad(output, inputs, output), "cuda")
    assert peak <= 3 * output.nbytes + 2 * output.nbytes + 45 * MIB
