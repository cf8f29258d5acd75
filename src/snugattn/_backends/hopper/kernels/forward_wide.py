"""Forward for heads above 256, where one warpgroup's registers cannot hold the output of 64 queries.

A CTA owns 64 queries, and its two consumers share the output's columns. The lead computes the scores and their softmax,
and hands the weights to the follower through shared memory. The follower multiplies them with the first 256 columns of
the values while the lead takes the next tile's exponentials, and the lead multiplies them with the rest.

Shared memory holds only one tile of keys and one of values. So that loads still overlap the matmuls, the keys' pipeline
has a stage for each chunk of 128 features, and the values' has one for each consumer.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from ...triton.kernels.common.elementwise import LOG2_E
from ...triton.kernels.common.mask_loads import Table
from ...triton.kernels.common.pdl import wait_for_earlier_kernels
from ...triton.kernels.common.scores import Scoring
from ...triton.kernels.common.seqlen import Sizes
from . import tile_ops
from .compiler_fences import depends_on, opaque
from .forward_epilogue import output_scale, save_statistics, store_output
from .forward_params import (
    ForwardDescriptors,
    ForwardOutputs,
    ForwardStorage,
    KernelParams,
    end_work,
    key_coords,
    new_storage,
    receive_place,
)
from .forward_scores import apply_mask, scores_of
from .pipeline import (
    NEVER,
    PipelineState,
    consumer_release,
    consumer_wait,
    for_one_consumer,
    new_pipeline,
    pingpong_signal,
    pingpong_wait,
    producer_acquire,
    producer_send,
    producer_tail,
    state_at,
)
from .softmax import any_above, rescaling_step, softmax_init, softmax_step
from .spec import ROWS, HopperSpec, query_tile_start
from .tile_scheduler import ForwardWorkTile, Schedule, claim_index, dealt_index, first_key_of, place_of, work_tile_at

CHUNK = gl.constexpr(128)  # features of the queries and keys
_LEAD, _FOLLOWER = gl.constexpr(0), gl.constexpr(1)  # also their stages of the values


class Handover(NamedTuple):
    """What the lead writes for the follower. The ping-pong barriers say whose turn it is to use it."""

    weights: gl.shared_memory_descriptor
    factors: gl.shared_memory_descriptor  # that rescale the accumulator, or at the end turn it into the output


@gluon.jit
def _load_values(
    sources: ForwardDescriptors,
    coords: gl.tuple,
    step: gl.tensor,
    consumer: gl.constexpr,
    storage: ForwardStorage,
    spec: HopperSpec,
) -> None:
    piece: gl.constexpr = 1 - consumer
    smem = storage.smem.value[piece]
    barrier = producer_acquire(storage.value, 2 * step + consumer, spec.block_k * 2 * smem.shape[-1], NEVER)
    tile_ops.tma_load_tile((sources.value[piece],), coords, (smem,), 0, barrier, piece * spec.v.main)


@gluon.jit
def _producer(sources: ForwardDescriptors, params: KernelParams, spec: HopperSpec) -> None:
    """Loads in the order in which the stages come free: a tile's keys between two parts of the last values."""
    storage = params.storage
    wave = gl.to_tensor(0)
    step = gl.to_tensor(0)
    index = dealt_index(wave)
    while index < params.schedule.work_tiles:
        place = place_of(wave, index, params.schedule, params.sizes, spec)
        work = work_tile_at(place, params.schedule, params.sizes, spec)
        barrier = producer_send(storage.query, wave, spec.stages * ROWS * 2 * CHUNK, storage.mailbox, place)
        start = query_tile_start(work.sequence.queries, work.queries.first, spec)
        query_coords = tile_ops.tma_coords(work.sequence.batch, work.head, work.sequence.queries, start, spec)
        for chunk in gl.static_range(spec.stages):
            tile_ops.tma_load_tile(sources.query, query_coords, storage.smem.query, chunk, barrier, chunk * CHUNK)
        for tile in range(work.steps + 1):
            if tile > 0:
                _load_values(
                    sources, key_coords(work, tile - 1, params.sizes, spec), step + tile - 1, _LEAD, storage, spec
                )
            if tile < work.steps:
                coords = key_coords(work, tile, params.sizes, spec)
                for chunk in gl.static_range(spec.stages):
                    full = producer_acquire(
                        storage.key, (step + tile) * spec.stages + chunk, spec.block_k * 2 * CHUNK, NEVER
                    )
                    tile_ops.tma_load_tile(sources.key, coords, storage.smem.key, chunk, full, chunk * CHUNK)
            if tile > 0:
                _load_values(
                    sources, key_coords(work, tile - 1, params.sizes, spec), step + tile - 1, _FOLLOWER, storage, spec
                )
        step += work.steps
        wave += 1
        index = claim_index(wave, params.schedule, spec)
    end_work(storage, wave)
    producer_tail(storage.key, step * spec.stages, NEVER)
    producer_tail(storage.value, step * 2, NEVER)


@gluon.jit
def _start_output(
    acc: gl.tuple, weights: gl.tensor, step: gl.tensor, consumer: gl.constexpr, storage: ForwardStorage
) -> gl.tuple:
    """Starts to add weights @ values, for this consumer's columns."""
    consumer_wait(storage.value, PipelineState(consumer, step & 1))
    values = tile_ops.tile_at((storage.smem.value[1 - consumer],), depends_on(0, opaque(step & 1)))
    return tile_ops.start_matmul(acc, weights, values)


@gluon.jit
def _start_chunk(
    scores: gl.tensor, step: gl.tensor, chunk: gl.constexpr, storage: ForwardStorage, spec: HopperSpec
) -> gl.tensor:
    consumer_wait(storage.key, PipelineState(chunk, step & 1))
    stage = depends_on(chunk, opaque(step & 1))
    q = tile_ops.tile_at(storage.smem.query, stage)[0]
    k = tile_ops.tile_at(storage.smem.key, stage)[0]
    return warpgroup_mma(q, k.permute((1, 0)), scores, use_acc=chunk > 0, is_async=True)


@gluon.jit
def _finish_scores(
    pending: gl.tensor, step: gl.tensor, hands_over: gl.constexpr, storage: ForwardStorage, spec: HopperSpec
) -> gl.tensor:
    """Q @ K.T, whose first chunk is in flight. The follower gets its turn in time to keep the tensor cores busy."""
    for chunk in gl.static_range(1, spec.stages):
        if hands_over and chunk == spec.stages - 1:
            pingpong_signal(_LEAD, spec)
        pending = _start_chunk(pending, step, chunk, storage, spec)
        tile_ops.wait_for_matmuls(1)
        consumer_release(storage.key, PipelineState(chunk - 1, 0))
    qk = warpgroup_mma_wait(0, deps=[pending])
    consumer_release(storage.key, PipelineState(spec.stages - 1, 0))
    return qk


@gluon.jit
def _hand_over(handover: Handover, weights: gl.tensor, factors: gl.tensor) -> None:
    pingpong_wait(_LEAD)
    handover.weights.store(weights)
    handover.factors.index(0).store(factors)


@gluon.jit
def _scores(
    qk: gl.tensor,
    work: ForwardWorkTile,
    tile: gl.tensor,
    may_be_ragged: gl.constexpr,
    params: KernelParams,
    spec: HopperSpec,
) -> gl.tensor:
    first_query = query_tile_start(work.sequence.queries, work.queries.first, spec)
    first_key = first_key_of(work, work.steps - 1 - tile, spec)
    return apply_mask(scores_of(qk, work, 0, params, spec), work, first_query, first_key, may_be_ragged, spec)


@gluon.jit
def _lead_mainloop(
    acc: gl.tuple,
    work: ForwardWorkTile,
    wave: gl.tensor,
    step: gl.tensor,
    handover: Handover,
    params: KernelParams,
    spec: HopperSpec,
) -> gl.tuple:
    """Returns (the softmax state, the accumulator of the lead's columns)."""
    storage = params.storage
    gain = params.scoring.gain * LOG2_E
    unset = tile_ops.zero_piece(spec.block_k)
    qk = _finish_scores(_start_chunk(unset, step, 0, storage, spec), step, False, storage, spec)
    stats, pairs, rescale = rescaling_step(softmax_init(spec), _scores(qk, work, 0, True, params, spec), gain, spec)
    for tile in range(1, work.steps):
        weights = tile_ops.unpack_pairs(pairs, spec)
        pending_acc = _start_output(acc, weights, step + tile - 1, _LEAD, storage)
        _hand_over(handover, weights, rescale)
        pending_scores = _start_chunk(unset, step + tile, 0, storage, spec)
        acc = tile_ops.wait_matmul(pending_acc, 1)
        consumer_release(storage.value, PipelineState(_LEAD, 0))
        qk = _finish_scores(pending_scores, step + tile, True, storage, spec)
        stats, acc, pairs, rescale = softmax_step(stats, acc, _scores(qk, work, tile, False, params, spec), gain, spec)
    consumer_release(storage.query, state_at(storage.query, wave))
    weights = tile_ops.unpack_pairs(pairs, spec)
    pending_acc = _start_output(acc, weights, step + work.steps - 1, _LEAD, storage)
    _hand_over(handover, weights, rescale)
    pingpong_signal(_LEAD, spec)
    acc = tile_ops.wait_matmul(pending_acc, 0)
    consumer_release(storage.value, PipelineState(_LEAD, 0))
    return stats, acc


@gluon.jit
def _lead(results: ForwardOutputs, handover: Handover, params: KernelParams, spec: HopperSpec) -> None:
    storage = params.storage
    wave = gl.to_tensor(0)
    step = gl.to_tensor(0)
    place = receive_place(storage, wave)
    while place.batch >= 0:
        work = work_tile_at(place, params.schedule, params.sizes, spec)
        stats = softmax_init(spec)
        acc = (tile_ops.zero_piece(spec.v.tail),)
        if work.steps > 0:
            stats, acc = _lead_mainloop(acc, work, wave, step, handover, params, spec)
        else:
            consumer_release(storage.query, state_at(storage.query, wave))
        factors = output_scale(work, stats, params, spec)
        pingpong_wait(_LEAD)
        handover.factors.index(0).store(factors)
        pingpong_signal(_LEAD, spec)
        store_output(results, work, work.queries, tile_ops.scale_rows(acc, factors), spec.v.main, spec)
        save_statistics(results, work, work.queries, stats, params, spec)
        step += work.steps
        wave += 1
        place = receive_place(storage, wave)
    pingpong_wait(_LEAD)  # takes the last turn, so that no barrier is left half passed


@gluon.jit
def _follower(results: ForwardOutputs, handover: Handover, params: KernelParams, spec: HopperSpec) -> None:
    storage = params.storage
    rows: gl.constexpr = gl.SliceLayout(1, tile_ops.mma_layout(spec.v.main))
    pingpong_signal(_FOLLOWER, spec)
    wave = gl.to_tensor(0)
    first_step = gl.to_tensor(0)
    place = receive_place(storage, wave)
    while place.batch >= 0:
        work = work_tile_at(place, params.schedule, params.sizes, spec)
        consumer_release(storage.query, state_at(storage.query, wave))
        acc = (tile_ops.zero_piece(spec.v.main),)
        for step in range(first_step, first_step + work.steps):
            pingpong_wait(_FOLLOWER)
            weights = handover.weights.load(tile_ops.operand_layout(spec.v.main))
            rescale = handover.factors.index(0).load(rows)
            pingpong_signal(_FOLLOWER, spec)
            if any_above(gl.full_like(rescale, 1.0), rescale):
                acc = tile_ops.scale_rows(acc, rescale)
            acc = tile_ops.wait_matmul(_start_output(acc, weights, step, _FOLLOWER, storage), 0)
            consumer_release(storage.value, PipelineState(_FOLLOWER, 0))
        pingpong_wait(_FOLLOWER)
        factors = handover.factors.index(0).load(rows)
        pingpong_signal(_FOLLOWER, spec)
        store_output(results, work, work.queries, tile_ops.scale_rows(acc, factors), 0, spec)
        first_step += work.steps
        wave += 1
        place = receive_place(storage, wave)


@gluon.jit
def hopper_forward_wide(
    sources: ForwardDescriptors,
    results: ForwardOutputs,
    sinks: Table,
    scoring: Scoring,
    schedule: Schedule,
    sizes: Sizes,
    spec: HopperSpec,
) -> None:
    smem = ForwardDescriptors(
        (tile_ops.allocate_piece(spec.stages, ROWS, CHUNK, spec),),
        (tile_ops.allocate_piece(spec.stages, spec.block_k, CHUNK, spec),),
        tile_ops.allocate(1, spec.block_k, spec.v, spec),
    )
    storage = new_storage(
        smem,
        new_pipeline(1, spec.warpgroups, spec),
        for_one_consumer(new_pipeline(spec.stages, spec.warpgroups + 1, spec), True),
        for_one_consumer(new_pipeline(2, spec.warpgroups + 1 + spec.stages, spec), True),
        spec,
    )
    handover = Handover(
        gl.allocate_shared_memory(spec.dtype, [ROWS, spec.block_k], tile_ops.shared_layout(spec.block_k, 2)),
        tile_ops.allocate_vectors(gl.float32, 1, ROWS),
    )
    fence_async_shared()
    wait_for_earlier_kernels()
    params = KernelParams(storage, sinks, scoring, schedule, sizes, (), ())
    gl.warp_specialize(
        [
            (_producer, (sources, params, spec)),
            (_lead, (results, handover, params, spec)),
            (_follower, (results, handover, params, spec)),
        ],
        [4, 4],
        [spec.registers, spec.registers - 32],  # the follower has no scores
    )
