"""Maps a CTA to the tile that it owns.

Grids have one axis, because the other two stop at 65535. The tiles of a head are near each other in it, so that they
find its keys in L2. Where main loops differ in length the long ones start first, across several heads (L2 swizzle).
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .block_lists import BlockLists, tile_by_length
from .seqlen import KEYS, QUERIES, SeqlenInfo, Sizes, tile_at_slot, tile_slots
from .spec import Spec


class QueryTile(NamedTuple):
    """A tile of queries in one head, as a CTA of forward or of the dQ pass owns."""

    sequence: SeqlenInfo
    head: tl.tensor
    key_head: tl.tensor
    first_query: tl.tensor


class KeyTile(NamedTuple):
    """A tile of keys in one key head, as a CTA of the dK/dV pass owns."""

    split: tl.tensor  # which share of the group's heads and of the queries the CTA sums over
    sequence: SeqlenInfo
    key_head: tl.tensor
    first_key: tl.tensor


@triton.jit
def unravel_swizzled(cta: tl.tensor, count: tl.tensor, swizzle: tl.tensor) -> tl.tuple:
    """Returns (the head's index among all batches' heads, the tile's slot among that head's `count`)."""
    step = cta // swizzle
    return step // count * swizzle + cta % swizzle, step % count


@triton.jit
def _unravel(cta: tl.tensor, count: tl.tensor, swizzle: tl.tensor, spec: Spec) -> tl.tuple:
    """`unravel_swizzled`, with no swizzle where all main loops are equally long."""
    if spec.left or spec.right or spec.listed:
        found = unravel_swizzled(cta, count, swizzle)
    else:
        found = (cta // count, cta % count)
    return found


@triton.jit
def query_tile_of(cta: tl.tensor, sizes: Sizes, lists: BlockLists, spec: Spec) -> QueryTile:
    count = tile_slots(sizes, QUERIES, spec.block_q, spec)
    flat_head, slot = _unravel(cta, count, sizes.swizzle * sizes.group, spec)
    batch = flat_head // sizes.heads
    head = flat_head % sizes.heads
    if spec.by_length:
        slot = tile_by_length(lists, batch, head, slot)
    elif spec.right or spec.listed:
        slot = count - 1 - slot  # under a causal mask the last rows are the longest
    sequence, first_query = tile_at_slot(sizes, batch, QUERIES, slot, spec.block_q, spec)
    return QueryTile(sequence, head, head // sizes.group if spec.grouped else head, first_query)


@triton.jit
def key_tile_of(cta: tl.tensor, sizes: Sizes, lists: BlockLists, spec: Spec) -> KeyTile:
    key_heads = sizes.heads // sizes.group
    flat_head, slot = _unravel(cta, tile_slots(sizes, KEYS, spec.block_k, spec), sizes.swizzle, spec)
    batch = flat_head // key_heads % sizes.batches
    key_head = flat_head % key_heads
    if spec.by_length:
        slot = tile_by_length(lists, batch, key_head * sizes.group, slot)
    sequence, first_key = tile_at_slot(sizes, batch, KEYS, slot, spec.block_k, spec)
    return KeyTile(flat_head // key_heads // sizes.batches, sequence, key_head, first_key)
