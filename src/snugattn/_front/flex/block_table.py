"""Turns a `BlockMask`'s lists into a table with one entry for each block, and keeps what is made from that."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..._compat import torch_internals, tracing
from ..._core import mask_cache

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

EMPTY, PARTIAL, FULL = range(3)

_Made = TypeVar("_Made")


class _Kept(NamedTuple):
    lists: list[Tensor]  # held, so that no other tensor can take the id of one
    state: Hashable
    made: Any


_kept: weakref.WeakKeyDictionary[BlockMask, _Kept] = weakref.WeakKeyDictionary()


def _lists_of(block_mask: BlockMask) -> list[tuple[int, Tensor, Tensor]]:
    """Each kind of block that is listed, with the number in each row and their columns."""
    found = [(PARTIAL, block_mask.kv_num_blocks, block_mask.kv_indices)]
    if block_mask.full_kv_num_blocks is not None and block_mask.full_kv_indices is not None:
        found.append((FULL, block_mask.full_kv_num_blocks, block_mask.full_kv_indices))
    return found


def table_of(block_mask: BlockMask, columns: int) -> Tensor:
    """The kind of each block, as uint8 of shape (batches, heads, rows, columns + 1).

    The last column means nothing. It takes the lists' unused entries, which may hold anything.
    """
    rows = block_mask.kv_num_blocks.shape
    table = block_mask.kv_num_blocks.new_full((*rows, columns + 1), EMPTY, dtype=torch.uint8)
    for kind, counts, indices in _lists_of(block_mask):
        if counts.shape != rows or indices.shape[:-1] != rows:
            raise ValueError(
                f"block_mask must have a count and a list for each of its rows of blocks, {tuple(rows)}, "
                f"got counts of shape {tuple(counts.shape)} and lists of shape {tuple(indices.shape)}"
            )
        is_used = torch.arange(indices.shape[-1], device=indices.device) < counts.unsqueeze(-1)
        table.scatter_(-1, indices.where(is_used & (indices >= 0) & (indices < columns), columns).long(), kind)
    return table[(None,) * (4 - table.ndim)] if table.ndim < 4 else table


def kept(block_mask: BlockMask, recipe: Hashable, make: Callable[[], _Made]) -> _Made:
    """What `make` derives from the mask's lists by this recipe. It is made again once the lists have changed.

    Nothing is kept for a trace or a CUDA graph, which must read the lists whenever it runs, nor for inference tensors,
    which do not count their changes. Another stream might read the result too early, so it makes its own.
    """
    lists = [tensor for _, counts, indices in _lists_of(block_mask) for tensor in (counts, indices)]
    device = lists[0].device
    if tracing.hides_values(*lists) or mask_cache.capturing(device) or any(map(Tensor.is_inference, lists)):
        return make()
    stream = torch_internals.current_stream(device.index) if device.type == "cuda" else None
    state = recipe, stream, *[(id(x), x.data_ptr(), torch_internals.version_of(x)) for x in lists]
    found = _kept.get(block_mask)
    if found is None or found.state != state:
        found = _kept[block_mask] = _Kept(lists, state, make())
    return found.made  # type: ignore[no-any-return]
