"""output = softmax(scores) @ value. Each consumer owns 64 queries, and all share the tiles of keys, last tile first.

The consumers take turns at the tensor cores (ping-pong), so that one's matmuls run during the others' exponentials.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma_wait

from ...triton.kernels.common.elementwise import LOG2_E
from ...triton.kernels.common.int8 import Quantised, within_values
from ...triton.kernels.common.mask_loads import Table
from ...triton.kernels.common.pdl import wait_for_earlier_kernels
from ...triton.kernels.common.scores import Scoring
from ...triton.kernels.common.seqlen import Range, Sizes
from . import forward_int8, tile_ops
from .combine import combine_warpgroups, new_combine_buffers
from .compiler_fences import scheduling_fence
from .forward_epilogue import output_scale, save_statistics, store_output
from .forward_params import (
    ForwardDescriptors,
    ForwardOutputs,
    ForwardStorage,
    KernelParams,
    end_work,
    key_coords,
    key_tile_start,
    new_storage,
    receive_place,
)
from .forward_scores import apply_mask, has_key_row, scores_of
from .gluon_compat import warpgroup_sync
from .key_rows import load_key_row
from .pipeline import (
    NEVER,
    PipelineState,
    advanced,
    consumer_release,
    consumer_wait,
    expect_bytes,
    for_one_consumer,
    new_pipeline,
    pingpong_signal,
    pingpong_wait,
    producer_acquire,
    producer_send,
    producer_tail,
    producer_wait,
    stage_of,
    state_at,
)
from .softmax import rescaling_step, softmax_init, softmax_step
from .spec import ROWS, HopperSpec, query_tile_start
from .tile_scheduler import (
    ForwardWorkTile,
    Schedule,
    claim_index,
    dealt_index,
    first_key_of,
    key_tiles_seen,
    place_of,
    work_tile_at,
)


class ConsumerWork(NamedTuple):
    """One consumer's share of a work tile."""

    q: gl.tuple
    work: ForwardWorkTile
    first_query: gl.tensor  # of its tile of Q
    steps: Range  # the pipelines' steps at the tiles of keys that it needs
    last_step: gl.tensor  # their step at the work tile's lowest tile of keys


@gluon.jit
def _own_queries(work: ForwardWorkTile, warpgroup: gl.constexpr) -> Range:
    first = work.queries.first + gl.where(work.split, 0, warpgroup * ROWS)
    return Range(first, gl.minimum(first + ROWS, work.queries.stop))


@gluon.jit
def _load_keys(
    source: gl.tuple,
    work: ForwardWorkTile,
    tile: gl.tensor,
    step: gl.tensor,
    first_single: gl.tensor,
    params: KernelParams,
    spec: HopperSpec,
) -> None:
    """Starts the work tile's `tile`-th load of keys, and writes their key row and scales if they have them."""
    storage = params.storage
    stage = stage_of(storage.key, step)
    keys = key_tile_start(work, tile, spec) + gl.arange(0, spec.block_k, tile_ops.vector_layout())
    if spec.int8:  # these are loaded before the wait, which hides their latency
        scales = forward_int8.load_key_scales(work, keys, params, spec)
    if spec.key_rows:
        row = gl.zeros_like(keys).to(gl.float32)
        if has_key_row(work, spec):
            row = load_key_row(params.scoring, params.sizes, work.sequence.batch, work.head, keys, spec)
    producer_wait(storage.key, step, first_single)
    if spec.int8:
        params.keys.scales.index(stage).store(scales)
    if spec.key_rows:
        storage.key_rows.index(stage).store(row)
    if spec.int8 or spec.key_rows:
        warpgroup_sync()
    barrier = expect_bytes(storage.key, step, spec.block_k * (1 if spec.int8 else 2) * (spec.qk.main + spec.qk.tail))
    tile_ops.tma_load_tile(source, key_coords(work, tile, params.sizes, spec), storage.smem.key, stage, barrier)


@gluon.jit
def _producer(sources: ForwardDescriptors, params: KernelParams, spec: HopperSpec) -> None:
    storage = params.storage
    q_bytes: gl.constexpr = spec.block_q * 2 * (spec.qk.main + spec.qk.tail)
    v_bytes: gl.constexpr = spec.block_k * 2 * (spec.v.main + spec.v.tail)
    wave = gl.to_tensor(0)
    step = gl.to_tensor(0)
    first_single = gl.to_tensor(NEVER)
    index = dealt_index(wave)
    while index < params.schedule.work_tiles:
        place = place_of(wave, index, params.schedule, params.sizes, spec)
        work = work_tile_at(place, params.schedule, params.sizes, spec)
        first_single = gl.minimum(first_single, gl.where(work.split, step, NEVER))
        # With split keys each consumer has a stage to itself, so its values must not hold up the next one's keys.
        lag = gl.where(work.split, spec.warpgroups, 0)
        for tile in range(gl.maximum(work.steps + lag, 1)):
            if tile < work.steps:
                _load_keys(sources.key, work, tile, step + tile, first_single, params, spec)
            if tile == 0:  # the first keys need not wait for the last work tile to release its queries
                barrier = producer_send(storage.query, wave, q_bytes, storage.mailbox, place)
                for warpgroup in gl.static_range(spec.warpgroups):
                    start = query_tile_start(work.sequence.queries, _own_queries(work, warpgroup).first, spec)
                    coords = tile_ops.tma_coords(work.sequence.batch, work.head, work.sequence.queries, start, spec)
                    tile_ops.tma_load_tile(sources.query, coords, storage.smem.query, warpgroup, barrier)
            value_tile = tile - lag
            if (value_tile >= 0) & (value_tile < work.steps):
                barrier = producer_acquire(storage.value, step + value_tile, v_bytes, first_single)
                stage = stage_of(storage.value, step + value_tile)
                value_coords = key_coords(work, value_tile, params.sizes, spec)
                tile_ops.tma_load_tile(sources.value, value_coords, storage.smem.value, stage, barrier)
        step += work.steps
        wave += 1
        index = claim_index(wave, params.schedule, spec)
    end_work(storage, wave)
    producer_tail(storage.key, step, first_single)
    producer_tail(storage.value, step, first_single)


@gluon.jit
def _release_queries(storage: ForwardStorage, wave: gl.tensor, spec: HopperSpec) -> None:
    if spec.rows_in_registers:
        fence_async_shared()
    consumer_release(storage.query, state_at(storage.query, wave))


@gluon.jit
def _start_scores(q: gl.tuple, keys: gl.tuple, spec: HopperSpec) -> gl.tensor:
    return forward_int8.start_products(q, keys) if spec.int8 else tile_ops.start_matmul_nt(q, keys, spec.qk)


@gluon.jit
def _take_scores(
    pending: gl.tensor,
    own: ConsumerWork,
    state: PipelineState,
    leaves_sums: gl.constexpr,
    params: KernelParams,
    spec: HopperSpec,
) -> gl.tuple:
    """Waits for Q @ K.T, and releases the keys as soon as nothing more of their stage is needed.

    Returns (the scores, the keys' int8 scales). With `leaves_sums` the scales are shared, and have not been applied.
    """
    pipeline = for_one_consumer(params.storage.key, own.work.split)
    if spec.int8:
        key_scales = forward_int8.key_scales_of(state.stage, leaves_sums, params, spec)
        qk = forward_int8.wait_for_sums(pending)
        if not leaves_sums:
            qk = forward_int8.products_of(qk, key_scales, params, spec)
    else:
        qk, key_scales = warpgroup_mma_wait(0, deps=[pending]), 1.0
    if spec.key_rows:
        scores = scores_of(qk, own.work, state.stage, params, spec)
        consumer_release(pipeline, state)
    else:
        consumer_release(pipeline, state)
        scores = scores_of(qk, own.work, state.stage, params, spec)
    return scores, key_scales


@gluon.jit
def _masked(
    scores: gl.tensor, own: ConsumerWork, step: gl.tensor, may_be_ragged: gl.constexpr, spec: HopperSpec
) -> gl.tensor:
    first_key = first_key_of(own.work, own.last_step - step, spec)
    return apply_mask(scores, own.work, own.first_query, first_key, may_be_ragged, spec)


@gluon.jit
def _mainloop(
    own: ConsumerWork, wave: gl.tensor, params: KernelParams, warpgroup: gl.constexpr, spec: HopperSpec
) -> gl.tuple:
    """Returns (the softmax state, the output's accumulator). A turn starts one tile's P @ V and the next's Q @ K.T."""
    storage = params.storage
    gain = params.scoring.gain * LOG2_E
    key_pipeline = for_one_consumer(storage.key, own.work.split)
    value_pipeline = for_one_consumer(storage.value, own.work.split)
    stride = gl.where(own.work.split, spec.warpgroups, 1)
    previous = state_at(key_pipeline, own.steps.first)
    keys = tile_ops.tile_at(storage.smem.key, consumer_wait(key_pipeline, previous))
    pingpong_wait(warpgroup)
    pending_scores = _start_scores(own.q, keys, spec)
    pingpong_signal(warpgroup, spec)
    scores, _scales = _take_scores(pending_scores, own, previous, False, params, spec)  # a ragged tile shares none
    if spec.rows_in_registers:  # no sooner, or the fence would wait for the last work tile's stores
        _release_queries(storage, wave, spec)
    scores = _masked(scores, own, own.steps.first, True, spec)
    stats, weights, _rescale = rescaling_step(softmax_init(spec), scores, gain, spec)
    weights = forward_int8.shrunk(weights, params, spec)
    acc = tile_ops.zeros(spec.output)
    for step in range(own.steps.first + stride, own.steps.stop, stride):
        state = advanced(key_pipeline, previous, stride)
        keys = tile_ops.tile_at(storage.smem.key, consumer_wait(key_pipeline, state))
        values = tile_ops.tile_at(storage.smem.value, consumer_wait(value_pipeline, previous))
        pingpong_wait(warpgroup)
        pending_acc = tile_ops.start_matmul(acc, tile_ops.unpack_pairs(weights, spec), values)
        pending_scores = _start_scores(own.q, keys, spec)
        pingpong_signal(warpgroup, spec)
        acc = tile_ops.wait_matmul(pending_acc, len(own.q))
        consumer_release(value_pipeline, previous)
        scores, key_scales = _take_scores(pending_scores, own, state, spec.shares_scales, params, spec)
        if spec.splits_keys:
            # Without it the release sinks below the exponentials, and a consumer waits for its own stage.
            scheduling_fence(step)
        scores = _masked(scores, own, step, False, spec)
        if spec.int8:
            stats, acc, weights = forward_int8.softmax_step(stats, acc, scores, key_scales, params, spec)
        else:
            stats, acc, weights, _rescaled = softmax_step(stats, acc, scores, gain, spec)
        previous = state
    if not spec.rows_in_registers:
        _release_queries(storage, wave, spec)
    values = tile_ops.tile_at(storage.smem.value, consumer_wait(value_pipeline, previous))
    acc = tile_ops.wait_matmul(tile_ops.start_matmul(acc, tile_ops.unpack_pairs(weights, spec), values), 0)
    consumer_release(value_pipeline, previous)
    return stats, acc


@gluon.jit
def _skip_tiles(steps: Range, storage: ForwardStorage, warpgroup: gl.constexpr, spec: HopperSpec) -> None:
    """Keeps the pipelines and the ping-pong going over tiles of keys that only the other consumers need."""
    for step in range(steps.first, steps.stop):
        state = state_at(storage.key, step)
        consumer_wait(storage.key, state)
        pingpong_wait(warpgroup)
        pingpong_signal(warpgroup, spec)
        consumer_release(storage.key, state)
        consumer_wait(storage.value, state)
        consumer_release(storage.value, state)


@gluon.jit
def _consumer(
    results: ForwardOutputs, params: KernelParams, combine_buffers: gl.tuple, warpgroup: gl.constexpr, spec: HopperSpec
) -> None:
    storage = params.storage
    if warpgroup == spec.warpgroups - 1:
        pingpong_signal(warpgroup, spec)
    wave = gl.to_tensor(0)
    step = gl.to_tensor(0)
    place = receive_place(storage, wave)
    while place.batch >= 0:
        work = work_tile_at(place, params.schedule, params.sizes, spec)
        queries = _own_queries(work, warpgroup)
        seen = key_tiles_seen(work, queries, spec)
        stop = step + work.steps
        unneeded = Range(step, gl.where(work.split, step, stop - seen.stop))
        needed = Range(gl.where(work.split, step + warpgroup, unneeded.stop), stop - seen.first)
        q = tile_ops.tile_at(storage.smem.query, warpgroup)
        if spec.int8:
            needs_offset = results.keep_statistics != 0 if spec.folds_query_scale and not spec.sinks else True
            q, own_params = forward_int8.quantise_queries(q, work, needs_offset, params, spec)
        else:
            q, own_params = tile_ops.a_operand(q, spec.qk, spec.block_k, spec), params
        own = ConsumerWork(q, work, query_tile_start(work.sequence.queries, queries.first, spec), needed, stop - 1)
        _skip_tiles(unneeded, storage, warpgroup, spec)
        stats = softmax_init(spec)
        acc = tile_ops.zeros(spec.output)
        if seen.stop > 0:
            stats, acc = _mainloop(own, wave, own_params, warpgroup, spec)
        else:
            _release_queries(storage, wave, spec)
        if spec.left:
            _skip_tiles(Range(needed.stop, stop), storage, warpgroup, spec)
        if spec.splits_keys:  # noqa: SIM102 - only this is known at compile time
            if work.split:
                gain = own_params.scoring.gain * LOG2_E
                stats, acc = combine_warpgroups(stats, acc, combine_buffers[0], gain, warpgroup, spec)
        if (warpgroup == 0) | ~work.split:
            out = tile_ops.scale_rows(acc, output_scale(work, stats, own_params, spec))
            if spec.int8:
                out = within_values(out, own_params.queries.summary)
            store_output(results, work, queries, out, 0, spec)
            save_statistics(results, work, queries, stats, own_params, spec)
        step = stop
        wave += 1
        place = receive_place(storage, wave)
    if warpgroup == 0:
        pingpong_wait(warpgroup)  # takes the last turn, so that no barrier is left half passed


@gluon.jit
def _forward(
    sources: ForwardDescriptors,
    quantised: gl.tuple,
    results: ForwardOutputs,
    sinks: Table,
    scoring: Scoring,
    schedule: Schedule,
    sizes: Sizes,
    spec: HopperSpec,
) -> None:
    smem = ForwardDescriptors(
        tile_ops.allocate(spec.warpgroups, ROWS, spec.qk, spec),
        tile_ops.allocate(spec.stages, spec.block_k, spec.qk, spec, spec.int8),
        tile_ops.allocate(spec.stages, spec.block_k, spec.v, spec),
    )
    storage = new_storage(
        smem,
        new_pipeline(1, spec.warpgroups, spec),
        new_pipeline(spec.stages, spec.warpgroups + 1, spec),
        new_pipeline(spec.stages, spec.warpgroups + 1 + spec.stages, spec),
        spec,
    )
    combine_buffers = ()
    if spec.splits_keys:
        gl.static_assert(spec.stages == spec.warpgroups)
        combine_buffers = (new_combine_buffers(spec),)
    int8_keys = ()
    if spec.int8:
        int8_keys = forward_int8.Int8Keys(quantised, tile_ops.allocate_vectors(gl.float32, spec.stages, spec.block_k))
    fence_async_shared()
    wait_for_earlier_kernels()
    params = KernelParams(storage, sinks, scoring, schedule, sizes, int8_keys, ())
    if spec.warpgroups == 2:
        gl.warp_specialize(
            [
                (_producer, (sources, params, spec)),
                (_consumer, (results, params, combine_buffers, 0, spec)),
                (_consumer, (results, params, combine_buffers, 1, spec)),
            ],
            [4, 4],
            [spec.registers, spec.registers],
        )
    else:
        gl.warp_specialize(
            [
                (_producer, (sources, params, spec)),
                (_consumer, (results, params, combine_buffers, 0, spec)),
                (_consumer, (results, params, combine_buffers, 1, spec)),
                (_consumer, (results, params, combine_buffers, 2, spec)),
            ],
            [4, 4, 4],
            [spec.registers, spec.registers, spec.registers],
        )


@gluon.jit
def hopper_forward(
    sources: ForwardDescriptors,
    results: ForwardOutputs,
    sinks: Table,
    scoring: Scoring,
    schedule: Schedule,
    sizes: Sizes,
    spec: HopperSpec,
) -> None:
    _forward(sources, (), results, sinks, scoring, schedule, sizes, spec)


@gluon.jit
def hopper_forward_int8(
    sources: ForwardDescriptors,
    quantised: Quantised,
    results: ForwardOutputs,
    sinks: Table,
    scoring: Scoring,
    schedule: Schedule,
    sizes: Sizes,
    spec: HopperSpec,
) -> None:
    _forward(sources, quantised, results, sinks, scoring, schedule, sizes, spec)
