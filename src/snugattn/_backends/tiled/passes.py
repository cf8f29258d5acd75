"""`tiled`'s forward and backward, a block of queries at a time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..._compat import torch_internals
from ..._core import memory_order, validate
from ..._core.problem import Gradients, Inputs, Problem, statistics_dtype
from ..._core.symbolic import Call
from ..._hardware.devices import Device
from .. import dropout, sinks
from ..base import LARGEST_FUSED_HEAD, Plan, Saved
from .blocks import Block, Cutter, HeadBatch
from .products import dot_products, in_own_precision, multiply, multiply_apart
from .score_function import ScoreDerivatives
from .scores import Scorer

_NAMES = {dtype: str(dtype).removeprefix("torch.") for dtype in validate.DTYPES}

Scratch = Callable[[tuple[int, ...]], Tensor]
Matmul = Callable[..., Tensor]  # multiplies weights and rows; see products.py


def operand_dtype(problem: Problem, device: Device) -> torch.dtype:
    """The dtype of the matmuls' operands: float32 or better, but half precision for large heads on tensor cores."""
    if problem.bias is not None and problem.bias.dtype == torch.float64:
        return torch.float64  # in float32 a finite bias could turn infinite
    oldest = {torch.float16: 70, torch.bfloat16: 80}.get(problem.dtype)
    fast = oldest is not None and torch_internals.WIDE_PRODUCTS and device.capability >= oldest
    large = problem.widest_head > LARGEST_FUSED_HEAD and not problem.tangents
    return problem.dtype if fast and large else statistics_dtype(problem.dtype)


class Workspace(NamedTuple):
    """What stays the same from block to block."""

    inputs: Inputs
    scorer: Scorer
    scratches: tuple[Scratch, Scratch]  # for the scores, and for dP
    matmul: Matmul


class GradientTotals(NamedTuple):
    """Where a block's gradients are added. The key's and the value's are those of its `HeadBatch`."""

    query: Tensor | None
    key: Tensor | None
    value: Tensor | None
    bias: Tensor | None
    sinks: Tensor | None  # not yet summed over the rows
    learnt: Tensor | None


class Slopes(NamedTuple):
    """What carries a block's gradient back from its scores to its scaled products."""

    of_cap: Tensor | None
    of_function: ScoreDerivatives | None


class Tiled(Plan):
    def __init__(self, problem: Problem, device: Device) -> None:
        p = self.problem = problem
        self.device = device
        self.on_cpu = device.target == "cpu"
        self.operand_dtype = operand_dtype(problem, device)
        self.score_dtype = statistics_dtype(self.operand_dtype)
        self.crowding = 2 << len(p.tangents) if self.operand_dtype == self.score_dtype else 1  # blocks held at once
        # Whether some query may see no key, and so be in no block.
        low, high = p.limits
        self.sparse = (
            p.empty or p.ragged or bool(p.masks or p.options.rule) or high < max(low, 0) or p.queries + low > p.keys
        )
        operands, scores = _NAMES[self.operand_dtype], _NAMES[self.score_dtype]
        self.method = f"matrix products over blocks of queries, with {operands} operands and {scores} scores"

    def remade(self) -> Call:
        return Call(type(self), (self.problem, self.device))

    def _workspace(self, inputs: Inputs) -> Workspace:
        scorer = Scorer(self.problem, inputs)
        scratches = self._scratch(inputs.query), self._scratch(inputs.query)
        return Workspace(inputs, scorer, scratches, multiply if scorer.reach is None else multiply_apart)

    def _head_batches(self, space: Workspace, crowding: int) -> Iterator[HeadBatch]:
        return Cutter(self.problem, space.inputs, crowding, space.scorer.rule_cells).head_batches()

    def _per_key_head(self, tensor: Tensor, count: int) -> Tensor:
        """(batches, heads, rows, width) -> (count, rows of the whole group, width)."""
        return tensor.to(self.operand_dtype).reshape(count, -1, tensor.shape[3])

    def _keys_and_values(self, inputs: Inputs, batch: HeadBatch) -> tuple[Tensor, Tensor]:
        """The pair, with adjacent features. BLAS may sum others one by one, which at head 354 is thrice as far off."""
        pair = (x[batch.place].to(self.operand_dtype).flatten(0, 1) for x in inputs[1:3])
        key, value = (x if x.stride(2) == 1 else x.contiguous() for x in pair)
        return key, value

    def _new_block(self, like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return like.new_empty(shape, dtype=dtype)

    def _scratch(self, like: Tensor) -> Scratch:
        """Memory for one block at a time. A CPU gets the same again, because new memory faults on every page."""
        return functools.lru_cache(int(self.on_cpu))(lambda shape: self._new_block(like, shape, self.score_dtype))

    def _products(self, scratch: Scratch, left: Tensor, right: Tensor, scale: float) -> Tensor:
        return dot_products(scratch((*left.shape[:2], right.shape[1])), left, right, self.problem.group, scale)

    def _sum_over_keys(self, matmul: Matmul, weights: Tensor, rows: Tensor, factor: float) -> Tensor:
        """A block of weights times a row for each key: (batches, heads, queries, width)."""
        left = self._per_key_head(weights, len(rows))
        total = rows.new_empty((*left.shape[:2], rows.shape[2]))
        return matmul(total, left, rows, factor).view(*weights.shape[:3], -1)

    def _add_over_queries(self, matmul: Matmul, total: Tensor, weights: Tensor, rows: Tensor, factor: float) -> None:
        """Adds the block's transpose times a row for each query."""
        matmul(total, self._per_key_head(weights, len(rows)).mT, rows, factor, 1.0)

    def _scores(self, space: Workspace, block: Block, q: Tensor, k: Tensor, keep_slope: bool) -> tuple[Tensor, Slopes]:
        scores = self._products(space.scratches[0], q, k, self.problem.options.scale).view(block.shape)
        slopes = Slopes(space.scorer.cap_(scores, keep_slope), space.scorer.function_(scores, block, keep_slope))
        space.scorer.add_(scores, block)
        space.scorer.hide_(scores, block)
        if slopes.of_function is not None:
            slopes.of_function.hide(scores)
        return scores, slopes

    def _softmax(self, scores: Tensor, keep_statistics: bool) -> tuple[Tensor, tuple[Tensor, Tensor] | None]:
        """(the weights, which may overwrite the scores; the row max and row sum, if they are to be kept)."""
        may_be_empty = self.sparse or self.problem.bias is not None or bool(self.problem.options.score)
        if not may_be_empty and not keep_statistics:
            return torch.softmax(scores, 3, out=scores), None
        row_max = scores.amax(3)
        weights = torch.softmax(scores, 3, out=scores)
        # The largest weight is 1 / sum.
        row_sum = weights.amax(3).reciprocal_().masked_fill_(row_max == -torch.inf, 0.0) if keep_statistics else None
        if may_be_empty:
            weights.masked_fill_((row_max == -torch.inf).unsqueeze(3), 0.0)
        return weights, None if row_sum is None else (row_max, row_sum)

    def _weights(self, inputs: Inputs, block: Block, scores: Tensor, statistics: Tensor | None) -> Tensor:
        """The softmax, sinks included. Fills the block's statistics if there are any."""
        weights, found = self._softmax(scores, statistics is not None or inputs.sinks is not None)
        if found is not None:
            row_max, row_sum = found
            if inputs.sinks is not None:
                row_max, row_sum, share = sinks.join(block.of_sinks(inputs.sinks), row_max, row_sum)
                weights.mul_(share.unsqueeze(3))
            if statistics is not None:
                statistics[0][block.rows], statistics[1][block.rows] = row_max, row_sum
        return weights

    def _softmax_gradient(
        self, saved: Saved, block: Block, scores: Tensor, d_weights: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """(P, dS, delta), where dS = P * (dP - delta). The first two may overwrite the scores and dP.

        Delta is rowsum(P * dP) - d_lse. It is not taken from the output, whose rounding a common offset in the
        keys would multiply, unless there are more keys than these.
        """
        if saved.more_keys:
            row_max, row_sum = saved.statistics[(slice(None), *block.rows)].unsqueeze(4)
            weights = scores.sub_(row_max).exp_().div_(row_sum).masked_fill_(row_max == -torch.inf, 0.0)
            delta = (saved.output[block.rows].to(self.score_dtype) * saved.d_output[block.rows]).sum(3)
            d_weights.mul_(weights)
        else:
            weights = self._weights(saved.inputs, block, scores, None)
            delta = d_weights.mul_(weights).sum(3)
        if saved.d_lse is not None:
            delta -= saved.d_lse[block.rows]
        return weights, d_weights.addcmul_(weights, delta.unsqueeze(3), value=-1.0), delta

    def forward(self, inputs: Inputs, keep_statistics: bool) -> tuple[Tensor, Tensor | None]:
        p, space = self.problem, self._workspace(inputs)
        output = inputs.query.new_empty_strided(p.output_shape, p.output_strides)
        statistics = None
        if keep_statistics:
            statistics = output.new_zeros((2, *p.output_shape[:3]), dtype=statistics_dtype(p.dtype))
        if self.sparse:
            output.zero_()
            if statistics is not None:
                statistics[0].fill_(-torch.inf)
                if inputs.sinks is not None:
                    statistics[0], statistics[1], _ = sinks.join(inputs.sinks, *statistics)
        with in_own_precision(output.device, self.operand_dtype):
            for batch in self._head_batches(space, crowding=1):
                key, value = self._keys_and_values(inputs, batch)
                for block in batch.blocks:
                    keys = batch.within(block)
                    output[block.rows] = self._attend(space, block, key[:, keys], value[:, keys], statistics)
        return output, statistics

    def _attend(self, space: Workspace, block: Block, k: Tensor, v: Tensor, statistics: Tensor | None) -> Tensor:
        q = self._per_key_head(space.inputs.query[block.rows], len(k))
        weights = self._weights(space.inputs, block, self._scores(space, block, q, k, False)[0], statistics)
        clear(space.scorer.dropped(block), weights)
        return self._sum_over_keys(space.matmul, weights, v, dropout.gain(self.problem.options.dropout))

    def backward(self, saved: Saved) -> Gradients:
        p, inputs, space = self.problem, saved.inputs, self._workspace(saved.inputs)
        d_query, d_key, d_value = (
            memory_order.empty_like(x) if needed else None for x, needed in zip(inputs[:3], p.needs, strict=False)
        )
        if self.sparse:
            d_query, d_key, d_value = (x if x is None else x.zero_() for x in (d_query, d_key, d_value))
        d_bias = d_sinks = None
        if p.needs.bias and inputs.bias is not None:
            summed = inputs.bias.shape != (*p.output_shape[:3], p.keys)
            d_bias = inputs.bias.new_zeros(inputs.bias.shape, dtype=self.score_dtype if summed else None)
        if p.needs.sinks and inputs.sinks is not None:
            d_sinks = torch.zeros_like(saved.statistics[0])
            if saved.d_lse is not None and not p.tangents:  # for rows in no block
                d_sinks += sinks.weights(inputs.sinks, saved.statistics) * saved.d_lse
        d_learnt = None
        if p.needs.learnt and inputs.learnt is not None:  # an element of it may be the sum of most of the scores'
            is_wide = inputs.learnt.device.type in ("cpu", "cuda")
            d_learnt = torch.zeros_like(inputs.learnt, dtype=torch.float64 if is_wide else torch.float32)
        totals = GradientTotals(d_query, d_key, d_value, d_bias, d_sinks, d_learnt)
        with in_own_precision(inputs.query.device, self.operand_dtype):
            for batch in self._head_batches(space, self.crowding):
                self._add_head_batch(space, saved, batch, totals)
        d_learnt = None if d_learnt is None or inputs.learnt is None else d_learnt.to(inputs.learnt.dtype)
        d_bias = None if d_bias is None or p.bias is None else d_bias.to(p.bias.dtype)
        d_sinks = None if d_sinks is None or inputs.sinks is None else sinks.summed(d_sinks, inputs.sinks)
        return Gradients(d_query, d_key, d_value, d_bias, d_sinks, d_learnt)

    def _add_head_batch(self, space: Workspace, saved: Saved, batch: HeadBatch, results: GradientTotals) -> None:
        key, value = self._keys_and_values(space.inputs, batch)
        d_k, d_v = (
            None if target is None else x.new_zeros(x.shape, dtype=self.score_dtype)
            for target, x in ((results.key, key), (results.value, value))
        )
        totals = results._replace(key=d_k, value=d_v)
        for block in batch.blocks:
            self._add_block(space, saved, block, batch.within(block), (key, value), totals)
        for target, total in ((results.key, d_k), (results.value, d_v)):
            if target is not None and total is not None:
                share = target[batch.place]
                share.copy_(total.view(share.shape))

    def _add_block(
        self,
        space: Workspace,
        saved: Saved,
        block: Block,
        keys: slice | Tensor,
        pair: tuple[Tensor, Tensor],
        totals: GradientTotals,
    ) -> None:
        scale, gain = self.problem.options.scale, dropout.gain(self.problem.options.dropout)
        count, k, v = len(pair[0]), pair[0][:, keys], pair[1][:, keys]
        q = self._per_key_head(space.inputs.query[block.rows], count)
        d_out = self._per_key_head(saved.d_output[block.rows], count)
        d_weights = self._products(space.scratches[1], d_out, v, gain).view(block.shape)
        dropped, foreign = space.scorer.dropped(block), space.scorer.foreign(block)
        clear(dropped, d_weights)
        clear(foreign, d_weights)
        scores, (slope, function) = self._scores(space, block, q, k, True)
        weights, d_scores, delta = self._softmax_gradient(saved, block, scores, d_weights)
        clear(foreign, weights, d_scores, slope)
        if totals.sinks is not None and space.inputs.sinks is not None:
            statistics = saved.statistics[(slice(None), *block.rows)]
            totals.sinks[block.rows] = -sinks.weights(block.of_sinks(space.inputs.sinks), statistics) * delta
        if totals.value is not None:
            clear(dropped, weights)
            self._add(space, totals.value, keys, weights, d_out, gain)
        if totals.bias is not None:
            self._add_to_bias(totals.bias, block, d_scores)
        if function is not None:
            if totals.learnt is not None:
                function.add_gradients(totals.learnt, [d_scores])
            (own,) = function.jet((0,))
            d_scores.zero_() if own is None else d_scores.mul_(own)
        if slope is not None:
            d_scores.mul_(slope)
        if totals.query is not None:
            totals.query[block.rows] = self._sum_over_keys(space.matmul, d_scores, k, scale)
        if totals.key is not None:
            self._add(space, totals.key, keys, d_scores, q, scale)

    def _add_to_bias(self, total: Tensor, block: Block, d_scores: Tensor) -> None:
        share = block.of(total)
        total[block.place_in(total)] = share.add_(d_scores.sum_to_size(share.shape))

    def _add(
        self, space: Workspace, total: Tensor, keys: slice | Tensor, weights: Tensor, rows: Tensor, factor: float
    ) -> None:
        share = total[:, keys]
        self._add_over_queries(space.matmul, share, weights, rows, factor)
        if isinstance(keys, Tensor):  # it was gathered into a copy
            total[:, keys] = share


def clear(where: Tensor | None, *blocks: Tensor | None) -> None:
    for block in blocks:
        if where is not None and block is not None:
            block.masked_fill_(where, 0.0)
