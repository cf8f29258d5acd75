"""What the warpgroups of both forward kernels share: the call's arguments, and the handing over of a work tile."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...triton.kernels.common.mask_loads import Table
from ...triton.kernels.common.scores import Scoring
from ...triton.kernels.common.seqlen import Sizes
from ...triton.kernels.common.tile_ops import View
from . import tile_ops
from .pipeline import Pipeline, consumer_receive, producer_send
from .spec import HopperSpec, tile_start
from .tile_scheduler import ForwardWorkTile, Schedule, TilePlace, first_key_of

_PLACE_FIELDS = gl.constexpr(len(TilePlace._fields))


class ForwardDescriptors(NamedTuple):
    """The TMA descriptors of Q, K and V, one for each piece of the head; or their tiles in shared memory."""

    query: gl.tuple
    key: gl.tuple
    value: gl.tuple


class ForwardOutputs(NamedTuple):
    """Where forward writes the output, and each row's max and sum if `keep_statistics` is not 0."""

    output: View
    statistics: gl.tensor
    keep_statistics: gl.tensor


class ForwardStorage(NamedTuple):
    """The CTA's shared memory: the tiles, and a pipeline for each tensor."""

    smem: ForwardDescriptors
    query: Pipeline
    key: Pipeline
    value: Pipeline
    mailbox: gl.shared_memory_descriptor  # holds the `TilePlace` of the queries
    key_rows: gl.shared_memory_descriptor  # for each stage of the keys; see key_rows.py


class KernelParams(NamedTuple):
    """What the producer and the consumers all read."""

    storage: ForwardStorage
    sinks: Table
    scoring: Scoring
    schedule: Schedule
    sizes: Sizes
    keys: gl.tuple  # `Int8Keys`, or empty
    queries: gl.tuple  # in a consumer, its work tile's `Int8Queries`, or empty


@gluon.jit
def new_storage(
    smem: ForwardDescriptors, query: Pipeline, key: Pipeline, value: Pipeline, spec: HopperSpec
) -> ForwardStorage:
    key_rows = tile_ops.allocate_vectors(gl.float32, spec.stages, spec.block_k if spec.key_rows else 1)
    return ForwardStorage(
        smem, query, key, value, tile_ops.allocate_vectors(gl.int32, 1, _PLACE_FIELDS).index(0), key_rows
    )


@gluon.jit
def key_tile_start(work: ForwardWorkTile, index: gl.tensor, spec: HopperSpec) -> gl.tensor:
    """The row from which the work tile's `index`-th load of keys or values starts. They go from last to first."""
    return tile_start(work.sequence.keys, first_key_of(work, work.steps - 1 - index, spec), spec.block_k)


@gluon.jit
def key_coords(work: ForwardWorkTile, index: gl.tensor, sizes: Sizes, spec: HopperSpec) -> gl.tuple:
    start = key_tile_start(work, index, spec)
    return tile_ops.tma_coords(work.sequence.batch, work.head // sizes.group, work.sequence.keys, start, spec)


@gluon.jit
def end_work(storage: ForwardStorage, waves: gl.tensor) -> None:
    """Waits for the last queries to be released, and tells the consumers that there are no more."""
    producer_send(storage.query, waves, 0, storage.mailbox, (gl.to_tensor(-1),))


@gluon.jit
def receive_place(storage: ForwardStorage, wave: gl.tensor) -> TilePlace:
    """Waits for a wave's queries, and returns the place of their work tile."""
    batch, head, position, split = consumer_receive(storage.query, wave, storage.mailbox)
    return TilePlace(batch, head, position, split)
