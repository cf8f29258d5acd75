"""Cuts a call into pieces, each of which is one call of a fused kernel, and leaves out the keys that nothing sees.

A tile is some queries of one sequence with all the keys that they see, so its softmax is complete. A large tile is a
piece of its own, and is read in place. Small ones are gathered into a batch, so that many of them share a launch.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..._core import mask_cache
from ..._core.problem import Inputs, Problem
from ..._hardware.devices import Device
from ..tiled import blocks
from ..tiled.blocks import Sequence
from .kernels import INDEX_LIMIT, kernel_for


class Costs(NamedTuple):
    call: int  # the scores that a kernel computes in the time that a piece takes the host
    elements: int  # the most in a piece's mask, and in its copies
    gathering: int  # gathering a key costs as much as its scores with this many queries


_ON_CPU, _ON_GPU = Costs(1 << 17, 1 << 20, 16), Costs(1 << 24, 1 << 26, 96)
_FEWEST_QUERIES = 64  # in a tile of a window
_MOST_TILES = 65535  # in a batch, which is a GPU's limit
_INDEX_COST = 8  # an element of a mask or bias that is gathered takes this many times the memory, for its indices
_WORTH_A_WAIT = 1 << 28  # scores. For this many, reading a layout from the GPU once costs less than ignoring it
# How much faster than in float32 a GPU's kernel is in half precision, and where cuDNN's serves (H200).
_HALF_SPEEDUP, _CUDNN_SPEEDUP, _CUDNN_TARGETS = 2, 6, ("sm_90", "sm_100")
_MOST_KEPT = 16  # cuts
_MOST_KEPT_INDICES = 1 << 20  # of a cut


class Tile(NamedTuple):
    """Query i of its rows sees key j of its range when i + low <= j <= i + high, and the masks allow it."""

    batches: slice
    rows: slice
    keys: slice
    low: int
    high: int
    width: int  # how many keys it takes, which under a layout is not all of the range
    head: int = 0  # if each head has tiles of its own

    @property
    def copies(self) -> int:
        """How many batches have this tile."""
        return blocks.length(self.batches)

    @property
    def height(self) -> int:
        return blocks.length(self.rows)

    @property
    def has_left(self) -> bool:
        return bool(self.rows.stop - 1 + self.low > self.keys.start)

    @property
    def has_right(self) -> bool:
        return bool(self.rows.start + self.high < self.keys.stop - 1)

    @property
    def is_top_left(self) -> bool:
        return bool(self.rows.start + self.high == self.keys.start)

    @property
    def needs_a_mask(self) -> bool:
        return self.has_left or (self.has_right and not self.is_top_left)


class TileBatch(NamedTuple):
    """Small tiles, one for each entry of a batch, padded to one height and width. Its tensors are on the host."""

    table: Tensor  # (8, tiles), with the fields of `_Columns` in pieces_access.py
    cells: Tensor | None  # (tiles, most): the columns of the layout that each tile sees, then one past the last
    slots: Tensor | None  # the rows that are no padding, unless that is all of them
    height: int
    width: int
    has_band: bool  # the band hides a key of some tile
    has_gaps: bool  # some tile has fewer keys than the width
    by_head: bool
    keeps_indices: bool = False  # those of its rows and keys stay on the device, for the next call


_cuts: dict[Hashable, list[Tile | TileBatch]] = {}


def _tile(batches: slice, rows: slice, keys: slice, low: int, high: int) -> Tile:
    seen = slice(max(rows.start + low, keys.start), min(rows.stop + high, keys.stop))
    return Tile(batches, rows, seen, low, high, blocks.length(seen))


def _constant(numbers: Tensor) -> Tensor:
    return mask_cache.constant(numbers.clone)


class _Cutter:
    def __init__(self, p: Problem, costs: Costs, varies: tuple[bool, ...], layout: Tensor | None, size: int) -> None:
        self.problem, self.costs, self.varies, self.layout, self.size = p, costs, varies, layout, size
        self.by_head = layout is not None and layout.shape[1] > 1
        self.heads = 1 if self.by_head else p.heads  # of a tile

    def _tiles(self, sequence: Sequence) -> Iterator[Tile]:
        p, (batches, queries, keys) = self.problem, sequence
        low, high = p.options.band.limits(queries, keys)
        rows = slice(max(queries.start, keys.start - high), min(queries.stop, keys.stop - low))  # those that see a key
        if low > high or rows.start >= rows.stop or keys.start >= keys.stop:
            return
        whole = _tile(batches, rows, keys, low, high)
        step = whole.height
        if self.layout is not None:
            step = max(self.costs.elements // whole.width, _FEWEST_QUERIES)
        elif whole.needs_a_mask or p.masks:
            span = min(high - low + 1, whole.width)
            step = max(span // 4 // _FEWEST_QUERIES, 1) * _FEWEST_QUERIES
            if span == whole.width:  # so little is hidden that a further piece must earn its call
                step = max(step, math.isqrt(self.costs.call // (whole.copies * p.heads)))
            if not p.ragged and whole.copies * p.heads * whole.height * whole.width <= self.costs.call:
                step = whole.height
            masks = (whole.copies if self.varies[0] else 1) * (p.heads if self.varies[1] else 1)
            step = min(step, max(self.costs.elements // (min(span + step, whole.width) * masks), 1))
        if p.options.dropout:  # which a kernel counts in 32 bits
            step = min(step, (INDEX_LIMIT - 1) // (p.heads * whole.width))
        for part in [rows] if self.layout is None else blocks.slices(rows, self.size, aligned=True):
            yield from (_tile(batches, some, keys, low, high) for some in blocks.slices(part, step, aligned=False))

    def _shown(self, tiles: list[Tile]) -> Tensor:
        """The layout's row for each of these tiles, within its range of keys."""
        assert self.layout is not None
        layout, size = self.layout.expand(self.problem.batches, -1, -1, -1), self.size
        places = [(x.batches.start, x.head, x.rows.start // size, x.keys.start // size, x.keys.stop) for x in tiles]
        batch, head, row, first, stop = torch.tensor(places, device="cpu").T
        columns = torch.arange(layout.shape[3], device="cpu")
        return layout[batch, head, row].logical_and_((columns >= first[:, None]) & (columns * size < stop[:, None]))

    def _under_layout(self, tiles: list[Tile]) -> list[Tile]:
        heads = range(self.problem.heads if self.by_head else 1)
        tiles = [one._replace(head=head) for tile in tiles for one in _by_batch(tile) for head in heads]
        counts = self._shown(tiles).sum(1).tolist() if tiles else []
        return [tile._replace(width=count * self.size) for tile, count in zip(tiles, counts, strict=True) if count]

    def _batch(self, tiles: list[Tile]) -> TileBatch:
        tiles = [one for tile in tiles for one in _by_batch(tile)]
        height, width, cells = max(tile.height for tile in tiles), tiles[0].width, None
        numbers = [
            (x.batches.start, x.head, x.rows.start, x.rows.stop, x.keys.start, x.keys.stop, x.low, x.high)
            for x in tiles
        ]
        table = torch.tensor(numbers, device="cpu").T.contiguous()
        is_real = (torch.arange(height, device="cpu") < (table[3] - table[2])[:, None]).flatten()
        slots = None if is_real.all() else _constant(is_real.nonzero()[:, 0])
        has_gaps = tiles[-1].width < width
        if self.layout is not None:
            shown = self._shown(tiles)
            columns = torch.arange(shown.shape[1], dtype=torch.int32, device="cpu").where(shown, shown.shape[1])
            cells = _constant(columns.sort().values[:, : width // self.size])
            has_gaps = has_gaps or bool((table[4:6] % self.size).any())
        has_band = any(tile.has_left or tile.has_right for tile in tiles)
        return TileBatch(_constant(table), cells, slots, height, width, has_band, has_gaps, self.by_head)

    def _most_tiles(self, height: int, width: int) -> int:
        """How many tiles of this size a batch has room for."""
        p = self.problem
        gathered = (height + 2 * width) * self.heads * p.widest_head
        has_table = p.bias is not None or len(p.masks) > (self.layout is not None)
        mask = height * width * (_INDEX_COST * (self.heads if self.varies[1] else 1) if has_table else 1)
        return min(self.costs.elements // max(gathered, mask), _MOST_TILES)

    def _grouped(self, tiles: list[Tile]) -> Iterator[list[Tile]]:
        """Runs of tiles, widest first. A run ends when it is full, or when its padding would cost more than a call."""
        run: list[Tile] = []
        count = height = scores = 0
        for tile in sorted(tiles, key=lambda tile: (tile.width, tile.height), reverse=True):
            count, height = count + tile.copies, max(height, tile.height)
            scores += tile.copies * tile.height * tile.width
            padding = (count * height * run[0].width - scores) * self.heads if run else 0
            if run and (padding > self.costs.call or count > self._most_tiles(height, run[0].width)):
                yield run
                run, count, height, scores = [], tile.copies, tile.height, tile.copies * tile.height * tile.width
            run.append(tile)
        if run:
            yield run

    def pieces(self, sequences: Iterator[Sequence]) -> list[Tile | TileBatch]:
        found = self._pieces(sequences)
        indices = sum(x.table.shape[1] * (x.height + x.width) for x in found if isinstance(x, TileBatch))
        return [x if isinstance(x, Tile) else x._replace(keeps_indices=indices <= _MOST_KEPT_INDICES) for x in found]

    def _pieces(self, sequences: Iterator[Sequence]) -> list[Tile | TileBatch]:
        tiles = [tile for sequence in sequences for tile in self._tiles(sequence)]
        if self.layout is not None:
            return [self._batch(run) for run in self._grouped(self._under_layout(tiles))]
        found: list[Tile | TileBatch] = []
        small: list[Tile] = []
        for tile in tiles:
            gathering = tile.copies * self.heads * (tile.height + tile.width) * self.costs.gathering
            is_large = max(tile.copies * self.heads * tile.height * tile.width, gathering) >= self.costs.call
            (found if is_large else small).append(tile)
        for run in self._grouped(small):
            found += run if len(run) < 3 else [self._batch(run)]
        return found


def _by_batch(tile: Tile) -> list[Tile]:
    batches = range(tile.batches.start, tile.batches.stop)
    return [tile] if len(batches) == 1 else [tile._replace(batches=slice(at, at + 1)) for at in batches]


def _kept_cuts(layout: Tensor | None) -> dict[Hashable, list[Tile | TileBatch]]:
    """The latest cuts. Those by a layout are kept with it, unless it could change."""
    if layout is None:
        return _cuts
    kept = mask_cache.kept_for(layout)
    return {} if kept is None else kept.setdefault("cuts", {})


def _on_host(p: Problem, layout: Tensor) -> Tensor | None:
    """The layout, if the host may read it. One on a GPU is read once, and only for a call that is worth the wait."""
    if blocks.on_host(layout):
        return layout
    kept = mask_cache.kept_for(layout)
    if kept is None or p.batches * p.heads * p.queries * p.keys < _WORTH_A_WAIT:
        return None
    if "on the host" not in kept and mask_cache.is_readable(layout):
        kept["on the host"] = mask_cache.constant(lambda: layout.to("cpu", copy=True))
    return kept.get("on the host")


def first_layout(p: Problem) -> int | None:
    """The place among the masks of the layout by which keys are gathered. Any other is applied as a mask."""
    return next((index for index, size in enumerate(p.options.blocks) if size > 1), None)


def _gathering_cost(p: Problem, device: Device, costs: Costs) -> int:
    """What it costs to gather a key under a layout, as the number of queries whose scores with it take as long.

    On a GPU that grows with the kernel's speed, and doubles in training, which also scatters the gradients.
    """
    if device.target == "cpu":
        return costs.gathering
    is_half = kernel_for(device, p.dtype).dtype.itemsize == 2
    speedup = 1 if not is_half else _CUDNN_SPEEDUP if device.target in _CUDNN_TARGETS else _HALF_SPEEDUP
    trains = p.training or p.options.dropout > 0  # dropout's pattern follows the cut, which must then never change
    return costs.gathering * speedup * (2 if trains else 1)


def cut(p: Problem, inputs: Inputs, device: Device) -> list[Tile | TileBatch]:
    """The pieces of a call whose lengths or offsets, if it has any, are on the host."""
    index, costs = first_layout(p), _ON_CPU if inputs.query.is_cpu else _ON_GPU
    layout, size = (None, 1) if index is None else (_on_host(p, inputs.masks[index]), p.options.blocks[index])
    varies = tuple(any(table.strides[axis] for table in (p.bias, *p.masks) if table) for axis in (0, 1))
    bounds = inputs.packing if inputs.lengths is None else inputs.lengths
    sizes = p.query.shape, p.key.shape, p.widest_head, p.bias is None, p.packed, p.options.dropout > 0, varies, costs
    gathering = 0 if layout is None else _gathering_cost(p, device, costs)
    places = None if bounds is None else tuple(bounds.flatten().tolist())
    key = sizes, gathering, p.options.band, p.options.blocks, places
    kept = _kept_cuts(layout)
    if (found := kept.get(key)) is None:
        if layout is not None and layout.count_nonzero() * (size + gathering) > layout.numel() * size:
            layout = None  # it hides too little to pay for the copies
        if len(kept) >= _MOST_KEPT:
            kept.clear()
        found = kept[key] = _Cutter(p, costs, varies, layout, size).pieces(blocks.sequences(p, inputs))
    return found
