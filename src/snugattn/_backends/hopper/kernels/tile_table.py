"""The table of work tiles, for calls whose main loops have lengths that only the GPU knows: packed or padded ones.

A small kernel in plain Triton writes a record for each of a batch's `tile_slots`, so that the main kernel has nothing
to search. Each run of SORTED_SLOTS records is sorted longest first, which shortens the main kernel's last wave.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...triton.kernels.common.pdl import launch_dependents, wait_for_earlier_kernels
from ...triton.kernels.common.scores import Scoring
from ...triton.kernels.common.seqlen import (
    KEYS,
    QUERIES,
    Range,
    SeqlenInfo,
    Sizes,
    sequence_offset,
    tile_in_sequence,
    tile_slots,
)
from .block_range import keys_seen, queries_seeing
from .key_rows import is_shown
from .spec import ROWS, HopperSpec

SORTED_SLOTS = tl.constexpr(256)
HEADER = tl.constexpr(4)  # int32s before the records. The first counts the work tiles that forward's CTAs have taken
RECORD = tl.constexpr(10)  # int32s in a record
_SCANNED_KEYS = tl.constexpr(2048)  # in one step


class TileRecord(NamedTuple):
    sequence: SeqlenInfo  # in forward, without the keys that padding hides at either end
    index: tl.tensor  # of the packed sequence
    first_row: tl.tensor  # beyond the sequence, if the slot is left over
    has_holes: tl.tensor  # whether padding hides any of the keys that are left


@triton.jit
def _record_pointer(table: tl.tensor, batch: tl.tensor, slots: tl.tensor, rank: tl.tensor) -> tl.tensor:
    return table + HEADER + (tl.cast(batch, tl.int64) * slots + rank) * RECORD


@triton.jit
def load_record(table: tl.tensor, batch: tl.tensor, slots: tl.tensor, rank: tl.tensor) -> TileRecord:
    pointer = _record_pointer(table, batch, slots, rank)
    fields = ()
    for field in tl.static_range(RECORD):
        fields = fields + (tl.load(pointer + field),)
    first_query, stop_query, first_key, stop_key, stop_owned, low, high, index, first_row, has_holes = fields  # type: ignore[misc]
    queries, keys, owned = Range(first_query, stop_query), Range(first_key, stop_key), Range(first_key, stop_owned)
    return TileRecord(SeqlenInfo(batch, batch, queries, keys, owned, low, high), index, first_row, has_holes != 0)


@triton.jit
def _ranks(length: tl.tensor, slot: tl.tensor, slots: tl.tensor) -> tl.tensor:
    """Each slot's place once its run is sorted by the main loops' lengths. Equal ones keep their order."""
    order = tl.where(slot < slots, length, -1) * SORTED_SLOTS - slot % SORTED_SLOTS
    return slot // SORTED_SLOTS * SORTED_SLOTS + tl.sum((order[None, :] > order[:, None]).to(tl.int32), 1)


@triton.jit
def _shown_range(scoring: Scoring, sizes: Sizes, batch: tl.tensor, spec: HopperSpec) -> tl.tuple:
    """Returns (the range of the keys that the padding masks show to any head, whether they hide one within it)."""
    heads = 1
    for index in tl.static_range(spec.padding_masks):
        heads = tl.where(scoring.masks[index].head_stride != 0, sizes.heads, heads)
    first = tl.full((_SCANNED_KEYS,), sizes.keys, tl.int32)
    stop = tl.zeros_like(first)
    count = tl.zeros_like(first)
    for head in tl.range(heads):
        for start in tl.range(0, sizes.keys, _SCANNED_KEYS):
            keys = start + tl.arange(0, _SCANNED_KEYS)
            shown = is_shown(scoring, sizes, batch, head, keys, spec)
            first = tl.where(shown, tl.minimum(first, keys), first)
            stop = tl.where(shown, tl.maximum(stop, keys + 1), stop)
            count += shown.to(tl.int32)
    shown_range = Range(tl.min(first, 0), tl.max(stop, 0))
    return shown_range, tl.sum(count.to(tl.int64), 0) < (shown_range.stop - shown_range.first).to(tl.int64) * heads


@triton.jit
def _find_sequences(
    sizes: Sizes, batch: tl.tensor, axis: tl.constexpr, slot: tl.tensor, block: tl.constexpr, spec: HopperSpec
) -> tl.tensor:
    """The packed sequence that has each slot. It is `find_sequence` for many slots at once."""
    index = tl.zeros_like(slot)
    candidates = sizes.sequences
    while candidates > 1:
        middle = index + candidates // 2
        first_slot = sequence_offset(sizes, batch, axis, middle, 0, spec.sequences) // block + middle
        index = tl.where(first_slot <= slot, middle, index)
        candidates -= candidates // 2
    return index


@triton.jit
def _list_tiles(table: tl.tensor, scoring: Scoring, sizes: Sizes, axis: tl.constexpr, spec: HopperSpec) -> None:
    wait_for_earlier_kernels()
    launch_dependents()
    block: tl.constexpr = spec.block_q if axis == QUERIES else spec.block_k
    slots = tile_slots(sizes, axis, block, spec.sequences)
    runs = tl.cdiv(slots, SORTED_SLOTS)
    batch = tl.program_id(0) // runs
    slot = tl.program_id(0) % runs * SORTED_SLOTS + tl.arange(0, SORTED_SLOTS)
    index = _find_sequences(sizes, batch, axis, slot, block, spec) if spec.sequences.packed else 0
    sequence, first_row = tile_in_sequence(sizes, batch, axis, slot, index, block, spec.sequences)
    _batch, _index, queries, keys, owned, low, high = sequence
    has_holes = 0
    if spec.padding_masks:
        shown, has_holes = _shown_range(scoring, sizes, batch, spec)
        first_key = tl.minimum(tl.maximum(keys.first, shown.first), keys.stop)
        keys = Range(first_key, tl.maximum(tl.minimum(keys.stop, shown.stop), first_key))
        sequence = SeqlenInfo(batch, batch, queries, keys, owned, low, high)
    if axis == QUERIES:
        looped = keys_seen(sequence, Range(first_row, tl.minimum(first_row + block, queries.stop)), spec)
    else:
        looped = queries_seeing(sequence, Range(first_row, tl.minimum(first_row + block, keys.stop)), spec)
    rank = _ranks(tl.cdiv(looped.stop - looped.first, ROWS), slot, slots)
    fields = (queries.first, queries.stop, keys.first, keys.stop, owned.stop, low, high, index, first_row, has_holes)
    for field in tl.static_range(RECORD):
        tl.store(_record_pointer(table, batch, slots, rank) + field, fields[field], mask=slot < slots)
    tl.store(table, 0, mask=tl.program_id(0) == 0)


@triton.jit
def hopper_list_query_tiles(table: tl.tensor, scoring: Scoring, sizes: Sizes, spec: HopperSpec) -> None:
    _list_tiles(table, scoring, sizes, QUERIES, spec)


@triton.jit
def hopper_list_key_tiles(table: tl.tensor, sizes: Sizes, spec: HopperSpec) -> None:
    _list_tiles(table, None, sizes, KEYS, spec)
