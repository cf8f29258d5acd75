"""Forward's online softmax, which looks for a tile's largest score only when it must.

The first tile sets each row max. Later tiles are exponentiated against that max as it stands. Only if a thread's
weights add up to more than `_MAX_LANE_SUM` is the tile done again with a higher one. The row max never exceeds the
largest score, and floating-point weights are as exact above 1 as below.

One thing is lost: the largest weight is no longer exactly 1. Its rounding to half precision reaches the output but not
the row sum, which shows if that key dominates the row. So when a thread's weights outweigh all that the row has seen,
the thread notes how its largest one was rounded, and the output is divided by a sum that includes this `rounding`.
Finding all that a row has seen takes shuffles, so a tile is first compared with that sum as it was last found.

Up to head size 64 the kernel's time is nearly that of the matmuls plus that of the other instructions. This leaves out
a third of those, which gains more than any way to overlap them. With the exponentials taken out it is hardly faster,
and computing some by polynomial is slower.

Without a bias the gain is folded into the exponential, as in the portable kernels. A huge row then has a gain of its
own (see `gain_for`), so its `row_max` is kept as NaN, which has every tile done again. With a bias the scores arrive
in natural units, and the row max is subtracted before the change of base.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...triton.kernels.common.elementwise import LOG2_E
from ...triton.kernels.common.scores import gain_for, is_huge
from ...triton.kernels.common.softmax import finite, folded_top_weight
from . import tile_ops
from .spec import ROWS, HopperSpec

LANES = gl.constexpr(4)  # the threads that share a row of a wgmma's result
_MAX_LANE_SUM = gl.constexpr(16384.0)  # a quarter of float16's largest


class SoftmaxState(NamedTuple):
    max_score: gl.tensor  # the score that last set the row max, or -inf until the row has seen a key
    row_max: gl.tensor  # what the exponent subtracts: max_score, times the base-2 gain if that is folded
    row_sum: gl.tensor  # (queries, LANES): of the unnormalised weights, before they are rounded
    rounding: gl.tensor  # (queries, LANES): what rounding has added to the dominant weights
    lane_limit: gl.tensor  # the row's sum as it was last found, or `_MAX_LANE_SUM` if that is less


@gluon.constexpr_function
def lane_layout() -> gl.DistributedLinearLayout:
    """The layout of (queries, LANES), in which each thread has one value for each of its rows of a wgmma's result."""
    lanes = [[0, 1], [0, 2], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout([[8, 0]], lanes, [[16, 0], [32, 0]], [], [ROWS.value, LANES.value])


@gluon.jit
def softmax_init(spec: HopperSpec) -> SoftmaxState:
    lowest = gl.full([ROWS], -float("inf"), gl.float32, gl.SliceLayout(1, tile_ops.mma_layout(spec.block_k)))
    zeros = gl.full([ROWS, LANES], 0.0, gl.float32, lane_layout())
    return SoftmaxState(lowest, lowest, zeros, zeros, gl.zeros_like(lowest))


@gluon.jit
def in_lanes(values: gl.tensor) -> gl.tensor:
    return gl.convert_layout(values, lane_layout(), assert_trivial=True)


@gluon.jit
def _by_lane(rows: gl.tensor) -> gl.tensor:
    """A value for each row, shaped to broadcast over its lanes."""
    return gl.convert_layout(rows, gl.SliceLayout(1, lane_layout()), assert_trivial=True)[:, None]


@gluon.jit
def _by_row(values: gl.tensor, stats: SoftmaxState) -> gl.tensor:
    return gl.convert_layout(values, stats.row_max.type.layout, assert_trivial=True)


@gluon.constexpr_function
def halvings(count: int) -> int:
    return count.bit_length() - 1


@gluon.jit
def _lane_values(tile: gl.tensor) -> gl.tuple:
    """Takes a wgmma's result apart into tensors of (queries, LANES): one for each value that a thread has of a row."""
    blocks = (tile,)
    for _halving in gl.static_range(halvings(tile.shape[1] // (2 * LANES))):
        halves = ()
        for index in gl.static_range(len(blocks)):
            both = gl.reshape(blocks[index], [ROWS, 2, blocks[index].shape[1] // 2])
            left, right = gl.split(gl.permute(both, (0, 2, 1)))
            halves = halves + (left, right)
        blocks = halves
    values = ()
    for index in gl.static_range(len(blocks)):
        even, odd = gl.split(gl.reshape(blocks[index], [ROWS, LANES, 2]))
        values = values + (in_lanes(even), in_lanes(odd))
    return values


@gluon.jit
def _reduce_by_lane(tile: gl.tensor, takes_max: gl.constexpr) -> gl.tensor:
    """Each thread's sum or max of each row, in two chains. From Triton 3.8 Gluon's own use a tree, and spill."""
    values = _lane_values(tile)
    even, odd = values[0], values[1]
    for index in gl.static_range(2, len(values), 2):
        even = gl.maximum(even, values[index]) if takes_max else even + values[index]
        odd = gl.maximum(odd, values[index + 1]) if takes_max else odd + values[index + 1]
    return gl.maximum(even, odd) if takes_max else even + odd


@gluon.jit
def _weights_of(scores: gl.tensor, row_max: gl.tensor, gain: gl.tensor, spec: HopperSpec) -> gl.tensor:
    return gl.exp2((scores - row_max) * LOG2_E if spec.bias else gl.fma(scores, gain, -row_max))


@gluon.jit
def exponentiate(scores: gl.tensor, row_max: gl.tensor, gain: gl.tensor, spec: HopperSpec) -> gl.tuple:
    """Returns (the weights, packed in pairs; their sums by lane)."""
    weights = _weights_of(scores, row_max, gain, spec)
    return tile_ops.pack_pairs(weights, spec), _reduce_by_lane(weights, False)


@gluon.jit
def row_max_of(max_score: gl.tensor, gain: gl.tensor, spec: HopperSpec) -> gl.tensor:
    return max_score if spec.bias else gl.fma(max_score, gain_for(max_score, gain), 0.0)


@gluon.jit
def rescale_factor(max_score: gl.tensor, new_max_score: gl.tensor, gain: gl.tensor, spec: HopperSpec) -> gl.tensor:
    """The factor that brings sums of weights from one row max to a higher one."""
    difference = row_max_of(max_score, gain, spec) - finite(row_max_of(new_max_score, gain, spec))
    return gl.exp2(difference * LOG2_E if spec.bias else difference)


@gluon.jit
def rescaling_step(stats: SoftmaxState, scores: gl.tensor, gain: gl.tensor, spec: HopperSpec) -> gl.tuple:
    """The usual online softmax step. Returns (the new state, the weights, the factor that rescales the accumulator)."""
    max_score = gl.maximum(stats.max_score, _by_row(gl.max(_reduce_by_lane(scores, True), 1), stats))
    row_max = row_max_of(max_score, gain, spec)
    rescale = rescale_factor(stats.max_score, max_score, gain, spec)
    weights, sums = exponentiate(scores, finite(row_max)[:, None], gain_for(max_score, gain)[:, None], spec)
    if not spec.bias:
        row_max = gl.where(is_huge(max_score, gain), float("nan"), row_max)
    row_sum = stats.row_sum * _by_lane(rescale) + sums
    limit = gl.minimum(_by_row(gl.sum(row_sum, 1), stats), _MAX_LANE_SUM)
    return SoftmaxState(max_score, row_max, row_sum, stats.rounding * _by_lane(rescale), limit), weights, rescale


@gluon.jit
def any_above(values: gl.tensor, limits: gl.tensor) -> gl.tensor:
    """Whether one of this warp's values exceeds its limit, or is NaN. Each thread must have two values.

    Gluon's own reductions wait for the whole warpgroup, and its assembly gives a scalar only for scalars. So one piece
    of assembly takes the vote, and leaves its scope open for the next to read it.
    """
    vote: gl.constexpr = (
        "{ .reg .pred above; setp.gtu.f32 above, $2, $4; setp.gtu.or.f32 above, $3, $5, above;"
        " vote.sync.any.pred above, above, -1;"
    )
    gl.inline_asm_elementwise(vote, "=r,=r,f,f,f,f", [values, limits], gl.int32, is_pure=False, pack=2)
    return gl.inline_asm_elementwise("selp.b32 $0, 1, 0, above; }", "=r", [], gl.int32, is_pure=False, pack=1) != 0


@gluon.jit
def needs_higher_max(sums: gl.tensor) -> gl.tensor:
    return any_above(sums, gl.full_like(sums, _MAX_LANE_SUM))


@gluon.jit
def _rounding_of(scores: gl.tensor, stats: SoftmaxState, gain: gl.tensor, spec: HopperSpec) -> gl.tensor:
    """What rounding adds to each lane's largest weight of a tile."""
    top = _weights_of(_reduce_by_lane(scores, True), _by_lane(stats.row_max), gain, spec)
    return top.to(spec.dtype).to(gl.float32) - top


@gluon.jit
def softmax_step(stats: SoftmaxState, acc: gl.tuple, scores: gl.tensor, gain: gl.tensor, spec: HopperSpec) -> gl.tuple:
    """Takes in a tile. Returns (the new state, the accumulator, the weights, the factor that has rescaled that).

    Warps may take different branches. Against a row max of -inf the sums are NaN, which has the tile done again.
    """
    weights, sums = exponentiate(scores, stats.row_max[:, None], gain, spec)
    rescale = gl.full_like(stats.row_max, 1.0)
    if any_above(sums, _by_lane(stats.lane_limit)):
        if needs_higher_max(sums):
            stats, weights, rescale = rescaling_step(stats, scores, gain, spec)
            acc = tile_ops.scale_rows(acc, rescale)
        else:
            row_sum, rounding = stats.row_sum + sums, stats.rounding
            total = _by_row(gl.sum(row_sum, 1), stats)
            if any_above(2.0 * sums, _by_lane(total)):  # a lane outweighs the rest of its row
                rounding += _rounding_of(scores, stats, gain, spec)
            stats = SoftmaxState(stats.max_score, stats.row_max, row_sum, rounding, gl.minimum(total, _MAX_LANE_SUM))
    else:
        stats = SoftmaxState(stats.max_score, stats.row_max, stats.row_sum + sums, stats.rounding, stats.lane_limit)
    return stats, acc, weights, rescale


@gluon.jit
def _top_weight(stats: SoftmaxState, gain: gl.tensor, spec: HopperSpec) -> gl.tensor:
    return gl.full_like(stats.max_score, 1.0) if spec.bias else folded_top_weight(stats.max_score, gain)


@gluon.jit
def _quick_reciprocal(x: gl.tensor) -> gl.tensor:
    """1 / x for a normal number, and 1 for 0. A division takes eight instructions, which a short main loop shows."""
    x = gl.where(x == 0.0, 1.0, x)
    return gl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], gl.float32, is_pure=True, pack=1)


@gluon.jit
def output_scale_of(stats: SoftmaxState, gain: gl.tensor, spec: HopperSpec) -> gl.tensor:
    """The factor that turns the accumulator into the output, as in `finalize_folded`. The gain is in natural units."""
    top = _top_weight(stats, gain, spec)
    rounded_sum = _by_row(gl.sum(stats.row_sum + stats.rounding, 1), stats)
    return top * _quick_reciprocal(rounded_sum * top.to(spec.dtype).to(gl.float32))


@gluon.jit
def statistics_of(stats: SoftmaxState, gain: gl.tensor, spec: HopperSpec) -> gl.tuple:
    """Returns (the row max to save, the row sum to save). The gain is in natural units."""
    row_sum = _by_row(gl.sum(stats.row_sum, 1), stats)
    if spec.bias:
        found = (stats.max_score, row_sum)
    else:
        found = (gl.fma(stats.max_score, gain, 0.0), row_sum * _quick_reciprocal(_top_weight(stats, gain, spec)))
    return found
