"""From query-key products to scores and weights: the one definition that forward and backward share.

score = scale * product + bias, or -inf where the key is hidden. `queries` and `keys` are index tensors that
broadcast to the tile's shape, so the same code serves a tile and its transpose.

A `folded` kernel has no bias and a positive scale. It leaves the products unscaled and keeps row peaks in base 2,
so that a weight costs one multiply-add and one exponential. Other kernels subtract the peak before they change base,
because finfo.min * log2(e) would overflow.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .bounds import in_band
from .dropout import Dropout, Pattern, kept, pattern_at
from .sequences import Sequence, Sizes, head_number
from .spec import Spec, TableForm

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)


class Table(NamedTuple):
    """A (batch, head, query, key) mask or bias. A broadcast axis has stride 0."""

    pointer: tl.tensor
    batch_stride: tl.tensor
    head_stride: tl.tensor
    query_stride: tl.tensor
    key_stride: tl.tensor


class Scoring(NamedTuple):
    scale: tl.tensor
    mask: Table
    bias: Table
    dropout: Dropout


class Scorer(NamedTuple):
    """`Scoring`, narrowed to one head of one sequence."""

    sequence: Sequence
    scale: tl.tensor
    mask: Table
    bias: Table
    pattern: Pattern


@triton.jit
def _table_at(table: Table, batch: tl.tensor, head: tl.tensor) -> Table:
    offset = tl.cast(batch, tl.int64) * table.batch_stride + tl.cast(head, tl.int64) * table.head_stride
    return Table(table.pointer + offset, table.batch_stride, table.head_stride, table.query_stride, table.key_stride)


@triton.jit
def scorer_at(scoring: Scoring, sizes: Sizes, sequence: Sequence, head: tl.tensor, spec: Spec) -> Scorer:
    return Scorer(
        sequence,
        scoring.scale,
        _table_at(scoring.mask, sequence.batch, head),
        _table_at(scoring.bias, sequence.batch, head),
        pattern_at(scoring.dropout, head_number(sizes, sequence, head), spec.dropout),
    )


@triton.jit
def _look_up(table: Table, form: TableForm, sequence: Sequence, queries: tl.tensor, keys: tl.tensor) -> tl.tensor:
    pointers = table.pointer + (keys if form.unit_stride else keys.to(tl.int64) * table.key_stride)
    inside = keys < sequence.keys
    if form.per_query:
        pointers = pointers + queries.to(tl.int64) * table.query_stride
        inside = inside & (queries < sequence.queries)
    return tl.load(pointers, mask=inside, other=0)


@triton.jit
def score(
    products: tl.tensor, scorer: Scorer, queries: tl.tensor, keys: tl.tensor, edge: tl.constexpr, spec: Spec
) -> tl.tensor:
    scores = products
    if not spec.folded:
        scores = scores * scorer.scale
    if spec.bias.present:
        scores += _look_up(scorer.bias, spec.bias, scorer.sequence, queries, keys).to(tl.float32)
    if spec.mask.present:
        scores = tl.where(_look_up(scorer.mask, spec.mask, scorer.sequence, queries, keys) != 0, scores, -float("inf"))
    if edge:
        scores = tl.where(in_band(scorer.sequence, queries, keys, spec), scores, -float("inf"))
    return scores


@triton.jit
def dropped(values: tl.tensor, scorer: Scorer, queries: tl.tensor, keys: tl.tensor, spec: Spec) -> tl.tensor:
    if spec.dropout:
        values = values * tl.where(kept(scorer.pattern, queries, keys), scorer.pattern.gain, 0.0)
    return values


@triton.jit
def as_peak(top_score: tl.tensor, scorer: Scorer, spec: Spec) -> tl.tensor:
    if spec.folded:
        top_score = top_score * (scorer.scale * LOG2_E)
    return top_score


@triton.jit
def below_peak(scores: tl.tensor, peak: tl.tensor, scorer: Scorer, spec: Spec) -> tl.tensor:
    """exp(score - peak), for a peak above -inf."""
    if spec.folded:
        exponent = scores * (scorer.scale * LOG2_E) - peak
    else:
        exponent = (scores - peak) * LOG2_E
    return tl.exp2(exponent)
