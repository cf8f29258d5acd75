"""The end of a backward work tile: a consumer's stores of its keys' dK and dV."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...triton.kernels.common.seqlen import SeqlenInfo
from ...triton.kernels.common.spec import Head
from ...triton.kernels.common.tile_ops import View
from . import tile_ops
from .backward_scheduler import BackwardWorkTile
from .spec import ROWS, HopperSpec, tile_start


@gluon.jit
def _store(
    target: View,
    outer: gl.tuple,
    tile: gl.tuple,
    sequence: SeqlenInfo,
    first_key: gl.tensor,
    head: Head,
    spec: HopperSpec,
) -> None:
    """Stores the tile into the (batch, head) that is `outer`, and zeros for the sequence's unused keys among its 64."""
    keys, owned = sequence.keys, sequence.owned_keys
    tile_ops.store_tile(target, outer + (tile_start(keys, first_key, ROWS),), tile, (first_key, keys.stop), head)
    if spec.sequences.lengths or spec.sequences.packed:  # noqa: SIM102 - only this is known at compile time
        if keys.stop < owned.stop:
            tile_ops.store_tile(target, outer + (first_key,), tile_ops.zeros(head), (keys.stop, owned.stop), head)


@gluon.jit
def store_gradient(
    whole: View,
    partial: View,
    tile: gl.tuple,
    work: BackwardWorkTile,
    first_key: gl.tensor,
    head: Head,
    spec: HopperSpec,
) -> None:
    """Stores 64 rows of dK or dV: as they are, or among the partial sums if the work tile is one of several splits."""
    place = work.place
    if place.partial < 0:
        _store(whole, (place.batch, place.key_head), tile, work.sequence, first_key, head, spec)
    else:
        _store(partial, (gl.to_tensor(0), place.partial), tile, work.sequence, first_key, head, spec)
