"""The append to a KV cache, in PyTorch's own operations. None reads a value on the host, so they can be traced."""

from __future__ import annotations

import torch
from torch import Tensor

from .kv_cache import CacheInputs
from .visibility import FAR


def query_bounds(inputs: CacheInputs) -> tuple[Tensor, Tensor]:
    """Each sequence's first query and its stop."""
    total = inputs.query.shape[2]
    if inputs.q_offsets is None:
        first = torch.zeros_like(inputs.lengths, dtype=torch.int64)
        return first, first + total
    offsets = inputs.q_offsets.long().clamp(0, total).cummax(0).values
    return offsets[:-1], offsets[1:]


def lengths_after(inputs: CacheInputs) -> Tensor:
    """The keys that each sequence holds once the call has written its own. One with a negative length has none."""
    (first, stop), held = query_bounds(inputs), inputs.lengths.long().clamp(max=FAR)
    total = held if inputs.new_key is None else held + stop - first
    return total.clamp(max=inputs.capacity).masked_fill(held < 0, 0)


def writes(inputs: CacheInputs) -> list[tuple[Tensor, Tensor, Tensor, Tensor]]:
    """(cache, page, slot, rows) for the keys and for the values, where `cache[page, :, slot] = rows` appends them.

    Those whose slot or page does not exist are dropped. There must be a token, and a slot.
    """
    assert inputs.new_key is not None
    assert inputs.new_value is not None
    (batches, _, queries, _), (count, _, size, _) = inputs.query.shape, inputs.key.shape
    tokens, (first, stop) = torch.arange(batches * queries, device=inputs.key.device), query_bounds(inputs)
    row = tokens % queries
    owner = tokens // queries if inputs.q_offsets is None else torch.searchsorted(stop, row, right=True)
    owner = owner.clamp(max=first.shape[0] - 1)
    held = inputs.lengths.long().clamp(-1, FAR)[owner]
    position = held + row - first[owner]
    exists = (row >= first[owner]) & (row < stop[owner]) & (held >= 0) & (position < inputs.capacity)
    position = position.clamp(0, inputs.capacity - 1)
    page = owner if inputs.pages is None else inputs.pages[owner, position // size].long()
    exists = exists & (page >= 0) & (page < count)
    # Leaving a write out would need its count on the host. It repeats a good one, or else puts back what is there.
    tokens = tokens.where(exists, exists.int().argmax())
    page, slot = page[tokens].clamp(0, count - 1), position[tokens] % size
    return [
        (cache, page, slot, new[tokens // queries, :, row[tokens]].where(exists.any(), cache[page, :, slot]))
        for cache, new in ((inputs.key, inputs.new_key), (inputs.value, inputs.new_value))
    ]
