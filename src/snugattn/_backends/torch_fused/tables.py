"""Joins a call's masks and bias into the one table that a fused kernel adds to its scores, a block at a time."""

from __future__ import annotations

import functools
import itertools
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import hardshrink

from ..._core import mask_bits, memory_order
from ..._core.problem import Problem

_LARGE = 256.0  # subtracting a bias beyond this is exact for every key that has any weight
_HUGE = 2.0**29  # a bias beyond this swallows any usual score in float32
_SUNK = -(2.0**100)  # it swallows every score, and a power of two comes back exactly from a kernel's base 2
_TAME = 2.0**126


class Block(NamedTuple):
    """The scores of one call of a kernel."""

    batches: slice
    heads: slice
    queries: slice
    keys: slice

    @property
    def rows(self) -> tuple[slice, slice, slice]:
        return self.batches, self.heads, self.queries

    def columns(self, group: int) -> tuple[slice, slice, slice]:
        """Its place in the key and the value."""
        return self.batches, slice(self.heads.start // group, self.heads.stop // group), self.keys

    def place_in(self, table: Tensor) -> tuple[slice, ...]:
        return tuple(slice(None) if size == 1 else axis for size, axis in zip(table.shape, self, strict=True))


def blocks(p: Problem, varies: tuple[bool, ...], most: int, most_batches: int, causal: bool) -> list[Block]:
    """Cuts the batches, then the heads, then the queries, so that a block's table has about `most` elements or fewer.

    `varies` says on which of those three axes the table is not broadcast.
    """
    sizes, units = (p.batches, p.heads, p.queries), (1, p.group, 1)
    steps = [min(p.batches, most_batches), p.heads, p.queries]
    for axis in itertools.compress(range(3), varies):
        others = p.keys
        for other in itertools.compress(range(3), varies):
            others *= 1 if other == axis else steps[other]
        steps[axis] = min(max(most // others // units[axis], 1) * units[axis], steps[axis])
    cuts = [[slice(at, min(at + step, n)) for at in range(0, n, step)] for n, step in zip(sizes, steps, strict=True)]
    trims = causal and len(cuts[2]) > 1
    return [
        Block(batches, heads, rows, slice(0, min(rows.stop, p.keys) if trims else p.keys))
        for batches, heads, rows in itertools.product(*cuts)
    ]


def share(table: Tensor, block: Block | None, keys: int) -> Tensor:
    """A block's part of a mask or bias, or without a block all of it, with no expanded axis and no packed bits."""
    if table.dtype is mask_bits.DTYPE:
        rows = table if block is None else table[block.place_in(table)[:3]]
        return mask_bits.unpacked(rows, slice(0, keys))
    table = memory_order.compact(table)
    return table if block is None else table[block.place_in(table)]


def causal_mask(first_query: int, queries: int, keys: int, device: torch.device) -> Tensor:
    return torch.ones((1, 1, queries, keys), dtype=torch.bool, device=device).tril_(first_query)


def joined(bias: Tensor | None, masks: list[Tensor]) -> Tensor | None:
    """The bias with -inf wherever a mask is False, or if there is no bias, the masks as one."""
    if not masks:
        return bias
    visible = functools.reduce(torch.logical_and, masks)
    return visible if bias is None else torch.where(visible, bias, -torch.inf)


def blind_rows(table: Tensor, causal: bool, queries: int) -> Tensor:
    """True for the rows that see no key. It broadcasts to (B, H, Lq)."""
    visible = table if table.dtype is torch.bool else table != -torch.inf
    if not causal:
        return visible.any(3).logical_not_()
    any_at_all, first = visible.max(3)
    return (first > torch.arange(queries, device=table.device)).logical_or_(any_at_all.logical_not_())


def tamed(bias: Tensor) -> Tensor:
    """Draws in the largest finite values, in their order. A GPU's kernel would multiply them to infinity by log2(e)."""
    return bias.clamp(-_TAME, _TAME).lerp_(bias, 0.25)


class Shifts(NamedTuple):
    """What was taken out of the rows whose bias is large, as it is on a row of padding.

    A kernel's backward rebuilds the weights from one log-sum-exp, which beside a large number is too coarse. So such a
    row is shifted by its largest bias. A huge one, such as `finfo.min`, also swallows the scores, and leaves equal
    weights on the keys that have it. There the kernel takes each weight for 1, and is given that share of dO.
    """

    top: Tensor  # (B or 1, H or 1, Lq or 1): the row's largest bias if that is large or infinite, and else 0
    shift: Tensor  # the same where it is finite
    huge: Tensor
    at_top: Tensor  # True for the keys that have it

    @classmethod
    def of(cls, bias: Tensor) -> tuple[Tensor, Shifts]:
        """Also returns the bias for the kernel, whose derivative by the given one is 1 for autograd."""
        top = hardshrink(bias.detach().amax(3), _LARGE)
        shift = top.nan_to_num(0.0, 0.0, 0.0)
        huge, shifted = hardshrink(shift, _HUGE).bool(), bias - shift.unsqueeze(3)
        values = shifted.detach()
        at_top = values == 0
        sunk = torch.log(at_top, out=torch.empty_like(values)).add_(_SUNK)
        torch.where(huge.unsqueeze(3), sunk, values, out=values)
        return shifted, cls(top, shift, huge, at_top)

    def ties(self, keys: int, dtype: torch.dtype) -> Tensor:
        return self.at_top.expand(-1, -1, -1, keys).sum(3, dtype=dtype)

    def statistics(self, lse: Tensor, keys: int) -> Tensor:
        """The true row max and row sum, from the kernel's log-sum-exp. The sum holds what the max is rounded by."""
        lse, statistics = torch.where(self.huge, self.ties(keys, lse.dtype).log_(), lse), lse.new_empty((2, *lse.shape))
        torch.add(lse, self.top, out=statistics[0])
        torch.sub(self.shift, lse + self.shift, out=statistics[1]).add_(lse).exp_()
        return statistics

    def for_backward(self, d_output: Tensor, statistics: Tensor) -> tuple[Tensor, Tensor]:
        """The kernel's dO and log-sum-exp."""
        row_max, row_sum = statistics
        shared = torch.div(d_output, row_sum.pow(self.huge).unsqueeze(3), out=torch.empty_like(d_output))
        return shared, finite_lse(row_max - self.shift, row_sum).masked_fill_(self.huge, _SUNK)


def finite_lse(row_max: Tensor, row_sum: Tensor) -> Tensor:
    """The log-sum-exp, with the 0 that the kernels expect for a row with no key."""
    return row_sum.log().add_(row_max).nan_to_num_(torch.nan, torch.inf, 0.0)
