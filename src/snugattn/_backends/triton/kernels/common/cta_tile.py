"""What every pass does with the tile that its CTA owns: load and store its rows, and find its main loop's tiles."""

from typing import NamedTuple

import triton
import triton.language as tl

from .block_lists import BlockLists, TileIterator, tile_iterator
from .block_range import BlockRange, key_block_range
from .seqlen import SeqlenInfo, Sizes
from .spec import Head, Spec
from .tile_ops import Matrix, View, head_matrix, load_tile, store_tile
from .tile_scheduler import KeyTile, QueryTile, query_tile_of


class KeyValue(NamedTuple):
    """The keys and values of one head of one sequence, or their tangents."""

    key: Matrix
    value: Matrix


@triton.jit
def key_value_of(key: View, value: View, sequence: SeqlenInfo, key_head: tl.tensor) -> KeyValue:
    index = sequence.index
    return KeyValue(
        head_matrix(key, index, key_head, sequence.keys), head_matrix(value, index, key_head, sequence.keys)
    )


@triton.jit
def query_matrix(view: View, sequence: SeqlenInfo, head: tl.tensor) -> Matrix:
    """One head of a tensor that has a row for each query, such as Q, O or dO."""
    return head_matrix(view, sequence.batch, head, sequence.queries)


@triton.jit
def load_query_rows(view: View, tile: QueryTile, head: Head, spec: Spec) -> tl.tuple:
    return load_tile(query_matrix(view, tile.sequence, tile.head), tile.first_query, spec.block_q, head, True)


@triton.jit
def store_query_rows(view: View, tile: QueryTile, rows: tl.tuple, head: Head) -> None:
    store_tile(query_matrix(view, tile.sequence, tile.head), tile.first_query, rows, head)


@triton.jit
def load_key_rows(view: View, tile: KeyTile, head: Head, spec: Spec) -> tl.tuple:
    source = head_matrix(view, tile.sequence.batch, tile.key_head, tile.sequence.keys)
    return load_tile(source, tile.first_key, spec.block_k, head, True)


@triton.jit
def key_tiles_for(tile: QueryTile, bounds: BlockRange, lists: BlockLists, spec: Spec) -> TileIterator:
    """The tiles of keys within `bounds` that the masks leave to a tile of queries."""
    index = tile.first_query // spec.block_q
    return tile_iterator(bounds, lists, tile.sequence.batch, tile.head, index, spec.block_k, spec)


@triton.jit
def query_tiles_for(tile: KeyTile, head: tl.tensor, bounds: BlockRange, lists: BlockLists, spec: Spec) -> TileIterator:
    """The tiles of one head's queries within `bounds` that the masks leave to a tile of keys."""
    return tile_iterator(bounds, lists, tile.sequence.batch, head, tile.first_key // spec.block_k, spec.block_q, spec)


@triton.jit
def query_prologue(cta: tl.tensor, sizes: Sizes, lists: BlockLists, spec: Spec) -> tl.tuple:
    """Returns (the CTA's `QueryTile`, the tiles of keys that it sees)."""
    tile = query_tile_of(cta, sizes, lists, spec)
    return tile, key_tiles_for(tile, key_block_range(tile.sequence, tile.first_query, spec.block_q, spec), lists, spec)
