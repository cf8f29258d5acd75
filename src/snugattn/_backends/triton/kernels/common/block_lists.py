"""Block lists: for each tile that a CTA owns, the tiles of its main loop that the masks do not hide entirely.

For a loop over n tiles, a list is 2n + 2 int32s. The first n + 1 are ranks: how many tiles before this one are listed.
Then come the entries, in rising order: twice the tile's index, plus 1 if some of it is hidden. With `spec.by_length`,
the last number of list i names the owned tile with the i-th longest list.

Lists know nothing of bands or sequences, which cut a range out of them by the ranks. So a block-sparse layout's lists
are built once, by ../build_block_lists.py.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .block_range import BlockRange, part_of
from .spec import Spec


class BlockLists(NamedTuple):
    """A (batch, head, owned tile) array of lists. A broadcast axis has stride 0."""

    pointer: tl.tensor
    batch_stride: tl.tensor
    head_stride: tl.tensor
    tile_stride: tl.tensor
    sharing: tl.tensor  # how many neighbouring owned tiles share one list
    tiles: tl.tensor  # n, the tiles on the looped axis; 0 if there are no lists, and every tile needs masking


class BlockList(NamedTuple):
    ranks: tl.tensor  # points to the start of one list
    tiles: tl.tensor


class TileIterator(NamedTuple):
    """The tiles that a main loop visits. Without `spec.listed`, only `bounds` counts."""

    bounds: BlockRange
    block_list: BlockList
    entries: BlockRange  # `bounds`, as indices of entries
    next_entry: tl.tensor  # the first loop's first entry, already loaded


@triton.jit
def block_list_at(lists: BlockLists, batch: tl.tensor, head: tl.tensor, tile: tl.tensor) -> BlockList:
    offset = tl.cast(batch, tl.int64) * lists.batch_stride + tl.cast(head, tl.int64) * lists.head_stride
    offset += tl.cast(tile // lists.sharing, tl.int64) * lists.tile_stride
    return BlockList(lists.pointer + offset, lists.tiles)


@triton.jit
def tile_by_length(lists: BlockLists, batch: tl.tensor, head: tl.tensor, order: tl.tensor) -> tl.tensor:
    """The owned tile that comes at place `order` when they are sorted by the length of their lists, longest first."""
    return tl.load(block_list_at(lists, batch, head, order).ranks + 2 * lists.tiles + 1)


@triton.jit
def _rank(block_list: BlockList, position: tl.tensor, bounds: BlockRange, block: tl.constexpr) -> tl.tensor:
    tile = tl.cdiv(tl.minimum(position, bounds.stop), block)
    return tl.load(block_list.ranks + tile, mask=(block_list.tiles > 0) & (bounds.first < bounds.stop), other=tile)


@triton.jit
def _entry_range(block_list: BlockList, bounds: BlockRange, block: tl.constexpr) -> BlockRange:
    """Converts `bounds` from row positions to indices of the list's entries."""
    return BlockRange(
        _rank(block_list, bounds.first, bounds, block),
        _rank(block_list, bounds.inner_first, bounds, block),
        _rank(block_list, bounds.inner_stop, bounds, block),
        _rank(block_list, bounds.stop, bounds, block),
    )


@triton.jit
def load_entry(block_list: BlockList, index: tl.tensor, stop: tl.tensor) -> tl.tensor:
    wanted = (block_list.tiles > 0) & (index < stop)
    return tl.load(block_list.ranks + block_list.tiles + 1 + index, mask=wanted, other=2 * index + 1)


@triton.jit
def _first_entry(block_list: BlockList, entries: BlockRange, spec: Spec) -> tl.tensor:
    return load_entry(block_list, entries.first if spec.one_loop else entries.inner_first, entries.stop)


@triton.jit
def tile_iterator(
    bounds: BlockRange,
    lists: BlockLists,
    batch: tl.tensor,
    head: tl.tensor,
    tile: tl.tensor,
    block: tl.constexpr,
    spec: Spec,
) -> TileIterator:
    """Looks up the list of owned tile `tile`. The loads depend on each other, so start them before loading its rows."""
    block_list = block_list_at(lists, batch, head, tile)
    entries = bounds
    next_entry = bounds.first
    if spec.listed:
        entries = _entry_range(block_list, bounds, block)
        next_entry = _first_entry(block_list, entries, spec)
    return TileIterator(bounds, block_list, entries, next_entry)


@triton.jit
def tile_count(tiles: TileIterator, block: tl.constexpr, spec: Spec) -> tl.tensor:
    return (
        tiles.entries.stop - tiles.entries.first
        if spec.listed
        else tl.cdiv(tiles.bounds.stop - tiles.bounds.first, block)
    )


@triton.jit
def some_tiles(
    tiles: TileIterator, skipped: tl.tensor, count: tl.constexpr, block: tl.constexpr, spec: Spec
) -> TileIterator:
    """At most `count` of the tiles, after the first `skipped`."""
    bounds, block_list, entries, next_entry = tiles
    if spec.listed:
        entries = part_of(entries, entries.first + skipped, count)
        next_entry = _first_entry(block_list, entries, spec)
    else:
        bounds = part_of(bounds, bounds.first + skipped * block, count * block)
    return TileIterator(bounds, block_list, entries, next_entry)
