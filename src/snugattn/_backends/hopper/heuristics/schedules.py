"""Chooses how the Gluon kernels' tiles are shared among CTAs, and in what order. None of it causes a compile."""

import math

from ...._core.problem import Problem
from ...._core.symbolic import opaque
from ...._hardware.devices import Device
from ...triton.heuristics import costs
from ...triton.heuristics.sizes import cdiv, largest_divisor, query_slots
from ...triton.heuristics.splits import Splits, room_for_splits
from ...triton.variant import Build, Tile
from .tile_shapes import ROWS

_QUERIES_WORTH_A_SPLIT = 256
# The last waves of a causal forward, which run longest tile first. Fewer balance worse, and more hurt L2 reuse.
_LATE_WAVES = 3
# The waves that the heads of one swizzle may take, for the same reasons: under a causal mask, and under others.
_CAUSAL_WAVES, _SPARSE_WAVES = 2, 4
# Backward's times in microseconds (H200): of a step, for each element of a work tile's K and V; to start and end a work
# tile; and to write and read one element of the partial sums.
_STEP, _START, _PARTIAL_SUM = 6.7e-5, 3.0, 2e-6
_THROTTLED = 0.7  # the share of a saving that is left, since a card at its power limit is faster with some SMs idle
_MOST_LAST_SPLITS = 4


@opaque
def _last_wave_splits(rest: int, steps: int, tile_elements: int, split_tiles: int, room: int, sm_count: int) -> int:
    """The splits of the queries with which backward's last wave ends soonest, if it has only `rest` work tiles.

    A tile has `steps`, and so many elements of dK and dV. Whole heads are split, which come to `split_tiles`, and their
    partial sums may have `room` elements.
    """
    whole, elements = steps * tile_elements * _STEP, split_tiles * tile_elements

    def saved(splits: int) -> float:
        split = cdiv(rest * splits, sm_count) * (whole / splits + _START) + splits * elements * _PARTIAL_SUM
        return (whole + _START - split) * _THROTTLED

    choices = range(2, min(_MOST_LAST_SPLITS, room // elements) + 1) if rest else ()
    return max((splits for splits in choices if costs.repays(saved(splits), launches=1)), key=saved, default=1)


def _with_last_wave_split(splits: Splits, problem: Problem, tile: Tile, sm_count: int) -> Splits:
    key_heads, tiles = problem.batches * problem.key_heads, cdiv(problem.keys, tile.keys)
    rest, steps = key_heads * tiles % sm_count, problem.group * cdiv(problem.queries, ROWS)
    split_heads, tile_elements = cdiv(rest, tiles), tile.keys * (problem.head_size + problem.value_size)
    # The partial sums are freed before dQ is allocated, so up to its size they cost no memory.
    room = math.prod(problem.query.shape) // 2
    count = _last_wave_splits(rest, steps, tile_elements, split_heads * tiles, room, sm_count)
    return splits._replace(queries=count, whole_heads=key_heads - split_heads if count > 1 else 0)


def backward_splits(splits: Splits, problem: Problem, device: Device, build: Build) -> Splits:
    """Backward's splits and swizzle. CTAs that start together loop in step, so several heads' rows all stay in L2."""
    (_, variant, tile), sm_count = build, device.sm_count
    key_heads, tiles = problem.batches * problem.key_heads, cdiv(problem.keys, tile.keys)
    waves = _SPARSE_WAVES if variant.packed or variant.left else _CAUSAL_WAVES
    splits = splits._replace(swizzle=largest_divisor(key_heads, waves * sm_count // tiles))
    if key_heads * tiles > sm_count and not (variant.right or variant.sparse or variant.one_key_tile):
        return _with_last_wave_split(splits, problem, tile, sm_count)
    queries = min(room_for_splits(problem, device, key_heads * tiles), problem.queries // _QUERIES_WORTH_A_SPLIT)
    return splits._replace(queries=max(queries, 1))


def most_ctas(problem: Problem, work_tiles: int, sm_count: int) -> int:
    """One persistent CTA for each SM, or one for each tile if a transfer runs beside the call.

    A persistent CTA whose SM is taken starts all of its tiles late. Beside a kernel that holds an SM for 1 ms, a 1.5 ms
    call then takes 2.5 ms, where a CTA for each tile takes 1.5. Alone, the latter is up to 14% slower (H100).
    """
    return work_tiles if problem.shares_card else sm_count


def forward_schedule(problem: Problem, build: Build, ctas: int) -> tuple[int, int, int, int]:
    """The four numbers of `Schedule`, in kernels/tile_scheduler.py."""
    tiles = query_slots(problem, build.tile.queries)
    if build.variant.tabled:
        key_heads = problem.batches * problem.key_heads
        return tiles, tiles, 0, problem.group * largest_divisor(key_heads, _SPARSE_WAVES * ctas * key_heads // tiles)
    if build.variant.right or build.variant.masks:
        return tiles, tiles, max(tiles // ctas - _LATE_WAVES, 0) // 2 * 2, 1
    rest = tiles % ctas if build.variant.splits_keys else 0
    return tiles + rest * (build.tile.queries // ROWS - 1), tiles - rest, 0, 1
