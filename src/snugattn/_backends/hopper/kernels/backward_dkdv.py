"""Backward's consumer warpgroups, which own 64 keys each: dK = scale * dS.T @ query and dV = P.T @ d_output.

Tiles of scores are (keys, queries), so that P.T and dS.T go from registers straight into the next matmul.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, warpgroup_mma_wait

from ...triton.kernels.backward_dkdv import KeyGradients
from ...triton.kernels.common.scores import LOG2_E, Scoring, approximate_tanh, subtract_shift
from ...triton.kernels.common.seqlen import SeqlenInfo, Sizes
from ...triton.kernels.common.spec import Head
from ...triton.kernels.common.tile_ops import View, scaled
from . import tile_ops
from .backward_pre_post import DELTA, LARGEST_SHIFT, LSE_DELTA_ROWS, MINUS_BASE, SHIFT
from .backward_scheduler import BackwardStorage, BackwardWorkTile, first_cursor, next_cursor, query_start_at
from .compiler_fences import depends_on, opaque
from . import dq_accum
from .backward_dq import _flat_tile_index
from .pipeline import _arrive, _wait
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma
from .dq_accum import flattened
from .key_rows import load_key_row
from .pipeline import consumer_release, consumer_wait, state_at
from .spec import ROWS, HopperSpec, knob, tile_start


class ConsumerParams(NamedTuple):
    """What every step of a consumer's main loop reads."""

    results: KeyGradients
    scoring: Scoring
    storage: BackwardStorage
    work: BackwardWorkTile
    sizes: Sizes


@gluon.jit
def _load_row(lse_delta: gl.shared_memory_descriptor, which: gl.constexpr) -> gl.tensor:
    """Loads one row of a tile's `lse_delta`, such as DELTA, with a broadcast axis for the keys."""
    return lse_delta.slice(which * ROWS, ROWS).load(gl.SliceLayout(0, tile_ops.mma_layout(ROWS)))[None, :]


@gluon.jit
def _has_shifts(lse_delta: gl.shared_memory_descriptor) -> gl.tensor:
    return tile_ops.load_scalar(lse_delta.slice(LARGEST_SHIFT * ROWS, 1)) > 0.0


@gluon.jit
def _own_key_row(first_key: gl.tensor, params: ConsumerParams, spec: HopperSpec) -> gl.tensor:
    """The key row of a consumer's keys, with a broadcast axis for the queries. A GQA group's heads must share it."""
    sequence, head = params.work.sequence, params.work.key_head * params.sizes.group
    keys = tile_start(sequence.keys, first_key, ROWS) + gl.arange(0, ROWS, gl.SliceLayout(1, tile_ops.mma_layout(ROWS)))
    return load_key_row(params.scoring, params.sizes, sequence.batch, head, keys, spec)[:, None]


@gluon.jit
def _masked(
    scores: gl.tensor, first_query: gl.tensor, first_key: gl.tensor, sequence: SeqlenInfo, spec: HopperSpec
) -> gl.tensor:
    """Masks the keys that a ragged tile repeats (see `tile_start`), and those outside the band."""
    keys = tile_start(sequence.keys, first_key, ROWS) + gl.arange(0, ROWS, gl.SliceLayout(1, scores.type.layout))[:, None]
    if spec.causal:
        scores = tile_ops.masked_before(scores, gl.where(keys >= first_key, keys - sequence.high - first_query, ROWS))
    else:
        scores = gl.where(keys >= first_key, scores, -float("inf"))
    if spec.left:
        scores = tile_ops.masked_after(scores, keys - sequence.low - first_query)
    return scores


@gluon.jit
def _needs_mask(first_query: gl.tensor, first_key: gl.tensor, sequence: SeqlenInfo, spec: HopperSpec) -> gl.tensor:
    start = tile_start(sequence.keys, first_key, ROWS)
    needed = start < first_key
    if spec.causal:
        needed = needed | (start + ROWS - 1 > first_query + sequence.high)
    if spec.left:
        needed = needed | (start < first_query + ROWS - 1 + sequence.low)
    return needed


@gluon.jit
def _recompute_weights(
    logits: gl.tensor,
    key_row: gl.tensor,
    lse_delta: gl.shared_memory_descriptor,
    base: gl.tensor,
    has_shifts: gl.tensor,
    first_query: gl.tensor,
    first_key: gl.tensor,
    params: ConsumerParams,
    spec: HopperSpec,
) -> gl.tensor:
    """Forward's weights P. Masking and shifts are behind one branch, since most tiles need neither."""
    work, scoring = params.work, params.scoring
    scores = gl.fma(logits, scoring.gain, key_row) if spec.bias else logits
    gain = 1.0 if spec.bias else scoring.gain
    unusual = _needs_mask(first_query, first_key, work.sequence, spec) | has_shifts
    if spec.padding_masks > 0 and not spec.bias:
        unusual = unusual | work.has_holes
    if unusual:
        if has_shifts:
            scores = subtract_shift(scores, _load_row(lse_delta, SHIFT), gain)
        if spec.padding_masks > 0 and not spec.bias:
            scores += key_row
        scores = _masked(scores, first_query, first_key, work.sequence, spec)
    return gl.exp2(gl.fma(scores, gain * LOG2_E, base if knob(spec.x, "pre") else _load_row(lse_delta, MINUS_BASE)))


@gluon.jit
def _store_into(
    target: View,
    batch: gl.tensor,
    tile: gl.tuple,
    first_key: gl.tensor,
    params: ConsumerParams,
    head: Head,
    spec: HopperSpec,
) -> None:
    work = params.work
    keys, owned = work.sequence.keys, work.sequence.owned_keys
    tile_ops.store_tile(target, (batch, work.key_head, tile_start(keys, first_key, ROWS)), tile, (first_key, keys.stop), head)
    if spec.sequences.lengths or spec.sequences.packed:  # noqa: SIM102 - only this is known at compile time
        if keys.stop < owned.stop:
            tile_ops.store_tile(target, (batch, work.key_head, first_key), tile_ops.zeros(head), (keys.stop, owned.stop), head)


@gluon.jit
def _store(
    whole: View,
    partial: View,
    tile: gl.tuple,
    first_key: gl.tensor,
    params: ConsumerParams,
    head: Head,
    spec: HopperSpec,
) -> None:
    if params.results.splits == 1:
        _store_into(whole, params.work.sequence.batch, tile, first_key, params, head, spec)
    else:
        slot = params.work.split * params.sizes.batches + params.work.sequence.batch
        _store_into(partial, slot, tile, first_key, params, head, spec)


@gluon.jit
def _own_keys_values(storage: BackwardStorage, slab: gl.tensor, spec: HopperSpec) -> gl.tuple:
    k = tile_ops.a_operand(tile_ops.tile_at(storage.smem.key, slab), spec.qk, ROWS, spec)
    return k, tile_ops.a_operand(tile_ops.tile_at(storage.smem.value, slab), spec.v, ROWS, spec)


@gluon.jit
def dkdv_consumer(params: ConsumerParams, warpgroup: gl.constexpr, spec: HopperSpec) -> None:
    key_slabs: gl.constexpr = spec.block_k // ROWS
    slab: gl.constexpr = warpgroup % key_slabs
    does_dv: gl.constexpr = key_slabs > 1 or warpgroup == 0
    does_dk: gl.constexpr = key_slabs > 1 or warpgroup == 1
    late: gl.constexpr = key_slabs > 1 and knob(spec.x, "late")
    storage, results = params.storage, params.results
    first_key = params.work.first_key + slab * ROWS
    key_row = _own_key_row(first_key, params, spec)
    mbarrier.wait(storage.keys_full.index(0), 0)
    k, v = _own_keys_values(storage, slab, spec)
    d_k = tile_ops.zeros(spec.qk)
    d_v = tile_ops.zeros(spec.v)
    cursor = first_cursor(params.work)
    for step in range(params.work.steps):
        state = state_at(storage.pipeline, step)
        stage = opaque(consumer_wait(storage.pipeline, state))
        if not spec.rows_in_registers:
            k, v = _own_keys_values(storage, depends_on(slab, stage), spec)
        q = tile_ops.tile_at(storage.smem.query, stage)
        d_out = tile_ops.tile_at(storage.smem.d_output, stage)
        lse_delta = flattened(storage.smem.lse_delta.index(stage), LSE_DELTA_ROWS * ROWS)
        pending_scores = tile_ops.start_matmul_nt(k, q, spec.qk)
        if does_dk:
            pending_d_weights = tile_ops.start_matmul_nt(v, d_out, spec.v)
        has_shifts = _has_shifts(lse_delta)
        base = _load_row(lse_delta, MINUS_BASE)
        logits = warpgroup_mma_wait(len(v) if does_dk else 0, deps=[pending_scores])
        if spec.softcap:
            logits = approximate_tanh(logits * params.scoring.scale_over_cap)
            if does_dk:  # the cap's slope is used up at once, since there are no registers to keep it in
                d_weights = warpgroup_mma_wait(0, deps=[pending_d_weights])
                factors = (d_weights - _load_row(lse_delta, DELTA)) * (1.0 - logits * logits)
        first_query = query_start_at(cursor, params.work, spec)
        weights = _recompute_weights(logits, key_row, lse_delta, base, has_shifts, first_query, first_key, params, spec)
        if does_dv and not late:
            pending_d_v = tile_ops.start_matmul(d_v, weights.to(spec.dtype), d_out)
        if does_dk:
            if not spec.softcap:
                d_weights = warpgroup_mma_wait(len(d_v) if does_dv and not late else 0, deps=[pending_d_weights])
                factors = d_weights - _load_row(lse_delta, DELTA)
            d_scores = (weights * factors).to(spec.dtype)
            if late:
                pending_d_v = tile_ops.start_matmul(d_v, weights.to(spec.dtype), d_out)
            pending_d_k = tile_ops.start_matmul(d_k, d_scores, q)
            storage.d_scores.index(stage * key_slabs + slab).store(d_scores)
            d_k = tile_ops.wait_matmul(pending_d_k, 0)
        if does_dv:
            d_v = tile_ops.wait_matmul(pending_d_v, 0)
        if does_dk:
            fence_async_shared()  # not earlier: with a wgmma in flight, it crashes CUDA 12.8's ptxas
        consumer_release(storage.pipeline, state)
        cursor = next_cursor(cursor, params.sizes)
    if does_dk:
        _store(results.d_key, results.partial_d_key, scaled(d_k, params.scoring.scale), first_key, params, spec.qk, spec)
    if does_dv:
        _store(results.d_value, results.partial_d_value, d_v, first_key, params, spec.v, spec)


@gluon.jit
def _start_dq(storage, ring, warpgroup: gl.constexpr, spec):
    _wait(12 - 3 * warpgroup - ring, 256)
    ring = opaque(ring)
    d_q = tile_ops.zero_piece(ROWS)
    for slab in gl.static_range(2):
        keys = tile_ops.columns_of(tile_ops.tile_at(storage.smem.key, depends_on(slab, ring)), 0, warpgroup * ROWS, ROWS)
        d_q = warpgroup_mma(storage.d_scores.index(ring * 2 + slab).permute((1, 0)), keys, d_q, use_acc=slab > 0, is_async=True)
    return d_q


@gluon.jit
def full_consumer(params: ConsumerParams, dq, warpgroup: gl.constexpr, spec: HopperSpec) -> None:
    lag: gl.constexpr = knob(spec.x, "cdq")
    latedp: gl.constexpr = knob(spec.x, "latedp")
    slab: gl.constexpr = warpgroup
    storage, results = params.storage, params.results
    first_key = params.work.first_key + slab * ROWS
    key_row = _own_key_row(first_key, params, spec)
    mbarrier.wait(storage.keys_full.index(0), 0)
    d_k = tile_ops.zeros(spec.qk)
    d_v = tile_ops.zeros(spec.v)
    cursor = first_cursor(params.work)
    for i in gl.static_range(lag):
        _arrive(12 - 3 * (1 - warpgroup) - (i + 1), 256)
    ring = gl.to_tensor(0)
    previous = gl.to_tensor(-1)
    older = gl.to_tensor(-1)
    for step in range(params.work.steps):
        state = state_at(storage.pipeline, step)
        following = gl.where(ring == lag, 0, ring + 1)
        if lag == 2 and knob(spec.x, "dqfirst"):
            pending_d_q = _start_dq(storage, following, warpgroup, spec)
        stage = opaque(consumer_wait(storage.pipeline, state))
        k, v = _own_keys_values(storage, depends_on(slab, stage), spec)
        q = tile_ops.tile_at(storage.smem.query, stage)
        d_out = tile_ops.tile_at(storage.smem.d_output, stage)
        lse_delta = flattened(storage.smem.lse_delta.index(stage), LSE_DELTA_ROWS * ROWS)
        pending_scores = tile_ops.start_matmul_nt(k, q, spec.qk)
        if lag == 2 and not knob(spec.x, "dqfirst"):
            pending_d_q = _start_dq(storage, following, warpgroup, spec)
        if not latedp:
            pending_d_weights = tile_ops.start_matmul_nt(v, d_out, spec.v)
        has_shifts = _has_shifts(lse_delta)
        base = _load_row(lse_delta, MINUS_BASE)
        if lag == 2 and knob(spec.x, "dqfirst"):
            d_q = warpgroup_mma_wait(len(k), deps=[pending_d_q])
            if older >= 0:
                dq_accum.add(dq.target.accumulator, older, d_q, warpgroup * ROWS, spec)
        logits = warpgroup_mma_wait((2 if lag == 2 and not knob(spec.x, "dqfirst") else 0) if latedp else len(v), deps=[pending_scores])
        first_query = query_start_at(cursor, params.work, spec)
        weights = _recompute_weights(logits, key_row, lse_delta, base, has_shifts, first_query, first_key, params, spec)
        if lag == 2 and not knob(spec.x, "dqfirst"):
            d_q = warpgroup_mma_wait(0, deps=[pending_d_q])
            if older >= 0:
                dq_accum.add(dq.target.accumulator, older, d_q, warpgroup * ROWS, spec)
            pending_d_v = tile_ops.start_matmul(d_v, weights.to(spec.dtype), d_out)
            pending_d_weights = tile_ops.start_matmul_nt(v, d_out, spec.v)
            d_weights = warpgroup_mma_wait(0, deps=[pending_d_weights])
        else:
            if latedp:
                pending_d_weights = tile_ops.start_matmul_nt(v, d_out, spec.v)
            pending_d_v = tile_ops.start_matmul(d_v, weights.to(spec.dtype), d_out)
            d_weights = warpgroup_mma_wait(len(d_v), deps=[pending_d_weights])
        d_scores = (weights * (d_weights - _load_row(lse_delta, DELTA))).to(spec.dtype)
        if lag == 1 and knob(spec.x, "dqfirst"):
            pending_d_q = _start_dq(storage, following, warpgroup, spec)
        pending_d_k = tile_ops.start_matmul(d_k, d_scores, q)
        if lag == 1 and not knob(spec.x, "dqfirst"):
            pending_d_q = _start_dq(storage, following, warpgroup, spec)
        storage.d_scores.index(ring * 2 + slab).store(d_scores)
        if lag == 1 and knob(spec.x, "dqfirst"):
            d_q = warpgroup_mma_wait(1, deps=[pending_d_q])
            if previous >= 0:
                dq_accum.add(dq.target.accumulator, previous, d_q, warpgroup * ROWS, spec)
        d_k = tile_ops.wait_matmul(pending_d_k, 0)
        d_v = tile_ops.wait_matmul(pending_d_v, 0)
        if lag == 1 and not knob(spec.x, "dqfirst"):
            d_q = warpgroup_mma_wait(0, deps=[pending_d_q])
        fence_async_shared()
        _arrive(12 - 3 * (1 - warpgroup) - ring, 256)
        consumer_release(storage.pipeline, state)
        if lag == 1 and not knob(spec.x, "dqfirst"):
            if previous >= 0:
                dq_accum.add(dq.target.accumulator, previous, d_q, warpgroup * ROWS, spec)
        older = previous
        previous = _flat_tile_index(cursor, dq, spec)
        ring = following
        cursor = next_cursor(cursor, params.sizes)
    for i in gl.static_range(lag):
        ring = gl.where(ring == lag, 0, ring + 1)
        d_q = warpgroup_mma_wait(0, deps=[_start_dq(storage, ring, warpgroup, spec)])
        tile = older if i + 1 < lag else previous
        if tile >= 0:
            dq_accum.add(dq.target.accumulator, tile, d_q, warpgroup * ROWS, spec)
    _store(results.d_key, results.partial_d_key, scaled(d_k, params.scoring.scale), first_key, params, spec.qk, spec)
    _store(results.d_value, results.partial_d_value, d_v, first_key, params, spec.v, spec)
