"""d_bias = dS, summed over the axes on which the bias is broadcast.

A CTA owns one tile of the result and loops over every tile of dS that falls on it. Nothing is added atomically, so the
result is deterministic, and no full-size dS is ever stored.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .common.backward_operands import Operands
from .common.cta_tile import query_matrix
from .common.lse_delta import load_lse_delta, lse_delta_at
from .common.pdl import wait_for_inputs
from .common.scores import (
    Scorer,
    Scoring,
    TileInputs,
    apply_dropout,
    compute_scores,
    load_tile_inputs,
    logits_of,
    recompute_weights,
    scorer_at,
    visible_keys,
)
from .common.seqlen import QUERIES, Sizes, find_sequence, sequence_at
from .common.spec import Spec
from .common.tile_ops import head_matrix, load_tile, matmul_nt


class TileIndex(NamedTuple):
    """The index of a tile of dS, or a count of tiles along each axis."""

    batch: tl.tensor
    head: tl.tensor
    query_tile: tl.tensor
    key_tile: tl.tensor


class BiasGradient(NamedTuple):
    """A dense (batches, heads, queries, keys) result. Each size is the scores' own, or 1 where they are summed.

    It may have any number of batches up to the scores'. Batch b of the scores is added to its batch b % batches.
    """

    pointer: tl.tensor
    batches: tl.tensor
    heads: tl.tensor
    queries: tl.tensor
    keys: tl.tensor


@triton.jit
def _unravel(index: tl.tensor, extent: TileIndex) -> TileIndex:
    rest = index // extent.key_tile
    slot = rest // extent.query_tile
    return TileIndex(slot // extent.head, slot % extent.head, rest % extent.query_tile, index % extent.key_tile)


@triton.jit
def _d_scores(operands: Operands, scorer: Scorer, inputs: TileInputs, spec: Spec) -> tl.tensor:
    first_query, first_key = inputs.start, inputs.first_key
    sequence = scorer.sequence
    batch = sequence.batch
    key_head = scorer.head // scorer.sizes.group
    q = load_tile(query_matrix(operands.query, sequence, scorer.head), first_query, spec.block_q, spec.qk, True)
    d_out = load_tile(query_matrix(operands.d_output, sequence, scorer.head), first_query, spec.block_q, spec.v, True)
    k = load_tile(head_matrix(operands.key, batch, key_head, sequence.keys), first_key, spec.block_k, spec.qk, True)
    v = load_tile(head_matrix(operands.value, batch, key_head, sequence.keys), first_key, spec.block_k, spec.v, True)

    records = lse_delta_at(operands.lse_delta, scorer.sizes, sequence, scorer.head)
    lse_delta = load_lse_delta(records, first_query + tl.arange(0, spec.block_q), sequence.queries, 1, True, True, spec)
    scores = compute_scores(logits_of(matmul_nt(q, k, spec), scorer, spec), scorer, inputs, True, spec)
    weights = recompute_weights(scores, lse_delta.base, lse_delta.correction, True, scorer, spec)
    d_weights = apply_dropout(matmul_nt(d_out, v, spec), scorer, inputs.queries, inputs.keys, spec)
    return weights * (d_weights - lse_delta.delta)


@triton.jit
def _add_sequence(acc: tl.tensor, operands: Operands, scorer: Scorer, at: TileIndex, spec: Spec) -> tl.tensor:
    first_query = at.query_tile * spec.block_q
    first_key = at.key_tile * spec.block_k
    queries = first_query + tl.arange(0, spec.block_q)[:, None]
    keys = first_key + tl.arange(0, spec.block_k)[None, :]
    inputs = load_tile_inputs(scorer, queries, keys, first_query, first_key, True, spec)
    if spec.left or spec.right or spec.lengths or spec.packed or spec.masks[0].present or spec.has_rule:
        visible = visible_keys(scorer, inputs, spec)
        if tl.max(visible.to(tl.int32)) != 0:
            acc += tl.where(visible, _d_scores(operands, scorer, inputs, spec), 0.0)
    else:
        acc += _d_scores(operands, scorer, inputs, spec)
    return acc


@triton.jit
def _add_tile(
    acc: tl.tensor, operands: Operands, scoring: Scoring, sizes: Sizes, at: TileIndex, spec: Spec
) -> tl.tensor:
    if spec.packed:  # the tile's queries may belong to several sequences
        last_query = tl.minimum((at.query_tile + 1) * spec.block_q, sizes.queries) - 1
        first = find_sequence(sizes, at.batch, QUERIES, at.query_tile * spec.block_q, 1, 0, spec)
        # Counted from 0, because Triton 3.4 fails on a loop that starts at a while loop's result.
        for step in range(find_sequence(sizes, at.batch, QUERIES, last_query, 1, 0, spec) + 1 - first):
            scorer = scorer_at(scoring, sizes, sequence_at(sizes, at.batch, first + step, spec), at.head, spec)
            acc = _add_sequence(acc, operands, scorer, at, spec)
    else:
        scorer = scorer_at(scoring, sizes, sequence_at(sizes, at.batch, 0, spec), at.head, spec)
        acc = _add_sequence(acc, operands, scorer, at, spec)
    return acc


@triton.jit
def _store(d_bias: BiasGradient, own: TileIndex, acc: tl.tensor, spec: Spec) -> None:
    queries = own.query_tile * spec.block_q + tl.arange(0, spec.block_q)[:, None]
    keys = own.key_tile * spec.block_k + tl.arange(0, spec.block_k)[None, :]
    # Along an axis of size 1 only position 0 is stored, so the sum may fill the whole axis.
    if d_bias.queries == 1:
        acc = tl.broadcast_to(tl.sum(acc, 0)[None, :], (spec.block_q, spec.block_k))
    if d_bias.keys == 1:
        acc = tl.broadcast_to(tl.sum(acc, 1)[:, None], (spec.block_q, spec.block_k))
    rows = (tl.cast(own.batch, tl.int64) * d_bias.heads + own.head) * d_bias.queries + queries
    in_bounds = (queries < d_bias.queries) & (keys < d_bias.keys)
    tl.store(d_bias.pointer + rows * d_bias.keys + keys, acc.to(d_bias.pointer.dtype.element_ty), mask=in_bounds)


@triton.jit
def attention_dbias(operands: Operands, d_bias: BiasGradient, scoring: Scoring, sizes: Sizes, spec: Spec) -> None:
    wait_for_inputs(spec)
    owners = TileIndex(
        d_bias.batches, d_bias.heads, tl.cdiv(d_bias.queries, spec.block_q), tl.cdiv(d_bias.keys, spec.block_k)
    )
    own = _unravel(tl.program_id(0), owners)
    summed = TileIndex(
        tl.cdiv(sizes.batches - own.batch, owners.batch),
        sizes.heads // owners.head,
        tl.cdiv(sizes.queries, spec.block_q) // owners.query_tile,
        tl.cdiv(sizes.keys, spec.block_k) // owners.key_tile,
    )
    acc = tl.full((spec.block_q, spec.block_k), 0.0, tl.float32)
    for index in range(summed.batch * summed.head * summed.query_tile * summed.key_tile):
        step = _unravel(index, summed)
        at = TileIndex(own[0] + step[0] * owners.batch, own[1] + step[1], own[2] + step[2], own[3] + step[3])
        acc = _add_tile(acc, operands, scoring, sizes, at, spec)
    _store(d_bias, own, acc, spec)
