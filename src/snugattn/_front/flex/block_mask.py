"""A `BlockMask` as one of our masks, with the meaning that it has to PyTorch's compiled kernel."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..._core import mask_cache, validate
from ..._masks.base import Mask
from ..._masks.block_sparse import SMALLEST_BLOCK, BlockSparse
from ..._masks.function import Function
from ..._masks.rules import Rule
from . import block_table

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

_ENDLESS_BLOCK = 1 << 30  # PyTorch lets a mask with blocks of this size stand for any lengths


def check(block_mask: BlockMask, query: Tensor, key: Tensor) -> None:
    from torch.nn.attention.flex_attention import BlockMask

    if not isinstance(block_mask, BlockMask):
        raise TypeError(f"block_mask must be a BlockMask, got {type(block_mask).__name__}")
    validate.same_device("block_mask", block_mask.kv_num_blocks, query.device)
    queries, keys = block_mask.seq_lengths
    is_endless = block_mask.BLOCK_SIZE[0] == _ENDLESS_BLOCK and block_mask.BLOCK_SIZE[1] == _ENDLESS_BLOCK
    if not is_endless and (queries != query.shape[2] or keys != key.shape[2]):
        raise ValueError(
            f"block_mask must be made for the call's {query.shape[2]} queries and {key.shape[2]} keys, "
            f"got one for {queries} and {keys}; make a new one"
        )


def mask_mod_of(block_mask: BlockMask) -> Rule | None:
    """The mask's function, or None if it has none that hides anything."""
    from torch.nn.attention.flex_attention import noop_mask

    return None if block_mask.mask_mod is noop_mask else block_mask.mask_mod


def _place(index: Tensor, entries: int, size: int) -> Any:
    """The table's entry for one of `size` batches or heads. Too few entries repeat, as in PyTorch's kernel."""
    return 0 if entries == 1 else index if entries >= size else index % entries


def of_lists(block_mask: BlockMask, mask_mod: Rule | None, scores: tuple[int, ...]) -> Mask:
    """Shows the blocks that are listed as full, and what `mask_mod` shows of those that are listed as partial."""
    height, width = operator.index(block_mask.BLOCK_SIZE[0]), operator.index(block_mask.BLOCK_SIZE[1])
    rows, columns = (scores[2] + height - 1) // height, (scores[3] + width - 1) // width
    batches, heads, listed_rows = (1, 1, *block_mask.kv_num_blocks.shape)[-3:]
    if listed_rows < rows:
        raise ValueError(
            f"block_mask must have {rows} rows of blocks for {scores[2]} queries, got {listed_rows}; "
            "a slice of a mask takes only its own queries, and needs its seq_lengths set"
        )
    broadcasts = (batches == 1 or batches == scores[0]) and (heads == 1 or heads == scores[1])
    if mask_mod is None and height == width and height >= SMALLEST_BLOCK and broadcasts:  # more back ends take this

        def layout() -> Mask:
            return BlockSparse(block_table.table_of(block_mask, columns)[:, :, :rows, :columns].bool(), height)

        return block_table.kept(block_mask, (rows, columns, height), layout)
    table = block_table.kept(
        block_mask, columns, lambda: mask_cache.constant(lambda: block_table.table_of(block_mask, columns))
    )

    def rule(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Any:
        kind = table[_place(batch, batches, scores[0]), _place(head, heads, scores[1]), query // height, key // width]
        if mask_mod is None:
            return kind != block_table.EMPTY
        # Both comparisons are the same for a whole block, so each score costs only the `|` and the `&`.
        shown = mask_mod(*[index.to(torch.int32) for index in (batch, head, query, key)])
        return (kind == block_table.FULL) | ((kind == block_table.PARTIAL) & shown)

    return Function(rule)
