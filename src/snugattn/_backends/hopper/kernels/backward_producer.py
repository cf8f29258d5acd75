"""Backward's producer warpgroup. It claims the work tiles and loads them, and at most head sizes it computes dQ."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait

from . import dq_accum, tile_ops
from .backward_dq import start_dq, write_dq
from .backward_params import BackwardDescriptors, BackwardParams
from .backward_pre_post import LSE_DELTA_ROWS
from .backward_scheduler import (
    BackwardWorkTile,
    QueryCursor,
    claim_index,
    first_cursor,
    flat_tile_at,
    head_at,
    next_cursor,
    query_start_at,
    work_tile_of,
)
from .compiler_fences import scheduling_fence
from .gluon_compat import tma_load, warpgroup_sync
from .pipeline import (
    NEVER,
    consumer_wait,
    expect_bytes,
    producer_send,
    producer_tail,
    producer_wait,
    stage_of,
    state_at,
    wait_empty,
)
from .spec import ROWS, HopperSpec, tile_start


@gluon.jit
def _load_keys_values(
    sources: BackwardDescriptors, wave: gl.tensor, work: BackwardWorkTile, params: BackwardParams, spec: HopperSpec
) -> None:
    storage = params.storage
    features: gl.constexpr = spec.qk.main + spec.qk.tail + spec.v.main + spec.v.tail
    barrier = producer_send(storage.keys, wave, spec.block_k * 2 * features, storage.mailbox, work.place)
    for slab in gl.static_range(spec.block_k // ROWS):
        start = tile_start(work.sequence.keys, work.first_key + slab * ROWS, ROWS)
        coords = tile_ops.tma_coords(work.place.batch, work.place.key_head, work.sequence.keys, start, spec)
        tile_ops.tma_load_tile(sources.key, coords, storage.smem.key, slab, barrier)
        tile_ops.tma_load_tile(sources.value, coords, storage.smem.value, slab, barrier)


@gluon.jit
def _load_queries(
    sources: BackwardDescriptors,
    step: gl.tensor,
    cursor: QueryCursor,
    work: BackwardWorkTile,
    params: BackwardParams,
    spec: HopperSpec,
) -> None:
    """Starts to load a step's Q and dO. The stage's barrier also expects the bytes of `_load_lse_delta`."""
    pipeline, smem = params.storage.queries, params.storage.smem
    features: gl.constexpr = spec.qk.main + spec.qk.tail + spec.v.main + spec.v.tail
    barrier = expect_bytes(pipeline, step, ROWS * (2 * features + 4 * LSE_DELTA_ROWS))
    head = head_at(cursor, work, params.sizes)
    coords = tile_ops.tma_coords(
        work.place.batch, head, work.sequence.queries, query_start_at(cursor, work, spec), spec
    )
    tile_ops.tma_load_tile(sources.query, coords, smem.query, stage_of(pipeline, step), barrier)
    tile_ops.tma_load_tile(sources.d_output, coords, smem.d_output, stage_of(pipeline, step), barrier)


@gluon.jit
def _load_lse_delta(
    sources: BackwardDescriptors,
    step: gl.tensor,
    cursor: QueryCursor,
    work: BackwardWorkTile,
    params: BackwardParams,
    spec: HopperSpec,
) -> None:
    """Starts a stage's last load. The stage is not full without it, so holding it back protects the stage's dS."""
    storage, stage = params.storage, stage_of(params.storage.queries, step)
    coords = [flat_tile_at(cursor, work, params.sizes, spec), 0]
    tma_load(sources.lse_delta, coords, storage.queries.full.index(stage), storage.smem.lse_delta.index(stage))


@gluon.jit
def _compute_dq(
    step: gl.tensor, cursor: QueryCursor, work: BackwardWorkTile, params: BackwardParams, spec: HopperSpec
) -> None:
    """Computes and writes a step's dQ, a chunk at a time, because the producer has few registers."""
    for column in gl.static_range(0, spec.qk.size, spec.dq_chunk):
        if column > 0:
            scheduling_fence(step + column)  # or two chunks would want registers at once
        stage = stage_of(params.storage.queries, step)
        pending = start_dq(
            params.storage, stage, column, _width(column, spec.qk.main, spec.qk.tail, spec.dq_chunk), spec
        )
        write_dq(warpgroup_mma_wait(0, deps=[pending]), column, step, cursor, work, params, spec)


@gluon.constexpr_function
def _width(column: int, main: int, tail: int, chunk: int) -> int:
    return min(main if column < main else tail, chunk)


@gluon.jit
def _load_and_compute_dq(
    sources: BackwardDescriptors,
    wave: gl.tensor,
    first_step: gl.tensor,
    work: BackwardWorkTile,
    params: BackwardParams,
    spec: HopperSpec,
) -> gl.tensor:
    """Takes a work tile, and returns the index of the next. The queries' stages are all empty before and after."""
    stop = first_step + work.place.steps
    _load_keys_values(sources, wave, work, params, spec)
    cursor = first_cursor(work)
    ahead = cursor
    for step in range(first_step, gl.minimum(stop, first_step + spec.stages)):
        _load_queries(sources, step, ahead, work, params, spec)
        _load_lse_delta(sources, step, ahead, work, params, spec)
        ahead = next_cursor(ahead, work, params.sizes, spec)
    consumer_wait(params.storage.keys, state_at(params.storage.keys, wave))
    following = gl.to_tensor(-1)
    for step in range(first_step, stop):
        if step == stop - 1:  # while the consumers are still busy
            following = claim_index(params.schedule)
        wait_empty(params.storage.queries, step)
        if step + spec.stages < stop:
            _load_queries(sources, step + spec.stages, ahead, work, params, spec)
        _compute_dq(step, cursor, work, params, spec)
        warpgroup_sync()
        if step + spec.stages < stop:
            _load_lse_delta(sources, step + spec.stages, ahead, work, params, spec)
        cursor = next_cursor(cursor, work, params.sizes, spec)
        ahead = next_cursor(ahead, work, params.sizes, spec)
    if following < 0:
        following = claim_index(params.schedule)
    return following


@gluon.jit
def _load_only(
    sources: BackwardDescriptors,
    wave: gl.tensor,
    first_step: gl.tensor,
    work: BackwardWorkTile,
    params: BackwardParams,
    spec: HopperSpec,
) -> gl.tensor:
    """Loads a work tile, and returns the index of the next. Its first queries need not wait for room for its keys."""
    cursor = first_cursor(work)
    for index in range(gl.maximum(work.place.steps, 1)):
        if index < work.place.steps:
            producer_wait(params.storage.queries, first_step + index, NEVER)
            _load_queries(sources, first_step + index, cursor, work, params, spec)
            _load_lse_delta(sources, first_step + index, cursor, work, params, spec)
        if index == 0:
            _load_keys_values(sources, wave, work, params, spec)
        cursor = next_cursor(cursor, work, params.sizes, spec)
    return claim_index(params.schedule)


@gluon.jit
def producer(sources: BackwardDescriptors, params: BackwardParams, spec: HopperSpec) -> None:
    storage, schedule = params.storage, params.schedule
    wave = gl.to_tensor(0)
    step = gl.to_tensor(0)
    index = gl.program_id(0)
    while index < schedule.work_tiles:
        work = work_tile_of(index, params.results.splits, schedule, params.scoring, params.sizes, spec)
        if spec.dq_by_consumers:
            index = _load_only(sources, wave, step, work, params, spec)
        else:
            index = _load_and_compute_dq(sources, wave, step, work, params, spec)
        step += work.place.steps
        wave += 1
    producer_send(storage.keys, wave, 0, storage.mailbox, (gl.to_tensor(-1),))
    if spec.dq_by_consumers:
        producer_tail(storage.queries, step, NEVER)
    if spec.dq_by_tma:
        dq_accum.wait_staged()
