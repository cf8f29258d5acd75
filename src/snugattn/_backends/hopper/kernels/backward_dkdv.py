"""Backward's consumer warpgroups, which own 64 keys each: dK = scale * dS.T @ query and dV = P.T @ d_output.

Tiles of scores are (keys, queries), so that P.T and dS.T go from registers straight into the next matmul.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma_wait

from ...triton.kernels.common.elementwise import LOG2_E, approximate_tanh
from ...triton.kernels.common.seqlen import Range, up_to
from ...triton.kernels.common.tile_ops import scaled
from . import dq_accum, tile_ops
from .backward_dq import start_dq, write_dq
from .backward_epilogue import store_gradient
from .backward_params import BackwardParams, BackwardStorage
from .backward_pre_post import DELTA, LSE_DELTA_ROWS, MINUS_BASE
from .backward_scheduler import (
    BackwardWorkTile,
    KeyTilePlace,
    QueryCursor,
    first_cursor,
    next_cursor,
    query_start_at,
    steps_seeing,
    work_tile_at,
)
from .backward_scores import any_shift, load_row, own_key_row, scores_of
from .compiler_fences import depends_on, opaque
from .pipeline import consumer_receive, consumer_release, consumer_wait, exchange_signal, exchange_wait, state_at
from .spec import ROWS, HopperSpec


class OwnKeys(NamedTuple):
    """One consumer's share of a work tile."""

    work: BackwardWorkTile
    first_key: gl.tensor  # of its slab
    first_step: gl.tensor  # the pipeline's step at the work tile's first


class Progress(NamedTuple):
    """The queries of a consumer's next step, and of the one before it."""

    cursor: QueryCursor
    previous: QueryCursor


@gluon.jit
def _own_keys_values(storage: BackwardStorage, slab: gl.tensor, spec: HopperSpec) -> gl.tuple:
    k = tile_ops.a_operand(tile_ops.tile_at(storage.smem.key, slab), spec.qk, ROWS, spec)
    return k, tile_ops.a_operand(tile_ops.tile_at(storage.smem.value, slab), spec.v, ROWS, spec)


@gluon.jit
def _start_earlier_dq(step: gl.tensor, params: BackwardParams, warpgroup: gl.constexpr, spec: HopperSpec) -> gl.tensor:
    """Starts this consumer's half of dQ for the step before, whose dS the other has most likely written by now."""
    exchange_wait(warpgroup, step - 1)
    return start_dq(params.storage, (step - 1) & 1, warpgroup * ROWS, ROWS, spec)


@gluon.jit
def _write_earlier_dq(
    d_q: gl.tensor,
    step: gl.tensor,
    progress: Progress,
    own: OwnKeys,
    params: BackwardParams,
    warpgroup: gl.constexpr,
    spec: HopperSpec,
) -> None:
    """The first step has none before it. Computing a dQ there all the same keeps branches out of the wgmmas' way."""
    if step > own.first_step:
        write_dq(d_q, warpgroup * ROWS, step, progress.previous, own.work, params, spec)


@gluon.jit
def _store_d_scores(
    d_scores: gl.tensor,
    step: gl.tensor,
    stage: gl.tensor,
    storage: BackwardStorage,
    slab: gl.constexpr,
    spec: HopperSpec,
) -> None:
    buffer = step & 1 if spec.dq_by_consumers else stage
    storage.d_scores.index(buffer * (spec.block_k // ROWS) + slab).store(d_scores)


@gluon.jit
def _skip_steps(
    steps: Range,
    progress: Progress,
    own: OwnKeys,
    params: BackwardParams,
    warpgroup: gl.constexpr,
    spec: HopperSpec,
) -> Progress:
    """Takes the steps whose queries see only the other consumer's keys. This one's dS is 0 there."""
    storage = params.storage
    for step in range(own.first_step + steps.first, own.first_step + steps.stop):
        state = state_at(storage.queries, step)
        stage = consumer_wait(storage.queries, state)
        if spec.dq_by_consumers:
            d_q = warpgroup_mma_wait(0, deps=[_start_earlier_dq(step, params, warpgroup, spec)])
        _store_d_scores(tile_ops.zero_piece(ROWS).to(spec.dtype), step, stage, storage, warpgroup, spec)
        fence_async_shared()
        consumer_release(storage.queries, state)
        if spec.dq_by_consumers:
            exchange_signal(warpgroup, step)
            _write_earlier_dq(d_q, step, progress, own, params, warpgroup, spec)
        progress = Progress(next_cursor(progress.cursor, own.work, params.sizes, spec), progress.cursor)
    return progress


@gluon.jit
def _mainloop(
    steps: Range,
    progress: Progress,
    own: OwnKeys,
    params: BackwardParams,
    warpgroup: gl.constexpr,
    spec: HopperSpec,
) -> gl.tuple:
    """Returns (dK, dV, the progress after these steps)."""
    key_slabs: gl.constexpr = spec.block_k // ROWS
    slab: gl.constexpr = warpgroup % key_slabs
    does_dv: gl.constexpr = key_slabs > 1 or warpgroup == 0
    does_dk: gl.constexpr = key_slabs > 1 or warpgroup == 1
    # dP waits for the exponentials where it takes the registers of dQ, which the atomic additions may still be reading.
    late_dp: gl.constexpr = spec.dq_by_consumers and not spec.softcap
    storage = params.storage
    key_row = own_key_row(own.work, own.first_key, params, spec)
    k, v = _own_keys_values(storage, slab, spec)
    d_k = tile_ops.zeros(spec.qk)
    d_v = tile_ops.zeros(spec.v)
    for step in range(own.first_step + steps.first, own.first_step + steps.stop):
        state = state_at(storage.queries, step)
        stage = opaque(consumer_wait(storage.queries, state))
        if not spec.rows_in_registers:
            k, v = _own_keys_values(storage, depends_on(slab, stage), spec)
        q = tile_ops.tile_at(storage.smem.query, stage)
        d_out = tile_ops.tile_at(storage.smem.d_output, stage)
        lse_delta = dq_accum.flattened(storage.smem.lse_delta.index(stage), LSE_DELTA_ROWS * ROWS)
        pending_scores = tile_ops.start_matmul_nt(k, q, spec.qk)
        if does_dk and not late_dp:
            pending_d_weights = tile_ops.start_matmul_nt(v, d_out, spec.v)
        has_shifts = any_shift(lse_delta)
        if spec.loads_base_early:
            minus_base = load_row(lse_delta, MINUS_BASE)
        logits = warpgroup_mma_wait(len(v) if does_dk and not late_dp else 0, deps=[pending_scores])
        if spec.softcap:
            logits = approximate_tanh(logits * params.scoring.scale_over_cap)
            if does_dk:  # the cap's slope is used up at once, since there are no registers to keep it in
                d_weights = warpgroup_mma_wait(0, deps=[pending_d_weights])
                factors = (d_weights - load_row(lse_delta, DELTA)) * (1.0 - logits * logits)
        first_query = query_start_at(progress.cursor, own.work, spec)
        scores = scores_of(logits, key_row, lse_delta, has_shifts, first_query, own.first_key, own.work, params, spec)
        if not spec.loads_base_early:
            minus_base = load_row(lse_delta, MINUS_BASE)
        weights = gl.exp2(gl.fma(scores, LOG2_E if spec.bias else params.scoring.gain * LOG2_E, minus_base))
        if late_dp:
            pending_d_weights = tile_ops.start_matmul_nt(v, d_out, spec.v)
        if does_dv:
            pending_d_v = tile_ops.start_matmul(d_v, weights.to(spec.dtype), d_out)
        if does_dk:
            if not spec.softcap:
                d_weights = warpgroup_mma_wait(len(d_v) if does_dv else 0, deps=[pending_d_weights])
                factors = d_weights - load_row(lse_delta, DELTA)
            d_scores = (weights * factors).to(spec.dtype)
            if spec.dq_by_consumers:
                pending_d_q = _start_earlier_dq(step, params, warpgroup, spec)
            pending_d_k = tile_ops.start_matmul(d_k, d_scores, q)
            _store_d_scores(d_scores, step, stage, storage, slab, spec)
            if spec.dq_by_consumers:
                d_q = warpgroup_mma_wait(len(d_k), deps=[pending_d_q])
                _write_earlier_dq(d_q, step, progress, own, params, warpgroup, spec)
            d_k = tile_ops.wait_matmul(pending_d_k, 0)
        if does_dv:
            d_v = tile_ops.wait_matmul(pending_d_v, 0)
        if does_dk:
            fence_async_shared()  # not earlier: with a wgmma in flight, it crashes CUDA 12.8's ptxas
        if spec.dq_by_consumers:
            exchange_signal(warpgroup, step)
        consumer_release(storage.queries, state)
        progress = Progress(next_cursor(progress.cursor, own.work, params.sizes, spec), progress.cursor)
    return d_k, d_v, progress


@gluon.jit
def _receive_place(storage: BackwardStorage, wave: gl.tensor) -> KeyTilePlace:
    """Waits for a wave's keys and values, and returns the place of their work tile."""
    message = consumer_receive(storage.keys, wave, storage.mailbox)
    batch, key_head, slot, partial, has_holes, first_tile, last_tile, steps = message
    return KeyTilePlace(batch, key_head, slot, partial, has_holes, first_tile, last_tile, steps)


@gluon.jit
def dkdv_consumer(params: BackwardParams, warpgroup: gl.constexpr, spec: HopperSpec) -> None:
    two_slabs: gl.constexpr = spec.block_k > ROWS
    storage, results = params.storage, params.results
    wave = gl.to_tensor(0)
    step = gl.to_tensor(0)
    place = _receive_place(storage, wave)
    while place.batch >= 0:
        work = work_tile_at(place, params.schedule, params.sizes, spec)
        own = OwnKeys(work, work.first_key + (warpgroup * ROWS if two_slabs else 0), step)
        steps = up_to(place.steps)
        if two_slabs:
            steps = steps_seeing(work, own.first_key, params.sizes, spec)
        progress = Progress(first_cursor(work), first_cursor(work))
        if spec.dq_by_consumers:
            exchange_signal(warpgroup, step - 1)  # for the first step's dQ, which is thrown away
        if two_slabs and spec.left:
            progress = _skip_steps(up_to(steps.first), progress, own, params, warpgroup, spec)
        d_k, d_v, progress = _mainloop(steps, progress, own, params, warpgroup, spec)
        if two_slabs and spec.causal:
            progress = _skip_steps(Range(steps.stop, place.steps), progress, own, params, warpgroup, spec)
        step += place.steps
        if spec.dq_by_consumers:
            d_q = warpgroup_mma_wait(0, deps=[_start_earlier_dq(step, params, warpgroup, spec)])
        if spec.rows_in_registers:
            fence_async_shared()
        consumer_release(storage.keys, state_at(storage.keys, wave))
        if spec.dq_by_consumers:
            _write_earlier_dq(d_q, step, progress, own, params, warpgroup, spec)
        if two_slabs or warpgroup == 1:
            d_k = scaled(d_k, params.scoring.scale)
            store_gradient(results.d_key, results.partial_d_key, d_k, work, own.first_key, spec.qk, spec)
        if two_slabs or warpgroup == 0:
            store_gradient(results.d_value, results.partial_d_value, d_v, work, own.first_key, spec.v, spec)
        wave += 1
        place = _receive_place(storage, wave)
