"""The range of tiles that a CTA's main loop covers, given the sequence and the band, and which of them need masking."""

from typing import NamedTuple

import triton
import triton.language as tl

from .seqlen import Range, SeqlenInfo, inside, tile_origin
from .spec import Spec


class BlockRange(NamedTuple):
    """Row positions: first <= inner_first <= inner_stop, all on tile boundaries, and stop.

    Inner tiles lie wholly inside the sequence and the visible band, so they need no masking. The tiles on either side
    of them are edge tiles.
    """

    first: tl.tensor
    inner_first: tl.tensor
    inner_stop: tl.tensor
    stop: tl.tensor


@triton.jit
def is_edge(bounds: BlockRange, start: tl.tensor) -> tl.tensor:
    return (start < bounds.inner_first) | (start >= bounds.inner_stop)


@triton.jit
def all_edge_if(bounds: BlockRange, condition: tl.tensor) -> BlockRange:
    """Makes every tile an edge tile if `condition` holds."""
    return BlockRange(
        bounds.first, bounds.inner_first, tl.where(condition, bounds.inner_first, bounds.inner_stop), bounds.stop
    )


@triton.jit
def empty_if(bounds: BlockRange, condition: tl.tensor) -> BlockRange:
    bounds = all_edge_if(bounds, condition)
    return BlockRange(
        bounds.first, bounds.inner_first, bounds.inner_stop, tl.where(condition, bounds.first, bounds.stop)
    )


@triton.jit
def split_of(bounds: BlockRange, split: tl.tensor, splits: tl.tensor, block: tl.constexpr) -> BlockRange:
    """The tiles of one of `splits` equal splits of the range. The last splits may be short or empty."""
    length = tl.cdiv(tl.cdiv(bounds.stop - bounds.first, block), splits) * block
    return part_of(bounds, bounds.first + split * length, length)


@triton.jit
def part_of(bounds: BlockRange, first: tl.tensor, length: tl.tensor) -> BlockRange:
    """The tiles of the range that lie within `length` of `first`, which is on a tile's boundary."""
    inner_first = tl.minimum(tl.maximum(bounds.inner_first, first), first + length)
    inner_stop = tl.minimum(tl.maximum(bounds.inner_stop, first), first + length)
    return BlockRange(first, inner_first, inner_stop, tl.minimum(bounds.stop, first + length))


@triton.jit
def in_band(sequence: SeqlenInfo, queries: tl.tensor, keys: tl.tensor, spec: Spec) -> tl.tensor:
    """Whether each key is in the sequence and in each query's band. `_block_range` solves this for whole tiles."""
    first = sequence.keys.first
    stop = sequence.keys.stop
    if spec.left:
        first = tl.maximum(queries + sequence.low, first)
    if spec.right:
        stop = tl.minimum(queries + sequence.high + 1, stop)
    if spec.left or spec.packed:
        visible_keys = inside(Range(first, tl.maximum(stop, first)), keys)
    else:
        visible_keys = keys < stop
    return visible_keys


@triton.jit
def _block_range(
    own: Range, looped: Range, low: tl.tensor, high: tl.tensor, block: tl.constexpr, spec: Spec
) -> BlockRange:
    """The tiles of the `looped` rows that the `own` rows meet, where own row i meets rows i + low to i + high."""
    any_first = looped.first
    all_first = looped.first
    any_stop = looped.stop
    all_stop = looped.stop
    if spec.left or spec.right:
        any_first = tl.maximum(own.first + low, looped.first)
        all_first = tl.maximum(own.stop - 1 + low, looped.first)
        any_stop = tl.minimum(own.stop + high, looped.stop)
        all_stop = tl.maximum(tl.minimum(own.first + high + 1, looped.stop), looped.first)
    origin = tile_origin(looped, block, spec)
    inner_first = origin + tl.cdiv(all_first - origin, block) * block
    inner_stop = tl.maximum(origin + (all_stop - origin) // block * block, inner_first)
    bounds = BlockRange(origin + (any_first - origin) // block * block, inner_first, inner_stop, any_stop)
    if spec.left or spec.right or spec.packed or spec.lengths:
        bounds = empty_if(bounds, (own.stop <= own.first) | (any_stop <= any_first))
    return bounds


@triton.jit
def _clipped(rows: Range, start: tl.tensor, count: tl.tensor) -> Range:
    return Range(tl.maximum(start, rows.first), tl.minimum(start + count, rows.stop))


@triton.jit
def key_block_range(sequence: SeqlenInfo, first_query: tl.tensor, count: tl.tensor, spec: Spec) -> BlockRange:
    """The tiles of keys that `count` queries see, from `first_query` on."""
    own = _clipped(sequence.queries, first_query, count)
    return _block_range(own, sequence.keys, sequence.low, sequence.high, spec.block_k, spec)


@triton.jit
def query_block_range(sequence: SeqlenInfo, first_key: tl.tensor, spec: Spec) -> BlockRange:
    """The tiles of queries that see a tile of keys."""
    own = _clipped(sequence.keys, first_key, spec.block_k)
    return _block_range(own, sequence.queries, -sequence.high, -sequence.low, spec.block_q, spec)
