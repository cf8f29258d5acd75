"""dQ = scale * dS @ key. A program owns a tile of queries and walks the keys."""

from typing import NamedTuple

import triton
import triton.language as tl

from .bounds import edge_start, edge_stop, key_span
from .scores import Scorer, Scoring, below_peak, dropped, score, scorer_at
from .sequences import Sizes, query_program
from .spec import Spec
from .terms import Operands, Terms, read_terms, terms_at
from .views import Matrix, View, add_weighted, load, matrix, pair_products, scaled, store, zeros


class Work(NamedTuple):
    """What stays the same while a program walks the keys."""

    q: tl.tuple
    d_out: tl.tuple
    terms: Terms
    queries: tl.tensor
    key: Matrix
    value: Matrix
    scorer: Scorer


@triton.jit
def _tile(d_q: tl.tuple, work: Work, start: tl.tensor, edge: tl.constexpr, spec: Spec) -> tl.tuple:
    keys = start + tl.arange(0, spec.block_k)[None, :]
    k = load(work.key, start, spec.block_k, spec.qk, edge)
    v = load(work.value, start, spec.block_k, spec.v, edge)
    products = pair_products(work.q, k, spec)
    d_weights = dropped(pair_products(work.d_out, v, spec), work.scorer, work.queries, keys, spec)
    scores = score(products, work.scorer, work.queries, keys, edge, spec)
    weights = below_peak(scores, work.terms.base, work.scorer, spec)
    if not spec.folded:
        weights = weights * work.terms.share
    return add_weighted(d_q, weights * (d_weights - work.terms.offset), k, spec)


@triton.jit
def _walk_keys(work: Work, first_query: tl.tensor, spec: Spec) -> tl.tuple:
    d_q = zeros(spec.block_q, spec.qk)
    span = key_span(work.scorer.sequence, first_query, spec)
    if not spec.one_loop:
        for start in tl.range(span.inner_first, span.inner_stop, spec.block_k):
            d_q = _tile(d_q, work, start, False, spec)
    for step in tl.range(span.first, edge_stop(span), spec.block_k, num_stages=spec.edge_stages):
        d_q = _tile(d_q, work, edge_start(span, step), True, spec)
    return d_q


@triton.jit
def query_gradient(
    program: tl.tensor, operands: Operands, d_query: View, scoring: Scoring, sizes: Sizes, spec: Spec
) -> None:
    sequence, head, key_head, first_query = query_program(program, sizes, spec)
    queries = first_query + tl.arange(0, spec.block_q)
    terms = read_terms(terms_at(operands.terms, sizes, sequence, head), queries, sequence, 1, True, spec)
    work = Work(
        load(matrix(operands.query, sequence.batch, head, sequence.queries), first_query, spec.block_q, spec.qk, True),
        load(
            matrix(operands.d_output, sequence.batch, head, sequence.queries), first_query, spec.block_q, spec.v, True
        ),
        terms,
        queries[:, None],
        matrix(operands.key, sequence.batch, key_head, sequence.keys),
        matrix(operands.value, sequence.batch, key_head, sequence.keys),
        scorer_at(scoring, sizes, sequence, head, spec),
    )
    d_q = _walk_keys(work, first_query, spec)
    # A folded share is so near 1 that it can wait until here without changing the range of dS.
    d_q = scaled(d_q, terms.share * scoring.scale if spec.folded else scoring.scale)
    store(matrix(d_query, sequence.batch, head, sequence.queries), first_query, d_q, spec.qk)
