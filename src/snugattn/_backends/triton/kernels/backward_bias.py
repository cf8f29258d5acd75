"""d_bias = dS, summed over the axes on which the bias is broadcast.

A program owns one tile of the result and walks every tile of dS that falls on it. Nothing is added atomically, so
the bits repeat, and no full-size dS is ever stored.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .ordering import wait_for_inputs
from .scores import Scoring, below_peak, dropped, score, scorer_at
from .sequences import Sizes, sequence_at
from .spec import Spec
from .terms import Operands, read_terms, terms_at
from .views import load, matrix, pair_products


class Place(NamedTuple):
    """A position, or an extent, among the tiles of dS."""

    batch: tl.tensor
    head: tl.tensor
    query_tile: tl.tensor
    key_tile: tl.tensor


class BiasGradient(NamedTuple):
    """A dense (batches, heads, queries, keys) result. Each size is the scores' own, or 1 where they are summed."""

    pointer: tl.tensor
    batches: tl.tensor
    heads: tl.tensor
    queries: tl.tensor
    keys: tl.tensor


@triton.jit
def _unravel(index: tl.tensor, extent: Place) -> Place:
    rest = index // extent.key_tile
    slot = rest // extent.query_tile
    return Place(slot // extent.head, slot % extent.head, rest % extent.query_tile, index % extent.key_tile)


@triton.jit
def _tile(operands: Operands, scoring: Scoring, sizes: Sizes, at: Place, spec: Spec) -> tl.tensor:
    sequence = sequence_at(sizes, at.batch)
    key_head = at.head // sizes.group
    first_query = at.query_tile * spec.block_q
    first_key = at.key_tile * spec.block_k
    query = matrix(operands.query, at.batch, at.head, sequence.queries)
    d_output = matrix(operands.d_output, at.batch, at.head, sequence.queries)
    q = load(query, first_query, spec.block_q, spec.qk, True)
    d_out = load(d_output, first_query, spec.block_q, spec.v, True)
    k = load(matrix(operands.key, at.batch, key_head, sequence.keys), first_key, spec.block_k, spec.qk, True)
    v = load(matrix(operands.value, at.batch, key_head, sequence.keys), first_key, spec.block_k, spec.v, True)

    queries = first_query + tl.arange(0, spec.block_q)
    keys = first_key + tl.arange(0, spec.block_k)[None, :]
    terms = read_terms(terms_at(operands.terms, sizes, sequence, at.head), queries, sequence, 1, True, spec)
    scorer = scorer_at(scoring, sizes, sequence, at.head, spec)
    scores = score(pair_products(q, k, spec), scorer, queries[:, None], keys, True, spec)
    weights = below_peak(scores, terms.base, scorer, spec) * terms.share
    return weights * (dropped(pair_products(d_out, v, spec), scorer, queries[:, None], keys, spec) - terms.offset)


@triton.jit
def _store(d_bias: BiasGradient, own: Place, total: tl.tensor, spec: Spec) -> None:
    queries = own.query_tile * spec.block_q + tl.arange(0, spec.block_q)[:, None]
    keys = own.key_tile * spec.block_k + tl.arange(0, spec.block_k)[None, :]
    # Along an axis of size 1 only position 0 is stored, so the sum may fill the whole axis.
    if d_bias.queries == 1:
        total = tl.broadcast_to(tl.sum(total, 0)[None, :], (spec.block_q, spec.block_k))
    if d_bias.keys == 1:
        total = tl.broadcast_to(tl.sum(total, 1)[:, None], (spec.block_q, spec.block_k))
    rows = (tl.cast(own.batch, tl.int64) * d_bias.heads + own.head) * d_bias.queries + queries
    inside = (queries < d_bias.queries) & (keys < d_bias.keys)
    tl.store(d_bias.pointer + rows * d_bias.keys + keys, total.to(d_bias.pointer.dtype.element_ty), mask=inside)


@triton.jit
def attention_dbias(operands: Operands, d_bias: BiasGradient, scoring: Scoring, sizes: Sizes, spec: Spec) -> None:
    wait_for_inputs(spec)
    owners = Place(
        d_bias.batches, d_bias.heads, tl.cdiv(d_bias.queries, spec.block_q), tl.cdiv(d_bias.keys, spec.block_k)
    )
    summed = Place(
        sizes.batches // owners.batch,
        sizes.heads // owners.head,
        tl.cdiv(sizes.queries, spec.block_q) // owners.query_tile,
        tl.cdiv(sizes.keys, spec.block_k) // owners.key_tile,
    )
    own = _unravel(tl.program_id(0), owners)
    total = tl.full((spec.block_q, spec.block_k), 0.0, tl.float32)
    for index in range(summed.batch * summed.head * summed.query_tile * summed.key_tile):
        step = _unravel(index, summed)
        at = Place(own[0] + step[0], own[1] + step[1], own[2] + step[2], own[3] + step[3])
        total += _tile(operands, scoring, sizes, at, spec)
    _store(d_bias, own, total, spec)
