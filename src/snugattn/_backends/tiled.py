"""Attention from plain matrix products, a block of queries at a time. It serves everything.

A block holds whole rows of scores, so its softmax is the ordinary one, and backward needs nothing from forward.
Blocks have a fixed number of elements, or one row if that is more: memory is linear in the lengths.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _layout, _torch_internals
from .._devices import Device
from .._problem import Inputs, Problem, statistics_dtype
from . import dropout
from .base import WIDEST_FUSED_HEAD, Gradients, Plan, Reason, Saved

# Scores in a block. A CPU wants them in its cache (measured on an EPYC 7003). A GPU wants products that fill it
# (H200), and backward keeps twice as many blocks alive as forward does.
_CPU_BLOCK = 1 << 20  # for each thread
_MOST_THREADS = 16
_GPU_FORWARD_BLOCK = 1 << 25
_GPU_BACKWARD_BLOCK = 1 << 24

_Room = Callable[[tuple[int, ...]], Tensor]


def reasons(problem: Problem, device: Device, forced: bool) -> list[Reason]:
    return []


def plan(problem: Problem, device: Device, to_run: bool) -> Plan:
    return Tiled(problem, device)


class _Heads(NamedTuple):
    """Batches and key heads that are taken together, and the query heads that go with them."""

    batches: slice
    key_heads: slice
    heads: slice


class Block(NamedTuple):
    batches: slice
    heads: slice
    queries: slice
    keys: slice

    @property
    def rows(self) -> tuple[slice, slice, slice]:
        return self.batches, self.heads, self.queries

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.stop - axis.start for axis in self)

    def of(self, table: Tensor) -> Tensor:
        """This block's share of a tensor that broadcasts to the scores."""
        return table[tuple(slice(None) if size == 1 else axis for size, axis in zip(table.shape, self, strict=True))]


def _slices(length: int, step: int) -> Iterator[slice]:
    return (slice(start, min(start + step, length)) for start in range(0, length, step))


def operand_dtype(problem: Problem, device: Device) -> torch.dtype:
    """Of the products: float32 or better, but the inputs' own half precision for wide heads on tensor cores."""
    if problem.bias is not None and problem.bias.dtype == torch.float64:
        return torch.float64  # in float32 a finite bias could turn infinite
    oldest = {torch.float16: 70, torch.bfloat16: 80}.get(problem.dtype)
    fast = oldest is not None and _torch_internals.WIDE_PRODUCTS and device.capability >= oldest
    return problem.dtype if fast and problem.widest_head > WIDEST_FUSED_HEAD else statistics_dtype(problem.dtype)


def _without_autocast(tensor: Tensor) -> AbstractContextManager[Any]:
    kind = tensor.device.type
    return torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext()


def _multiply(total: Tensor, left: Tensor, right: Tensor, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    """total = beta * total + alpha * left @ right, where the operands may be narrower than the total."""
    if left.dtype == total.dtype:
        return total.baddbmm_(left, right, beta=beta, alpha=alpha)
    return torch.baddbmm(total, left, right, total.dtype, beta=beta, alpha=alpha, out=total)


class Tiled(Plan):
    def __init__(self, problem: Problem, device: Device) -> None:
        self.problem = problem
        self.on_cpu = device.target == "cpu"
        self.operand_dtype = operand_dtype(problem, device)
        self.score_dtype = statistics_dtype(self.operand_dtype)
        operands, scores = (str(dtype).removeprefix("torch.") for dtype in (self.operand_dtype, self.score_dtype))
        self.method = f"matrix products over blocks of queries, with {operands} operands and {scores} scores"

    def _walk(self, elements: int) -> Iterator[tuple[_Heads, list[Block]]]:
        p = self.problem
        if p.empty:
            return
        # Threads that each take a head are faster than threads that share one product.
        elements, threads = (_CPU_BLOCK, min(torch.get_num_threads(), _MOST_THREADS)) if self.on_cpu else (elements, 1)
        per_query = p.group * max(p.keys, p.widest_head)
        queries = min(max(elements // per_query, 1), p.queries)
        count = max(elements // max(queries * per_query, p.keys * p.widest_head), 1) * threads
        for batches in _slices(p.batches, max(count // p.key_heads, 1)):
            for key_heads in _slices(p.key_heads, count):
                heads = slice(key_heads.start * p.group, key_heads.stop * p.group)
                blocks = [Block(batches, heads, rows, self._keys_seen(rows)) for rows in _slices(p.queries, queries)]
                yield _Heads(batches, key_heads, heads), blocks

    def _keys_seen(self, queries: slice) -> slice:
        """At least one, so that no product is empty."""
        p = self.problem
        return slice(0, min(max(queries.stop + p.diagonal, 1), p.keys) if p.options.causal else p.keys)

    def _per_key_head(self, tensor: Tensor, count: int) -> Tensor:
        """(batches, heads, rows, width) -> (count, rows of the whole group, width)."""
        return tensor.to(self.operand_dtype).reshape(count, -1, tensor.shape[3])

    def _keys_and_values(self, inputs: Inputs, heads: _Heads) -> tuple[Tensor, Tensor]:
        key, value = (x[heads.batches, heads.key_heads].to(self.operand_dtype).flatten(0, 1) for x in inputs[1:3])
        return key, value

    def _new_block(self, like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return like.new_empty(shape, dtype=dtype)

    def _room(self, like: Tensor) -> _Room:
        """Memory for one block at a time. A CPU gets the same again, because new memory faults on every page."""
        return functools.lru_cache(int(self.on_cpu))(lambda shape: self._new_block(like, shape, self.score_dtype))

    def _products(self, room: _Room, left: Tensor, right: Tensor, scale: float) -> Tensor:
        return _multiply(room((*left.shape[:2], right.shape[1])), left, right.mT, scale)

    def _scores(self, room: _Room, inputs: Inputs, block: Block, q: Tensor, k: Tensor) -> Tensor:
        p = self.problem
        scores = self._products(room, q, k, p.options.scale).view(block.shape)
        if inputs.bias is not None:
            scores += block.of(inputs.bias)
        if inputs.mask is not None:
            scores.masked_fill_(block.of(inputs.mask).logical_not(), -torch.inf)
        if p.options.causal:
            last_seen = block.queries.start + p.diagonal  # by the block's first query
            first = min(max(last_seen + 1, 0), block.keys.stop)
            beyond = scores[..., first:]
            hidden = torch.ones(beyond.shape[2:], dtype=torch.bool, device=scores.device).triu_(last_seen + 1 - first)
            beyond.masked_fill_(hidden, -torch.inf)
        return scores

    def _softmax(self, scores: Tensor, block: Block, statistics: Tensor | None) -> Tensor:
        """The weights, which may overwrite the scores. Fills the block's statistics if there are any."""
        p = self.problem
        may_be_empty = p.bias is not None or p.mask is not None or p.diagonal < 0
        peak = scores.amax(3) if may_be_empty or statistics is not None else None
        weights = torch.softmax(scores, 3, out=scores)
        if peak is not None and statistics is not None:
            statistics[0][block.rows] = peak
            # The largest weight is 1 / sum.
            statistics[1][block.rows] = weights.amax(3).reciprocal_().masked_fill_(peak == -torch.inf, 0.0)
        if peak is not None and may_be_empty:
            weights.masked_fill_((peak == -torch.inf).unsqueeze(3), 0.0)
        return weights

    def _softmax_gradient(self, saved: Saved, block: Block, scores: Tensor, d_weights: Tensor) -> tuple[Tensor, Tensor]:
        """(P, dS), where dS = P * (dP - rowsum(P * dP) + d_lse). They may overwrite the scores and dP.

        The row sum is not taken from the output, whose rounding a common offset in the keys would multiply.
        """
        weights = self._softmax(scores, block, None)
        offset = d_weights.mul_(weights).sum(3, keepdim=True)
        if saved.d_lse is not None:
            offset -= saved.d_lse[block.rows].unsqueeze(3)
        return weights, d_weights.addcmul_(weights, offset, value=-1.0)

    def _dropped(self, seed: Tensor, block: Block) -> Tensor:
        batches, heads, queries, keys = (
            torch.arange(axis.start, axis.stop, dtype=torch.int32, device=seed.device) for axis in block
        )
        numbers = (batches[:, None] * self.problem.heads + heads)[:, :, None, None]
        return dropout.dropped(seed, numbers, queries[:, None], keys, self.problem.options.dropout)

    def forward(self, inputs: Inputs, keep_statistics: bool) -> tuple[Tensor, Tensor | None]:
        p = self.problem
        output = inputs.query.new_empty_strided(p.output_shape, p.output_strides)
        statistics = None
        if keep_statistics:
            statistics = output.new_zeros((2, *p.output_shape[:3]), dtype=statistics_dtype(p.dtype))
        if p.empty:
            output.zero_()
            if statistics is not None:
                statistics[0] = -torch.inf
        room = self._room(output)
        with _without_autocast(output):
            for heads, blocks in self._walk(_GPU_FORWARD_BLOCK):
                key, value = self._keys_and_values(inputs, heads)
                for block in blocks:
                    rows = self._attend(room, inputs, block, key[:, block.keys], value[:, block.keys], statistics)
                    output[block.rows] = rows.view(*block.shape[:3], -1)
        return output, statistics

    def _attend(
        self, room: _Room, inputs: Inputs, block: Block, k: Tensor, v: Tensor, statistics: Tensor | None
    ) -> Tensor:
        q = self._per_key_head(inputs.query[block.rows], len(k))
        weights = self._softmax(self._scores(room, inputs, block, q, k), block, statistics)
        if inputs.seed is not None:
            weights.masked_fill_(self._dropped(inputs.seed, block), 0.0)
        rows = v.new_empty((*q.shape[:2], v.shape[2]))
        return _multiply(rows, self._per_key_head(weights, len(k)), v, dropout.gain(self.problem.options.dropout))

    def backward(self, saved: Saved) -> Gradients:
        p, inputs = self.problem, saved.inputs
        d_query, d_key, d_value = (
            _layout.empty_like(x) if needed else None for x, needed in zip(inputs[:3], p.needs, strict=False)
        )
        d_bias = None
        if p.needs.bias and inputs.bias is not None:
            summed = inputs.bias.shape != (*p.output_shape[:3], p.keys)
            d_bias = inputs.bias.new_zeros(inputs.bias.shape, dtype=self.score_dtype if summed else None)
        if p.empty:
            d_query, d_key, d_value = (x if x is None else x.zero_() for x in (d_query, d_key, d_value))
        rooms = self._room(inputs.query), self._room(inputs.query)
        with _without_autocast(inputs.query):
            for heads, blocks in self._walk(_GPU_BACKWARD_BLOCK):
                key, value = self._keys_and_values(inputs, heads)
                d_k, d_v = (
                    None if target is None else x.new_zeros(x.shape, dtype=self.score_dtype)
                    for target, x in ((d_key, key), (d_value, value))
                )
                for block in blocks:
                    self._add_gradients(rooms, saved, block, key, value, Gradients(d_query, d_k, d_v, d_bias))
                for target, total in ((d_key, d_k), (d_value, d_v)):
                    if target is not None and total is not None:
                        share = target[heads.batches, heads.key_heads]
                        share.copy_(total.view(share.shape))
        return Gradients(d_query, d_key, d_value, None if d_bias is None or p.bias is None else d_bias.to(p.bias.dtype))

    def _add_gradients(
        self, rooms: tuple[_Room, _Room], saved: Saved, block: Block, key: Tensor, value: Tensor, totals: Gradients
    ) -> None:
        inputs, scale, gain = saved.inputs, self.problem.options.scale, dropout.gain(self.problem.options.dropout)
        count, k, v = len(key), key[:, block.keys], value[:, block.keys]
        q = self._per_key_head(inputs.query[block.rows], count)
        d_out = self._per_key_head(saved.d_output[block.rows], count)
        d_weights = self._products(rooms[0], d_out, v, gain).view(block.shape)
        dropped = None if inputs.seed is None else self._dropped(inputs.seed, block)
        if dropped is not None:
            d_weights.masked_fill_(dropped, 0.0)
        weights, d_scores = self._softmax_gradient(saved, block, self._scores(rooms[1], inputs, block, q, k), d_weights)
        if totals.value is not None:
            if dropped is not None:
                weights.masked_fill_(dropped, 0.0)
            _multiply(totals.value[:, block.keys], self._per_key_head(weights, count).mT, d_out, gain, beta=1.0)
        if totals.bias is not None:
            share = block.of(totals.bias)
            share += d_scores.sum_to_size(share.shape)
        d_scores = self._per_key_head(d_scores, count)
        if totals.query is not None:
            totals.query[block.rows] = _multiply(q.new_empty(q.shape), d_scores, k, scale).view(*block.shape[:3], -1)
        if totals.key is not None:
            _multiply(totals.key[:, block.keys], d_scores.mT, q, scale, beta=1.0)
