"""The end of a forward work tile: a consumer's stores of its rows of the output, and of their statistics."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...triton.kernels.common.mask_loads import head_table
from ...triton.kernels.common.seqlen import Range
from ...triton.kernels.common.softmax import statistics_at, store_statistics, with_sink
from . import tile_ops
from .forward_params import ForwardOutputs, KernelParams
from .softmax import SoftmaxState, output_scale_of, statistics_of
from .spec import ROWS, HopperSpec, query_tile_start
from .tile_scheduler import ForwardWorkTile


@gluon.jit
def _offset(params: KernelParams) -> gl.tensor:
    """What the smoothing of int8 keys has taken off each row's scores."""
    return params.queries.scales.offset * params.scoring.gain


@gluon.jit
def _sink_of(work: ForwardWorkTile, params: KernelParams, spec: HopperSpec) -> gl.tensor:
    sink = gl.load(head_table(params.sinks, work.sequence.batch, work.head).pointer)
    return sink - _offset(params) if spec.folds_query_scale else sink


@gluon.jit
def output_scale(work: ForwardWorkTile, stats: SoftmaxState, params: KernelParams, spec: HopperSpec) -> gl.tensor:
    """The factor that turns the accumulator into the output."""
    scale = output_scale_of(stats, params.scoring.gain, spec)
    if spec.sinks:
        row_max, row_sum = statistics_of(stats, params.scoring.gain, spec)
        scale = with_sink(row_max, row_sum, scale, _sink_of(work, params, spec))[2]
    return scale / params.queries.shrink if spec.int8 else scale


@gluon.jit
def save_statistics(
    results: ForwardOutputs,
    work: ForwardWorkTile,
    own: Range,
    stats: SoftmaxState,
    params: KernelParams,
    spec: HopperSpec,
) -> None:
    """Stores the `own` queries' statistics, if they are wanted."""
    if results.keep_statistics != 0:
        row_max, row_sum = statistics_of(stats, params.scoring.gain, spec)
        if spec.sinks:
            row_max, row_sum, _scale = with_sink(row_max, row_sum, 1.0, _sink_of(work, params, spec))
        if spec.folds_query_scale:
            row_max += _offset(params)
        queries = query_tile_start(work.sequence.queries, own.first, spec) + gl.arange(0, ROWS, row_sum.type.layout)
        saved = statistics_at(results.statistics, params.sizes, work.sequence, work.head)
        store_statistics(saved, queries, (queries >= own.first) & (queries < own.stop), row_max, row_sum)


@gluon.jit
def store_output(
    results: ForwardOutputs, work: ForwardWorkTile, own: Range, out: gl.tuple, column: gl.constexpr, spec: HopperSpec
) -> None:
    """Stores the `own` queries' output, from `column` on."""
    coords = (work.sequence.batch, work.head, query_tile_start(work.sequence.queries, own.first, spec))
    width: gl.constexpr = out[0].shape[1]
    for piece in gl.static_range(len(out)):
        tile_ops.store_columns(results.output, coords, out[piece], column + piece * width, own, spec.output, run=8)
