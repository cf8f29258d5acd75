"""Forward's persistent tile scheduler: each CTA stays on its SM, and takes one work tile in each wave.

Where the host knows how long every main loop is, the tiles are dealt out in advance. Otherwise they are in a table (see
tile_table.py), and a CTA claims the next one from a counter whenever it has loaded the last. Either way the producer
does the index arithmetic, and hands each tile's `TilePlace` to the consumers, whose time is the tensor cores'.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...triton.kernels.common.block_lists import BlockLists, block_list_at, tile_by_length
from ...triton.kernels.common.seqlen import QUERIES, Range, SeqlenInfo, Sizes, sequence_at, tile_slots
from ...triton.kernels.common.tile_scheduler import unravel_swizzled
from .block_range import keys_seen
from .spec import ROWS, HopperSpec
from .tile_table import load_record


class Schedule(NamedTuple):
    """How forward's work tiles are dealt out to the CTAs.

    Without a causal mask, tiles that would leave most SMs idle in the last wave are cut up: each 64 queries are a work
    tile, in which the consumers split the keys. With one, the early waves come in pairs, in which a long tile and a
    short one add up to the same for every CTA. The last few heads' tiles then come longest first.

    A block-sparse layout's tiles are dealt out as a causal mask's are, by the length of their block lists. Each lies
    within one block.
    """

    work_tiles: gl.tensor  # the number of work tiles
    whole_tiles: gl.tensor  # how many of them, from the first, are not cut up
    paired_waves: gl.tensor  # how many waves, from the first, come in pairs
    swizzle: gl.tensor  # the query heads whose tiles alternate, if they come from the table
    lists: BlockLists
    table: gl.tensor


class TilePlace(NamedTuple):
    """Where a work tile is, as four int32s."""

    batch: gl.tensor  # negative once the CTA has no more work
    head: gl.tensor
    position: gl.tensor  # its first query, or its rank in the table
    split: gl.tensor  # 1 if the consumers split the keys


class ForwardWorkTile(NamedTuple):
    """The queries of one head that a CTA takes in one wave."""

    sequence: SeqlenInfo
    head: gl.tensor
    queries: Range
    first_key: gl.tensor  # of its lowest tile of keys, which under a window may start before the sequence
    steps: gl.tensor  # tiles of keys; if `split`, padded with masked ones to the same number for each consumer
    split: gl.tensor  # whether the consumers share 64 queries and split the keys
    has_holes: gl.tensor  # whether padding hides any key of the sequence
    entries: gl.tensor  # points to its block list's entries


@gluon.jit
def dealt_index(wave: gl.tensor) -> gl.tensor:
    """The work tile that this CTA is dealt in a wave. Every other wave runs backwards, which evens out sorted tiles."""
    place = gl.where(wave % 2 == 0, gl.program_id(0), gl.num_programs(0) - 1 - gl.program_id(0))
    return wave * gl.num_programs(0) + place


@gluon.jit
def claim_index(wave: gl.tensor, schedule: Schedule, spec: HopperSpec) -> gl.tensor:
    """The producer's work tile in any wave but the first, in which it is dealt one. It may lie beyond the last."""
    if spec.tabled:
        index = gl.num_programs(0) + gl.atomic_add(schedule.table, 1, sem="relaxed")
    else:
        index = dealt_index(wave)
    return index


@gluon.jit
def _ranked_tile(wave: gl.tensor, count: gl.tensor, schedule: Schedule, sizes: Sizes) -> gl.tuple:
    """Returns (the head's index among all batches' heads, how many of its `count` tiles are longer than this one)."""
    pairs = schedule.paired_waves // 2 * gl.num_programs(0)
    early_heads = pairs // count * 2
    late_heads = sizes.batches * sizes.heads - early_heads
    pair = wave // 2 * gl.num_programs(0) + gl.program_id(0)
    # Pairs that the early heads cannot fill take the late heads' longest and shortest tiles.
    late_pair = pair - early_heads // 2 * count
    place = gl.where(wave % 2 == 0, late_pair, late_heads * count - 1 - late_pair)
    if wave >= schedule.paired_waves:
        place = pairs % count + dealt_index(wave) - 2 * pairs
    flat_head = early_heads + place % late_heads
    rank = place // late_heads
    if late_pair < 0:
        flat_head = pair // count * 2 + wave % 2
        rank = gl.where(wave % 2 == 0, pair % count, count - 1 - pair % count)
    return flat_head, rank


@gluon.jit
def _dealt_tile(wave: gl.tensor, schedule: Schedule, sizes: Sizes, spec: HopperSpec) -> gl.tuple:
    """Returns (the head's index among all batches' heads, the first query, whether the keys are split)."""
    count = gl.cdiv(sizes.queries, spec.block_q)
    tile = dealt_index(wave)
    offset = gl.to_tensor(0)
    split = gl.to_tensor(False)
    if spec.splits_keys:
        split = tile >= schedule.whole_tiles
        offset = gl.where(split, (tile - schedule.whole_tiles) % spec.warpgroups * ROWS, 0)
        tile = gl.where(split, schedule.whole_tiles + (tile - schedule.whole_tiles) // spec.warpgroups, tile)
    if spec.causal:
        flat_head, rank = _ranked_tile(wave, count, schedule, sizes)
        first_query = (count - 1 - rank) * spec.block_q
    elif spec.listed:
        flat_head, rank = _ranked_tile(wave, count, schedule, sizes)
        sorted_tile = tile_by_length(schedule.lists, flat_head // sizes.heads, flat_head % sizes.heads, rank)
        first_query = sorted_tile * spec.block_q
    else:
        flat_head = tile // count
        first_query = tile % count * spec.block_q + offset
    return flat_head, first_query, split


@gluon.jit
def place_of(wave: gl.tensor, index: gl.tensor, schedule: Schedule, sizes: Sizes, spec: HopperSpec) -> TilePlace:
    """The place of the work tile with this index, which the CTA takes in this wave."""
    if spec.tabled:
        slots = tile_slots(sizes, QUERIES, spec.block_q, spec.sequences)
        flat_head, position = unravel_swizzled(index, slots, schedule.swizzle)
        split = gl.to_tensor(False)
    else:
        flat_head, position, split = _dealt_tile(wave, schedule, sizes, spec)
    return TilePlace(flat_head // sizes.heads, flat_head % sizes.heads, position, split.to(gl.int32))


@gluon.jit
def work_tile_at(place: TilePlace, schedule: Schedule, sizes: Sizes, spec: HopperSpec) -> ForwardWorkTile:
    head = place.head
    split = place.split != 0 if spec.splits_keys else gl.to_tensor(False)
    if spec.tabled:
        slots = tile_slots(sizes, QUERIES, spec.block_q, spec.sequences)
        sequence, _index, first_query, has_holes = load_record(schedule.table, place.batch, slots, place.position)
    else:
        sequence = sequence_at(sizes, place.batch, 0, spec.sequences)
        first_query = place.position
        has_holes = gl.to_tensor(False)
    queries = Range(first_query, gl.minimum(first_query + gl.where(split, ROWS, spec.block_q), sequence.queries.stop))
    keys = keys_seen(sequence, queries, spec)
    steps = gl.cdiv(keys.stop - keys.first, spec.block_k)
    # A window's tiles are counted from its right edge, so that the first to be taken has a key for every query.
    first_key = keys.stop - steps * spec.block_k if spec.left else keys.first
    steps = gl.where(split, gl.cdiv(steps, spec.warpgroups) * spec.warpgroups, steps)
    entries = schedule.lists.pointer
    if spec.listed:
        block_list = block_list_at(schedule.lists, sequence.batch, head, first_query // spec.block_q)
        steps = gl.load(block_list.ranks + block_list.tiles)
        entries = block_list.ranks + block_list.tiles + 1
    return ForwardWorkTile(sequence, head, queries, first_key, steps, split, has_holes, entries)


@gluon.jit
def key_tiles_seen(work: ForwardWorkTile, queries: Range, spec: HopperSpec) -> Range:
    """The work tile's tiles of keys, counted in rising order, that some of its queries see."""
    keys = keys_seen(work.sequence, queries, spec)
    first = gl.to_tensor(0)
    stop = work.steps if spec.listed else gl.cdiv(keys.stop - work.first_key, spec.block_k)
    if spec.left:
        first = (keys.first - work.first_key) // spec.block_k
    return Range(gl.where(keys.first < keys.stop, first, 0), gl.where(keys.first < keys.stop, stop, 0))


@gluon.jit
def first_key_of(work: ForwardWorkTile, index: gl.tensor, spec: HopperSpec) -> gl.tensor:
    """The first key of the work tile's `index`-th tile of keys, counted in rising order."""
    if spec.listed:
        index = gl.load(work.entries + index) >> 1
    return work.first_key + index * spec.block_k
