"""What each query contributes to the scores' gradient, and the kernel that works it out before the others run.

With weights P = softmax(scores), dP = dropout(d_output @ value.T) and offset = rowsum(d_output * output) - d_lse,
the scores' gradient is dS = P * (dP - offset).

Terms are stored side by side, as (query, 4) float32: base, offset, share, and one unused. One wide load then serves a
tile in which queries are columns, where a load for each term costs a fifth more instructions. After a head's terms come
its drifts: for every DRIFT_STEP queries, a bound on their |share - 1|.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .grid import query_program
from .ordering import let_next_kernel_start, wait_for_inputs
from .sequences import Range, Sequence, Sizes, head_number, inside
from .softmax import restore, statistics_at
from .spec import Spec
from .views import View, load, matrix, row_products

WIDTH = tl.constexpr(4)
DRIFT_STEP = tl.constexpr(16)
_DRIFT_BLOCK = tl.constexpr(512)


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
    rows = sizes.queries + tl.cdiv(sizes.queries, DRIFT_STEP * WIDTH)
    return pointer + head_number(sizes, sequence, head) * rows * WIDTH


@triton.jit
def _pointers(terms: tl.tensor, queries: tl.tensor, count: tl.constexpr) -> tl.tensor:
    return terms + (queries[:, None] * WIDTH + tl.arange(0, count)[None, :])


@triton.jit
def _load(pointers: tl.tensor, exists: tl.tensor, guarded: tl.constexpr) -> tl.tensor:
    if guarded:
        values = tl.load(pointers, mask=exists, other=0.0)
    else:
        values = tl.load(pointers)
    return values


@triton.jit
def read_terms(
    terms: tl.tensor,
    queries: tl.tensor,
    rows: Range,
    key_axis: tl.constexpr,
    guarded: tl.constexpr,
    with_share: tl.constexpr,
    spec: Spec,
) -> Terms:
    """The terms, with an axis for the keys. A share that is not asked for is 1.

    A query outside the rows reads as zeros.
    """
    exists = inside(rows, queries)
    share = tl.full(queries.shape, 1.0, tl.float32)
    if key_axis == 1 or spec.terms_read == 1:
        base = _load(terms + queries * WIDTH, exists, guarded)
        offset = _load(terms + queries * WIDTH + 1, exists, guarded)
        if with_share:
            share = _load(terms + queries * WIDTH + 2, exists, guarded)
    elif with_share or spec.terms_read == WIDTH:
        stored = _load(_pointers(terms, queries, WIDTH), exists[:, None], guarded)
        even, odd = tl.split(tl.reshape(stored, (queries.shape[0], 2, 2)))
        base, stored_share = tl.split(even)
        if with_share:
            share = stored_share
        offset, _unused = tl.split(odd)
    else:
        base, offset = tl.split(_load(_pointers(terms, queries, 2), exists[:, None], guarded))
    return Terms(tl.expand_dims(base, key_axis), tl.expand_dims(offset, key_axis), tl.expand_dims(share, key_axis))


@triton.jit
def read_shares(terms: tl.tensor, queries: tl.tensor, rows: Range) -> tl.tensor:
    return tl.load(terms + queries * WIDTH + 2, mask=inside(rows, queries), other=0.0)


@triton.jit
def largest_drift(terms: tl.tensor, sizes: Sizes, first: tl.tensor, stop: tl.tensor) -> tl.tensor:
    """At least the largest |share - 1| of these queries."""
    drift = tl.full((_DRIFT_BLOCK,), 0.0, tl.float32)
    last = tl.cdiv(stop, DRIFT_STEP)
    for start in tl.range(first // DRIFT_STEP, last, _DRIFT_BLOCK, num_stages=1):
        steps = start + tl.arange(0, _DRIFT_BLOCK)
        drift = tl.maximum(drift, tl.load(terms + sizes.queries * WIDTH + steps, mask=steps < last, other=0.0))
    return tl.max(drift, 0)


@triton.jit
def attention_prepare(
    output: View, d_output: View, statistics: tl.tensor, d_lse: tl.tensor, terms: tl.tensor, sizes: Sizes, spec: Spec
) -> None:
    wait_for_inputs(spec)
    if spec.early_launch:
        let_next_kernel_start()
    sequence, head, _key_head, start = query_program(tl.program_id(0), sizes, None, spec)
    queries = start + tl.arange(0, spec.block_q)
    exists = queries < sizes.queries
    out = load(matrix(output, sequence.batch, head, sequence.queries), start, spec.block_q, spec.v, True)
    d_out = load(matrix(d_output, sequence.batch, head, sequence.queries), start, spec.block_q, spec.v, True)
    base, share = restore(statistics_at(statistics, sizes, sequence, head), queries, exists, spec.folded)
    offset = row_products(out, d_out)
    if spec.lse_gradient:
        offset -= tl.load(d_lse + head_number(sizes, sequence, head) * sizes.queries + queries, mask=exists, other=0.0)
    terms = terms_at(terms, sizes, sequence, head)
    stored = tl.reshape(tl.join(tl.join(base, share), tl.join(offset, offset)), (spec.block_q, WIDTH))
    tl.store(_pointers(terms, queries, WIDTH), stored, mask=exists[:, None])
    if spec.folded:
        steps = start // DRIFT_STEP + tl.arange(0, spec.block_q // DRIFT_STEP)
        drift = tl.max(tl.abs(share - 1.0), 0)
        tl.store(terms + sizes.queries * WIDTH + steps, drift, mask=steps * DRIFT_STEP < sizes.queries)
