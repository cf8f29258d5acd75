"""Reads and addresses the rows of a paged KV cache, through its page table (block table).

A key's position is its place in the sequence. Page numbers are checked where they are used, and a page that does not
exist reads as zeros.

The rows of a tile take its pages in turn. A thread's rows are evenly spaced, so they then all lie in one page, whose
address it works out once. Softmax does not mind the order, as long as masks get the positions from `tile_keys`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .seqlen import KVCache, SeqlenInfo, inside
from .spec import Head, Spec
from .tile_ops import RowPointers, View, load_rows, row_step


class PagedHead(NamedTuple):
    """One head of a paged cache of keys or values, as one sequence reads it."""

    pointer: tl.tensor
    page_stride: tl.tensor
    row_stride: tl.tensor
    cache: KVCache
    stop: tl.tensor  # of the sequence's keys


@triton.jit
def paged_head(view: View, cache: KVCache, sequence: SeqlenInfo, head: tl.tensor) -> PagedHead:
    pointer = view.pointer + tl.cast(head, tl.int64) * view.head_stride
    return PagedHead(pointer, view.batch_stride, view.row_stride, cache, sequence.keys.stop)


@triton.jit
def page_and_slot(cache: KVCache, positions: tl.tensor, spec: Spec) -> tl.tuple:
    """Returns (the page table's column, the slot in the page) of positions that are not negative."""
    size = spec.page_size if spec.page_size > 0 else cache.page_size
    unsigned = tl.cast(positions, tl.uint32)
    column = unsigned // tl.cast(size, tl.uint32)
    return column.to(tl.int32), (unsigned - column * tl.cast(size, tl.uint32)).to(tl.int32)


@triton.jit
def load_pages(cache: KVCache, sequence: SeqlenInfo, positions: tl.tensor, spec: Spec) -> tl.tensor:
    """The page of each position, or -1 for one that is beyond the sequence, whose entry is never read."""
    row = cache.pages + tl.cast(sequence.index, tl.int64) * cache.sequence_stride
    columns = page_and_slot(cache, positions, spec)[0]
    return tl.load(row + columns * cache.column_stride, mask=inside(sequence.keys, positions), other=-1)


@triton.jit
def exists(cache: KVCache, pages: tl.tensor) -> tl.tensor:
    return (pages >= 0) & (pages < cache.page_count)


@triton.jit
def load_tile_pages(cache: KVCache, sequence: SeqlenInfo, start: tl.tensor, spec: Spec) -> tl.tuple:
    """The pages of the tile of keys from `start`: a scalar for each if they are few, or else a column of the rows'."""
    if spec.tile_pages > 0:
        pages = (load_pages(cache, sequence, tl.cast(start, tl.int32), spec),)
        for number in tl.static_range(1, spec.tile_pages):
            pages += (load_pages(cache, sequence, tl.cast(start + number * spec.page_size, tl.int32), spec),)  # type: ignore[assignment]
    else:
        pages = (load_pages(cache, sequence, tl.arange(0, spec.block_k)[:, None] + start, spec),)
    return pages


@triton.jit
def tile_keys(start: tl.tensor, spec: Spec) -> tl.tensor:
    """The positions of the keys in the tile from `start`, in the order of its rows."""
    rows = tl.arange(0, spec.block_k)[None, :]
    if spec.tile_pages > 1:
        rows = rows % spec.tile_pages * spec.page_size + rows // spec.tile_pages
    return start + rows


@triton.jit
def load_paged_tile(source: PagedHead, pages: tl.tuple, start: tl.tensor, head: Head, spec: Spec) -> tl.tuple:
    """Loads the tile from `start`, given what `load_tile_pages` found for it."""
    rows = tl.arange(0, spec.block_k)[:, None]
    page = pages[0]
    for number in tl.static_range(1, spec.tile_pages):
        page = tl.where(rows % spec.tile_pages == number, pages[number], page)
    origin = page.to(tl.int32).to(tl.int64) * source.page_stride
    if spec.tile_pages > 0:
        if spec.page_size > spec.block_k:
            origin += (tl.cast(start, tl.int32) % spec.page_size).to(tl.int64) * source.row_stride
        slots = rows // spec.tile_pages
        filled = tl.where(exists(source.cache, page), source.stop - start - rows % spec.tile_pages * spec.page_size, 0)
        addresses = RowPointers(source.pointer + origin, slots * row_step(source.row_stride), slots < filled)
    else:
        origin += page_and_slot(source.cache, rows + start, spec)[1].to(tl.int64) * source.row_stride
        addresses = RowPointers(source.pointer + origin, tl.cast(0, tl.int32), exists(source.cache, page))
    return load_rows(addresses, head, True)
