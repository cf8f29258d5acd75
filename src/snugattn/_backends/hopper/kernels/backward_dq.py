"""Backward's producer warpgroup, which loads the tiles, and computes dQ = scale * dS @ key over the CTA's keys."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait

from ...triton.kernels.common.seqlen import QUERIES, Sizes, tile_slots
from ...triton.kernels.common.tile_ops import View
from . import dq_accum, tile_ops
from .backward_pre_post import LSE_DELTA_ROWS
from .backward_scheduler import (
    BackwardDescriptors,
    BackwardStorage,
    BackwardWorkTile,
    QueryCursor,
    first_cursor,
    next_cursor,
    query_start_at,
)
from .compiler_fences import depends_on, opaque, scheduling_fence
from .gluon_compat import tma_load, warpgroup_sync
from .pipeline import expect_bytes, stage_of, wait_empty
from .spec import ROWS, HopperSpec, knob, tile_start


class QueryGradient(NamedTuple):
    """Where dQ is written."""

    result: View  # with `spec.one_key_tile`
    accumulator: dq_accum.DqAccum  # without it


class ProducerParams(NamedTuple):
    """What every step of the producer's main loop reads."""

    sources: BackwardDescriptors
    target: QueryGradient
    scale: gl.tensor
    storage: BackwardStorage
    work: BackwardWorkTile
    sizes: Sizes


@gluon.jit
def _head(cursor: QueryCursor, params: ProducerParams) -> gl.tensor:
    return params.work.key_head * params.sizes.group + cursor.head_in_group


@gluon.jit
def _coords(cursor: QueryCursor, params: ProducerParams, spec: HopperSpec) -> gl.tuple:
    sequence = params.work.sequence
    start = query_start_at(cursor, params.work, spec)
    return tile_ops.tma_coords(sequence.batch, _head(cursor, params), sequence.queries, start, spec)


@gluon.jit
def _flat_tile_index(cursor: QueryCursor, params: ProducerParams, spec: HopperSpec) -> gl.tensor:
    """The index of the cursor's tile among the query tiles of all batches and heads."""
    flat_head = params.work.sequence.batch * params.sizes.heads + _head(cursor, params)
    return flat_head * tile_slots(params.sizes, QUERIES, ROWS, spec.sequences) + params.work.first_slot + cursor.tile


@gluon.jit
def _load_keys_values(params: ProducerParams, spec: HopperSpec) -> None:
    work, smem, barrier = params.work, params.storage.smem, params.storage.keys_full.index(0)
    mbarrier.expect(barrier, spec.block_k * 2 * (spec.qk.main + spec.qk.tail + spec.v.main + spec.v.tail))
    for slab in gl.static_range(spec.block_k // ROWS):
        start = tile_start(work.sequence.keys, work.first_key + slab * ROWS, ROWS)
        coords = tile_ops.tma_coords(work.sequence.batch, work.key_head, work.sequence.keys, start, spec)
        tile_ops.tma_load_tile(params.sources.key, coords, smem.key, slab, barrier)
        tile_ops.tma_load_tile(params.sources.value, coords, smem.value, slab, barrier)


@gluon.jit
def _load_queries(step: gl.tensor, cursor: QueryCursor, params: ProducerParams, spec: HopperSpec) -> None:
    """Starts to load a step's Q and dO. The stage's barrier also expects the bytes of `_load_lse_delta`."""
    pipeline, smem = params.storage.pipeline, params.storage.smem
    features: gl.constexpr = spec.qk.main + spec.qk.tail + spec.v.main + spec.v.tail
    barrier = expect_bytes(pipeline, step, ROWS * (2 * features + 4 * LSE_DELTA_ROWS))
    tile_ops.tma_load_tile(params.sources.query, _coords(cursor, params, spec), smem.query, stage_of(pipeline, step), barrier)
    tile_ops.tma_load_tile(
        params.sources.d_output, _coords(cursor, params, spec), smem.d_output, stage_of(pipeline, step), barrier
    )


@gluon.jit
def _load_lse_delta(step: gl.tensor, cursor: QueryCursor, params: ProducerParams, spec: HopperSpec) -> None:
    """Starts a stage's last load. The stage is not full without it, so holding it back protects the stage's dS."""
    storage, stage = params.storage, stage_of(params.storage.pipeline, step)
    tma_load(
        params.sources.lse_delta,
        [_flat_tile_index(cursor, params, spec), 0],
        storage.pipeline.full.index(stage),
        storage.smem.lse_delta.index(stage),
    )


@gluon.jit
def _dq_chunk(
    storage: BackwardStorage,
    step: gl.tensor,
    piece: gl.constexpr,
    column: gl.constexpr,
    width: gl.constexpr,
    spec: HopperSpec,
) -> gl.tensor:
    """dS @ key, for `width` features of one piece of the head."""
    key_slabs: gl.constexpr = spec.block_k // ROWS
    stage = opaque(stage_of(storage.pipeline, step))
    d_q = gl.full([ROWS, width], 0.0, gl.float32, tile_ops.mma_layout(width))
    for slab in gl.static_range(key_slabs):
        keys = tile_ops.columns_of(tile_ops.tile_at(storage.smem.key, depends_on(slab, stage)), piece, column, width)
        d_scores = storage.d_scores.index(stage * key_slabs + slab).permute((1, 0))
        d_q = warpgroup_mma(d_scores, keys, d_q, use_acc=slab > 0, is_async=True)
    return warpgroup_mma_wait(0, deps=[d_q])


@gluon.jit
def _dq_piece(
    step: gl.tensor,
    cursor: QueryCursor,
    piece: gl.constexpr,
    staging: gl.tuple,
    params: ProducerParams,
    spec: HopperSpec,
) -> None:
    """Computes and writes one piece of dQ, a chunk at a time, because the producer has few registers."""
    first: gl.constexpr = piece * spec.qk.main
    width: gl.constexpr = spec.qk.tail if piece else spec.qk.main
    dq_chunk: gl.constexpr = min(width, spec.dq_chunk)
    for column in gl.static_range(0, min(width, spec.qk.size - first), dq_chunk):
        if first + column > 0:
            scheduling_fence(step + first + column)  # or two chunks would want registers at once
        d_q = _dq_chunk(params.storage, step, piece, column, dq_chunk, spec)
        if spec.one_key_tile:
            row_range = (0, params.sizes.queries)
            tile_ops.store_columns(
                params.target.result, _coords(cursor, params, spec), d_q * params.scale, first + column, row_range, spec.qk
            )
        elif spec.dq_by_tma and piece == 0:
            dq_accum.add_staged(
                params.target.accumulator, _flat_tile_index(cursor, params, spec), d_q, column, staging[0].index((step * (width // ROWS) + column // ROWS) % 2)
            )
        elif knob(spec.x, "nored"):
            if step < 0:
                dq_accum.add(params.target.accumulator, _flat_tile_index(cursor, params, spec), d_q, first + column, spec)
        else:
            dq_accum.add(params.target.accumulator, _flat_tile_index(cursor, params, spec), d_q, first + column, spec)


@gluon.jit
def dq_producer(params: ProducerParams, staging: gl.tuple, spec: HopperSpec) -> None:
    steps = params.work.steps
    _load_keys_values(params, spec)
    cursor = first_cursor(params.work)
    ahead = cursor
    for step in range(gl.minimum(steps, spec.stages)):
        _load_queries(step, ahead, params, spec)
        _load_lse_delta(step, ahead, params, spec)
        ahead = next_cursor(ahead, params.sizes)
    mbarrier.wait(params.storage.keys_full.index(0), 0)
    for step in range(steps):
        wait_empty(params.storage.pipeline, step)
        if step + spec.stages < steps:
            _load_queries(step + spec.stages, ahead, params, spec)
        if not knob(spec.x, "cdq"):
            _dq_piece(step, cursor, 0, staging, params, spec)
        if spec.qk.tail > 0:
            _dq_piece(step, cursor, 1, staging, params, spec)
        warpgroup_sync()
        if step + spec.stages < steps:
            _load_lse_delta(step + spec.stages, ahead, params, spec)
        cursor = next_cursor(cursor, params.sizes)
        ahead = next_cursor(ahead, params.sizes)
    if spec.dq_by_tma:
        dq_accum.wait_staged()
