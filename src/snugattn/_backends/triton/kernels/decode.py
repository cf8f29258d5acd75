"""Split-KV forward (Flash-Decoding) for few queries over many keys, whose time is that of reading the keys and values.

A tile packs the same queries of several heads of a GQA group, so those heads share one read. They have the same masks,
and the same bias unless `spec.bias_by_row`. The keys are split to fill the card, and each split leaves its own result
in float32, for combine.py.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .common.block_lists import BlockLists, tile_iterator
from .common.block_range import BlockRange, all_edge_if, key_block_range, split_of
from .common.mask_loads import Table, head_table
from .common.pdl import launch_dependents, wait_for_inputs
from .common.scores import Scorer, Scoring, apply_cheap_masks, packed_heads_scorer
from .common.seqlen import QUERIES, Sizes, flat_head_index, inside, tile_at_slot, tile_slots
from .common.softmax import statistics_at, store_statistics
from .common.spec import Spec
from .common.tile_ops import View, load_rows, packed_row_pointers, row_pointers_at, store_rows
from .forward import ForwardParams, attend, keys_to_attend


class SplitKV(NamedTuple):
    packed_heads: tl.tensor  # query heads in a tile; it divides the GQA group
    splits: tl.tensor
    outputs: tl.tensor  # (batch, head, query, split, feature); unused when there is one split
    statistics: tl.tensor  # (batch, head, query, row max or row sum, split)


@triton.jit
def _trimmed(bounds: BlockRange, scorer: Scorer, spec: Spec) -> BlockRange:
    """Trims the range to run from the first visible key to the last. If any between are hidden, all tiles are edges.

    For masks of one row this is far quicker than a block list. Only `spec.scanned_keys` keys are read, and any others
    may be visible or hidden: if a loop found the range, Triton would not pipeline the main loop.
    """
    keys = bounds.first + tl.arange(0, spec.scanned_keys)
    visible = apply_cheap_masks(keys < bounds.stop, scorer, keys, keys, bounds.first, spec)
    unread = bounds.first + spec.scanned_keys
    first = tl.min(tl.where(visible, keys, unread), 0)
    stop = tl.where(bounds.stop > unread, bounds.stop, tl.max(tl.where(visible, keys + 1, 0), 0))
    inner_first = tl.maximum(bounds.inner_first, tl.cdiv(first, spec.block_k) * spec.block_k)
    inner_stop = tl.maximum(tl.minimum(bounds.inner_stop, stop // spec.block_k * spec.block_k), inner_first)
    bounds = BlockRange(first // spec.block_k * spec.block_k, inner_first, inner_stop, stop)
    return all_edge_if(bounds, tl.sum(visible.to(tl.int32), 0) < stop - first)


@triton.jit
def attention_decode(
    query: View,
    key: View,
    value: View,
    output: View,
    statistics: tl.tensor,
    split_kv: SplitKV,
    sinks: Table,
    lists: BlockLists,
    scoring: Scoring,
    sizes: Sizes,
    spec: Spec,
) -> None:
    wait_for_inputs(spec)
    # Heads are neighbours in the grid, as their keys usually are in memory.
    head_packs = sizes.heads // split_kv.packed_heads
    first_head = tl.program_id(0) % head_packs * split_kv.packed_heads
    split = tl.program_id(0) // head_packs % split_kv.splits
    flat_tile = tl.program_id(0) // head_packs // split_kv.splits
    tile_queries = spec.block_q // split_kv.packed_heads
    tiles = tile_slots(sizes, QUERIES, tile_queries, spec)
    batch = flat_tile // tiles
    sequence, first_query = tile_at_slot(sizes, batch, QUERIES, flat_tile % tiles, tile_queries, spec)

    row = tl.arange(0, spec.block_q)
    heads = first_head + row % split_kv.packed_heads
    queries = first_query + row // split_kv.packed_heads
    wanted = inside(sequence.queries, queries) & (row < tile_queries * split_kv.packed_heads)
    params = ForwardParams(
        load_rows(packed_row_pointers(query, batch, heads, queries, wanted), spec.qk, True),
        queries,
        keys_to_attend(key, value, sizes, sequence, first_head // sizes.group, spec),
        packed_heads_scorer(scoring, sizes, sequence, heads[:, None], first_head, spec),
    )
    bounds = split_of(key_block_range(sequence, first_query, tile_queries, spec), split, split_kv.splits, spec.block_k)
    if spec.scanned_keys > 0:
        bounds = _trimmed(bounds, params.scorer, spec)
    key_tiles = tile_iterator(bounds, lists, batch, first_head, first_query // spec.block_q, spec.block_k, spec)
    sink = tl.where(split == 0, tl.load(head_table(sinks, batch, heads).pointer), -float("inf")) if spec.sinks else 0.0
    out, row_max, row_sum = attend(params, key_tiles, sink, spec)

    if split_kv.splits == 1:
        store_rows(packed_row_pointers(output, batch, heads, queries, wanted), out, spec.v)
        store_statistics(statistics_at(statistics, sizes, sequence, heads), queries, wanted, row_max, row_sum)
    else:
        if spec.pdl:  # no sooner, or the waiting CTAs would slow these (H200)
            launch_dependents()
        first_split = (flat_head_index(sizes, sequence, heads) * sizes.queries + queries) * split_kv.splits
        store_rows(row_pointers_at(split_kv.outputs, (first_split + split) * spec.v.size, wanted), out, spec.v)
        tl.store(split_kv.statistics + 2 * first_split + split, row_max, mask=wanted)
        tl.store(split_kv.statistics + 2 * first_split + split_kv.splits + split, row_sum, mask=wanted)
