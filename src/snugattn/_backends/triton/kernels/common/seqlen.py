"""The bounds of a CTA's sequence. Main loops take their bounds from a `SeqlenInfo`, not from the tensors' sizes.

Packed sequences (varlen) lie end to end, between offsets (cu_seqlens). Positions are always the tensors' own. A packed
sequence's tiles start at its first row, unless there are masks or a bias, whose tiles must stay in line with the
tensors'.

A CTA finds its packed sequence by bisection, in a grid whose size depends only on the total length and the number of
sequences. So no max_seqlen is asked for, and the offsets can stay on the GPU.

With a KV cache, each sequence's keys count from 0 in a place of their own, and the caller's tables are read raw.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .spec import Spec

QUERIES = tl.constexpr(0)
KEYS = tl.constexpr(1)


class Band(NamedTuple):
    """The causal or sliding-window limits: `Band` of snugattn._core.visibility, cut down to 32 bits."""

    left: tl.tensor
    right: tl.tensor
    end_left: tl.tensor
    end_right: tl.tensor


class KVCache(NamedTuple):
    """The tables of a KV cache, each with its strides. Their values may be anything, and are clamped or checked."""

    lengths: tl.tensor
    length_stride: tl.tensor
    offsets: tl.tensor  # of the queries
    offset_stride: tl.tensor
    pages: tl.tensor
    sequence_stride: tl.tensor
    column_stride: tl.tensor
    page_count: tl.tensor
    page_size: tl.tensor
    appends: tl.tensor  # 1 if each query brings a key, else 0


class Sizes(NamedTuple):
    """The run-time sizes of a call."""

    batches: tl.tensor
    heads: tl.tensor
    group: tl.tensor  # query heads per key head
    queries: tl.tensor
    keys: tl.tensor
    band: Band
    table: tl.tensor  # each batch's key length, its offsets as snugattn._masks.packing lays them out, or a `KVCache`
    sequences: tl.tensor  # how many are packed into each batch
    swizzle: tl.tensor  # key heads whose CTAs are interleaved in the grid (L2 swizzle); divides batches * key heads


class Range(NamedTuple):
    first: tl.tensor
    stop: tl.tensor  # never below first


class SeqlenInfo(NamedTuple):
    """One sequence's rows in the tensors, and its band."""

    batch: tl.tensor
    index: tl.tensor  # of its keys and ALiBi slopes. It is the batch, unless a cache's queries are packed
    queries: Range
    keys: Range
    owned_keys: Range  # `keys` and the unused keys after them, whose gradients are zero
    low: tl.tensor  # query i sees key j when i + low <= j <= i + high
    high: tl.tensor


@triton.jit
def up_to(stop: tl.tensor) -> Range:
    return Range(tl.cast(0, tl.int32), stop)


@triton.jit
def inside(rows: Range, positions: tl.tensor) -> tl.tensor:
    # One comparison does for both ends, because a position before the first wraps round.
    return tl.cast(positions - rows.first, tl.uint32) < tl.cast(rows.stop - rows.first, tl.uint32)


@triton.jit
def _load_clamped(pointer: tl.tensor, least: tl.tensor, most: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(pointer), least), most).to(tl.int32)


@triton.jit
def _packing(sizes: Sizes, batch: tl.tensor) -> tl.tensor:
    return sizes.table + batch * 3 * (sizes.sequences + 1)


@triton.jit
def sequence_offset(
    sizes: Sizes, batch: tl.tensor, axis: tl.constexpr, index: tl.tensor, least: tl.tensor, spec: Spec
) -> tl.tensor:
    """The first query or key of a packed sequence, clamped from `least` to the tensors' length."""
    length = sizes.queries if axis == QUERIES else sizes.keys
    if spec.cached:  # the caller's offsets lack the two ends of a packing, which hold the queries of no sequence
        given = (index > 0) & (index < sizes.sequences)
        found = tl.load(sizes.table.offsets + (index - 1) * sizes.table.offset_stride, mask=given, other=0)
        offset = tl.minimum(tl.maximum(tl.where(index < sizes.sequences, found, length), least), length).to(tl.int32)
    else:
        offset = _load_clamped(_packing(sizes, batch) + axis * (sizes.sequences + 1) + index, least, length)
    return offset


@triton.jit
def held_keys(sizes: Sizes, index: tl.tensor) -> tl.tensor:
    """The keys that a cache holds for a sequence before the call, or -1 if its length is negative."""
    return _load_clamped(sizes.table.lengths + index * sizes.table.length_stride, -1, sizes.keys)


@triton.jit
def sequence_at(sizes: Sizes, batch: tl.tensor, index: tl.tensor, spec: Spec) -> SeqlenInfo:
    """The bounds of a batch's sequence. `index` picks one of its packed sequences, if there are any."""
    queries = up_to(sizes.queries)
    keys = up_to(sizes.keys)
    owned = keys
    own_index = batch
    if spec.packed:
        first_query = sequence_offset(sizes, batch, QUERIES, index, 0, spec)
        queries = Range(first_query, sequence_offset(sizes, batch, QUERIES, index + 1, first_query, spec))
    if spec.cached:
        if spec.packed:
            own_index = tl.minimum(tl.maximum(index - 1, 0), sizes.sequences - 3)
        held = held_keys(sizes, own_index)
        if spec.packed:
            held = tl.where(own_index == index - 1, held, -1)
        stop = tl.minimum(held + sizes.table.appends * (queries.stop - queries.first), sizes.keys)
        keys = up_to(tl.where(held < 0, 0, stop))
    elif spec.packed:
        first_key = sequence_offset(sizes, batch, KEYS, index, 0, spec)
        owned = Range(first_key, sequence_offset(sizes, batch, KEYS, index + 1, first_key, spec))
        stops = _packing(sizes, batch) + 2 * (sizes.sequences + 1)
        keys = Range(first_key, _load_clamped(stops + index + 1, first_key, owned.stop))
    elif spec.lengths:
        keys = up_to(_load_clamped(sizes.table + batch, 0, sizes.keys))
    start = keys.first - queries.first
    end = keys.stop - queries.stop
    low = tl.maximum(start - sizes.band.left, end - sizes.band.end_left)
    return SeqlenInfo(
        batch, own_index, queries, keys, owned, low, tl.minimum(start + sizes.band.right, end + sizes.band.end_right)
    )


@triton.jit
def tile_origin(rows: Range, block: tl.tensor, spec: Spec) -> tl.tensor:
    """The position at which the first tile of these rows starts."""
    return rows.first // block * block if spec.aligned else rows.first


@triton.jit
def find_sequence(
    sizes: Sizes,
    batch: tl.tensor,
    axis: tl.constexpr,
    target: tl.tensor,
    unit: tl.tensor,
    gap: tl.constexpr,
    spec: Spec,
) -> tl.tensor:
    """Bisects for the last packed sequence s whose offset // unit + s * gap is at most `target`."""
    index = tl.cast(0, tl.int32)
    beyond = sizes.sequences
    while beyond - index > 1:
        middle = (index + beyond) // 2
        reached = sequence_offset(sizes, batch, axis, middle, 0, spec) // unit + middle * gap <= target
        index = tl.where(reached, middle, index)
        beyond = tl.where(reached, beyond, middle)
    return index


@triton.jit
def tile_slots(sizes: Sizes, axis: tl.constexpr, block: tl.tensor, spec: Spec) -> tl.tensor:
    """How many slots, one for each CTA, a head has along an axis.

    Packed sequence s has the slots from offset // block + s. That is enough for its tiles, and needs no count from the
    GPU. At most one of them is left over, and finds no rows.
    """
    length = sizes.queries if axis == QUERIES else sizes.keys
    return length // block + sizes.sequences if spec.packed else tl.cdiv(length, block)


@triton.jit
def tile_in_sequence(
    sizes: Sizes, batch: tl.tensor, axis: tl.constexpr, slot: tl.tensor, index: tl.tensor, block: tl.tensor, spec: Spec
) -> tl.tuple:
    """`tile_at_slot`, given the index of the packed sequence that has the slot."""
    sequence = sequence_at(sizes, batch, index, spec)
    if spec.packed:
        rows = sequence.queries if axis == QUERIES else sequence.keys
        start = tile_origin(rows, block, spec) + (slot - rows.first // block - index) * block
    else:
        start = slot * block
    return sequence, start


@triton.jit
def tile_at_slot(
    sizes: Sizes, batch: tl.tensor, axis: tl.constexpr, slot: tl.tensor, block: tl.tensor, spec: Spec
) -> tl.tuple:
    """Returns (the sequence, the first row) of the tile in one of the `tile_slots`."""
    index = find_sequence(sizes, batch, axis, slot, block, 1, spec) if spec.packed else 0
    return tile_in_sequence(sizes, batch, axis, slot, index, block, spec)


@triton.jit
def flat_head_index(sizes: Sizes, sequence: SeqlenInfo, head: tl.tensor) -> tl.tensor:
    """The head's index in a dense (batch * head, ...) buffer."""
    return tl.cast(sequence.batch, tl.int64) * sizes.heads + head
