"""Backward's preprocess and postprocess kernels, in plain Triton. A CTA owns 64 queries of one head.

Here `lse_delta` is (tile, 4, 64) float32: each query's base (negated), delta and shift, as the portable kernels define
them, and the magnitude of the tile's largest shift. A query that a ragged tile repeats gets a base of infinity, and so
weights of 0.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...triton.kernels.common.lse_delta import compute_lse_delta
from ...triton.kernels.common.pdl import launch_dependents, wait_for_earlier_kernels
from ...triton.kernels.common.seqlen import (
    QUERIES,
    Range,
    SeqlenInfo,
    Sizes,
    flat_head_index,
    inside,
    tile_at_slot,
    tile_slots,
)
from ...triton.kernels.common.softmax import statistics_at
from ...triton.kernels.common.tile_ops import View, head_matrix, load_tile, store_tile
from .dq_accum import clear_tile, load_accumulated
from .spec import ROWS, HopperSpec, query_tile_start

LSE_DELTA_ROWS = tl.constexpr(4)
MINUS_BASE, DELTA, SHIFT, LARGEST_SHIFT = map(tl.constexpr, range(LSE_DELTA_ROWS.value))


class _OwnTile(NamedTuple):
    sequence: SeqlenInfo
    head: tl.tensor
    start: tl.tensor  # the tile's first row
    queries: Range  # its rows, and any beyond, that no earlier tile has


@triton.jit
def _own_tile(sizes: Sizes, spec: HopperSpec) -> _OwnTile:
    slots = tile_slots(sizes, QUERIES, ROWS, spec.sequences)
    flat_head = tl.program_id(0) // slots
    sequence, first = tile_at_slot(
        sizes, flat_head // sizes.heads, QUERIES, tl.program_id(0) % slots, ROWS, spec.sequences
    )
    queries = Range(first, tl.maximum(sequence.queries.stop, first))
    return _OwnTile(sequence, flat_head % sizes.heads, query_tile_start(sequence.queries, first, spec), queries)


@triton.jit
def hopper_backward_preprocess(
    output: View,
    d_output: View,
    statistics: tl.tensor,
    d_lse: tl.tensor,
    lse_delta: tl.tensor,
    deltas: tl.tensor,
    accumulator: tl.tensor,
    claimed: tl.tensor,
    sizes: Sizes,
    spec: HopperSpec,
) -> None:
    """Writes a tile's `lse_delta`, and clears its dQ accumulator. The sinks' gradient needs the deltas by row, too."""
    wait_for_earlier_kernels()
    launch_dependents()
    sequence, head, start, rows = _own_tile(sizes, spec)
    out = load_tile(head_matrix(output, sequence.batch, head, rows), start, ROWS, spec.v, True)
    d_out = load_tile(head_matrix(d_output, sequence.batch, head, rows), start, ROWS, spec.v, True)
    queries = start + tl.arange(0, ROWS)
    head_offset = flat_head_index(sizes, sequence, head) * sizes.queries
    saved = statistics_at(statistics, sizes, sequence, head)
    exists = inside(rows, queries)
    base, delta, shift = compute_lse_delta(
        out, d_out, saved, d_lse, head_offset, queries, exists, True, spec.lse_gradient
    )
    lse_delta += tl.program_id(0).to(tl.int64) * (LSE_DELTA_ROWS * ROWS) + tl.arange(0, ROWS)
    tl.store(lse_delta + MINUS_BASE * ROWS, tl.where(exists, -base, -float("inf")))
    tl.store(lse_delta + DELTA * ROWS, delta)
    tl.store(lse_delta + SHIFT * ROWS, shift)
    tl.store(lse_delta + LARGEST_SHIFT * ROWS, tl.max(tl.abs(shift), 0))
    tl.store(claimed, 0, mask=tl.program_id(0) == 0)
    if spec.sinks:
        tl.store(deltas + head_offset + queries, delta, mask=exists)
    if not spec.one_key_tile:
        clear_tile(accumulator, tl.program_id(0), spec)


@triton.jit
def hopper_backward_postprocess(
    accumulator: tl.tensor, d_query: View, scale: tl.tensor, sizes: Sizes, spec: HopperSpec
) -> None:
    """Scales a tile of the dQ accumulator, and stores it as dQ."""
    wait_for_earlier_kernels()
    sequence, head, start, rows = _own_tile(sizes, spec)
    tile = (load_accumulated(accumulator, tl.program_id(0), 0, spec.qk.main, spec) * scale,)
    if spec.qk.tail > 0:
        tile = (tile[0], load_accumulated(accumulator, tl.program_id(0), spec.qk.main, spec.qk.tail, spec) * scale)
    store_tile(head_matrix(d_query, sequence.batch, head, rows), start, tile, spec.qk)
