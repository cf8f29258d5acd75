"""A mask described twice: with the product's classes, and as a dense tensor built here from the definitions."""

import functools
import itertools
import operator
from dataclasses import dataclass, field

import torch

from snugattn import masks


@dataclass
class Pattern:
    windows: list = field(default_factory=list)  # of (left, right, align)
    lengths: list | None = None
    packings: list = field(default_factory=list)  # of (q_offsets, k_offsets, k_lengths)
    layouts: list = field(default_factory=list)  # of (layout, block size)
    tensors: list = field(default_factory=list)
    formulas: list = field(default_factory=list)  # of mask functions; see functions.py
    home: str | None = None  # the device of the lengths, offsets and layouts; None for lists and the host

    def _numbers(self, numbers):
        return (
            numbers
            if numbers is None or self.home is None
            else torch.tensor(numbers, dtype=torch.int32, device=self.home)
        )

    def mask(self):
        terms = [masks.Causal(side[2]) if side[:2] == (None, 0) else masks.Window(*side) for side in self.windows]
        if self.lengths is not None:
            terms.append(masks.KeyLengths(self._numbers(self.lengths)))
        for packing in self.packings:
            q_offsets, k_offsets, k_lengths = map(self._numbers, packing)
            terms.append(masks.Packed(q_offsets, k_offsets, k_lengths=k_lengths))
        terms += [masks.BlockSparse(layout.to(self.home or "cpu"), size) for layout, size in self.layouts]
        terms += [masks.Function(formula.function()) for formula in self.formulas]
        terms += self.tensors
        if len(self.tensors) > 1 and len(terms) == len(self.tensors):
            terms.insert(0, masks.Window(None, None))  # or torch's own & would join them
        return functools.reduce(operator.and_, terms) if terms else None

    def sequences(self, batch, queries, keys):
        """(queries, keys) of each, as ranges."""
        found = [(range(queries), range(keys if self.lengths is None else self.lengths[batch]))]
        for q_offsets, k_offsets, k_lengths in self.packings:
            key_ranges = [range(*pair) for pair in itertools.pairwise(k_offsets or q_offsets)]
            if k_lengths is not None:
                key_ranges = [whole[:length] for whole, length in zip(key_ranges, k_lengths, strict=True)]
            these = list(zip(itertools.starmap(range, itertools.pairwise(q_offsets)), key_ranges, strict=True))
            found = [tuple(map(_overlap, one, other)) for one in found for other in these]
        return [(rows, columns) for rows, columns in found if rows and columns]

    def dense(self, batches, queries, keys, heads=1):
        """(what is visible, the distances that ALiBi multiplies)."""
        visible = torch.zeros(batches, 1, queries, keys, dtype=torch.bool)
        distances = torch.zeros(batches, 1, queries, keys, dtype=torch.float64)
        for batch in range(batches):
            for rows, columns in self.sequences(batch, queries, keys):
                i, j = torch.arange(len(rows))[:, None], torch.arange(len(columns))
                shown = torch.ones(len(rows), len(columns), dtype=torch.bool)
                for left, right, align in self.windows:
                    centre = i + (len(columns) - len(rows) if align == "bottom_right" else 0)
                    if left is not None:
                        shown &= j >= centre - left
                    if right is not None:
                        shown &= j <= centre + right
                place = (batch, 0, slice(rows.start, rows.stop), slice(columns.start, columns.stop))
                visible[place], distances[place] = shown, (i + len(columns) - len(rows) - j).abs()
        for layout, size in self.layouts:
            spread = layout.to(visible.device).repeat_interleave(size, -2).repeat_interleave(size, -1)
            visible = visible & spread[..., :queries, :keys]
        for formula in self.formulas:
            visible = visible & formula.dense((batches, heads, queries, keys))
        return functools.reduce(operator.and_, self.tensors, visible), distances

    def in_use(self, batches, queries, keys):
        """Whether each query, (B, 1, Lq, 1), and each key, (B, 1, Lk, 1), is in a sequence that has both."""
        found = [torch.zeros(batches, 1, length, 1, dtype=torch.bool) for length in (queries, keys)]
        for batch in range(batches):
            for sequence in self.sequences(batch, queries, keys):
                for flags, axis in zip(found, sequence, strict=True):
                    flags[batch, 0, axis.start : axis.stop] = True
        return found


def _overlap(one, other):
    return range(max(one.start, other.start), min(one.stop, other.stop))


def causal(align="top_left"):
    return (None, 0, align)


def random_layout(queries, keys, size, *outer, density=0.5):
    return torch.rand(*outer, -(-queries // size), -(-keys // size)) < density, size


def every_mask():
    """By name: (what makes the mask from tensors, what makes those for a batch of 1 with this length).

    `&` is called by name, for torch 2.6 to compile it.
    """
    return {
        "window": (lambda: masks.Window(20, 3).__and__(masks.Causal("bottom_right")), lambda length: []),
        "lengths": (masks.KeyLengths, lambda length: [torch.tensor([length - 9])]),
        "listed offsets": (lambda: masks.Packed([1, 9, 30], k_lengths=[5, 21]), lambda length: []),
        "offsets": (
            lambda offsets: masks.Packed(offsets).__and__(masks.Causal()),
            lambda length: [torch.arange(0, length, 9)],
        ),
        "layout": (
            lambda layout: masks.BlockSparse(layout, 16),
            lambda length: [random_layout(length, length, 16)[0]],
        ),
        "tensor": (lambda visible: visible, lambda length: [torch.rand(length, length) < 0.1]),
    }
