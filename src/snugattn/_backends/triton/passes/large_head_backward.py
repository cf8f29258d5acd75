"""A large head's backward pass: five matmuls, in two launches for each block of scores.

A fused kernel would have to hold whole rows of dK and dV on the chip, or compute the scores again for each slice of
their features. Here P and dS pass through memory, in the operands' dtype.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from ...._core.problem import Gradients
from ...runtime import operands
from ...runtime.arguments import Slot, Value
from ...runtime.instructions import Buffer, Instruction, Let, Repeat, Step, float32_buffer
from ...runtime.program import Sized
from ..heuristics import score_blocks
from ..heuristics.score_blocks import BlockShape
from ..heuristics.sizes import cdiv
from ..kernels.common.score_block import ScoreBlock
from ..kernels.large_head_products import Total, Totals
from ..variant import SCORE_CELL, Role
from .backward import BACKWARD_OPERANDS, Backward, preparation
from .context import NO_VIEW, OPERANDS, Kernels, LaunchContext, view
from .score_blocks import Cells, Walk, blocks

_VARIABLES = (*(f"block_{name}" for name in Cells._fields), "score_ctas", "product_ctas")


class _Grids(NamedTuple):
    """What the two kernels' numbers of CTAs follow from."""

    score_rows: int  # the tiles of scores in a cell's height
    score_keys: int  # their width
    by_row: int  # dQ's CTAs for each row of cells
    by_column: int  # dK's and dV's for each column


def _with_ctas(cells: Cells, grids: _Grids) -> tuple[int, ...]:
    _, heads, _, rows, _, columns = cells
    scores = heads * rows * grids.score_rows * cdiv(columns * SCORE_CELL, grids.score_keys)
    return *cells, scores, heads * (rows * grids.by_row + columns * grids.by_column)


def _launches(walk: Walk, grids: _Grids) -> Iterator[tuple[int, ...]]:
    return (_with_ctas(cells, grids) for cells in blocks(walk))


class LargeHeadBackward(Backward):
    """Preprocessing, and then for each block its P and dS, and their products. It follows any plan's forward."""

    def __init__(self, context: LaunchContext, kernels: Kernels) -> None:
        super().__init__(context, kernels)
        self.work = work = score_blocks.work_of(self.problem)
        self.shape = BlockShape(*map(min, context.splits.block, work.whole))  # type: ignore[arg-type]
        self.summed_rows, self.summed_columns = score_blocks.summed_cells(work, self.shape)
        self.buffers: list[Buffer] = []
        self.totals = Totals(
            self._total("query", work.query, self.summed_rows),
            self._total("key", work.key, self.summed_columns),
            self._total("value", work.value, self.summed_columns),
        )
        self.writes = int(work.value > 0), int(work.query + work.key > 0)
        self.cells = [self._cells(*pair) for pair in zip(("weights", "d_scores"), self.writes, strict=True)]

    def _total(self, name: str, features: int, cells: int) -> Total:
        if not features:
            return Total(NO_VIEW, 0, 0, 0)
        like = getattr(self.problem, name)
        strides = operands.writable_strides(like, like.shape, self.context.alignment)
        self.buffers.append(Buffer(f"d_{name}", like.shape, strides, like.dtype))
        if cells:
            self.buffers.append(float32_buffer(f"d_{name}_sums", self.shape.heads * cells * SCORE_CELL * features))
        ctas = cdiv(features, self.kernels[Role.D_PRODUCTS].build.tile.features)
        return Total(view(f"d_{name}", strides), Slot(f"d_{name}_sums") if cells else 0, cells, ctas)

    def _cells(self, name: str, is_written: int) -> Slot | int:
        if not is_written:
            return 0
        heads, rows, columns = self.shape
        self.buffers.append(Buffer(name, (heads * rows * columns * SCORE_CELL**2,), (1,), self.problem.dtype))
        return Slot(name)

    def _zeroing(self) -> list[Instruction]:
        """Zeroes a gradient if any of its rows is outside the band, and so may be in no block."""
        p, (low, high) = self.problem, self.problem.limits
        blind = high < max(low, 0) or p.queries + low > p.keys
        unseen = min(high, 0) < low or p.queries + high < p.keys
        wanted = zip(OPERANDS, p.needs, (blind, unseen, unseen), strict=False)
        return [Let(f"d_{name}", Tensor.zero_, (Slot(f"d_{name}"),)) for name, *both in wanted if all(both)]

    def _steps(self, *numbers: Any) -> tuple[Step, Step]:
        *cells, score_ctas, product_ctas = numbers
        first = BACKWARD_OPERANDS, ScoreBlock(*self.cells, *cells)
        last = self.context.scoring.scale, self.context.sizes
        return (
            Step(self.kernels[Role.D_SCORES], score_ctas, (*first, *self.writes, *last)),
            Step(self.kernels[Role.D_PRODUCTS], product_ctas, (*first, self.totals, *last)),
        )

    def _blocks(self) -> tuple[Instruction, ...]:
        p, whole, totals = self.problem, self.work.whole, self.totals
        scores, products = (self.kernels[role].build.tile for role in (Role.D_SCORES, Role.D_PRODUCTS))
        tiles = SCORE_CELL // products.queries
        by_row, by_column = tiles * totals.query.ctas, tiles * (totals.key.ctas + totals.value.ctas)
        grids = _Grids(SCORE_CELL // scores.queries, scores.keys, by_row, by_column)
        if self.shape == whole:  # without a loop, the C++ module can run it
            return self._steps(*_with_ctas(Cells(0, whole.heads, 0, whole.rows, 0, whole.columns), grids))
        walk = Walk(whole, self.shape, self.summed_rows < whole.rows, p.group, p.queries, p.keys, *p.limits)
        return (Repeat(", ".join(_VARIABLES), _launches, (walk, grids), self._steps(*map(Value, _VARIABLES))),)

    def program(self) -> Sized:
        needs, preprocess = self.problem.needs, self._preprocess()
        preprocess = preprocess._replace(makes=(*preprocess.makes, *self.buffers))
        instructions = [*preparation(self.context), preprocess, *self._zeroing(), *self._blocks()]
        if needs.sinks:
            instructions += self._sink_gradient()
        made = zip(needs._fields, needs, strict=True)
        gradients = Gradients._make(Slot(f"d_{name}") if is_made else None for name, is_made in made)  # type: ignore[misc]
        return self.context.program(self.parameters, instructions, gradients)
