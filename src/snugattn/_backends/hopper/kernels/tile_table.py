"""The table of work tiles, for calls whose main loops have lengths that only the GPU knows: packed or padded ones.

A small kernel writes a record for each of a batch's `tile_slots`, so that the main kernel has nothing
to search. Each run of SORTED_SLOTS records is sorted longest first, which shortens the main kernel's last wave.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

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
from ..heuristics.tile_shapes import SCANNED_KEYS
from .block_range import keys_seen, queries_seeing
from .gluon_compat import reinterpret
from .key_rows import is_shown
from .spec import ROWS, HopperSpec

SORTED_SLOTS = gl.constexpr(256)  # and the threads of a CTA
HEADER = gl.constexpr(4)  # int32s before the records. The first counts the work tiles that forward's CTAs have taken
RECORD = gl.constexpr(10)  # int32s in a record
_SCANNED_KEYS = gl.constexpr(SCANNED_KEYS)
_COMPARED = gl.constexpr(16)  # slots in one step of the sort


class TileRecord(NamedTuple):
    sequence: SeqlenInfo  # in forward, without the keys that padding hides at either end
    index: gl.tensor  # of the packed sequence
    first_row: gl.tensor  # beyond the sequence, if the slot is left over
    has_holes: gl.tensor  # whether padding hides any of the keys that are left


@gluon.jit
def _record_pointer(table: gl.tensor, batch: gl.tensor, slots: gl.tensor, rank: gl.tensor) -> gl.tensor:
    return table + HEADER + (batch.to(gl.int64) * slots + rank) * RECORD


@gluon.jit
def load_record(table: gl.tensor, batch: gl.tensor, slots: gl.tensor, rank: gl.tensor) -> TileRecord:
    pointer = _record_pointer(table, batch, slots, rank)
    fields = ()
    for field in gl.static_range(RECORD):
        fields = fields + (gl.load(pointer + field),)
    first_query, stop_query, first_key, stop_key, stop_owned, low, high, index, first_row, has_holes = fields  # type: ignore[misc]
    queries, keys, owned = Range(first_query, stop_query), Range(first_key, stop_key), Range(first_key, stop_owned)
    return TileRecord(SeqlenInfo(batch, batch, queries, keys, owned, low, high), index, first_row, has_holes != 0)


@gluon.constexpr_function
def _one_for_each_thread() -> gl.BlockedLayout:
    return gl.BlockedLayout([1], [32], [SORTED_SLOTS.value // 32], [0])


@gluon.jit
def _ranks(length: gl.tensor, slot: gl.tensor, first_slot: gl.tensor, slots: gl.tensor) -> gl.tensor:
    """Each slot's place once its run is sorted by the main loops' lengths. Equal ones keep their order.

    Each thread counts the slots that come before its own. It does so in a loop, since this kernel runs only once on
    its SM, and so takes as long as fetching its instructions does.
    """
    order = gl.where(slot < slots, length, -1) * SORTED_SLOTS - slot % SORTED_SLOTS
    smem = gl.allocate_shared_memory(gl.int32, [SORTED_SLOTS], gl.SwizzledSharedLayout(1, 1, 1, [0]), order)
    chunks = reinterpret(smem, gl.int32, [SORTED_SLOTS // _COMPARED, _COMPARED], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    pairs: gl.constexpr = gl.BlockedLayout([1, _COMPARED], [32, 1], [SORTED_SLOTS // 32, 1], [1, 0])
    own = gl.convert_layout(order, gl.SliceLayout(1, pairs), assert_trivial=True)
    before = gl.zeros_like(own)
    for chunk in range(gl.cdiv(gl.minimum(slots - first_slot, SORTED_SLOTS), _COMPARED)):
        others = chunks.index(chunk).load(gl.SliceLayout(0, pairs))
        before += gl.sum((others[None, :] > own[:, None]).to(gl.int32), 1)
    return first_slot + gl.convert_layout(before, slot.type.layout, assert_trivial=True)


@gluon.jit
def _shown_range(scoring: Scoring, sizes: Sizes, batch: gl.tensor, spec: HopperSpec) -> gl.tuple:
    """Returns (the range of the keys that the padding masks show to any head, whether they hide one within it)."""
    heads = 1
    for index in gl.static_range(spec.padding_masks):
        heads = gl.where(scoring.masks[index].head_stride != 0, sizes.heads, heads)
    first = gl.full([_SCANNED_KEYS], sizes.keys, gl.int32, _one_for_each_thread())
    stop = gl.zeros_like(first)
    count = gl.zeros_like(first)
    for head in range(heads):
        for start in range(0, sizes.keys, _SCANNED_KEYS):
            keys = start + gl.arange(0, _SCANNED_KEYS, _one_for_each_thread())
            shown = is_shown(scoring, sizes, batch, head, keys, spec)
            first = gl.where(shown, gl.minimum(first, keys), first)
            stop = gl.where(shown, gl.maximum(stop, keys + 1), stop)
            count += shown.to(gl.int32)
    shown_range = Range(gl.min(first, 0), gl.max(stop, 0))
    return shown_range, gl.sum(count.to(gl.int64), 0) < (shown_range.stop - shown_range.first).to(gl.int64) * heads


@gluon.jit
def _find_sequences(
    sizes: Sizes, batch: gl.tensor, axis: gl.constexpr, slot: gl.tensor, block: gl.constexpr, spec: HopperSpec
) -> gl.tensor:
    """The packed sequence that has each slot. It is `find_sequence` for many slots at once."""
    index = gl.zeros_like(slot)
    candidates = sizes.sequences
    while candidates > 1:
        middle = index + candidates // 2
        first_slot = sequence_offset(sizes, batch, axis, middle, 0, spec.sequences) // block + middle
        index = gl.where(first_slot <= slot, middle, index)
        candidates -= candidates // 2
    return index


@gluon.jit
def _list_tiles(table: gl.tensor, scoring: Scoring, sizes: Sizes, axis: gl.constexpr, spec: HopperSpec) -> None:
    wait_for_earlier_kernels()
    launch_dependents()
    block: gl.constexpr = spec.block_q if axis == QUERIES else spec.block_k
    slots = tile_slots(sizes, axis, block, spec.sequences)
    runs = gl.cdiv(slots, SORTED_SLOTS)
    batch = gl.program_id(0) // runs
    first_slot = gl.program_id(0) % runs * SORTED_SLOTS
    slot = first_slot + gl.arange(0, SORTED_SLOTS, _one_for_each_thread())
    index = _find_sequences(sizes, batch, axis, slot, block, spec) if spec.sequences.packed else 0
    sequence, first_row = tile_in_sequence(sizes, batch, axis, slot, index, block, spec.sequences)
    _batch, _index, queries, keys, owned, low, high = sequence
    has_holes = 0
    if spec.padding_masks:
        shown, has_holes = _shown_range(scoring, sizes, batch, spec)
        first_key = gl.minimum(gl.maximum(keys.first, shown.first), keys.stop)
        keys = Range(first_key, gl.maximum(gl.minimum(keys.stop, shown.stop), first_key))
        sequence = SeqlenInfo(batch, batch, queries, keys, owned, low, high)
    if axis == QUERIES:
        looped = keys_seen(sequence, Range(first_row, gl.minimum(first_row + block, queries.stop)), spec)
    else:
        looped = queries_seeing(sequence, Range(first_row, gl.minimum(first_row + block, keys.stop)), spec)
    rank = _ranks(gl.cdiv(looped.stop - looped.first, ROWS), slot, first_slot, slots)
    fields = (queries.first, queries.stop, keys.first, keys.stop, owned.stop, low, high, index, first_row, has_holes)
    for field in gl.static_range(RECORD):
        gl.store(_record_pointer(table, batch, slots, rank) + field, fields[field], mask=slot < slots)
    gl.store(table, 0, mask=gl.program_id(0) == 0)


@gluon.jit
def hopper_list_query_tiles(table: gl.tensor, scoring: Scoring, sizes: Sizes, spec: HopperSpec) -> None:
    _list_tiles(table, scoring, sizes, QUERIES, spec)


@gluon.jit
def hopper_list_key_tiles(table: gl.tensor, sizes: Sizes, spec: HopperSpec) -> None:
    _list_tiles(table, None, sizes, KEYS, spec)
