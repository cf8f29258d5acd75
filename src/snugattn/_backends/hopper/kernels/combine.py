"""Combines the results of consumers that have split the keys of the same queries. The first one gets the whole."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from . import tile_ops
from .pipeline import pingpong_signal, pingpong_wait
from .softmax import LANES, SoftmaxState, in_lanes, rescale_factor
from .spec import ROWS, HopperSpec


class CombineBuffers(NamedTuple):
    """Shared memory for the partial results of each consumer but the first."""

    acc: gl.tuple
    max_score: gl.shared_memory_descriptor
    sums: gl.shared_memory_descriptor  # each lane's row sum and rounding, side by side


@gluon.jit
def _allocate_matrix(width: gl.constexpr, spec: HopperSpec) -> gl.shared_memory_descriptor:
    layout: gl.constexpr = gl.SwizzledSharedLayout(8, 1, min(width // 8, 4), [1, 0])
    return gl.allocate_shared_memory(gl.float32, [spec.warpgroups - 1, ROWS, width], layout)


@gluon.jit
def new_combine_buffers(spec: HopperSpec) -> CombineBuffers:
    acc = (_allocate_matrix(spec.output.main, spec),)
    if spec.output.tail > 0:
        acc = (acc[0], _allocate_matrix(spec.output.tail, spec))
    max_score = tile_ops.allocate_vectors(gl.float32, spec.warpgroups - 1, ROWS)
    return CombineBuffers(acc, max_score, _allocate_matrix(2 * LANES, spec))


@gluon.jit
def _sums_of(stats: SoftmaxState) -> gl.tensor:
    """The state's two sums as one more piece of the accumulator, since they are rescaled as that is."""
    sums = gl.reshape(gl.join(stats.row_sum, stats.rounding), [ROWS, 2 * LANES])
    return gl.convert_layout(sums, tile_ops.mma_layout(2 * LANES), assert_trivial=True)


@gluon.jit
def _combine_one(
    stats: SoftmaxState, acc: gl.tuple, buffers: CombineBuffers, gain: gl.tensor, source: gl.constexpr, spec: HopperSpec
) -> gl.tuple:
    other_max = buffers.max_score.index(source).load(stats.row_max.type.layout)
    max_score = gl.maximum(stats.max_score, other_max)
    own = tile_ops.scale_rows((_sums_of(stats),) + acc, rescale_factor(stats.max_score, max_score, gain, spec))
    smem = (buffers.sums,) + buffers.acc
    factor = rescale_factor(other_max, max_score, gain, spec)
    sums = ()
    for index in gl.static_range(len(own)):
        other = smem[index].index(source).load(own[index].type.layout)
        sums = sums + (own[index] + tile_ops.scale_rows((other,), factor)[0],)
    row_sum, rounding = gl.split(gl.reshape(sums[0], [ROWS, LANES, 2]))  # type: ignore[misc]
    return SoftmaxState(max_score, stats.row_max, in_lanes(row_sum), in_lanes(rounding), stats.lane_limit), sums[1:]


@gluon.jit
def combine_warpgroups(
    stats: SoftmaxState,
    acc: gl.tuple,
    buffers: CombineBuffers,
    gain: gl.tensor,
    warpgroup: gl.constexpr,
    spec: HopperSpec,
) -> gl.tuple:
    """Takes two ping-pong turns: after the first the buffers are written, and after the second they are read."""
    if warpgroup > 0:
        for piece in gl.static_range(len(acc)):
            buffers.acc[piece].index(warpgroup - 1).store(acc[piece])
        buffers.max_score.index(warpgroup - 1).store(stats.max_score)
        buffers.sums.index(warpgroup - 1).store(_sums_of(stats))
    pingpong_wait(warpgroup)
    pingpong_signal(warpgroup, spec)
    pingpong_wait(warpgroup)
    if warpgroup == 0:
        for source in gl.static_range(spec.warpgroups - 1):
            stats, acc = _combine_one(stats, acc, buffers, gain, source, spec)
    pingpong_signal(warpgroup, spec)
    return stats, acc
