"""What forward does differently with int8 query-key products; see triton/kernels/common/int8.py.

A consumer quantises its queries on their way into its registers. The producer brings each tile's key scales to shared
memory. P @ V stays as it is: the exponentials would leave a faster form little to gain.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from ...triton.kernels.common import int8
from ...triton.kernels.common.elementwise import LOG2_E
from ...triton.kernels.common.int8 import Quantised, QueryScales, Summary
from ...triton.kernels.common.scores import with_gain
from ...triton.kernels.common.seqlen import inside
from . import tile_ops
from .forward_params import KernelParams
from .softmax import SoftmaxState, exponentiate, halvings, needs_higher_max, rescaling_step
from .spec import ROWS, HopperSpec
from .tile_scheduler import ForwardWorkTile


class Int8Keys(NamedTuple):
    quantised: Quantised
    scales: gl.shared_memory_descriptor  # for each stage of the keys


class Int8Queries(NamedTuple):
    """What a consumer knows of its work tile, once it has quantised the queries."""

    scales: QueryScales
    summary: Summary
    shrink: gl.tensor


@gluon.constexpr_function
def _sums_layout(width: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 32])


@gluon.jit
def load_key_scales(work: ForwardWorkTile, keys: gl.tensor, params: KernelParams, spec: HopperSpec) -> gl.tensor:
    key_head = work.head // params.sizes.group
    scales = int8.rows_of(params.keys.quantised.key_scales, 2, params.sizes, work.sequence, key_head, spec.sequences)
    return gl.load(scales.pointer + 2 * keys, mask=inside(work.sequence.keys, keys), other=0.0)


@gluon.jit
def _by_row(values: gl.tensor, spec: HopperSpec) -> gl.tensor:
    return gl.convert_layout(values, gl.SliceLayout(1, tile_ops.mma_layout(spec.block_k)), assert_trivial=True)


@gluon.jit
def quantise_queries(
    tile: gl.tuple, work: ForwardWorkTile, needs_offset: gl.tensor, params: KernelParams, spec: HopperSpec
) -> gl.tuple:
    """Returns (the left side of `start_products`, the parameters for this work tile)."""
    layout: gl.constexpr = gl.DotOperandLayout(0, _sums_layout(spec.block_k), 4)
    key_head = work.head // params.sizes.group
    record = int8.record_of(params.keys.quantised, params.sizes, work.sequence, key_head, spec.sequences)
    summary = int8.load_summary(record)
    q = ()
    for piece in gl.static_range(len(tile)):
        q = q + (tile[piece].load(layout),)
    magnitudes = int8.row_magnitudes(q)
    steps = int8.in_steps(q, magnitudes)
    offset = gl.zeros_like(magnitudes)
    if needs_offset:
        for piece in gl.static_range(len(steps)):
            features = piece * spec.qk.main + gl.arange(0, steps[piece].shape[1], gl.SliceLayout(0, layout))
            offset += gl.sum(steps[piece] * gl.load(record + int8.KEY_CENTRE + features)[None, :], 1)
    scoring = params.scoring
    scales = int8.query_scales(_by_row(magnitudes, spec), _by_row(offset, spec), work.sequence, summary, scoring)
    if spec.folds_query_scale:
        scoring = with_gain(scoring, int8.row_gains(scales, scoring))
    queries = Int8Queries(scales, summary, int8.weight_shrink(summary))
    own = KernelParams(params.storage, params.sinks, scoring, params.schedule, params.sizes, params.keys, queries)
    return int8.rounded_tile(steps), own


@gluon.jit
def start_products(q: gl.tuple, keys: gl.tuple) -> gl.tensor:
    """Starts q @ keys.T in int32, which puts len(q) wgmmas in flight."""
    width: gl.constexpr = keys[0].shape[0]
    sums = gl.full([ROWS, width], int8.MAGIC_BITS, gl.int32, _sums_layout(width))
    for piece in gl.static_range(len(q)):
        sums = warpgroup_mma(q[piece], keys[piece].permute((1, 0)), sums, is_async=True)
    return sums


@gluon.jit
def key_scales_of(stage: gl.tensor, shared: gl.constexpr, params: KernelParams, spec: HopperSpec) -> gl.tensor:
    """The scales of a stage's keys. `shared` ones are repeated from the first few, so the compiler sees them equal."""
    smem = params.keys.scales.index(stage)
    layout: gl.constexpr = gl.SliceLayout(0, tile_ops.mma_layout(spec.block_k))
    if shared:
        scales = smem.slice(0, int8.SCALE_PERIOD).load(gl.SliceLayout(0, tile_ops.mma_layout(int8.SCALE_PERIOD)))
        for _doubling in gl.static_range(halvings(spec.block_k // int8.SCALE_PERIOD)):
            scales = gl.reshape(gl.permute(gl.join(scales, scales), (1, 0)), [2 * scales.shape[0]])
        scales = gl.convert_layout(scales, layout, assert_trivial=True)
    else:
        scales = smem.load(layout)
    return scales


@gluon.jit
def wait_for_sums(pending: gl.tensor) -> gl.tensor:
    """The result of `start_products` as floats, each of which is a product plus `MAGIC`."""
    sums = warpgroup_mma_wait(0, deps=[pending]).to(gl.float32, bitcast=True)
    return gl.convert_layout(sums, tile_ops.mma_layout(sums.shape[1]), assert_trivial=True)


@gluon.jit
def products_of(sums: gl.tensor, key_scales: gl.tensor, params: KernelParams, spec: HopperSpec) -> gl.tensor:
    """Q @ K.T, or with `spec.folds_query_scale` what the row's gain then makes that."""
    products = int8.scaled_products(sums, key_scales, key_scales * -int8.MAGIC)
    return products if spec.folds_query_scale else int8.whole_products(products, params.queries.scales)


@gluon.jit
def softmax_step(
    stats: SoftmaxState, acc: gl.tuple, scores: gl.tensor, key_scales: gl.tensor, params: KernelParams, spec: HopperSpec
) -> gl.tuple:
    """Takes in a tile as softmax.py does, but notes no rounding, which is small beside int8's.

    With `spec.shares_scales` the scores are still the sums. Then one multiply-add, whose other operands many of them
    share, does all that comes before the exponential. Returns (the new state, the accumulator, the weights).
    """
    gain = params.scoring.gain * LOG2_E
    gains, bases = gain[:, None] if spec.folds_query_scale else gain, stats.row_max[:, None]
    if spec.shares_scales:
        gains = gains * key_scales[None, :]
        bases = gl.fma(gains, int8.MAGIC, bases)
    weights, sums = exponentiate(scores, bases, gains, spec)
    if needs_higher_max(sums):
        products = products_of(scores, key_scales, params, spec) if spec.shares_scales else scores
        stats, weights, rescale = rescaling_step(stats, products, gain, spec)
        acc = tile_ops.scale_rows(acc, rescale)
    else:
        stats = SoftmaxState(stats.max_score, stats.row_max, stats.row_sum + sums, stats.rounding, stats.lane_limit)
    return stats, acc, shrunk(weights, params, spec)


@gluon.jit
def shrunk(weights: gl.tensor, params: KernelParams, spec: HopperSpec) -> gl.tensor:
    """Applies `weight_shrink` to weights that are packed in pairs. No float16 value is large enough to need it."""
    if spec.int8 and spec.dtype == gl.bfloat16:  # noqa: SIM102 - only this is known at compile time
        if params.queries.shrink != 1.0:
            code: gl.constexpr = "{ .reg .b32 pair; cvt.rn.bf16x2.f32 pair, $2, $2; mul.rn.bf16x2 $0, $1, pair; }"
            weights = gl.inline_asm_elementwise(
                code, "=r,r,f", [weights, params.queries.shrink], gl.int32, is_pure=False, pack=1
            )
    return weights
