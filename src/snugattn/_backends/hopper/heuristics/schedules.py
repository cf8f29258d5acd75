"""Chooses how the Gluon kernels' tiles are shared among CTAs, and in what order. None of it causes a compile."""

import math

from ...._core.problem import Problem
from ...._core.symbolic import opaque
from ...._hardware.devices import Device
from ...triton.heuristics import costs
from ...triton.heuristics.sizes import cdiv, largest_divisor, slots
from ...triton.heuristics.splits import Splits, room_for_splits
from ...triton.variant import Build
from .tile_shapes import ROWS, K, has_table

_QUERIES_WORTH_A_SPLIT = 256
# The last waves of a causal forward, which run longest tile first. Fewer balance worse, and more hurt L2 reuse.
_LATE_WAVES = 3
# The waves that the heads of one swizzle may take, for the same reasons: under a causal mask, and by a table.
_CAUSAL_WAVES, _TABLE_WAVES = 2, 4
# Backward's times in microseconds (H200): for a step of 128 keys with this many features of K and V; to start and end a
# work tile; and to write and read one element of the partial sums.
_STEP, _STEP_FEATURES, _START, _PARTIAL_SUM = 2.2, 256, 3.0, 2e-6
_THROTTLED = 0.7  # the share of a saving that is left, since a card at its power limit is faster with some SMs idle
_MOST_LAST_SPLITS = 4


@opaque
def _split_last_wave(key_heads: int, tiles: int, steps: int, features: int, room: int, sm_count: int) -> int:
    """The splits of the last heads' queries with which backward's thin last wave ends soonest, or 1.

    A head has `tiles` of keys, each of `steps`. The partial sums may have `room` elements.
    """
    rest, whole = key_heads * tiles % sm_count, steps * _STEP * features / _STEP_FEATURES
    elements = cdiv(rest, tiles) * tiles * 2 * ROWS * features

    def saved(splits: int) -> float:
        split = cdiv(rest * splits, sm_count) * (whole / splits + _START) + splits * elements * _PARTIAL_SUM
        return (whole + _START - split) * _THROTTLED

    best = max(range(2, min(_MOST_LAST_SPLITS, room // max(elements, 1)) + 1), key=saved, default=1)
    return best if rest and best > 1 and costs.repays(saved(best), launches=1) else 1


def backward_splits(splits: Splits, problem: Problem, device: Device, build: Build) -> Splits:
    """Backward's splits and swizzle. CTAs that start together loop in step, so several heads' rows all stay in L2."""
    (_, variant, tile), sm_count = build, device.sm_count
    key_heads, tiles = problem.batches * problem.key_heads, cdiv(problem.keys, tile.keys)
    waves = _TABLE_WAVES if problem.packed else _CAUSAL_WAVES
    splits = splits._replace(swizzle=largest_divisor(key_heads, waves * sm_count // tiles))
    if key_heads * tiles > sm_count and not (variant.right or variant.sparse or variant.one_key_tile):
        steps, features = problem.group * cdiv(problem.queries, ROWS), (problem.head_size + problem.value_size) * tile.keys // (2 * ROWS)
        # The partial sums are freed before dQ is allocated, so up to its size they cost no memory.
        room = math.prod(problem.query.shape) // 2 * K("room", 1)
        count = K("tail") or _split_last_wave(key_heads, tiles, steps, features, room, sm_count)
        return splits._replace(queries=count, whole_heads=key_heads - cdiv(key_heads * tiles % sm_count, tiles) if count > 1 else 0)
    queries = min(room_for_splits(problem, device, key_heads * tiles), problem.queries // _QUERIES_WORTH_A_SPLIT)
    return splits._replace(queries=max(queries, 1))


def _work_tiles(problem: Problem, build: Build) -> int:
    return problem.batches * problem.heads * slots(problem, problem.queries, build.tile.queries)


def most_forward_ctas(problem: Problem, build: Build, sm_count: int) -> int:
    """One persistent CTA for each SM, or one for each tile if a transfer runs beside the call.

    A persistent CTA whose SM is taken starts all of its tiles late. Beside a kernel that holds an SM for 1 ms, a 1.5 ms
    call then takes 2.5 ms, where a CTA for each tile takes 1.5. Alone, the latter is up to 14% slower (H100).
    """
    return _work_tiles(problem, build) if problem.shares_card else sm_count


def forward_schedule(problem: Problem, build: Build, ctas: int) -> tuple[int, int, int, int]:
    """The four numbers of `Schedule`, in kernels/tile_scheduler.py."""
    tiles = _work_tiles(problem, build)
    if has_table(build.role, build.variant):
        key_heads = problem.batches * problem.key_heads
        return tiles, tiles, 0, problem.group * largest_divisor(key_heads, _TABLE_WAVES * ctas * key_heads // tiles)
    if build.variant.right or build.variant.masks:
        return tiles, tiles, max(tiles // ctas - _LATE_WAVES, 0) // 2 * 2, 1
    rest = tiles % ctas if build.variant.splits_keys else 0
    return tiles + rest * (build.tile.queries // ROWS - 1), tiles - rest, 0, 1
