"""dQ = scale * dS @ key over a work tile's keys, from the dS that the consumers leave in shared memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from . import dq_accum, tile_ops
from .backward_params import BackwardParams, BackwardStorage
from .backward_scheduler import BackwardWorkTile, QueryCursor, flat_tile_at, head_at
from .compiler_fences import depends_on, opaque
from .spec import ROWS, HopperSpec


@gluon.jit
def start_dq(
    storage: BackwardStorage, buffer: gl.tensor, column: gl.constexpr, width: gl.constexpr, spec: HopperSpec
) -> gl.tensor:
    """Starts dS @ key for `width` features from `column` on. That puts a wgmma in flight for each slab of keys."""
    key_slabs: gl.constexpr = spec.block_k // ROWS
    piece: gl.constexpr = column // spec.qk.main
    buffer = opaque(buffer)
    d_q = tile_ops.zero_piece(width)
    for slab in gl.static_range(key_slabs):
        keys = tile_ops.tile_at(storage.smem.key, depends_on(slab, buffer))
        keys = tile_ops.columns_of(keys, piece, column % spec.qk.main, width)
        d_scores = storage.d_scores.index(buffer * key_slabs + slab).permute((1, 0))
        d_q = warpgroup_mma(d_scores, keys, d_q, use_acc=slab > 0, is_async=True)
    return d_q


@gluon.jit
def write_dq(
    d_q: gl.tensor,
    column: gl.constexpr,
    step: gl.tensor,
    cursor: QueryCursor,
    work: BackwardWorkTile,
    params: BackwardParams,
    spec: HopperSpec,
) -> None:
    """Stores or adds the cursor's rows of dQ, from `column` on."""
    if spec.one_key_tile:
        coords = (work.place.batch, head_at(cursor, work, params.sizes), cursor.tile * ROWS)
        tile_ops.store_columns(
            params.target.result, coords, d_q * params.scoring.scale, column, work.sequence.queries, spec.qk
        )
    elif spec.dq_by_tma and column == 0:
        staging = params.storage.staging[0].index(step % 2)
        dq_accum.add_staged(params.target.accumulator, flat_tile_at(cursor, work, params.sizes, spec), d_q, staging)
    else:
        dq_accum.add(params.target.accumulator, flat_tile_at(cursor, work, params.sizes, spec), d_q, column, spec)
