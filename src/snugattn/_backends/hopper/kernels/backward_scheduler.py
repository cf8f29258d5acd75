"""Backward's persistent tile scheduler, and the order of a work tile's steps.

Each CTA stays on its SM, and its producer claims one work tile after another from a counter. So the next tile's loads
start while the consumers still store the last one's dK and dV.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...triton.kernels.common.scores import Scoring
from ...triton.kernels.common.seqlen import KEYS, QUERIES, Range, SeqlenInfo, Sizes, sequence_at, tile_slots
from ...triton.kernels.common.tile_scheduler import unravel_swizzled
from . import tile_ops
from .block_range import queries_seeing
from .key_rows import load_key_row
from .spec import ROWS, HopperSpec, query_tile_start
from .tile_table import load_record


class BackwardSchedule(NamedTuple):
    work_tiles: gl.tensor  # the number of work tiles
    whole_heads: gl.tensor  # how many of all batches' key heads, from the first, do not have their queries split
    claimed: gl.tensor  # points to the count of those that CTAs have claimed after their first. Preprocessing clears it
    table: gl.tensor  # with `spec.tabled`; see tile_table.py


class KeyTilePlace(NamedTuple):
    """What the producer works out for a work tile, as the int32s that it hands to the consumers."""

    batch: gl.tensor  # negative once the CTA has no more work
    key_head: gl.tensor
    slot: gl.tensor  # the index of the tile of keys, or its rank in the table
    partial: gl.tensor  # if it has only a split of the queries, the head of the partial sums that it writes; else -1
    has_holes: gl.tensor  # 1 if the key row hides any of its keys
    first_tile: gl.tensor  # the index of the split's first tile of queries, within the sequence
    last_tile: gl.tensor
    steps: gl.tensor  # its tiles of queries, times the heads in a GQA group


class BackwardWorkTile(NamedTuple):
    """The keys that a CTA owns for a time, and its split of the queries that see them."""

    place: KeyTilePlace
    sequence: SeqlenInfo
    first_key: gl.tensor
    first_slot: gl.tensor  # of the sequence's tiles of queries, in `lse_delta` and dQ's accumulator


class QueryCursor(NamedTuple):
    """The head and the tile of queries that one step of the main loop takes.

    Every CTA starts with the last queries, and takes a GQA group's heads in turn. So CTAs that start together read the
    same rows at the same time, even if a causal mask ends their loops at different ones.

    Under a window each starts at rows of its own, and follows its neighbour. There it takes one head after the other,
    which keeps it so close behind that the rows are still in L2.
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
def work_tile_at(place: KeyTilePlace, schedule: BackwardSchedule, sizes: Sizes, spec: HopperSpec) -> BackwardWorkTile:
    if spec.tabled:
        slots = tile_slots(sizes, KEYS, spec.block_k, spec.sequences)
        sequence, index, first_key, _has_holes = load_record(schedule.table, place.batch, slots, place.slot)
        work = BackwardWorkTile(place, sequence, first_key, sequence.queries.first // ROWS + index)
    else:
        sequence = sequence_at(sizes, place.batch, 0, spec.sequences)
        work = BackwardWorkTile(place, sequence, place.slot * spec.block_k, gl.to_tensor(0))
    return work


@gluon.jit
def _tiles_of(queries: Range, sequence: SeqlenInfo) -> Range:
    """The sequence's tiles that hold these queries."""
    first = (queries.first - sequence.queries.first) // ROWS
    return Range(
        first, gl.where(queries.first < queries.stop, gl.cdiv(queries.stop - sequence.queries.first, ROWS), first)
    )


@gluon.jit
def work_tile_of(
    index: gl.tensor, splits: gl.tensor, schedule: BackwardSchedule, scoring: Scoring, sizes: Sizes, spec: HopperSpec
) -> BackwardWorkTile:
    swizzle = sizes.swizzle if spec.causal or spec.tabled else 1  # the longest loops first, across several heads
    flat_head, slot = unravel_swizzled(index, tile_slots(sizes, KEYS, spec.block_k, spec.sequences), swizzle)
    key_heads = sizes.heads // sizes.group
    partial = gl.maximum(flat_head - schedule.whole_heads, -1)
    split = gl.to_tensor(0)
    if partial >= 0:
        split_heads = sizes.batches * key_heads - schedule.whole_heads
        split = partial // split_heads
        flat_head -= split * split_heads
    key_head = flat_head % key_heads
    batch = flat_head // key_heads
    unset = gl.to_tensor(0)
    place = KeyTilePlace(batch, key_head, slot, partial, unset, unset, unset, unset)
    _place, sequence, first_key, first_slot = work_tile_at(place, schedule, sizes, spec)
    keys = Range(first_key, gl.minimum(first_key + spec.block_k, sequence.keys.stop))
    has_holes = unset
    if spec.key_rows:
        shown = _count_shown(sequence, key_head * sizes.group, first_key, scoring, sizes, spec)
        has_holes = (shown < keys.stop - keys.first).to(gl.int32)
        keys = Range(first_key, gl.where(shown > 0, keys.stop, first_key))
    # With one tile of keys it must write dQ for the queries that see no key, too.
    first, stop = _tiles_of(sequence.queries if spec.one_key_tile else queries_seeing(sequence, keys, spec), sequence)
    per_split = stop - first
    if partial >= 0:
        per_split = gl.cdiv(per_split, splits)
    first = gl.minimum(first + split * per_split, stop)
    tiles = gl.minimum(per_split, stop - first)
    place = KeyTilePlace(batch, key_head, slot, partial, has_holes, first, first + tiles - 1, tiles * sizes.group)
    return BackwardWorkTile(place, sequence, first_key, first_slot)


@gluon.jit
def claim_index(schedule: BackwardSchedule) -> gl.tensor:
    """The index of the CTA's next work tile, after the first. It may lie beyond the last."""
    index = schedule.work_tiles
    if index > gl.num_programs(0):
        index = gl.num_programs(0) + gl.atomic_add(schedule.claimed, 1, sem="relaxed")
    return index


@gluon.jit
def steps_seeing(work: BackwardWorkTile, first_key: gl.tensor, sizes: Sizes, spec: HopperSpec) -> Range:
    """The work tile's steps, less any at its ends in which no query sees one of the 64 keys from `first_key` on."""
    tiles = _tiles_of(queries_seeing(work.sequence, Range(first_key, first_key + ROWS), spec), work.sequence)
    first = gl.to_tensor(0)
    place = work.place
    count = place.last_tile + 1 - place.first_tile
    stop = place.steps
    if spec.left:
        first = gl.minimum(gl.maximum(place.last_tile + 1 - tiles.stop, 0), count)
    if spec.causal:
        unseen = gl.minimum(gl.maximum(tiles.first - place.first_tile, 0), count)
        stop = gl.maximum(stop - unseen * (1 if spec.left else sizes.group), first)
    return Range(first, stop)


@gluon.jit
def first_cursor(work: BackwardWorkTile) -> QueryCursor:
    return QueryCursor(gl.to_tensor(0), work.place.last_tile)


@gluon.jit
def next_cursor(cursor: QueryCursor, work: BackwardWorkTile, sizes: Sizes, spec: HopperSpec) -> QueryCursor:
    head, tile = cursor
    if spec.left:
        wraps = tile == work.place.first_tile
        following = QueryCursor(head + wraps.to(gl.int32), gl.where(wraps, work.place.last_tile, tile - 1))
    else:
        wraps = head + 1 == sizes.group
        following = QueryCursor(gl.where(wraps, 0, head + 1), tile - wraps.to(gl.int32))
    return following


@gluon.jit
def query_start_at(cursor: QueryCursor, work: BackwardWorkTile, spec: HopperSpec) -> gl.tensor:
    """The row from which the cursor's tile of queries is loaded."""
    return query_tile_start(work.sequence.queries, work.sequence.queries.first + cursor.tile * ROWS, spec)


@gluon.jit
def head_at(cursor: QueryCursor, work: BackwardWorkTile, sizes: Sizes) -> gl.tensor:
    return work.place.key_head * sizes.group + cursor.head_in_group


@gluon.jit
def flat_tile_at(cursor: QueryCursor, work: BackwardWorkTile, sizes: Sizes, spec: HopperSpec) -> gl.tensor:
    """The index of the cursor's tile among the query tiles of all batches and heads."""
    flat_head = work.place.batch * sizes.heads + head_at(cursor, work, sizes)
    return flat_head * tile_slots(sizes, QUERIES, ROWS, spec.sequences) + work.first_slot + cursor.tile
