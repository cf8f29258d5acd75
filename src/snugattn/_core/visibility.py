"""`Visibility`, the one form to which every mask is brought, and its expansion into dense rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat.onnx import count_up_to
from .functions import recording
from .functions.recording import Recording

FAR = 1 << 40  # beyond any length


class Band(NamedTuple):
    """A causal mask or sliding window: how far left and right of two diagonals a query sees.

    `left` and `right` count from the top-left diagonal, and the other two from the bottom-right one. Which is the
    tighter depends on each sequence's lengths, which may be known only to the GPU. So both are kept.
    """

    left: int = FAR
    right: int = FAR
    end_left: int = FAR
    end_right: int = FAR

    @property
    def has_left(self) -> bool:
        return min(self.left, self.end_left) < FAR

    @property
    def has_right(self) -> bool:
        return min(self.right, self.end_right) < FAR

    def limits(self, queries: slice, keys: slice) -> tuple[int, int]:
        """(low, high): in the sequence with these positions, query i sees key j when i + low <= j <= i + high."""
        start, end = keys.start - queries.start, keys.stop - queries.stop
        return max(start - self.left, end - self.end_left), min(start + self.right, end + self.end_right)


OPEN = Band()


class Visibility(NamedTuple):
    """All of a call's masks. A key is visible when every field allows it. `lengths` and `packing` never both occur."""

    band: Band = OPEN
    lengths: Tensor | None = None  # (B,) int64, not yet clamped
    packing: Tensor | None = None  # varlen offsets; see _masks/packing.py
    masks: tuple[Tensor, ...] = ()  # bool, with four axes
    blocks: tuple[int, ...] = ()  # how many queries and keys an element of each mask stands for
    rule: Recording | None = None  # all the mask functions together


EVERYTHING = Visibility()
_FIELDS = Visibility._fields


def changed(visibility: Visibility, **changes: Any) -> Visibility:
    """Does what `visibility._replace` does, which torch 2.6 cannot compile."""
    return Visibility(*map(changes.get, _FIELDS, visibility))


class Reach(NamedTuple):
    """The range of keys that each query may see, as tensors that broadcast to (B, 1, queries, 1)."""

    first: Tensor  # the first key that the query's sequence and the band allow
    stop: Tensor
    opposite: Tensor  # the key at distance 0, for ALiBi


def reach(visibility: Visibility, rows: Tensor, queries: int, keys: int) -> Reach:
    """The key ranges of the queries numbered `rows`, found on their device without reading any value."""
    rows = rows.view(1, 1, -1, 1)
    first_query, query_stop, first_key, key_stop = (rows.new_full((1, 1, 1, 1), n) for n in (0, queries, 0, keys))
    if visibility.lengths is not None:
        key_stop = visibility.lengths.clamp(0, keys).view(-1, 1, 1, 1)
    if visibility.packing is not None:
        tables = visibility.packing.reshape(-1, 3, visibility.packing.shape[-1])
        after = count_up_to(tables[:, 0], rows.view(1, -1).expand(tables.shape[0], -1))
        first_query, query_stop, first_key, key_stop = (
            tables[:, row].gather(1, after + step).clamp(max=most)[:, None, :, None]
            for row, step, most in ((0, -1, queries), (0, 0, queries), (1, -1, keys), (2, 0, keys))
        )
    band, start, end = visibility.band, rows + first_key - first_query, rows + key_stop - query_stop
    first = (start - band.left).maximum(end - band.end_left).maximum(first_key)
    return Reach(first, ((start + band.right).minimum(end + band.end_right) + 1).minimum(key_stop), end)


def dense_rows(visibility: Visibility, rows: Tensor, queries: int, keys: int, outer: Sequence[int] = (1, 1)) -> Tensor:
    """The dense mask of the queries numbered `rows`: (B or 1, H or 1, rows, keys), True where a key is visible.

    `outer` is (B, H), which only a mask function needs to be told.
    """
    columns = torch.arange(keys, device=rows.device)
    first, stop, _ = reach(visibility, rows, queries, keys)
    visible = (columns >= first) & (columns < stop)
    for mask, block in zip(visibility.masks, visibility.blocks, strict=True):
        mask = mask if mask.shape[2] == 1 else mask[:, :, rows // block]
        visible = visible & (mask if mask.shape[3] == 1 else mask[..., columns // block])
    if visibility.rule is not None:
        batches, heads = (torch.arange(count, device=rows.device) for count in outer)
        visible = visible & recording.visible_by(visibility.rule, recording.index_grid(batches, heads, rows, columns))
    return visible
