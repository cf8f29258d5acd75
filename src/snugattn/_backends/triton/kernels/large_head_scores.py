"""Writes a block of P and dS for a large head's backward. A CTA owns a tile of scores and loops over the features.

S = Q @ K.T and dP = dO @ V.T stay in registers, in float32, and only what the next matmuls read goes to memory.
"""

import triton
import triton.language as tl

from .common.backward_operands import Operands
from .common.block_range import in_band
from .common.cta_tile import key_value_of, query_matrix
from .common.elementwise import LOG2_E
from .common.lse_delta import LseDelta, load_lse_delta, lse_delta_at
from .common.pdl import wait_for_inputs
from .common.score_block import (
    CELL,
    ScoreBlock,
    cell_offset,
    place_of,
    queries_of_row,
    sequence_and_key_head,
    visible_columns,
)
from .common.seqlen import SeqlenInfo, Sizes, inside
from .common.spec import Head, Spec
from .common.tile_ops import Matrix, load_slice

_SUMMING_ERROR = tl.constexpr(2.0**-20)  # the share of a score by which two orders of summing its terms may differ
# While dP is computed, P waits in float16, which takes half the registers. ptxas would unpack bfloat16 at once, and
# spill it. This factor keeps weights down to 2^-28 out of the subnormals.
_HELD_SCALE = tl.constexpr(2.0**14)


@triton.jit
def _products(
    left: Matrix, right: Matrix, first_query: tl.tensor, first_key: tl.tensor, head: Head, spec: Spec
) -> tl.tensor:
    acc = tl.full((spec.block_q, spec.block_k), 0.0, tl.float32)
    for start in tl.range(0, head.size, spec.block_d):
        by_query = load_slice(left, first_query, spec.block_q, start, spec.block_d, head)
        by_key = load_slice(right, first_key, spec.block_k, start, spec.block_d, head)
        acc = tl.dot(by_query, tl.trans(by_key), acc)
    return acc


@triton.jit
def _weights(qk: tl.tensor, records: LseDelta, has_shifts: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Forward's weights, from a folded kernel's records.

    Forward's matmul may have summed the features in another order, which moves a huge score by more than 1. So in a
    row with a shift, a score that close to the row max is the row max, and no weight is above 1.
    """
    gain = scale * LOG2_E
    if has_shifts:
        below = tl.fma(qk, scale, 0.0) - records.correction
        below = tl.where(tl.abs(below) <= tl.abs(records.correction) * _SUMMING_ERROR, 0.0, below)
        qk = below * LOG2_E
        qk = tl.where(qk > records.base, records.base, qk)
        gain = tl.cast(1.0, tl.float32)
    return tl.exp2(tl.fma(qk, gain, records.base * -1.0))


@triton.jit
def _is_edge(sequence: SeqlenInfo, first_query: tl.tensor, first_key: tl.tensor, spec: Spec) -> tl.tensor:
    last_query, last_key = first_query + spec.block_q - 1, first_key + spec.block_k - 1
    is_ragged = (last_query >= sequence.queries.stop) | (last_key >= sequence.keys.stop)
    return is_ragged | (first_key < last_query + sequence.low) | (last_key > first_query + sequence.high)


@triton.jit
def _store(cells: tl.tensor, values: tl.tensor, place: tl.tensor, keys_left: tl.tensor, spec: Spec) -> None:
    """Stores a tile, which starts at `place` in the buffer. A wide one spans several cells, if the block has them."""
    keys = tl.arange(0, spec.block_k)[None, :]
    pointers = cells + place + (tl.arange(0, spec.block_q)[:, None] * CELL + keys // CELL * (CELL * CELL) + keys % CELL)
    tl.store(pointers, values.to(cells.dtype.element_ty), mask=keys < keys_left if spec.block_k > CELL else None)


@triton.jit
def large_head_scores(
    operands: Operands,
    block: ScoreBlock,
    writes_weights: tl.tensor,
    writes_d_scores: tl.tensor,
    scale: tl.tensor,
    sizes: Sizes,
    spec: Spec,
) -> None:
    wait_for_inputs(spec)
    across, down = tl.cdiv(block.columns * CELL, spec.block_k), block.rows * (CELL // spec.block_q)
    cta = tl.program_id(0)
    row, top = place_of(cta // across % down, spec.block_q)
    column, left = place_of(cta % across, spec.block_k)
    keys_left = (block.columns - column) * CELL
    block_head, row, column = cta // (across * down), block.first_row + row, block.first_column + column
    first_key = column * CELL + left
    sequence, key_head = sequence_and_key_head(block, block_head, sizes, spec)
    head, first_query = queries_of_row(row, key_head, sizes, spec)
    seen = visible_columns(sequence, first_query)
    if tl.maximum(first_key, seen.first * CELL) < tl.minimum(first_key + spec.block_k, seen.stop * CELL):
        first_query += top
        queries, keys = first_query + tl.arange(0, spec.block_q), first_key + tl.arange(0, spec.block_k)[None, :]
        kv = key_value_of(operands.key, operands.value, sequence, key_head)
        stored = lse_delta_at(operands.lse_delta, sizes, sequence, head)
        records = load_lse_delta(stored, queries, sequence.queries, 1, True, True, spec)
        qk = _products(query_matrix(operands.query, sequence, head), kv.key, first_query, first_key, spec.qk, spec)
        weights = _weights(qk, records, tl.max(tl.abs(records.correction)) > 0.0, scale)
        if _is_edge(sequence, first_query, first_key, spec):
            visible = in_band(sequence, queries[:, None], keys, spec) & inside(sequence.queries, queries[:, None])
            weights = tl.where(visible, weights, 0.0)
        held = (weights * _HELD_SCALE).to(tl.float16)
        place = cell_offset(block, block_head, row, column) + top * CELL + left
        if writes_weights != 0:
            _store(block.weights, weights, place, keys_left, spec)
        if writes_d_scores != 0:
            d_out = query_matrix(operands.d_output, sequence, head)
            d_weights = _products(d_out, kv.value, first_query, first_key, spec.v, spec)
            d_scores = held.to(tl.float32) * tl.fma(d_weights, 1.0 / _HELD_SCALE, records.delta * (-1.0 / _HELD_SCALE))
            _store(block.d_scores, d_scores, place, keys_left, spec)
