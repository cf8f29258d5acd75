"""dK = scale * dS.T @ query and dV = dropout(P).T @ d_output. A CTA owns a tile of keys and loops over the queries.

Tiles of scores are (keys, queries), so that P.T and dS.T go from registers straight into the next matmul.

Few keys make few CTAs, so the work can be split: first a GQA group's heads, then the queries. Each split then leaves
float32 partial sums, which backward_combine_dkdv.py adds up.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .common.backward_operands import Operands
from .common.block_lists import BlockLists
from .common.block_range import BlockRange, all_edge_if, empty_if, query_block_range, split_of
from .common.cta_tile import load_key_rows, query_matrix, query_tiles_for
from .common.lse_delta import any_shift, load_lse_delta, load_shifts, lse_delta_at
from .common.mainloop import mainloop, to_edge_loop_if
from .common.scores import (
    Scorer,
    Scoring,
    apply_cheap_masks,
    apply_dropout,
    compute_scores,
    load_tile_inputs,
    logits_of,
    recompute_weights,
    scorer_at,
    subtract_shift,
    through_score_function,
    times_logit_slope,
)
from .common.seqlen import Sizes, inside
from .common.spec import Spec
from .common.tile_ops import (
    Matrix,
    View,
    add_matmul,
    head_matrix,
    load_tile,
    matmul_nt,
    scaled,
    store_tile,
    zero_unless,
    zeros,
)
from .common.tile_scheduler import KeyTile, key_tile_of


class KeyGradients(NamedTuple):
    """Where dK and dV are written."""

    d_key: View
    d_value: View
    splits: tl.tensor
    partial_d_key: View  # (split * batch, key head, key, feature), in float32; unused when there is one split
    partial_d_value: View


class DkdvParams(NamedTuple):
    """What every step of the main loop over one head's queries reads."""

    k: tl.tuple
    v: tl.tuple
    first_key: tl.tensor
    keys: tl.tensor
    query: Matrix
    d_output: Matrix
    lse_delta: tl.tensor
    has_shifts: tl.tensor  # whether any query's correction is a shift other than 0
    scorer: Scorer


@triton.jit
def _step(
    state: tl.tuple, params: DkdvParams, start: tl.tensor, check_bounds: tl.constexpr, apply_mask: tl.tensor, spec: Spec
) -> tl.tuple:
    d_k, d_v = state
    queries = start + tl.arange(0, spec.block_q)
    q = load_tile(params.query, start, spec.block_q, spec.qk, check_bounds)
    d_out = load_tile(params.d_output, start, spec.block_q, spec.v, check_bounds)
    lse_delta = load_lse_delta(params.lse_delta, queries, params.query.rows, 0, check_bounds, not spec.folded, spec)
    inputs = load_tile_inputs(params.scorer, queries[None, :], params.keys, start, params.first_key, apply_mask, spec)
    qk = matmul_nt(params.k, q, spec)
    d_weights = apply_dropout(matmul_nt(params.v, d_out, spec), params.scorer, queries[None, :], params.keys, spec)
    logits = logits_of(qk, params.scorer, spec)
    # Unmasked, a key outside the sequence may overflow, but only into its own rows of dK and dV, which are discarded.
    scores = compute_scores(logits, params.scorer, inputs, apply_mask, spec)
    if spec.folded and (check_bounds or spec.one_loop):  # noqa: SIM102 - only this is known at compile time
        if params.has_shifts:  # only then are they loaded, since a third float for each query is slow
            shifts = load_shifts(params.lse_delta, queries[None, :], params.query.rows)
            scores = subtract_shift(scores, shifts, params.scorer.scoring.gain)
    weights = recompute_weights(scores, lse_delta.base, lse_delta.correction, False, params.scorer, spec)
    d_v = add_matmul(d_v, apply_dropout(weights, params.scorer, queries[None, :], params.keys, spec), d_out, spec)
    d_scores = weights * (d_weights - lse_delta.delta)
    d_scores = through_score_function(d_scores, weights, logits, params.scorer, inputs, start, start, spec)
    return add_matmul(d_k, times_logit_slope(d_scores, logits, spec), q, spec), d_v


@triton.jit
def apply_key_masks(bounds: BlockRange, scorer: Scorer, keys: tl.tensor, spec: Spec) -> BlockRange:
    """Applies masks that are the same for every query, such as key padding, to the range of the main loop.

    They need no block list: the tile's keys alone say whether the loop is empty, masked throughout or not masked.
    """
    if spec.masks[0].present and not spec.listed:
        exists = inside(scorer.sequence.keys, keys)
        visible = apply_cheap_masks(exists, scorer, keys, keys, bounds.first, spec)
        bounds = empty_if(
            all_edge_if(bounds, tl.max((visible != exists).to(tl.int32)) != 0), tl.max(visible.to(tl.int32)) == 0
        )
    return bounds


@triton.jit
def store_dkdv(
    results: KeyGradients, tile: KeyTile, state: tl.tuple, scale: tl.tensor, sizes: Sizes, spec: Spec
) -> None:
    """Stores the main loop's accumulators, (dK / scale, dV), as the gradients or as this split's partial sums."""
    split, sequence, key_head, first_key = tile
    batch = sequence.batch
    d_k, d_v = scaled(state[0], scale), state[1]
    keys = first_key + tl.arange(0, spec.block_k)
    if spec.packed or spec.lengths:
        d_k = zero_unless(d_k, keys[:, None] < sequence.keys.stop)
        d_v = zero_unless(d_v, keys[:, None] < sequence.keys.stop)
    if results.splits == 1:
        store_tile(head_matrix(results.d_key, batch, key_head, sequence.owned_keys), first_key, d_k, spec.qk)
        store_tile(head_matrix(results.d_value, batch, key_head, sequence.owned_keys), first_key, d_v, spec.v)
    else:
        slot = split * sizes.batches + batch
        store_tile(head_matrix(results.partial_d_key, slot, key_head, sequence.owned_keys), first_key, d_k, spec.qk)
        store_tile(head_matrix(results.partial_d_value, slot, key_head, sequence.owned_keys), first_key, d_v, spec.v)


@triton.jit
def compute_dkdv(
    cta: tl.tensor,
    operands: Operands,
    results: KeyGradients,
    lists: BlockLists,
    scoring: Scoring,
    sizes: Sizes,
    spec: Spec,
) -> None:
    tile = key_tile_of(cta, sizes, lists, spec)
    split, sequence, key_head, first_key = tile
    keys = first_key + tl.arange(0, spec.block_k)
    head_splits = tl.minimum(results.splits, sizes.group) if spec.grouped else 1
    split_bounds = query_block_range(sequence, first_key, spec)
    split_bounds = split_of(split_bounds, split // head_splits, results.splits // head_splits, spec.block_q)
    k = load_key_rows(operands.key, tile, spec.qk, spec)
    v = load_key_rows(operands.value, tile, spec.v, spec)
    state = (zeros(spec.block_k, spec.qk), zeros(spec.block_k, spec.v))
    for index in range(tl.cdiv(sizes.group - split % head_splits, head_splits) if spec.grouped else 1):
        head = key_head * sizes.group + index * head_splits + split % head_splits
        lse_delta = lse_delta_at(operands.lse_delta, sizes, sequence, head)
        scorer = scorer_at(scoring, sizes, sequence, head, spec)
        bounds = apply_key_masks(split_bounds, scorer, keys, spec)
        has_shifts = tl.cast(False, tl.int1)
        if spec.folded:
            has_shifts = any_shift(lse_delta, sizes, bounds.first, bounds.stop)
            bounds = to_edge_loop_if(bounds, has_shifts, spec)
        query = query_matrix(operands.query, sequence, head)
        d_output = query_matrix(operands.d_output, sequence, head)
        params = DkdvParams(k, v, first_key, keys[:, None], query, d_output, lse_delta, has_shifts, scorer)
        state = mainloop(_step, state, params, query_tiles_for(tile, head, bounds, lists, spec), spec.block_q, spec)
    store_dkdv(results, tile, state, scoring.scale, sizes, spec)
