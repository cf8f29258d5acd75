"""The kernels that build the lists of common/block_lists.py from the masks.

A bool tensor is treated as a block-sparse layout with blocks of 1, so one small kernel lists the tiles that any number
of either leave. A mask function is evaluated for every query and key.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .common.mask_loads import WORD, HeadTable, Table, element_pointers, head_table, word_pointers
from .common.pdl import wait_for_inputs
from .common.seqlen import KEYS, QUERIES, Sizes
from .common.spec import Spec, TableForm


class BlockListBuilder(NamedTuple):
    """The dense (batch, head, list) array to fill. `sharing` and `tiles` are as in `BlockLists`."""

    pointer: tl.tensor
    heads: tl.tensor
    lists: tl.tensor  # for each head
    sharing: tl.tensor
    tiles: tl.tensor
    version: tl.tensor  # with a mask function, points to the count of changes; see note_changes.py


RULE_ROWS = tl.constexpr(8)  # of the owned tile, on which a mask function is evaluated at a time


@triton.jit
def _cells(
    start: tl.tensor, size: tl.constexpr, length: tl.tensor, block: tl.constexpr, count: tl.constexpr
) -> tl.tuple:
    """Returns (the mask's indices under the tiles that begin at `start`, along a new last axis; which exist)."""
    cells = tl.expand_dims(start // block, -1) + tl.arange(0, count)
    if size % block == 0:
        exists = cells < tl.cdiv(length, block)
    else:
        stop = tl.where(start < length, tl.minimum(start + size, length), 0)
        exists = cells * block < tl.expand_dims(stop, -1)
    return cells, exists


@triton.jit
def _load_bits(
    mask: HeadTable,
    form: TableForm,
    sizes: Sizes,
    rows: tl.tensor,
    rows_exist: tl.tensor,
    first_key: tl.tensor,
    spec: Spec,
) -> tl.tuple:
    """Returns (the mask's bits that belong to the tiles, those of them that are set), each as (tile, row, word)."""
    first_key = first_key[:, None]
    columns = first_key // WORD + tl.arange(0, form.columns)[None, :]
    count = tl.minimum(tl.minimum(first_key + spec.block_k, sizes.keys) - tl.maximum(columns * WORD, first_key), WORD)
    ones = ((tl.cast(1, tl.int64) << tl.maximum(count, 0).to(tl.int64)) - 1).to(tl.int32) << (first_key % WORD)
    wanted = tl.where(rows_exist[:, :, None], ones[:, None, :], 0)
    pointers = tl.broadcast_to(word_pointers(mask, rows[:, :, None], columns[:, None, :]), wanted.shape)
    return wanted, tl.load(pointers, mask=wanted != 0, other=0) & wanted


@triton.jit
def _coverage(
    mask: Table, form: TableForm, sizes: Sizes, owner: tl.tuple, looped: tl.tensor, axis: tl.constexpr, spec: Spec
) -> tl.tensor:
    """Two flags for each `looped` tile under one mask. Bit 0: some of it is visible. Bit 1: some of it is hidden."""
    batch, head, owned = owner
    first_query = (looped if axis == QUERIES else owned) * spec.block_q
    first_key = (looped if axis == KEYS else owned) * spec.block_k
    rows, rows_exist = _cells(first_query, spec.block_q, sizes.queries, form.block, form.rows)
    table = head_table(mask, batch, head)
    if form.bits:
        wanted, visible = _load_bits(table, form, sizes, rows, rows_exist, first_key, spec)
    else:
        columns, wanted = _cells(first_key, spec.block_k, sizes.keys, form.block, form.columns)
        wanted = wanted[:, None, :] & rows_exist[:, :, None]
        pointers = element_pointers(table, form, rows[:, :, None], columns[:, None, :])
        visible = tl.load(tl.broadcast_to(pointers, wanted.shape), mask=wanted, other=0) != 0
    some = tl.max(tl.max((visible != 0).to(tl.int32), 2), 1)
    return some | (tl.max(tl.max((wanted != visible).to(tl.int32), 2), 1) << 1)


@triton.jit
def _rule_coverage(
    for_rule: tl.tuple, sizes: Sizes, owner: tl.tuple, looped: tl.tensor, axis: tl.constexpr, spec: Spec
) -> tl.tensor:
    """`_coverage` for the mask function. A position beyond the tensors stands for their last."""
    batch, head, owned = owner
    own_size: tl.constexpr = spec.block_q if axis == KEYS else spec.block_k
    step: tl.constexpr = spec.block_k if axis == KEYS else spec.block_q
    own_last = (sizes.queries if axis == KEYS else sizes.keys) - 1
    last = (sizes.keys if axis == KEYS else sizes.queries) - 1
    start = looped[:, None, None] * step
    columns = tl.minimum(start + tl.arange(0, step)[None, None, :], last)
    flags = tl.full((spec.tiles_at_once, RULE_ROWS, step), 0, tl.int32)
    for first in tl.range(0, own_size, RULE_ROWS, num_stages=1):
        rows = tl.minimum(owned[:, None, None] * own_size + first + tl.arange(0, RULE_ROWS)[None, :, None], own_last)
        queries = rows if axis == KEYS else columns
        keys = columns if axis == KEYS else rows
        visible = spec.rule(batch, head, queries, keys, start, for_rule)
        flags = flags | tl.where(visible, 1, 2)
    return tl.max(tl.max(flags & 1, 2), 1) | tl.max(tl.max(flags & 2, 2), 1)


@triton.jit
def _build_list(
    builder: BlockListBuilder,
    ranks: tl.tensor,
    masks: tl.tuple,
    for_rule: tl.tuple,
    sizes: Sizes,
    axis: tl.constexpr,
    spec: Spec,
) -> None:
    flat_head = tl.program_id(0) // builder.lists
    first_owned = tl.program_id(0) % builder.lists * builder.sharing
    count = tl.cast(0, tl.int32)
    for first in tl.range(0, builder.tiles, spec.tiles_at_once):
        looped = first + tl.arange(0, spec.tiles_at_once)
        listed = tl.full((spec.tiles_at_once,), 0, tl.int32)
        hidden = listed
        for owned in tl.range(first_owned, first_owned + builder.sharing):
            owner = (flat_head // builder.heads, flat_head % builder.heads, owned + tl.arange(0, 1))
            visible = (looped < builder.tiles).to(tl.int32)
            for index in tl.static_range(spec.mask_count):
                flags = _coverage(masks[index], spec.masks[index], sizes, owner, looped, axis, spec)
                visible = visible & flags
                hidden = hidden | (flags >> 1)
            if spec.has_rule:
                flags = _rule_coverage(for_rule, sizes, owner, looped, axis, spec)
                visible = visible & flags
                hidden = hidden | (flags >> 1)
            listed = listed | visible
        rank = count + tl.cumsum(listed, 0) - listed
        tl.store(ranks + looped, rank, mask=looped < builder.tiles)
        tl.store(ranks + builder.tiles + 1 + rank, 2 * looped + hidden, mask=listed != 0)
        count += tl.sum(listed, 0)
    tl.store(ranks + builder.tiles, count)


@triton.jit
def _list_tiles(
    builder: BlockListBuilder, masks: tl.tuple, for_rule: tl.tuple, sizes: Sizes, axis: tl.constexpr, spec: Spec
) -> None:
    wait_for_inputs(spec)
    ranks = builder.pointer + tl.program_id(0).to(tl.int64) * (2 * builder.tiles + 2)
    if spec.has_rule:  # the list's last number is 1 more than the version that it was built for
        stamp = tl.load(builder.version) + 1
        if tl.load(ranks + 2 * builder.tiles + 1) != stamp:
            _build_list(builder, ranks, masks, for_rule, sizes, axis, spec)
            tl.debug_barrier()  # every warp has read the old number
            tl.store(ranks + 2 * builder.tiles + 1, stamp)
    else:
        _build_list(builder, ranks, masks, for_rule, sizes, axis, spec)


@triton.jit
def list_key_tiles(builder: BlockListBuilder, masks: tl.tuple, for_rule: tl.tuple, sizes: Sizes, spec: Spec) -> None:
    """Each CTA lists the tiles of keys for one tile of queries."""
    _list_tiles(builder, masks, for_rule, sizes, KEYS, spec)


@triton.jit
def list_query_tiles(builder: BlockListBuilder, masks: tl.tuple, for_rule: tl.tuple, sizes: Sizes, spec: Spec) -> None:
    """Each CTA lists the tiles of queries for one tile of keys."""
    _list_tiles(builder, masks, for_rule, sizes, QUERIES, spec)
