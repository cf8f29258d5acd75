"""Online softmax, and the statistics that it saves for backward.

The row max and row sum are saved apart, in natural units, as statistics[0] and statistics[1] of a (2, batch, head,
query) tensor: one float32 log-sum-exp would lose the sum beside a huge max.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .elementwise import LOG2_E
from .scores import Scorer, gain_for, unnormalised_weights
from .seqlen import SeqlenInfo, Sizes, flat_head_index
from .spec import Spec

LANES = tl.constexpr(8)  # neighbouring columns of an MMA accumulator, after which the threads that hold them repeat


class SoftmaxState(NamedTuple):
    max_score: tl.tensor  # -inf until the row has seen a key
    row_max: tl.tensor  # what the exponent subtracts: max_score, times the base-2 gain in a folded kernel
    row_sum: tl.tensor  # of the unnormalised weights, shaped as `zero_lane_sums` is


class StatisticsPointers(NamedTuple):
    """The addresses of one head's saved row max and row sum."""

    row_max: tl.tensor
    row_sum: tl.tensor


@triton.jit
def zero_lane_sums(spec: Spec) -> tl.tensor:
    """Zero row sums. With `spec.lane_sums` each is LANES partial sums, so adding to it needs no warp shuffle."""
    if spec.lane_sums:
        row_sum = tl.full((spec.block_q, LANES), 0.0, tl.float32)
    else:
        row_sum = tl.full((spec.block_q,), 0.0, tl.float32)
    return row_sum


@triton.jit
def lane_sums_of(values: tl.tensor, spec: Spec) -> tl.tensor:
    """The row sums of a tile, shaped as `zero_lane_sums` is."""
    if spec.lane_sums:
        values = tl.reshape(values, (spec.block_q, spec.block_k // LANES, LANES))
    return tl.sum(values, 1)


@triton.jit
def reduce_lane_sums(sums: tl.tensor, spec: Spec) -> tl.tensor:
    if spec.lane_sums:
        sums = tl.sum(sums, 1)
    return sums


@triton.jit
def softmax_init(spec: Spec) -> SoftmaxState:
    lowest = tl.full((spec.block_q,), -float("inf"), tl.float32)
    return SoftmaxState(lowest, lowest, zero_lane_sums(spec))


@triton.jit
def finite(row_max: tl.tensor) -> tl.tensor:
    """The row max to subtract: 0 in place of -inf, which would give NaN."""
    # The state keeps its -inf, since a running max of 0 would make very negative rows underflow.
    return tl.where(row_max == -float("inf"), 0.0, row_max)


@triton.jit
def exp_below(values: tl.tensor, row_max: tl.tensor) -> tl.tensor:
    """exp(values - row_max) in natural units, and 0 where both are -inf."""
    return tl.exp2((values - finite(row_max)) * LOG2_E)


@triton.jit
def rescale_between(row_max: tl.tensor, higher: tl.tensor, spec: Spec) -> tl.tensor:
    """The factor that brings sums of weights from a state's row max to a higher one, which must be `finite`."""
    return tl.exp2((row_max - higher) * (1.0 if spec.folded else LOG2_E))


@triton.jit
def softmax_step(softmax: SoftmaxState, scores: tl.tensor, scorer: Scorer, spec: Spec) -> tl.tuple:
    """Takes in a tile. Returns (the new state, its unnormalised weights, the factor that rescales the accumulator)."""
    max_score = tl.maximum(softmax.max_score, tl.max(scores, 1))
    row_max = max_score
    gain = tl.full(max_score.shape, 1.0, tl.float32)
    if spec.folded:
        gain = scorer.scoring.gain * LOG2_E
        # Float16 sums are taken only where no score is huge.
        gain = tl.broadcast_to(gain, max_score.shape) if spec.half_values else gain_for(max_score, gain)
        row_max = tl.fma(max_score, gain, 0.0)
    base = finite(row_max)
    weights = unnormalised_weights(scores, base[:, None], gain[:, None], spec)
    rescale = rescale_between(softmax.row_max, base, spec)
    if spec.lane_sums:
        lanes = lane_sums_of(weights, spec)
        row_sum = softmax.row_sum * rescale[:, None] + lanes
    else:
        row_sum = softmax.row_sum * rescale + lane_sums_of(weights, spec)
    return SoftmaxState(max_score, row_max, row_sum), weights, rescale


@triton.jit
def reciprocal(row_sum: tl.tensor) -> tl.tensor:
    """1 / row_sum, but finite for a row with no visible key, whose weights are all 0 anyway."""
    return 1.0 / tl.where(row_sum == 0.0, 1.0, row_sum)


@triton.jit
def folded_top_weight(max_score: tl.tensor, gain: tl.tensor) -> tl.tensor:
    """The weight of the score that set a folded row max. The gain is in natural units."""
    finite_max = finite(max_score)
    row_gain = gain_for(finite_max, gain * LOG2_E)
    return tl.exp2(tl.fma(finite_max, row_gain, -tl.fma(finite_max, row_gain, 0.0)))


@triton.jit
def finalize_folded(max_score: tl.tensor, row_sum: tl.tensor, gain: tl.tensor, dtype: tl.constexpr) -> tl.tuple:
    """`softmax_finalize` for a folded kernel, without sinks. The gain is in natural units.

    A folded row max is rounded, so with scores in the thousands the top weight is not quite 1. The saved sum is as if
    it were. Such a row is all top weight, and undoing that weight's rounding to `dtype` makes it return its value
    exactly.
    """
    top_weight = folded_top_weight(max_score, gain)
    output_scale = reciprocal(row_sum) * (top_weight / top_weight.to(dtype).to(tl.float32))
    return tl.fma(max_score, gain, 0.0), row_sum / top_weight, output_scale


@triton.jit
def with_sink(row_max: tl.tensor, row_sum: tl.tensor, output_scale: tl.tensor, sink: tl.tensor) -> tl.tuple:
    """The three results of `softmax_finalize`, once the sink has joined the denominator."""
    new_max = tl.maximum(row_max, sink)
    key_sum = row_sum * exp_below(row_max, new_max)
    row_sum = key_sum + exp_below(sink, new_max)
    return new_max, row_sum, output_scale * (key_sum * reciprocal(row_sum))


@triton.jit
def softmax_finalize(
    softmax: SoftmaxState, sink: tl.tensor, scorer: Scorer, dtype: tl.constexpr, spec: Spec
) -> tl.tuple:
    """Returns (the row max to save, the row sum to save, the factor that turns the accumulator into the output)."""
    row_max = softmax.row_max
    row_sum = reduce_lane_sums(softmax.row_sum, spec)
    output_scale = reciprocal(row_sum)
    if spec.folded:
        row_max, row_sum, output_scale = finalize_folded(softmax.max_score, row_sum, scorer.scoring.gain, dtype)
    if spec.sinks:
        row_max, row_sum, output_scale = with_sink(row_max, row_sum, output_scale, sink)
    return row_max, row_sum, output_scale


@triton.jit
def statistics_at(pointer: tl.tensor, sizes: Sizes, sequence: SeqlenInfo, head: tl.tensor) -> StatisticsPointers:
    row_max = pointer + flat_head_index(sizes, sequence, head) * sizes.queries
    return StatisticsPointers(row_max, row_max + tl.cast(sizes.batches, tl.int64) * sizes.heads * sizes.queries)


@triton.jit
def store_statistics(
    statistics: StatisticsPointers, queries: tl.tensor, wanted: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor
) -> None:
    tl.store(statistics.row_max + queries, row_max, mask=wanted)
    tl.store(statistics.row_sum + queries, row_sum, mask=wanted)


@triton.jit
def load_base_and_correction(
    statistics: StatisticsPointers, queries: tl.tensor, wanted: tl.tensor, folded: tl.constexpr, dtype: tl.constexpr
) -> tl.tuple:
    """Loads forward's statistics as each row's (base, correction), which `recompute_weights` takes.

    The base is the row max and the correction is 1 / row sum, except in a folded kernel. There the base is the
    log-sum-exp in base 2, and the correction is a shift, which is 0 unless rounding that base would cost a quarter of a
    rounding step of `dtype`. Then the shift is the row max, and the base holds only the row sum.
    """
    base = finite(tl.load(statistics.row_max + queries, mask=wanted, other=0.0))
    correction = reciprocal(tl.load(statistics.row_sum + queries, mask=wanted, other=0.0))
    if folded:
        shift = tl.where(tl.abs(base) > 2.0 ** (20 - dtype.fp_mantissa_width), base, 0.0)
        base, correction = tl.fma(base - shift, LOG2_E, -tl.log2(correction)), shift
    return base, correction
