"""output = dropout(softmax(scores)) @ value. A program owns a tile of queries and walks the keys."""

from typing import NamedTuple

import triton
import triton.language as tl

from .bounds import edge_start, edge_stop, key_span
from .dropout import kept
from .ordering import wait_for_inputs
from .scores import Scorer, Scoring, score, scorer_at
from .sequences import Sizes, query_program
from .softmax import Running, absorb, output_share, save, start_rows, statistics_at
from .spec import Spec
from .views import Matrix, View, add_weighted, load, matrix, pair_products, scaled, store, zeros


class Work(NamedTuple):
    """What stays the same while a program walks the keys."""

    q: tl.tuple
    queries: tl.tensor
    key: Matrix
    value: Matrix
    scorer: Scorer


@triton.jit
def _tile(running: Running, total: tl.tuple, work: Work, start: tl.tensor, edge: tl.constexpr, spec: Spec) -> tl.tuple:
    queries = work.queries[:, None]
    keys = start + tl.arange(0, spec.block_k)[None, :]
    k = load(work.key, start, spec.block_k, spec.qk, edge)
    scores = score(pair_products(work.q, k, spec), work.scorer, queries, keys, edge, spec)
    running, weights, decay = absorb(running, scores, work.scorer, spec)
    if spec.dropout:
        weights = tl.where(kept(work.scorer.pattern, queries, keys), weights, 0.0)
    v = load(work.value, start, spec.block_k, spec.v, edge)
    return running, add_weighted(scaled(total, decay[:, None]), weights, v, spec)


@triton.jit
def _walk_keys(work: Work, first_query: tl.tensor, spec: Spec) -> tl.tuple:
    running = start_rows(spec.block_q)
    total = zeros(spec.block_q, spec.v)
    span = key_span(work.scorer.sequence, first_query, spec)
    if not spec.one_loop:
        for start in tl.range(span.inner_first, span.inner_stop, spec.block_k):
            running, total = _tile(running, total, work, start, False, spec)
    for step in tl.range(span.first, edge_stop(span), spec.block_k, num_stages=spec.edge_stages):
        running, total = _tile(running, total, work, edge_start(span, step), True, spec)
    return running, total


@triton.jit
def attention_forward(
    query: View, key: View, value: View, output: View, statistics: tl.tensor, scoring: Scoring, sizes: Sizes, spec: Spec
) -> None:
    wait_for_inputs(spec)
    sequence, head, key_head, first_query = query_program(tl.program_id(0), sizes, spec)
    work = Work(
        load(matrix(query, sequence.batch, head, sequence.queries), first_query, spec.block_q, spec.qk, True),
        first_query + tl.arange(0, spec.block_q),
        matrix(key, sequence.batch, key_head, sequence.keys),
        matrix(value, sequence.batch, key_head, sequence.keys),
        scorer_at(scoring, sizes, sequence, head, spec),
    )
    running, total = _walk_keys(work, first_query, spec)
    share = output_share(running, work.scorer, output.pointer.dtype.element_ty, spec)
    if spec.dropout:
        share = share * scoring.dropout.gain
    target = matrix(output, sequence.batch, head, sequence.queries)
    store(target, first_query, scaled(total, share[:, None]), spec.v)
    save(statistics_at(statistics, sizes, sequence, head), work.queries, running, spec)
