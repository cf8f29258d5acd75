"""Chooses how the Gluon kernels' tiles are shared among CTAs, and in what order. None of it causes a compile."""

from ...._core.problem import Problem
from ...._hardware.devices import Device
from ...triton.heuristics.sizes import cdiv, largest_divisor, slots
from ...triton.heuristics.splits import Splits, room_for_splits
from ...triton.variant import Build, Tile
from .tile_shapes import ROWS, K, has_table

_QUERIES_WORTH_A_SPLIT = 256
# The last waves of a causal forward, which run longest tile first. Fewer balance worse, and more hurt L2 reuse.
_LATE_WAVES = 3


def backward_splits(splits: Splits, problem: Problem, device: Device, tile: Tile) -> Splits:
    """Backward's splits and swizzle. CTAs that start together loop in step, so several heads' rows all stay in L2."""
    key_heads, tiles = problem.batches * problem.key_heads, cdiv(problem.keys, tile.keys)
    waves = K("waves", 5) if problem.packed else 2
    queries = min(room_for_splits(problem, device, key_heads * tiles), problem.queries // _QUERIES_WORTH_A_SPLIT)
    return splits._replace(queries=max(queries, 1), swizzle=largest_divisor(key_heads, waves * device.sm_count // tiles))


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
        return tiles, tiles, 0, problem.group * largest_divisor(key_heads, K("waves", 5) * ctas * key_heads // tiles)
    if build.variant.right or build.variant.masks:
        return tiles, tiles, max(tiles // ctas - _LATE_WAVES, 0) // 2 * 2, 1
    rest = tiles % ctas if build.variant.splits_keys else 0
    return tiles + rest * (build.tile.queries // ROWS - 1), tiles - rest, 0, 1
