"""A row's running peak and sum, and how they are saved for backward.

They are saved apart, in natural units, as statistics[0] and statistics[1] of a (2, batch, head, query) tensor: one
float32 log-sum-exp would lose the sum beside a huge peak.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .scores import LN_2, LOG2_E, Scorer, below_peak, row_peak
from .sequences import Sequence, Sizes, head_number
from .spec import Spec


class Running(NamedTuple):
    peak: tl.tensor  # -inf until the row has seen a key
    total: tl.tensor  # of exp(score - peak)


class Statistics(NamedTuple):
    """Where one head's peaks and sums are."""

    peaks: tl.tensor
    totals: tl.tensor
    rows: tl.tensor


@triton.jit
def start_rows(count: tl.constexpr) -> Running:
    return Running(tl.full((count,), -float("inf"), tl.float32), tl.full((count,), 0.0, tl.float32))


@triton.jit
def finite(peak: tl.tensor) -> tl.tensor:
    # Only what is subtracted is replaced. A running peak of 0 would make very negative rows underflow.
    return tl.where(peak == -float("inf"), 0.0, peak)


@triton.jit
def absorb(running: Running, scores: tl.tensor, scorer: Scorer, spec: Spec) -> tl.tuple:
    """(the new state, this tile's unnormalised weights, the factor by which earlier weights shrink)."""
    peak = tl.maximum(running.peak, row_peak(scores, scorer, spec))
    base = finite(peak)
    weights = below_peak(scores, base[:, None], scorer, spec)
    decay = tl.exp2((running.peak - base) * (1.0 if spec.folded else LOG2_E))
    return Running(peak, running.total * decay + tl.sum(weights, 1)), weights, decay


@triton.jit
def reciprocal(total: tl.tensor) -> tl.tensor:
    """1 / total, but finite for a row with no visible key, whose weights are all 0 anyway."""
    return 1.0 / tl.where(total == 0.0, 1.0, total)


@triton.jit
def statistics_at(pointer: tl.tensor, sizes: Sizes, sequence: Sequence, head: tl.tensor) -> Statistics:
    peaks = pointer + head_number(sizes, sequence, head) * sizes.queries
    return Statistics(peaks, peaks + tl.cast(sizes.batches, tl.int64) * sizes.heads * sizes.queries, sequence.queries)


@triton.jit
def save(statistics: Statistics, queries: tl.tensor, running: Running, spec: Spec) -> None:
    peak = running.peak
    total = running.total
    if spec.folded:
        # Changing base rounds the peak. The sum takes up the difference, here and in `restore`.
        peak = running.peak * LN_2
        total = total * tl.exp2(tl.fma(-finite(peak), LOG2_E, finite(running.peak)))
    tl.store(statistics.peaks + queries, peak, mask=queries < statistics.rows)
    tl.store(statistics.totals + queries, total, mask=queries < statistics.rows)


@triton.jit
def restore(statistics: Statistics, queries: tl.tensor, spec: Spec) -> tl.tuple:
    """(base, share), such that a weight is below_peak(score, base) * share.

    In a folded kernel the base is the whole log-sum-exp, and the share only undoes its rounding. So the share is 1
    to half precision unless the scores are in the thousands.
    """
    peak = finite(tl.load(statistics.peaks + queries, mask=queries < statistics.rows, other=0.0))
    share = reciprocal(tl.load(statistics.totals + queries, mask=queries < statistics.rows, other=0.0))
    base = peak
    if spec.folded:
        log_total = -tl.log2(share)
        base = tl.fma(peak, LOG2_E, log_total)
        share = tl.exp2(tl.fma(-peak, LOG2_E, base) - log_total)
    return base, share
