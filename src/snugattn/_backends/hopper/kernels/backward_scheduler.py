"""The work tile of one backward CTA, the order of its steps, and the shared memory of its warpgroups."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...triton.kernels.common.scores import Scoring
from ...triton.kernels.common.seqlen import KEYS, Range, SeqlenInfo, Sizes, sequence_at, tile_slots
from ...triton.kernels.common.tile_scheduler import unravel_swizzled
from . import tile_ops
from .block_range import queries_seeing
from .key_rows import load_key_row
from .pipeline import Pipeline
from .spec import ROWS, HopperSpec, query_tile_start
from .tile_table import load_record


class BackwardDescriptors(NamedTuple):
    """TMA descriptors, one for each piece of a head and one for `lse_delta`; or their tiles in shared memory."""

    query: gl.tuple
    key: gl.tuple
    value: gl.tuple
    d_output: gl.tuple
    lse_delta: gl.tensor


class BackwardStorage(NamedTuple):
    """The CTA's shared memory, and the barriers that guard it."""

    smem: BackwardDescriptors
    d_scores: gl.shared_memory_descriptor  # dS as (keys, queries), for each stage and each slab of 64 keys
    pipeline: Pipeline  # its stages hold Q, dO, lse_delta and dS
    keys_full: gl.shared_memory_descriptor  # the mbarrier of K and V, which are loaded once


class BackwardWorkTile(NamedTuple):
    """The keys that a CTA owns, and its split of the queries that see them."""

    split: gl.tensor
    sequence: SeqlenInfo
    key_head: gl.tensor
    first_key: gl.tensor
    has_holes: gl.tensor  # whether the key row hides any of its keys
    first_slot: gl.tensor  # of the sequence's tiles of queries, in `lse_delta` and dQ's accumulator
    last_tile: gl.tensor  # the index of the split's last tile of queries, within the sequence
    steps: gl.tensor  # its tiles of queries, times the heads in a GQA group


class QueryCursor(NamedTuple):
    """The head and the tile of queries that one step of the main loop takes.

    Every CTA starts with the last queries, and takes a GQA group's heads in turn. So CTAs that start together read the
    same rows at the same time, even if a causal mask ends their loops at different ones.
    """

    head_in_group: gl.tensor
    tile: gl.tensor


@gluon.jit
def _count_shown(
    sequence: SeqlenInfo, head: gl.tensor, first_key: gl.tensor, scoring: Scoring, sizes: Sizes, spec: HopperSpec
) -> gl.tensor:
    """How many of the tile's keys are in the sequence, and hidden by neither padding nor the bias."""
    keys = first_key + gl.arange(0, spec.block_k, tile_ops.vector_layout())
    row = load_key_row(scoring, sizes, sequence.batch, head, keys, spec)
    return gl.sum(((row != -float("inf")) & (keys < sequence.keys.stop)).to(gl.int32), 0)


@gluon.jit
def work_tile_of_cta(
    table: gl.tensor, splits: gl.tensor, scoring: Scoring, sizes: Sizes, spec: HopperSpec
) -> BackwardWorkTile:
    slots = tile_slots(sizes, KEYS, spec.block_k, spec.sequences)
    swizzle = sizes.swizzle if spec.causal or spec.tabled else 1  # the longest loops first, across several heads
    flat_head, slot = unravel_swizzled(gl.program_id(0), slots, swizzle)
    key_heads = sizes.heads // sizes.group
    key_head = flat_head % key_heads
    split = flat_head // key_heads // sizes.batches
    batch = flat_head // key_heads % sizes.batches
    if spec.tabled:
        sequence, index, first_key, _has_holes = load_record(table, batch, slots, slot)
        first_slot = sequence.queries.first // ROWS + index
    else:
        sequence = sequence_at(sizes, batch, 0, spec.sequences)
        first_key = slot * spec.block_k
        first_slot = gl.to_tensor(0)
    keys = Range(first_key, gl.minimum(first_key + spec.block_k, sequence.keys.stop))
    has_holes = gl.to_tensor(False)
    if spec.bias or spec.padding_masks > 0:
        shown = _count_shown(sequence, key_head * sizes.group, first_key, scoring, sizes, spec)
        has_holes = shown < keys.stop - keys.first
        keys = Range(first_key, gl.where(shown > 0, keys.stop, first_key))
    # With one tile of keys it must write dQ for the queries that see no key, too.
    queries = sequence.queries if spec.one_key_tile else queries_seeing(sequence, keys, spec)
    first = (queries.first - sequence.queries.first) // ROWS
    stop = gl.where(queries.first < queries.stop, gl.cdiv(queries.stop - sequence.queries.first, ROWS), first)
    per_split = gl.cdiv(stop - first, splits)
    first = gl.minimum(first + split * per_split, stop)
    tiles = gl.minimum(per_split, stop - first)
    return BackwardWorkTile(
        split, sequence, key_head, first_key, has_holes, first_slot, first + tiles - 1, tiles * sizes.group
    )


@gluon.jit
def first_cursor(work: BackwardWorkTile) -> QueryCursor:
    return QueryCursor(gl.to_tensor(0), work.last_tile)


@gluon.jit
def next_cursor(cursor: QueryCursor, sizes: Sizes) -> QueryCursor:
    last = cursor.head_in_group + 1 == sizes.group
    return QueryCursor(gl.where(last, 0, cursor.head_in_group + 1), cursor.tile - last.to(gl.int32))


@gluon.jit
def query_start_at(cursor: QueryCursor, work: BackwardWorkTile, spec: HopperSpec) -> gl.tensor:
    """The row from which the cursor's tile of queries is loaded."""
    return query_tile_start(work.sequence.queries, work.sequence.queries.first + cursor.tile * ROWS, spec)
