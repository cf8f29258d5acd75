"""Chooses the shape of the blocks in which a large head's backward takes the scores, in cells.

The products of a block are few and long, so its shape decides whether they fill the card. Each shape that fits the
memory allowed gets an estimate of its time, and the quickest wins. None of it causes a compile.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from ...._core.problem import Problem
from ...._core.symbolic import opaque
from ..variant import SCORE_CELL, Tile
from .sizes import cdiv

# Scratch may take the first of these, and as much more as a float32 dQ would. Of that it takes at most the second,
# unless one head's sums need more.
_BLOCK_BYTES = 44 << 20
_SUMS_BYTES = 32 << 20
_SIDES = (*range(4, 33), 40, 48, 64, 96, 128, 256, 512)
# Costs, in the time of one cell's matmul with a tile's features.
_CTA_COST = 3  # to fill the pipeline, and to load and store the sums
_BLOCK_COST = 4  # of the gaps between launches


class BlockShape(NamedTuple):
    """A block's key heads, rows and columns; see kernels/common/score_block.py."""

    heads: int
    rows: int
    columns: int


class Work(NamedTuple):
    """All of a problem's cells, and the features of each gradient, which are 0 if it is not needed."""

    whole: BlockShape
    query: int
    key: int
    value: int


def work_of(problem: Problem) -> Work:
    rows, columns = problem.group * cdiv(problem.queries, SCORE_CELL), cdiv(problem.keys, SCORE_CELL)
    sizes = problem.head_size, problem.head_size, problem.value_size
    features = (size * needed for size, needed in zip(sizes, problem.needs, strict=False))
    return Work(BlockShape(problem.batches * problem.key_heads, rows, columns), *features)


@opaque
def summed_cells(work: Work, shape: BlockShape) -> tuple[int, int]:
    """The rows of dQ, and the columns of dK and dV, whose float32 sums a head keeps at once.

    The axis of the outer loop needs one block's, and the other all of them. An axis that one block spans needs no sums
    across it.
    """
    whole = work.whole
    splits_rows, splits_columns = shape.rows < whole.rows, shape.columns < whole.columns
    orders = (
        (whole.rows * splits_columns, shape.columns * splits_rows),
        (shape.rows * splits_columns, whole.columns * splits_rows),
    )
    return min(orders, key=lambda cells: _sums_bytes(work, *cells))


def _sums_bytes(work: Work, rows: int, columns: int) -> int:
    return 4 * SCORE_CELL * (rows * work.query + columns * (work.key + work.value))


def scratch_bytes(work: Work, shape: BlockShape) -> int:
    buffers = bool(work.value) + bool(work.query or work.key)
    scores = 2 * buffers * shape.rows * shape.columns * SCORE_CELL**2
    return shape.heads * (scores + _sums_bytes(work, *summed_cells(work, shape)))


def _allowed_bytes(work: Work) -> int:
    heads, rows, columns = work.whole
    one_head = min(_sums_bytes(work, rows, 0), _sums_bytes(work, 0, columns))
    return _BLOCK_BYTES + min(_sums_bytes(work, heads * rows, 0), max(_SUMS_BYTES, one_head))


def _even(total: int, most: int) -> int:
    """The size of the fewest equal parts that are no larger than `most`."""
    return cdiv(total, cdiv(total, most))


def _shapes(work: Work) -> Iterator[BlockShape]:
    whole, allowed = work.whole, _allowed_bytes(work)
    heights, widths = (sorted({_even(total, side) for side in _SIDES}) for total in whole[1:])
    for rows in heights:
        for columns in widths:
            most = min(allowed // scratch_bytes(work, BlockShape(1, rows, columns)), whole.heads)
            for heads in {_even(whole.heads, cdiv(most * quarters, 4)) for quarters in (2, 3, 4) if most}:
                yield BlockShape(heads, rows, columns)


def _time_of_two_kinds(first: tuple[int, int], second: tuple[int, int], sm_count: int) -> int:
    """When the last of two kinds of CTA ends, each given as (time, count), if the longer kind starts first."""
    (long, longs), (short, shorts) = sorted((first, second), reverse=True)
    waves = cdiv(longs, sm_count)
    shorts -= (waves * sm_count - longs) * (long // short)  # these run beside the last wave
    return waves * long + cdiv(max(shorts, 0), sm_count) * short


def _time(work: Work, shape: BlockShape, features: int, sm_count: int) -> float:
    heads, rows, columns = shape
    by_query, by_key = cdiv(work.query, features), cdiv(work.key, features) + cdiv(work.value, features)
    products = _time_of_two_kinds(
        (columns + _CTA_COST, heads * rows * by_query), (rows + _CTA_COST, heads * columns * by_key), sm_count
    )
    scores = cdiv(heads * rows * columns, sm_count) * 2 * max(work[1:]) / features
    blocks = cdiv(work.whole.heads, heads) * cdiv(work.whole.rows, rows) * cdiv(work.whole.columns, columns)
    return blocks * (products + scores + _BLOCK_COST)


@functools.lru_cache(1024)
def _quickest(work: Work, features: int, sm_count: int) -> BlockShape:
    return min(_shapes(work), key=lambda shape: _time(work, shape, features, sm_count))


@opaque
def _sides(work: Work, features: int, sm_count: int) -> tuple[int, ...]:
    fits = scratch_bytes(work, work.whole) <= _allowed_bytes(work)
    return work.whole if fits else _quickest(work, features, sm_count)


def block_shape(problem: Problem, products: Tile, sm_count: int) -> BlockShape:
    return BlockShape(*_sides(work_of(problem), products.features, sm_count))
