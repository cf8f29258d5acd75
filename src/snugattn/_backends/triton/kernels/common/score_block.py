"""A block of P and dS in memory, which one kernel of a large head's backward writes and the other reads.

Scores are cut into square cells. A key head's rows of cells take the heads of its group in turn: row r has the queries
of cell r // group, in head r % group. So the rows that see some keys are one range, whatever the group. A cell is
written whole if the band shows any of it, and is otherwise neither written nor read.

The buffers are (key head, row, column, CELL, CELL), so that every stride within a tile is a constant.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...variant import SCORE_CELL
from .seqlen import Range, SeqlenInfo, Sizes, sequence_at
from .spec import Spec

CELL = tl.constexpr(SCORE_CELL)


class ScoreBlock(NamedTuple):
    """The buffers, and the cells that they hold."""

    weights: tl.tensor
    d_scores: tl.tensor
    first_head: tl.tensor  # among the key heads of all batches
    heads: tl.tensor
    first_row: tl.tensor
    rows: tl.tensor
    first_column: tl.tensor
    columns: tl.tensor


@triton.jit
def sequence_and_key_head(block: ScoreBlock, head: tl.tensor, sizes: Sizes, spec: Spec) -> tl.tuple:
    """Where one of the block's heads is in the tensors."""
    key_heads = sizes.heads // sizes.group
    return sequence_at(sizes, (block.first_head + head) // key_heads, 0, spec), (block.first_head + head) % key_heads


@triton.jit
def queries_of_row(row: tl.tensor, key_head: tl.tensor, sizes: Sizes, spec: Spec) -> tl.tuple:
    """Returns (the head, the first query) of a row of cells."""
    head = key_head
    if spec.grouped:
        head = key_head * sizes.group + row % sizes.group
        row = row // sizes.group
    return head, row * CELL


@triton.jit
def place_of(tile: tl.tensor, size: tl.constexpr) -> tl.tuple:
    """Returns (the cell in which the tile with this index starts, its first position in that cell)."""
    tile = tl.cast(tile, tl.int32)
    if size >= CELL:
        found = (tile * (size // CELL), tl.cast(0, tl.int32))
    else:
        found = (tile // (CELL // size), tile % (CELL // size) * size)
    return found


@triton.jit
def cell_offset(block: ScoreBlock, head: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    return ((head * block.rows + row - block.first_row) * block.columns + column - block.first_column) * (CELL * CELL)


@triton.jit
def _cells_met(first: tl.tensor, length: tl.tensor, low: tl.tensor, high: tl.tensor, other_length: tl.tensor) -> Range:
    """The cells of the other axis that the cell at `first` meets, where position i meets i + low to i + high."""
    start = tl.maximum(first + low, 0)
    stop = tl.minimum(tl.minimum(first + CELL, length) + high, other_length)
    return Range(start // CELL, tl.where(start < stop, tl.cdiv(stop, CELL), start // CELL))


@triton.jit
def visible_columns(sequence: SeqlenInfo, first_query: tl.tensor) -> Range:
    """The columns of which the cell of queries at `first_query` sees any key."""
    return _cells_met(first_query, sequence.queries.stop, sequence.low, sequence.high, sequence.keys.stop)


@triton.jit
def visible_rows(sequence: SeqlenInfo, column: tl.tensor, sizes: Sizes) -> Range:
    """The rows of which any query sees a key of this column."""
    cells = _cells_met(column * CELL, sequence.keys.stop, -sequence.high, -sequence.low, sequence.queries.stop)
    return Range(cells.first * sizes.group, cells.stop * sizes.group)
