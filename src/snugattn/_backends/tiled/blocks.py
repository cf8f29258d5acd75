"""Cuts a call's scores into blocks, and leaves out the keys that no query of a block sees.

Only what is on the host can be left out, since reading a GPU's memory would wait. Lengths, offsets and masks that are
on a GPU are applied element by element, in scores.py.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..._core import mask_bits, mask_cache
from ..._core.functions import recording
from ..._core.problem import Inputs, Problem
from ..._core.visibility import FAR, Band
from .rule_cells import Cells

# Scores in a block. A CPU wants them in its cache (measured on an EPYC 7003). A GPU wants matmuls that fill it
# (H200), but gets fewer in a pass that holds many such blocks at once: by the factor `crowding`.
_CPU_BLOCK = 1 << 20  # for each thread
_MOST_THREADS = 16
_GPU_BLOCK = 1 << 25
_FUNCTION_CROWDING = 4  # a function's own values may each be twice as large as the block
# Short blocks waste less of a band or layout, but each costs a dozen operators.
_FEWEST_CPU_QUERIES = 64
_FEWEST_GPU_QUERIES = 128
_ROOM_FOR_COPIES = 8  # a head batch's copied keys may take this many times a block's elements
_WORTH_GATHERING = 0.75  # visible keys are gathered if they are at most this share of the range that they span


class Sequence(NamedTuple):
    """In these batches, these queries see only these keys."""

    batches: slice
    queries: slice
    keys: slice


class Block(NamedTuple):
    batches: slice
    heads: slice
    queries: slice
    keys: slice | Tensor  # a range, or rising positions
    sequence: Sequence

    @property
    def rows(self) -> tuple[slice, slice, slice]:
        return self.batches, self.heads, self.queries

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(length(axis) if isinstance(axis, slice) else len(axis) for axis in self[:4])

    def positions(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """(a column of queries, a row of keys)."""
        keys = self.keys if isinstance(self.keys, Tensor) else _numbers(self.keys, device)
        return _numbers(self.queries, device)[:, None], keys

    def indices(self, device: torch.device) -> list[Tensor]:
        """The batches, heads, queries and keys, as a score or mask function takes them."""
        return recording.index_grid(*[_numbers(x, device) if isinstance(x, slice) else x for x in self[:4]])

    def place_in(self, table: Tensor) -> tuple[slice | Tensor, ...]:
        """Where this block's share is in a tensor that broadcasts to the scores."""
        return tuple(slice(None) if size == 1 else axis for size, axis in zip(table.shape, self[:4], strict=True))

    def of(self, table: Tensor) -> Tensor:
        return table[self.place_in(table)]

    def of_mask(self, mask: Tensor) -> Tensor:
        """This block's share of a mask, as bools, also if the mask is stored as bits."""
        if mask.dtype != mask_bits.DTYPE:
            return self.of(mask)
        rows = mask[self.place_in(mask)[:3]]
        if isinstance(self.keys, slice):
            return mask_bits.unpacked(rows, self.keys)
        return mask_bits.unpacked(rows, slice(0, self.sequence.keys.stop))[..., self.keys]

    def of_sinks(self, sinks: Tensor) -> Tensor:
        """This block's sinks, as (batches or 1, heads)."""
        return sinks[None, self.heads] if sinks.ndim == 1 else sinks[self.batches, self.heads]


class HeadBatch(NamedTuple):
    """Batches and key heads that are taken together, the keys that they need, and their blocks."""

    batches: slice
    key_heads: slice
    keys: slice
    blocks: Iterator[Block]

    @property
    def place(self) -> tuple[slice, slice, slice]:
        return self.batches, self.key_heads, self.keys

    def within(self, block: Block) -> slice | Tensor:
        """The block's keys, counted from the first of these."""
        keys, first = block.keys, self.keys.start
        return slice(keys.start - first, keys.stop - first) if isinstance(keys, slice) else keys - first


def _numbers(axis: slice, device: torch.device) -> Tensor:
    return torch.arange(axis.start, axis.stop, device=device)


def length(axis: slice) -> int:
    count: int = axis.stop - axis.start
    return count


def slices(axis: slice, step: int, aligned: bool | None = None) -> Iterator[slice]:
    """Cuts an axis by `step`, and if `aligned` at its multiples, which keeps slices in line with a layout's blocks.

    By default an axis that is longer than the step is aligned.
    """
    aligned = length(axis) > step if aligned is None else aligned
    first = axis.start // step * step if aligned else axis.start
    return (slice(max(start, axis.start), min(start + step, axis.stop)) for start in range(first, axis.stop, step))


def cells_under(axis: slice, size: int) -> slice:
    """The elements of a mask with blocks of this size that cover these positions."""
    return slice(axis.start // size, (axis.stop - 1) // size + 1)


def on_host(tensor: Tensor) -> bool:
    return tensor.device.type == "cpu"


def bounds_are_on_gpu(inputs: Inputs) -> bool:
    """Whether the lengths or the packing are on a GPU, where the host cannot read them to cut blocks by sequence."""
    return any(tensor is not None and not on_host(tensor) for tensor in (inputs.lengths, inputs.packing))


def sequences(p: Problem, inputs: Inputs) -> Iterator[Sequence]:
    queries = slice(0, p.queries)
    if bounds_are_on_gpu(inputs) or not p.ragged:
        yield Sequence(slice(0, p.batches), queries, slice(0, p.keys))
    elif inputs.lengths is not None:
        first = 0
        for keys, run in itertools.groupby(inputs.lengths.clamp(0, p.keys).tolist()):
            batches = slice(first, first := first + len(list(run)))
            yield Sequence(batches, queries, slice(0, keys))
    elif inputs.packing is not None:
        for batch, table in enumerate(inputs.packing.reshape(p.batches, 3, -1)):
            offsets, (firsts, stops) = table[0].clamp(max=p.queries).tolist(), table[1:].clamp(max=p.keys).tolist()
            for rows, first, stop in zip(itertools.pairwise(offsets), firsts[:-1], stops[1:], strict=True):
                yield Sequence(slice(batch, batch + 1), slice(*rows), slice(first, stop))


class Cutter:
    """Cuts a problem into head batches, and those into blocks."""

    def __init__(self, problem: Problem, inputs: Inputs, crowding: int, rule_cells: Cells | None) -> None:
        self.problem, self.inputs = problem, inputs
        self.on_cpu = on_host(inputs.query)
        self.masks = [pair for pair in zip(inputs.masks, problem.options.blocks, strict=True) if on_host(pair[0])]
        self.masks += [] if rule_cells is None else [(rule_cells.some, rule_cells.side)]
        self.band = problem.options.band
        if bounds_are_on_gpu(inputs):  # only a diagonal that starts at the tensors' corner is known
            self.band = Band() if problem.packed else self.band._replace(end_left=FAR, end_right=FAR)
        # Threads that each take a head are faster than threads that share one matmul.
        self.threads = min(torch.get_num_threads(), _MOST_THREADS) if self.on_cpu else 1
        self.elements = _CPU_BLOCK if self.on_cpu else _GPU_BLOCK // crowding
        if problem.options.has_functions:
            self.elements = max(self.elements // _FUNCTION_CROWDING, 1)

    def head_batches(self) -> Iterator[HeadBatch]:
        p = self.problem
        for sequence in () if p.empty else sequences(p, self.inputs):
            if length(sequence.queries) == 0 or length(sequence.keys) == 0:
                continue
            queries, batches, key_heads = self._steps(sequence)
            for some_batches in slices(sequence.batches, batches):
                for some_heads in slices(slice(0, p.key_heads), key_heads):
                    heads = slice(some_heads.start * p.group, some_heads.stop * p.group)
                    blocks = self._blocks(sequence, some_batches, heads, queries)
                    yield HeadBatch(some_batches, some_heads, sequence.keys, blocks)

    def _most_queries(self, keys: int) -> int:
        return max(self.elements // (self.problem.group * max(keys, self.problem.widest_head)), 1)

    def _steps(self, sequence: Sequence) -> tuple[int, int, int]:
        """How many (queries, batches, key heads) are taken at a time."""
        p = self.problem
        fewest = _FEWEST_CPU_QUERIES if self.on_cpu else _FEWEST_GPU_QUERIES
        queries, seen = p.queries, length(sequence.keys)
        low, high = self.band.limits(sequence.queries, sequence.keys)
        if high - low < seen:
            width = max(high - low + 1, 1)
            filling = 0 if self.on_cpu else math.isqrt(self.elements // (p.batches * p.heads)) // 2
            queries = max(width // 8, fewest, filling)
            seen = min(width + queries, seen)
        queries = min(self._most_queries(seen), queries)
        layouts = [(mask, block) for mask, block in self.masks if block > 1]
        if layouts:  # whole rows of blocks, which are cut up again if they see too many keys
            queries = min(block * max(fewest // 2 // block, 1) for _, block in layouts)
        per_key_head = min(queries, length(sequence.queries)) * p.group * max(seen, p.widest_head)
        # A head batch's keys are copied whole. Under a narrow band they get more room, or blocks would shrink.
        copied = max(seen, length(sequence.keys) // _ROOM_FOR_COPIES) * p.widest_head
        count = max(self.elements // max(per_key_head, copied), 1) * self.threads
        # A block takes the keys that any of its heads sees, so on a CPU those with layouts of their own stay apart.
        apart = [self.on_cpu and any(mask.shape[axis] > 1 for mask, _ in layouts) for axis in (0, 1)]
        key_heads = 1 if apart[1] else min(count, p.key_heads)
        return queries, 1 if apart[0] else count // key_heads, key_heads

    def _blocks(self, sequence: Sequence, batches: slice, heads: slice, step: int) -> Iterator[Block]:
        low, high = self.band.limits(sequence.queries, sequence.keys)
        for rows in slices(sequence.queries, step):
            keys = slice(max(rows.start + low, sequence.keys.start), min(rows.stop + high, sequence.keys.stop))
            block = Block(batches, heads, rows, keys, sequence)
            if self.masks and length(keys) > 0:
                block = block._replace(keys=self._seen(block, keys))
            if block.shape[3] > 0:
                yield from (block._replace(queries=some) for some in slices(rows, self._most_queries(block.shape[3])))

    def _seen(self, block: Block, keys: slice) -> slice | Tensor:
        """Those of the keys that each mask on the host shows to some row of the block."""
        seen = torch.ones(length(keys), dtype=torch.bool, device="cpu")
        for mask, size in self.masks:
            rows, columns = cells_under(block.queries, size), cells_under(keys, size)
            shown = block._replace(queries=rows, keys=columns).of_mask(mask).view(torch.uint8).amax((0, 1, 2)).bool()
            if size > 1 and len(shown) > 1:
                shown = shown.repeat_interleave(size)[keys.start % size :][: len(seen)]
            seen &= shown
        positions = seen.nonzero()[:, 0] + keys.start
        if len(positions) == 0:
            return slice(0, 0)
        first, stop = int(positions[0]), int(positions[-1]) + 1
        if len(positions) > _WORTH_GATHERING * (stop - first):
            return slice(first, stop)
        return mask_cache.placed(positions, self.inputs.query.device)
