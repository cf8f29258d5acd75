"""dQ = scale * dS @ key. A CTA owns a tile of queries and loops over the keys."""

from typing import NamedTuple

import triton
import triton.language as tl

from .common.backward_operands import Operands
from .common.block_lists import BlockLists
from .common.block_range import key_block_range
from .common.cta_tile import KeyValue, key_tiles_for, key_value_of, load_query_rows, store_query_rows
from .common.lse_delta import LseDelta, load_lse_delta, lse_delta_at
from .common.mainloop import mainloop, to_edge_loop_if
from .common.scores import (
    Scorer,
    Scoring,
    apply_dropout,
    compute_scores,
    load_tile_inputs,
    logits_of,
    recompute_weights,
    scorer_at,
    through_score_function,
    times_logit_slope,
)
from .common.seqlen import Sizes
from .common.spec import Spec
from .common.tile_ops import View, add_matmul, load_tile, matmul_nt, scaled, zeros
from .common.tile_scheduler import query_tile_of


class LearntGradient(NamedTuple):
    """Float32 sums of the learnt tensors' gradient. There are several, or CTAs would queue for one address."""

    pointer: tl.tensor
    sums: tl.tensor
    size: tl.tensor  # of each


class DqParams(NamedTuple):
    """What every step of dQ's main loop reads."""

    q: tl.tuple
    d_out: tl.tuple
    lse_delta: LseDelta
    has_shifts: tl.tensor  # whether any row's correction is a shift other than 0
    queries: tl.tensor
    kv: KeyValue
    scorer: Scorer
    first_query: tl.tensor
    learnt_total: tl.tensor


@triton.jit
def _step(
    d_q: tl.tuple, params: DqParams, start: tl.tensor, check_bounds: tl.constexpr, apply_mask: tl.tensor, spec: Spec
) -> tl.tuple:
    keys = start + tl.arange(0, spec.block_k)[None, :]
    k = load_tile(params.kv.key, start, spec.block_k, spec.qk, check_bounds)
    v = load_tile(params.kv.value, start, spec.block_k, spec.v, check_bounds)
    inputs = load_tile_inputs(params.scorer, params.queries, keys, start, start, apply_mask, spec)
    qk = matmul_nt(params.q, k, spec)
    d_weights = apply_dropout(matmul_nt(params.d_out, v, spec), params.scorer, params.queries, keys, spec)
    logits = logits_of(qk, params.scorer, spec)
    scores = compute_scores(logits, params.scorer, inputs, apply_mask, spec)
    has_shifts = params.has_shifts if check_bounds or spec.one_loop or spec.all_inner else False
    weights = recompute_weights(
        scores, params.lse_delta.base, params.lse_delta.correction, has_shifts, params.scorer, spec
    )
    d_scores = weights * (d_weights - params.lse_delta.delta)
    d_scores = through_score_function(
        d_scores, weights, logits, params.scorer, inputs, params.learnt_total, params.first_query, spec
    )
    return add_matmul(d_q, times_logit_slope(d_scores, logits, spec), k, spec)


@triton.jit
def compute_dq(
    cta: tl.tensor,
    operands: Operands,
    d_query: View,
    d_learnt: LearntGradient,
    lists: BlockLists,
    scoring: Scoring,
    sizes: Sizes,
    spec: Spec,
) -> None:
    tile = query_tile_of(cta, sizes, lists, spec)
    sequence, head = tile.sequence, tile.head
    queries = tile.first_query + tl.arange(0, spec.block_q)
    records = lse_delta_at(operands.lse_delta, sizes, sequence, head)
    lse_delta = load_lse_delta(records, queries, sequence.queries, 1, True, True, spec)
    bounds = key_block_range(sequence, tile.first_query, spec.block_q, spec)
    has_shifts = tl.cast(False, tl.int1)
    if spec.folded:
        has_shifts = tl.max(tl.abs(lse_delta.correction)) > 0.0
        bounds = to_edge_loop_if(bounds, has_shifts, spec)
    key_tiles = key_tiles_for(tile, bounds, lists, spec)
    params = DqParams(
        load_query_rows(operands.query, tile, spec.qk, spec),
        load_query_rows(operands.d_output, tile, spec.v, spec),
        lse_delta,
        has_shifts,
        queries[:, None],
        key_value_of(operands.key, operands.value, sequence, tile.key_head),
        scorer_at(scoring, sizes, sequence, head, spec),
        tile.first_query,
        d_learnt.pointer + cta % d_learnt.sums * d_learnt.size if spec.learns else cta,
    )
    d_q = mainloop(_step, zeros(spec.block_q, spec.qk), params, key_tiles, spec.block_k, spec)
    store_query_rows(d_query, tile, scaled(d_q, scoring.scale), spec.qk)
