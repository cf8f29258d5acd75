"""Which tiles a program visits, and which of them it must test element by element."""

from typing import NamedTuple

import triton
import triton.language as tl

from .sequences import Sequence
from .spec import Spec


class Span(NamedTuple):
    """Positions first <= inner_first <= inner_stop, all on tile boundaries, and stop.

    Inner tiles lie wholly inside the sequence and the visible band. The tiles on either side of them are edge tiles.
    Only inner tiles are pipelined. Over few keys that costs more waiting than it saves tests, so a `one_loop` kernel
    has no inner tiles of keys and pipelines its edge tiles.
    """

    first: tl.tensor
    inner_first: tl.tensor
    inner_stop: tl.tensor
    stop: tl.tensor


@triton.jit
def edge_stop(span: Span) -> tl.tensor:
    """One loop walks both edges, from span.first to here, and `edge_start` steps it over the inner tiles."""
    return span.stop - (span.inner_stop - span.inner_first)


@triton.jit
def edge_start(span: Span, step: tl.tensor) -> tl.tensor:
    return step + tl.where(step >= span.inner_first, span.inner_stop - span.inner_first, 0)


@triton.jit
def all_edge(span: Span, wanted: tl.tensor) -> Span:
    """If `wanted`, the same tiles with none of them inner."""
    return Span(span.first, span.inner_first, tl.where(wanted, span.inner_first, span.inner_stop), span.stop)


@triton.jit
def in_band(sequence: Sequence, queries: tl.tensor, keys: tl.tensor, spec: Spec) -> tl.tensor:
    """The rule that the two spans below solve for whole tiles. For queries past the end, see `terms.read_terms`."""
    stop = sequence.keys
    if spec.causal:
        stop = tl.minimum(queries + sequence.diagonal + 1, stop)
    return keys < stop


@triton.jit
def key_span(sequence: Sequence, first_query: tl.tensor, spec: Spec) -> Span:
    """The keys that a tile of queries sees."""
    seen_by_any = sequence.keys
    seen_by_all = sequence.keys
    if spec.causal:
        query_stop = tl.minimum(first_query + spec.block_q, sequence.queries)
        seen_by_any = tl.minimum(query_stop + sequence.diagonal, sequence.keys)
        seen_by_all = tl.minimum(tl.maximum(first_query + sequence.diagonal + 1, 0), sequence.keys)
    first = tl.cast(0, tl.int32)
    return Span(first, first, first if spec.one_loop else seen_by_all // spec.block_k * spec.block_k, seen_by_any)


@triton.jit
def query_span(sequence: Sequence, first_key: tl.tensor, first: tl.tensor, stop: tl.tensor, spec: Spec) -> Span:
    """Of the queries from `first` to `stop`, those that see a tile of keys."""
    stop = tl.minimum(stop, sequence.queries)
    inner_first = first
    if spec.causal:
        sees_any = tl.maximum(first_key - sequence.diagonal, 0)
        sees_all = tl.maximum(first_key + spec.block_k - 1 - sequence.diagonal, 0)
        first = tl.maximum(first, sees_any // spec.block_q * spec.block_q)
        inner_first = tl.maximum(first, tl.cdiv(sees_all, spec.block_q) * spec.block_q)
    inner_stop = tl.maximum(stop // spec.block_q * spec.block_q, first)
    return Span(first, tl.minimum(inner_first, inner_stop), inner_stop, stop)
