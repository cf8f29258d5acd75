"""dK = scale * dS.T @ query and dV = dropout(P).T @ d_output. A program owns a tile of keys and walks the queries.

Tiles are (keys, queries), so that P.T and dS.T go from registers straight into the next product.

Few keys make few programs, so the queries can be cut into parts. Each part then leaves float32 sums, which
`attention_sum` adds in a fixed order.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .bounds import Span, all_edge, edge_start, edge_stop, query_span
from .ordering import wait_for_inputs
from .scores import Scorer, Scoring, below_peak, dropped, score, scorer_at
from .sequences import Sizes, key_program
from .spec import Head, Spec
from .terms import Operands, largest_drift, read_terms, terms_at
from .views import Matrix, View, add_weighted, added, load, matrix, pair_products, scaled, store, zeros


class KeyGradients(NamedTuple):
    d_key: View
    d_value: View
    parts: tl.tensor
    part_queries: tl.tensor  # a multiple of the tile
    partial_d_key: View  # (part x batch, key head, key, feature), in float32; unused when there is one part
    partial_d_value: View


class Work(NamedTuple):
    """What stays the same while a program walks one head's queries."""

    k: tl.tuple
    v: tl.tuple
    keys: tl.tensor
    query: Matrix
    d_output: Matrix
    terms: tl.tensor
    scorer: Scorer


@triton.jit
def _tile(d_k: tl.tuple, d_v: tl.tuple, work: Work, start: tl.tensor, edge: tl.constexpr, spec: Spec) -> tl.tuple:
    queries = start + tl.arange(0, spec.block_q)
    q = load(work.query, start, spec.block_q, spec.qk, edge)
    d_out = load(work.d_output, start, spec.block_q, spec.v, edge)
    terms = read_terms(work.terms, queries, work.scorer.sequence, 0, edge, spec)
    products = pair_products(work.k, q, spec)
    d_weights = dropped(pair_products(work.v, d_out, spec), work.scorer, queries[None, :], work.keys, spec)
    # In an inner tile a key past the end may overflow, but only into its own rows of dK and dV, which are not stored.
    scores = score(products, work.scorer, queries[None, :], work.keys, edge, spec)
    weights = below_peak(scores, terms.base, work.scorer, spec) * terms.share
    d_v = add_weighted(d_v, dropped(weights, work.scorer, queries[None, :], work.keys, spec), d_out, spec)
    return add_weighted(d_k, weights * (d_weights - terms.offset), q, spec), d_v


@triton.jit
def _walk_queries(d_k: tl.tuple, d_v: tl.tuple, work: Work, span: Span, spec: Spec) -> tl.tuple:
    if spec.folded:
        # Inner tiles leave the share out, which saves up to 15% (H200). Where a quarter of a rounding step of the
        # result would be lost that way, every tile takes the edge's route.
        step_size: tl.constexpr = 2.0 ** -work.k[0].dtype.fp_mantissa_width
        span = all_edge(span, largest_drift(work.terms, span.inner_first, span.inner_stop) > step_size / 4)
    for start in tl.range(span.inner_first, span.inner_stop, spec.block_q):
        d_k, d_v = _tile(d_k, d_v, work, start, False, spec)
    for step in tl.range(span.first, edge_stop(span), spec.block_q, num_stages=1):
        d_k, d_v = _tile(d_k, d_v, work, edge_start(span, step), True, spec)
    return d_k, d_v


@triton.jit
def key_gradients(
    program: tl.tensor, operands: Operands, results: KeyGradients, scoring: Scoring, sizes: Sizes, spec: Spec
) -> None:
    part, sequence, key_head, first_key = key_program(program, sizes, spec)
    batch = sequence.batch
    span = query_span(sequence, first_key, part * results.part_queries, (part + 1) * results.part_queries, spec)
    k = load(matrix(operands.key, batch, key_head, sequence.keys), first_key, spec.block_k, spec.qk, True)
    v = load(matrix(operands.value, batch, key_head, sequence.keys), first_key, spec.block_k, spec.v, True)
    d_k = zeros(spec.block_k, spec.qk)
    d_v = zeros(spec.block_k, spec.v)
    for member in range(sizes.group if spec.grouped else 1):
        head = key_head * sizes.group + member
        work = Work(
            k,
            v,
            first_key + tl.arange(0, spec.block_k)[:, None],
            matrix(operands.query, batch, head, sequence.queries),
            matrix(operands.d_output, batch, head, sequence.queries),
            terms_at(operands.terms, sizes, sequence, head),
            scorer_at(scoring, sizes, sequence, head, spec),
        )
        d_k, d_v = _walk_queries(d_k, d_v, work, span, spec)

    d_k = scaled(d_k, scoring.scale)
    if results.parts == 1:
        store(matrix(results.d_key, batch, key_head, sequence.keys), first_key, d_k, spec.qk)
        store(matrix(results.d_value, batch, key_head, sequence.keys), first_key, d_v, spec.v)
    else:
        slot = part * sizes.batches + batch
        store(matrix(results.partial_d_key, slot, key_head, sequence.keys), first_key, d_k, spec.qk)
        store(matrix(results.partial_d_value, slot, key_head, sequence.keys), first_key, d_v, spec.v)


@triton.jit
def _sum_into(target: View, partial: View, parts: tl.tensor, sizes: Sizes, head: Head, spec: Spec) -> None:
    _part, sequence, key_head, first_key = key_program(tl.program_id(0) // 2, sizes, spec)
    total = zeros(spec.block_k, head)
    for part in tl.range(parts, loop_unroll_factor=4):
        rows = matrix(partial, part * sizes.batches + sequence.batch, key_head, sequence.keys)
        total = added(total, load(rows, first_key, spec.block_k, head, True))
    store(matrix(target, sequence.batch, key_head, sequence.keys), first_key, total, head)


@triton.jit
def attention_sum(results: KeyGradients, sizes: Sizes, spec: Spec) -> None:
    """Even programs add up a tile of dK, odd ones a tile of dV."""
    wait_for_inputs(spec)
    if tl.program_id(0) % 2 == 0:
        _sum_into(results.d_key, results.partial_d_key, results.parts, sizes, spec.qk, spec)
    else:
        _sum_into(results.d_value, results.partial_d_value, results.parts, sizes, spec.v, spec)
