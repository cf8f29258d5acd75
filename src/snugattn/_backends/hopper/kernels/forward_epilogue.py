"""The end of a forward work tile: a consumer's stores of its rows of the output, and of their statistics."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...triton.kernels.common.mask_loads import head_table
from ...triton.kernels.common.seqlen import Range
from ...triton.kernels.common.softmax import statistics_at, store_statistics, with_sink
from . import tile_ops
from .forward_params import ForwardOutputs, KernelParams
from .softmax import SoftmaxState, softmax_finalize
from .spec import ROWS, HopperSpec, query_tile_start
from .tile_scheduler import ForwardWorkTile


@gluon.jit
def finish_rows(
    results: ForwardOutputs,
    work: ForwardWorkTile,
    own: Range,
    stats: SoftmaxState,
    params: KernelParams,
    spec: HopperSpec,
) -> gl.tensor:
    """Stores the `own` queries' statistics, and returns the factor that turns their accumulator into the output."""
    row_max, row_sum, output_scale = softmax_finalize(stats, params.scoring.gain, spec)
    if spec.sinks:
        sink = gl.load(head_table(params.sinks, work.sequence.batch, work.head).pointer)
        row_max, row_sum, output_scale = with_sink(row_max, row_sum, output_scale, sink)
    if results.keep_statistics != 0:
        queries = query_tile_start(work.sequence.queries, own.first, spec) + gl.arange(0, ROWS, row_sum.type.layout)
        saved = statistics_at(results.statistics, params.sizes, work.sequence, work.head)
        store_statistics(saved, queries, (queries >= own.first) & (queries < own.stop), row_max, row_sum)
    return output_scale


@gluon.jit
def store_output(
    results: ForwardOutputs, work: ForwardWorkTile, own: Range, out: gl.tuple, column: gl.constexpr, spec: HopperSpec
) -> None:
    """Stores the `own` queries' output, from `column` on."""
    coords = (work.sequence.batch, work.head, query_tile_start(work.sequence.queries, own.first, spec))
    for piece in gl.static_range(len(out)):
        tile_ops.store_columns(results.output, coords, out[piece], column + piece * out[0].shape[1], own, spec.output, 8)
