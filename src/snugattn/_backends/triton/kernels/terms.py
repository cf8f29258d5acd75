"""What each query contributes to the scores' gradient, and the kernel that works it out before the others run.

With weights P = softmax(scores), dP = dropout(d_output @ value.T) and offset = rowsum(d_output * output) - d_lse,
the scores' gradient is dS = P * (dP - offset).

Terms are stored side by side, as (batch, head, query, 4) float32: base, offset, share, drift. One wide load then
serves a tile in which queries are columns, where a load for each term costs a fifth more instructions.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .ordering import wait_for_inputs
from .sequences import Sequence, Sizes, head_number, query_program
from .softmax import restore, statistics_at
from .spec import Spec
from .views import View, load, matrix, row_products

WIDTH = tl.constexpr(4)
# The drift is the largest |share - 1| among the queries of one program, which has a multiple of this many.
_DRIFT_STEP = tl.constexpr(16)
_DRIFT_BLOCK = tl.constexpr(256)


class Operands(NamedTuple):
    """What the gradient kernels read."""

    query: View
    key: View
    value: View
    d_output: View
    terms: tl.tensor


class Terms(NamedTuple):
    """P = below_peak(score, base) * share."""

    base: tl.tensor
    offset: tl.tensor
    share: tl.tensor


@triton.jit
def terms_at(pointer: tl.tensor, sizes: Sizes, sequence: Sequence, head: tl.tensor) -> tl.tensor:
    return pointer + head_number(sizes, sequence, head) * sizes.queries * WIDTH


@triton.jit
def _pointers(terms: tl.tensor, queries: tl.tensor, count: tl.constexpr) -> tl.tensor:
    return terms + (queries[:, None] * WIDTH + tl.arange(0, count)[None, :])


@triton.jit
def _load(pointers: tl.tensor, inside: tl.tensor, edge: tl.constexpr) -> tl.tensor:
    if edge:
        values = tl.load(pointers, mask=inside, other=0.0)
    else:
        values = tl.load(pointers)
    return values


@triton.jit
def read_terms(
    terms: tl.tensor, queries: tl.tensor, sequence: Sequence, key_axis: tl.constexpr, edge: tl.constexpr, spec: Spec
) -> Terms:
    """The terms, with an axis for the keys.

    A query past the end gets an infinite base, so that its weights are 0. The inner tiles of a folded kernel get a
    share of 1, and their caller looks at the drift.
    """
    with_share: tl.constexpr = edge or not spec.folded
    inside = queries < sequence.queries
    share = tl.full(queries.shape, 1.0, tl.float32)
    if key_axis == 1 or not spec.wide_terms:
        base = _load(terms + queries * WIDTH, inside, edge)
        offset = _load(terms + queries * WIDTH + 1, inside, edge)
        if with_share:
            share = _load(terms + queries * WIDTH + 2, inside, edge)
    elif with_share:
        stored = _load(_pointers(terms, queries, WIDTH), inside[:, None], edge)
        even, odd = tl.split(tl.reshape(stored, (queries.shape[0], 2, 2)))
        base, share = tl.split(even)
        offset, _drift = tl.split(odd)
    else:
        base, offset = tl.split(_load(_pointers(terms, queries, 2), inside[:, None], edge))
    if edge:
        base = tl.where(inside, base, float("inf"))
    return Terms(tl.expand_dims(base, key_axis), tl.expand_dims(offset, key_axis), tl.expand_dims(share, key_axis))


@triton.jit
def largest_drift(terms: tl.tensor, first: tl.tensor, stop: tl.tensor) -> tl.tensor:
    """At least the largest |share - 1| of these queries."""
    drift = tl.full((_DRIFT_BLOCK,), 0.0, tl.float32)
    for start in tl.range(first, stop, _DRIFT_BLOCK * _DRIFT_STEP, num_stages=1):
        queries = start + tl.arange(0, _DRIFT_BLOCK) * _DRIFT_STEP
        drift = tl.maximum(drift, tl.load(terms + (queries * WIDTH + 3), mask=queries < stop, other=0.0))
    return tl.max(drift, 0)


@triton.jit
def attention_prepare(
    output: View, d_output: View, statistics: tl.tensor, d_lse: tl.tensor, terms: tl.tensor, sizes: Sizes, spec: Spec
) -> None:
    wait_for_inputs(spec)
    sequence, head, _key_head, start = query_program(tl.program_id(0), sizes, spec)
    queries = start + tl.arange(0, spec.block_q)
    inside = queries < sequence.queries
    out = load(matrix(output, sequence.batch, head, sequence.queries), start, spec.block_q, spec.v, True)
    d_out = load(matrix(d_output, sequence.batch, head, sequence.queries), start, spec.block_q, spec.v, True)
    base, share = restore(statistics_at(statistics, sizes, sequence, head), queries, spec)
    offset = row_products(out, d_out)
    if spec.lse_gradient:
        offset -= tl.load(d_lse + head_number(sizes, sequence, head) * sizes.queries + queries, mask=inside, other=0.0)
    drift = tl.broadcast_to(tl.max(tl.abs(share - 1.0), 0), share.shape)
    stored = tl.reshape(tl.join(tl.join(base, share), tl.join(offset, drift)), (spec.block_q, WIDTH))
    tl.store(_pointers(terms_at(terms, sizes, sequence, head), queries, WIDTH), stored, mask=inside[:, None])
