"""Takes a piece's share of a call's tensors and puts its results back: by slices, or for a batch of tiles by index."""

from __future__ import annotations

import functools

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


class Gathered:
    """A batch of tiles. Padding repeats a row or a key of its own tile, so no NaN comes in from another sequence."""

    band = OPEN

    def __init__(self, p: Problem, batch: TileBatch, device: torch.device) -> None:
        self.problem, self.batch, self.device = p, batch, device
        table = mask_cache.placed(batch.table, device).unsqueeze(2)
        self.batches, self.heads, first_row, row_stop, first_key, key_stop, self.low, self.high = table
        self.slots = None if batch.slots is None else mask_cache.placed(batch.slots, device)
        self.row_places = first_row + torch.arange(batch.height, device=device)
        if self.slots is not None:
            self.is_padding = (self.row_places >= row_stop)[:, None, :, None]
            self.row_places = self.row_places.minimum(row_stop - 1)
        if batch.cells is None:
            self.key_places = first_key + torch.arange(batch.width, device=device)
        else:
            cells, size = mask_cache.placed(batch.cells, device), batch.width // batch.cells.shape[1]
            self.key_places = torch.arange(size, device=device).add(cells.unsqueeze(2), alpha=size).flatten(1)
        self.inside = None
        if batch.has_gaps:
            self.inside = (self.key_places >= first_key) & (self.key_places < key_stop)
            self.key_places = self.key_places.where(self.inside, self.key_places[:, :1].maximum(first_key))
        self.row_index = self._index(self.row_places, p.queries, 1)
        self.key_index = self._index(self.key_places, p.keys, p.group)

    def _index(self, places: Tensor, length: int, group: int) -> Tensor:
        index = places.add(self.batches, alpha=length)
        if self.batch.by_head:
            index = (self.heads // group).add(index, alpha=self.problem.heads // group)
        return index.flatten()

    def _flat(self, tokens: Tokens) -> Tensor:
        return tokens.by_head if self.batch.by_head else tokens.flat

    def _taken(self, source: Tokens, index: Tensor) -> Tensor:
        found = self._flat(source).index_select(0, index)
        return found.view(len(self.batches), len(found) // len(self.batches), *found.shape[1:]).transpose(1, 2)

    def rows(self, source: Tokens) -> Tensor:
        return self._taken(source, self.row_index)

    def d_output(self, source: Tokens) -> Tensor:
        """Its rows, with zeros for the padding."""
        found = self.rows(source)
        return found if self.slots is None else found.masked_fill_(self.is_padding, 0.0)

    def keys(self, source: Tokens) -> Tensor:
        return self._taken(source, self.key_index)

    def place_in(self, table: Tensor, size: int = 1, word: int = 1) -> tuple[Tensor, ...]:
        """Indices into a table whose elements stand for `size` queries and for `size * word` keys."""
        heads = self.heads if self.batch.by_head else torch.arange(self.problem.heads, device=self.device)[None]
        rows, keys = self.row_places[:, None, :, None] // size, self.key_places[:, None, None] // (size * word)
        places = self.batches[..., None, None], heads[..., None, None], rows, keys
        zero = rows.new_zeros((1, 1, 1, 1))
        return tuple(zero if length == 1 else place for length, place in zip(table.shape, places, strict=True))

    def masks(self, given: list[Tensor]) -> list[Tensor]:
        applied = None if self.batch.cells is None else first_layout(self.problem)
        pairs = zip(map(memory_order.compact, given), self.problem.options.blocks, strict=True)
        found = [self._entries(*pair) for index, pair in enumerate(pairs) if index != applied]
        if self.inside is not None:
            found.append(self.inside[:, None, None])
        if self.batch.has_band:
            keys, rows = self.key_places[:, None], self.row_places
            visible = (keys >= (rows + self.low)[..., None]).logical_and_(keys <= (rows + self.high)[..., None])
            found.append(visible[:, None])
        return found

    def _entries(self, mask: Tensor, size: int) -> Tensor:
        if mask.dtype != mask_bits.DTYPE:
            return mask[self.place_in(mask, size)]
        bits = (self.key_places % mask_bits.WORD).to(mask.dtype)[:, None, None]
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
            scores = scores.masked_fill(self.is_padding, 0)
        if self.inside is not None and table.shape[3] > 1:
            scores = scores.masked_fill(~self.inside[:, None, None], 0)
        table.index_put_(self.place_in(table), scores.to(table.dtype), accumulate=True)


def access(p: Problem, piece: Tile | TileBatch, device: torch.device) -> InPlace | Gathered:
    return InPlace(p, piece, device) if isinstance(piece, Tile) else Gathered(p, piece, device)
