"""Lists the blocks of a large head's backward, in the order in which they run."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from ..heuristics.score_blocks import BlockShape
from ..heuristics.sizes import cdiv
from ..variant import SCORE_CELL


class Cells(NamedTuple):
    """One block, as kernels/common/score_block.py has it."""

    first_head: int
    heads: int
    first_row: int
    rows: int
    first_column: int
    columns: int


class Walk(NamedTuple):
    """All that decides a call's blocks. Query i sees key j when i + low <= j <= i + high."""

    whole: BlockShape
    shape: BlockShape
    rows_outside: bool  # the outer loop is over the rows
    group: int
    queries: int
    keys: int
    low: int
    high: int


def _visible_part(walk: Walk, top: int, left: int) -> tuple[int, int, int, int] | None:
    """The block at this corner, less the rows and columns that the band hides, or None if it hides all."""
    bottom, right, group = top + walk.shape.rows, left + walk.shape.columns, walk.group
    first_key, key_stop = left * SCORE_CELL, min(right * SCORE_CELL, walk.keys)
    first_query = max(top // group * SCORE_CELL, first_key - walk.high)
    query_stop = min(cdiv(bottom, group) * SCORE_CELL, walk.queries, key_stop - walk.low)
    if first_query >= query_stop or walk.high < walk.low:
        return None
    top, bottom = max(top, first_query // SCORE_CELL * group), min(bottom, cdiv(query_stop, SCORE_CELL) * group)
    left = max(first_key, first_query + walk.low) // SCORE_CELL
    right = cdiv(min(key_stop, query_stop + walk.high), SCORE_CELL)
    return top, bottom - top, left, right - left


def blocks(walk: Walk) -> Iterator[Cells]:
    first_heads, tops, lefts = (range(0, total, step) for total, step in zip(walk.whole, walk.shape, strict=True))
    for first_head in first_heads:
        heads = min(walk.shape.heads, walk.whole.heads - first_head)
        corners = itertools.product(tops, lefts) if walk.rows_outside else ((y, x) for x in lefts for y in tops)
        for corner in corners:
            if part := _visible_part(walk, *corner):
                yield Cells(first_head, heads, *part)
