"""Takes a piece's share of a call's tensors and puts its results back: by slices, or for a batch of tiles by index."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..._core import mask_bits, mask_cache, memory_order
from ..._core.problem import Problem
from ..._core.visibility import OPEN, Band
from ..tiled.blocks import Block, Sequence, cells_under
from .pieces_cutting import Tile, TileBatch, first_layout

_TOP_LEFT = Band(right=0)


class Tokens:
    """A (B, H, L, D) tensor, which pieces read or write. One that batches of tiles write to must be token-major."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    @functools.cached_property
    def flat(self) -> Tensor:
        """(B * L, H, D). It is a copy if the strides allow no view."""
        return self.tensor.transpose(1, 2).flatten(0, 1)

    @functools.cached_property
    def by_head(self) -> Tensor:
        """(B * L * H, 1, D)."""
        return self.tensor.transpose(1, 2).flatten(0, 2).unsqueeze(1)


class InPlace:
    """A tile that is a piece of its own."""

    def __init__(self, p: Problem, tile: Tile, device: torch.device) -> None:
        self.problem, self.tile, self.device = p, tile, device
        self.block = Block(tile.batches, slice(0, p.heads), tile.rows, tile.keys, Sequence(*tile[:3]))
        self.band = _TOP_LEFT if tile.has_right and tile.is_top_left else OPEN

    def rows(self, source: Tokens) -> Tensor:
        return source.tensor[self.block.rows]

    def d_output(self, source: Tokens) -> Tensor:
        return self.rows(source)

    def keys(self, source: Tokens) -> Tensor:
        return source.tensor[self.tile.batches, :, self.tile.keys]

    def place_in(self, table: Tensor) -> tuple[slice | Tensor, ...]:
        return self.block.place_in(table)

    def masks(self, given: list[Tensor]) -> list[Tensor]:
        tile, found = self.tile, []
        for mask, size in zip(given, self.problem.options.blocks, strict=True):
            found.append(self.block.of_mask(memory_order.compact(mask)) if size == 1 else self._spread(mask, size))
        if tile.needs_a_mask:
            shift = tile.rows.start - tile.keys.start
            band = torch.ones((1, 1, tile.height, tile.width), dtype=torch.bool, device=self.device)
            band = band.triu_(tile.low + shift) if tile.has_left else band
            found.append(band.tril_(tile.high + shift) if tile.has_right and self.band is OPEN else band)
        return found

    def _spread(self, layout: Tensor, size: int) -> Tensor:
        """The tile's part of a layout, with an element for each score."""
        rows, keys = self.tile.rows, self.tile.keys
        mask = self.block._replace(queries=cells_under(rows, size), keys=cells_under(keys, size)).of(layout)
        for axis, span in ((3, keys), (2, rows)):
            if mask.shape[axis] > 1:
                mask = mask.repeat_interleave(size, axis).narrow(axis, span.start % size, span.stop - span.start)
        return mask

    def put_rows(self, target: Tokens, rows: Tensor) -> None:
        self.rows(target).copy_(rows)

    def add_keys(self, target: Tokens, keys: Tensor) -> None:
        self.keys(target).add_(keys)

    def add_scores(self, table: Tensor, scores: Tensor) -> None:
        table[self.place_in(table)].add_(scores)


class _Columns(NamedTuple):
    """The table of a `TileBatch`, with each field as a column."""

    batch: Tensor
    head: Tensor
    first_row: Tensor
    row_stop: Tensor
    first_key: Tensor
    key_stop: Tensor
    low: Tensor
    high: Tensor


class Gathered:
    """A batch of tiles. Padding repeats a row or a key of its own tile, so no NaN comes in from another sequence."""

    band = OPEN

    def __init__(self, p: Problem, batch: TileBatch, device: torch.device) -> None:
        self.problem, self.batch, self.device = p, batch, device
        self.slots = None if batch.slots is None else mask_cache.placed(batch.slots, device)
        self.row_index = self._kept("rows", lambda: self._index(self._rows, p.queries, 1))
        self.key_index = self._kept("keys", lambda: self._index(self._keys, p.keys, p.group))

    def _kept(self, name: str, make: Callable[[], Tensor]) -> Tensor:
        return mask_cache.derived(self.batch.table, name, self.device, make) if self.batch.keeps_indices else make()

    @functools.cached_property
    def _tiles(self) -> _Columns:
        return _Columns(*mask_cache.placed(self.batch.table, self.device).unsqueeze(2))

    def _padded_rows(self) -> Tensor:
        return self._tiles.first_row + torch.arange(self.batch.height, device=self.device)

    @functools.cached_property
    def _padded_keys(self) -> Tensor:
        batch = self.batch
        if batch.cells is None:
            return self._tiles.first_key + torch.arange(batch.width, device=self.device)
        cells, size = mask_cache.placed(batch.cells, self.device), batch.width // batch.cells.shape[1]
        return torch.arange(size, device=self.device).add(cells.unsqueeze(2), alpha=size).flatten(1)

    @functools.cached_property
    def _rows(self) -> Tensor:
        """Each row's position, (tiles, height)."""
        return self._padded_rows().minimum(self._tiles.row_stop - 1)

    @functools.cached_property
    def _keys(self) -> Tensor:
        """Each key's position, (tiles, width)."""
        keys = self._padded_keys
        if not self.batch.has_gaps:
            return keys
        return keys.where(self._is_inside[:, 0, 0], keys[:, :1].maximum(self._tiles.first_key))

    @property
    def _is_padding(self) -> Tensor:
        """(tiles, 1, height, 1)."""
        return self._kept("padding", lambda: (self._padded_rows() >= self._tiles.row_stop)[:, None, :, None])

    @functools.cached_property
    def _is_inside(self) -> Tensor:
        """(tiles, 1, 1, width): False for the keys that are padding."""

        def make() -> Tensor:
            keys, tiles = self._padded_keys, self._tiles
            return ((keys >= tiles.first_key) & (keys < tiles.key_stop))[:, None, None]

        return self._kept("inside", make)

    def _index(self, places: Tensor, length: int, group: int) -> Tensor:
        index = places.add(self._tiles.batch, alpha=length)
        if self.batch.by_head:
            index = (self._tiles.head // group).add(index, alpha=self.problem.heads // group)
        return index.flatten()

    def _flat(self, tokens: Tokens) -> Tensor:
        return tokens.by_head if self.batch.by_head else tokens.flat

    def _taken(self, source: Tokens, index: Tensor) -> Tensor:
        found = self._flat(source).index_select(0, index)
        tiles, (count, heads, size) = self.batch.table.shape[1], found.shape
        return found.view(tiles, count // tiles, heads, size).transpose(1, 2)

    def rows(self, source: Tokens) -> Tensor:
        return self._taken(source, self.row_index)

    def d_output(self, source: Tokens) -> Tensor:
        """Its rows, with zeros for the padding."""
        found = self.rows(source)
        return found if self.slots is None else found.masked_fill_(self._is_padding, 0.0)

    def keys(self, source: Tokens) -> Tensor:
        return self._taken(source, self.key_index)

    def place_in(self, table: Tensor, size: int = 1, word: int = 1) -> tuple[Tensor, ...]:
        """Indices into a table whose elements stand for `size` queries and for `size * word` keys."""
        heads = self._tiles.head if self.batch.by_head else torch.arange(self.problem.heads, device=self.device)[None]
        rows, keys = self._rows[:, None, :, None] // size, self._keys[:, None, None] // (size * word)
        places = self._tiles.batch[..., None, None], heads[..., None, None], rows, keys
        zero = rows.new_zeros((1, 1, 1, 1))
        return tuple(zero if length == 1 else place for length, place in zip(table.shape, places, strict=True))

    def masks(self, given: list[Tensor]) -> list[Tensor]:
        applied = None if self.batch.cells is None else first_layout(self.problem)
        pairs = zip(map(memory_order.compact, given), self.problem.options.blocks, strict=True)
        found = [self._entries(*pair) for index, pair in enumerate(pairs) if index != applied]
        if self.batch.has_gaps:
            found.append(self._is_inside)
        if self.batch.has_band:
            keys, rows = self._keys[:, None], self._rows
            visible = (keys >= (rows + self._tiles.low)[..., None]).logical_and_(
                keys <= (rows + self._tiles.high)[..., None]
            )
            found.append(visible[:, None])
        return found

    def _entries(self, mask: Tensor, size: int) -> Tensor:
        if mask.dtype != mask_bits.DTYPE:
            return mask[self.place_in(mask, size)]
        bits = (self._keys % mask_bits.WORD).to(mask.dtype)[:, None, None]
        return mask[self.place_in(mask, word=mask_bits.WORD)].bitwise_right_shift(bits).bitwise_and_(1).bool()

    def put_rows(self, target: Tokens, rows: Tensor) -> None:
        index, rows = self.row_index, rows.transpose(1, 2).flatten(0, 1)
        if self.slots is not None:
            index, rows = index.index_select(0, self.slots), rows.index_select(0, self.slots)
        self._flat(target).index_copy_(0, index, rows.to(target.tensor.dtype))

    def add_keys(self, target: Tokens, keys: Tensor) -> None:
        self._flat(target).index_add_(0, self.key_index, keys.transpose(1, 2).flatten(0, 1).to(target.tensor.dtype))

    def add_scores(self, table: Tensor, scores: Tensor) -> None:
        if self.slots is not None and table.shape[2] > 1:
            scores = scores.masked_fill(self._is_padding, 0)
        if self.batch.has_gaps and table.shape[3] > 1:
            scores = scores.masked_fill(~self._is_inside, 0)
        table.index_put_(self.place_in(table), scores.to(table.dtype), accumulate=True)


def access(p: Problem, piece: Tile | TileBatch, device: torch.device) -> InPlace | Gathered:
    return InPlace(p, piece, device) if isinstance(piece, Tile) else Gathered(p, piece, device)
