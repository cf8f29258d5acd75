"""A row's running peak and sum, and how they are saved for backward.

They are saved apart, in natural units, as statistics[0] and statistics[1] of a (2, batch, head, query) tensor: one
float32 log-sum-exp would lose the sum beside a huge peak.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .scores import LN_2, LOG2_E, Scorer, as_peak, below_peak
from .sequences import Sequence, Sizes, head_number
from .spec import Spec

_LANES = tl.constexpr(8)  # neighbouring columns of a product, after which the threads that hold them repeat
_FARTHEST_PEAK = tl.constexpr(2.0**28)


class Running(NamedTuple):
    top_score: tl.tensor  # -inf until the row has seen a key
    peak: tl.tensor
    total: tl.tensor  # of exp(score - peak), in the form of `no_sums`


class Statistics(NamedTuple):
    """Where one head's peaks and sums are."""

    peaks: tl.tensor
    totals: tl.tensor


@triton.jit
def no_sums(spec: Spec) -> tl.tensor:
    """With `lane_sums` a row's sum is kept in _LANES parts, which no thread needs another to add to."""
    if spec.lane_sums:
        total = tl.full((spec.block_q, _LANES), 0.0, tl.float32)
    else:
        total = tl.full((spec.block_q,), 0.0, tl.float32)
    return total


@triton.jit
def some_sums(values: tl.tensor, spec: Spec) -> tl.tensor:
    """Of a tile's rows, in that form."""
    if spec.lane_sums:
        values = tl.reshape(values, (spec.block_q, spec.block_k // _LANES, _LANES))
    return tl.sum(values, 1)


@triton.jit
def row_sums(sums: tl.tensor, spec: Spec) -> tl.tensor:
    if spec.lane_sums:
        sums = tl.sum(sums, 1)
    return sums


@triton.jit
def start_rows(spec: Spec) -> Running:
    lowest = tl.full((spec.block_q,), -float("inf"), tl.float32)
    return Running(lowest, lowest, no_sums(spec))


@triton.jit
def finite(peak: tl.tensor) -> tl.tensor:
    # Only what is subtracted is replaced. A running peak of 0 would make very negative rows underflow.
    return tl.where(peak == -float("inf"), 0.0, peak)


@triton.jit
def absorb(running: Running, scores: tl.tensor, scorer: Scorer, spec: Spec) -> tl.tuple:
    """(the new state, this tile's unnormalised weights, the factor by which earlier weights shrink)."""
    top_score = tl.maximum(running.top_score, tl.max(scores, 1))
    peak = as_peak(top_score, scorer, spec)
    base = finite(peak)
    weights = below_peak(scores, base[:, None], scorer, spec)
    decay = tl.exp2((running.peak - base) * (1.0 if spec.folded else LOG2_E))
    if spec.lane_sums:
        lanes = some_sums(weights, spec)
        total = running.total * decay[:, None] + lanes
    else:
        total = running.total * decay + some_sums(weights, spec)
    return Running(top_score, peak, total), weights, decay


@triton.jit
def reciprocal(total: tl.tensor) -> tl.tensor:
    """1 / total, but finite for a row with no visible key, whose weights are all 0 anyway."""
    return 1.0 / tl.where(total == 0.0, 1.0, total)


@triton.jit
def undo_rounding(share: tl.tensor, top_weight: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """A folded peak is rounded, so with scores in the thousands the top weight is not quite 1, and `dtype` rounds it.
    Such a row is all top weight. Undoing that rounding makes it return its value exactly."""
    return share * (top_weight / top_weight.to(dtype).to(tl.float32))


@triton.jit
def in_natural_units(peak: tl.tensor, total: tl.tensor) -> tl.tuple:
    """Changing a folded peak's base rounds it. The sum takes up the difference, here and in `restore`."""
    natural = peak * LN_2
    return natural, total * tl.exp2(tl.fma(-finite(natural), LOG2_E, finite(peak)))


@triton.jit
def finish(running: Running, sink: tl.tensor, scorer: Scorer, dtype: tl.constexpr, spec: Spec) -> tl.tuple:
    """(the peak and the sum to save, what turns the sum of weighted values into the output)."""
    peak = running.peak
    total = row_sums(running.total, spec)
    share = reciprocal(total)
    if spec.folded:
        share = undo_rounding(share, below_peak(finite(running.top_score), finite(peak), scorer, spec), dtype)
        peak, total = in_natural_units(peak, total)
    if spec.sinks:
        top = tl.maximum(peak, sink)
        of_keys = total * tl.exp2((peak - finite(top)) * LOG2_E)
        total = of_keys + tl.exp2((sink - finite(top)) * LOG2_E)
        share = share * (of_keys * reciprocal(total))
        peak = top
    return peak, total, share


@triton.jit
def statistics_at(pointer: tl.tensor, sizes: Sizes, sequence: Sequence, head: tl.tensor) -> Statistics:
    peaks = pointer + head_number(sizes, sequence, head) * sizes.queries
    return Statistics(peaks, peaks + tl.cast(sizes.batches, tl.int64) * sizes.heads * sizes.queries)


@triton.jit
def save(statistics: Statistics, queries: tl.tensor, wanted: tl.tensor, peak: tl.tensor, total: tl.tensor) -> None:
    tl.store(statistics.peaks + queries, peak, mask=wanted)
    tl.store(statistics.totals + queries, total, mask=wanted)


@triton.jit
def restore(statistics: Statistics, queries: tl.tensor, wanted: tl.tensor, folded: tl.constexpr) -> tl.tuple:
    """(base, share), such that a weight is below_peak(score, base) * share.

    In a folded kernel the base is the whole log-sum-exp, and the share only undoes its rounding. So the share is 1
    to half precision unless the scores are in the thousands.
    """
    peak = finite(tl.load(statistics.peaks + queries, mask=wanted, other=0.0))
    share = reciprocal(tl.load(statistics.totals + queries, mask=wanted, other=0.0))
    base = peak
    if folded:
        # Only a sink can put the peak this far out, and then every key's weight is 0 whatever the base is.
        peak = tl.minimum(tl.maximum(peak, -_FARTHEST_PEAK), _FARTHEST_PEAK)
        log_total = -tl.log2(share)
        base = tl.fma(peak, LOG2_E, log_total)
        share = tl.exp2(tl.fma(-peak, LOG2_E, base) - log_total)
    return base, share
