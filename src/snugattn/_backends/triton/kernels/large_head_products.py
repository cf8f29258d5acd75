"""Adds a block's share to dV = P.T @ dO, dK = scale * dS.T @ Q and dQ = scale * dS @ K, for a large head.

A CTA owns some rows and features of one gradient. The three share a launch, since one alone would not fill the card.
Between blocks a tile's sum is kept in float32, and the last block that adds to it writes the gradient. Blocks come in
ascending order along both axes, and no tile has two writers in a launch, so the results are deterministic.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .common.backward_operands import Operands
from .common.cta_tile import query_matrix
from .common.pdl import wait_for_inputs
from .common.score_block import (
    CELL,
    ScoreBlock,
    cell_offset,
    place_of,
    queries_of_row,
    sequence_and_key_head,
    visible_columns,
    visible_rows,
)
from .common.seqlen import Range, Sizes, up_to
from .common.spec import Head, Spec
from .common.tile_ops import Matrix, View, add_to_slice, head_matrix, load_slice, store_slice


class Total(NamedTuple):
    """A gradient, and its float32 sums as (the block's head, cell, CELL, feature). Cell c is kept at c % `cells`."""

    result: View
    sums: tl.tensor
    cells: tl.tensor
    ctas: tl.tensor  # for each tile of rows: enough to cover the features, or 0 if the gradient is not needed


class Totals(NamedTuple):
    query: Total
    key: Total
    value: Total


class Share(NamedTuple):
    """The tile that a CTA owns, and the cells that it sums over."""

    head: tl.tensor  # of the block's
    cell: tl.tensor  # the row or column of cells that holds the tile
    within: tl.tensor  # the tile's first row in that cell
    first_feature: tl.tensor
    summed: Range  # the cells of all blocks
    here: Range  # those of this block. If there are none, its stop may be below its first


@triton.jit
def _overlap(cells: Range, first: tl.tensor, count: tl.tensor) -> Range:
    return Range(tl.maximum(cells.first, first), tl.minimum(cells.stop, first + count))


@triton.jit
def _steps_over(cells: Range, spec: Spec) -> Range:
    """The main loop's steps. If a path led round that loop, from Triton 3.8 on each wgmma would wait for the last."""
    steps = Range(cells.first * (CELL // spec.block_k), cells.stop * (CELL // spec.block_k))
    tl.assume(steps.first < steps.stop)
    return steps


@triton.jit
def _sums_of(total: Total, share: Share, head: Head, spec: Spec) -> Matrix:
    row = (tl.cast(share.head, tl.int64) * total.cells + share.cell % total.cells) * CELL + share.within
    return Matrix(total.sums + row * head.size, tl.cast(head.size, tl.int64), up_to(tl.cast(spec.block_q, tl.int32)))


@triton.jit
def _adds_in_memory(share: Share, spec: Spec) -> tl.tensor:
    """Whether the block's share goes to the sums by atomic adds, which spares the CTA the wait for a load."""
    return (share.here.first > share.summed.first) & (share.here.stop < share.summed.stop) & spec.vector_atomics


@triton.jit
def _sum_so_far(total: Total, share: Share, head: Head, spec: Spec) -> tl.tensor:
    acc = tl.full((spec.block_q, spec.block_d), 0.0, tl.float32)
    if (share.here.first > share.summed.first) & ~_adds_in_memory(share, spec):
        acc = load_slice(_sums_of(total, share, head, spec), 0, spec.block_q, share.first_feature, spec.block_d, head)
    return acc


@triton.jit
def _put_away(
    acc: tl.tensor,
    factor: tl.tensor,
    result: Matrix,
    start: tl.tensor,
    total: Total,
    share: Share,
    head: Head,
    spec: Spec,
) -> None:
    if _adds_in_memory(share, spec):
        add_to_slice(_sums_of(total, share, head, spec), 0, share.first_feature, acc, head)
    elif share.here.stop < share.summed.stop:
        store_slice(_sums_of(total, share, head, spec), 0, share.first_feature, acc, head)
    else:
        store_slice(result, start + share.within, share.first_feature, acc * factor, head)


@triton.jit
def _sum_over_keys(
    cta: tl.tensor, key: View, block: ScoreBlock, total: Total, scale: tl.tensor, sizes: Sizes, spec: Spec
) -> None:
    # Under a causal mask the last rows are the longest, so they start first.
    row, top = place_of(block.rows * (CELL // spec.block_q) - 1 - cta // total.ctas // block.heads, spec.block_q)
    block_head, row = cta // total.ctas % block.heads, block.first_row + row
    sequence, key_head = sequence_and_key_head(block, block_head, sizes, spec)
    head, first_query = queries_of_row(row, key_head, sizes, spec)
    seen = visible_columns(sequence, first_query)
    here = _overlap(seen, block.first_column, block.columns)
    share = Share(block_head, row, top, cta % total.ctas * spec.block_d, seen, here)
    if here.first < here.stop:
        keys = head_matrix(key, sequence.batch, key_head, sequence.keys)
        offsets = (share.within + tl.arange(0, spec.block_q)[:, None]) * CELL + tl.arange(0, spec.block_k)[None, :]
        acc = _sum_so_far(total, share, spec.qk, spec)
        steps = _steps_over(here, spec)
        for step in tl.range(steps.first, steps.stop):
            column, within = place_of(step, spec.block_k)
            d_scores = tl.load(block.d_scores + (cell_offset(block, block_head, row, column) + within) + offsets)
            k = load_slice(keys, column * CELL + within, spec.block_k, share.first_feature, spec.block_d, spec.qk)
            acc = tl.dot(d_scores, k, acc)
        _put_away(acc, scale, query_matrix(total.result, sequence, head), first_query, total, share, spec.qk, spec)


@triton.jit
def _sum_over_queries(
    tile: tl.tensor,
    piece: tl.tensor,
    cells: tl.tensor,
    operand: View,
    block: ScoreBlock,
    total: Total,
    factor: tl.tensor,
    sizes: Sizes,
    width: Head,
    spec: Spec,
) -> None:
    column, left = place_of(tile // block.heads, spec.block_q)
    block_head, column = tile % block.heads, block.first_column + column
    sequence, key_head = sequence_and_key_head(block, block_head, sizes, spec)
    seen = visible_rows(sequence, column, sizes)
    here = _overlap(seen, block.first_row, block.rows)
    share = Share(block_head, column, left, piece * spec.block_d, seen, here)
    if here.first < here.stop:
        # These read the scores transposed. Before Hopper, `tl.trans` would keep their load out of the pipeline.
        offsets = (share.within + tl.arange(0, spec.block_q)[:, None]) + tl.arange(0, spec.block_k)[None, :] * CELL
        acc = _sum_so_far(total, share, width, spec)
        steps = _steps_over(here, spec)
        for step in tl.range(steps.first, steps.stop):
            row, within = place_of(step, spec.block_k)
            head, first_query = queries_of_row(row, key_head, sizes, spec)
            scores = tl.load(cells + (cell_offset(block, block_head, row, column) + within * CELL) + offsets)
            source = query_matrix(operand, sequence, head)
            rows = load_slice(source, first_query + within, spec.block_k, share.first_feature, spec.block_d, width)
            acc = tl.dot(scores, rows, acc)
        result = head_matrix(total.result, sequence.batch, key_head, sequence.keys)
        _put_away(acc, factor, result, column * CELL, total, share, width, spec)


@triton.jit
def large_head_products(
    operands: Operands, block: ScoreBlock, totals: Totals, scale: tl.tensor, sizes: Sizes, spec: Spec
) -> None:
    """A tile has `spec.block_q` rows, whether of queries or of keys, and a step sums `spec.block_k` of the others."""
    wait_for_inputs(spec)
    pieces = totals.key.ctas + totals.value.ctas
    dkdv_ctas = block.heads * block.columns * (CELL // spec.block_q) * pieces
    cta = tl.program_id(0)
    if block.columns > block.rows:  # then dQ's CTAs run longer, so they start first
        cta = (cta + dkdv_ctas) % tl.num_programs(0)
    if cta >= dkdv_ctas:
        _sum_over_keys(cta - dkdv_ctas, operands.key, block, totals.query, scale, sizes, spec)
    else:
        tile, piece = cta // pieces, cta % pieces
        if piece < totals.key.ctas:
            _sum_over_queries(
                tile, piece, block.d_scores, operands.query, block, totals.key, scale, sizes, spec.qk, spec
            )
        else:
            piece -= totals.key.ctas
            _sum_over_queries(
                tile, piece, block.weights, operands.d_output, block, totals.value, 1.0, sizes, spec.v, spec
            )
