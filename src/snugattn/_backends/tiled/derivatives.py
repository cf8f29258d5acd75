"""JVPs and derivatives of any order, over the same blocks: forward's and backward's formulas, taken on jets."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._core import memory_order
from ..._core.problem import Direction, Inputs
from .. import dropout, sinks
from ..base import Point, Saved
from . import jets
from .blocks import Block
from .jets import Jet
from .passes import GradientTotals, Tiled, Workspace, clear
from .products import dot_products, in_own_precision
from .score_function import ScoreDerivatives


class Derivatives(Tiled):
    def _operands(
        self, inputs: Inputs, directions: Sequence[Direction], block: Block, k: Tensor, v: Tensor
    ) -> tuple[Jet, Jet, Jet]:
        """The block's query, key and value."""
        group = self.problem.group
        key_heads = slice(block.heads.start // group, block.heads.stop // group)

        def queries(tensor: Tensor) -> Tensor:
            return self._per_key_head(tensor[block.rows], len(k))

        def keys(tensor: Tensor) -> Tensor:
            return tensor[block.batches, key_heads, block.keys].to(self.operand_dtype).flatten(0, 1)

        return (
            jets.each(queries, jets.straight(inputs.query, [direction.query for direction in directions])),
            jets.straight(k, jets.each(keys, [direction.key for direction in directions])),
            jets.straight(v, jets.each(keys, [direction.value for direction in directions])),
        )

    def _pair_products(self, space: Workspace, block: Block, left: Jet, right: Jet, factor: float) -> Jet:
        """factor * left @ right.mT, with zeros for the keys of other sequences."""
        found: Jet = []
        for index in range(len(left)):
            total = None
            for first, second in jets.pairs(left, right, index):
                beta = float(total is not None)
                total = first.new_empty((*first.shape[:2], second.shape[1])) if total is None else total
                dot_products(total, first, second, self.problem.group, factor, beta)
            found.append(None if total is None else total.view(block.shape))
        clear(space.scorer.foreign(block), *found)
        return found

    def _weight_jets(
        self, space: Workspace, block: Block, directions: Sequence[Direction], q: Jet, k: Jet
    ) -> tuple[Jet, Tensor | None, Jet | None, ScoreDerivatives | None]:
        """(the weights, the last term of the log-sum-exp, the cap's slope, the score function's derivatives).

        A sink is a last column of the weights.
        """
        options, inputs = self.problem.options, space.inputs
        scores = self._pair_products(space, block, q, k, options.scale)
        plain, slopes = scores[0], None
        assert plain is not None
        slope = space.scorer.cap_(plain, True)
        if slope is not None:
            slopes = jets.capped_(scores, slope, options.score_gain)
        function = space.scorer.function_(plain, block, True)
        space.scorer.add_(plain, block)
        space.scorer.hide_(plain, block)
        if function is not None:
            function.hide(plain)
            function.follow(scores, [direction.learnt for direction in directions])
            scores = [plain, *[x if x is None else x.to(plain.dtype) for x in function.jet(())[1:]]]
        for number, direction in enumerate(directions):
            if direction.bias is not None:
                tangent = torch.where(plain == -torch.inf, 0.0, block.of(direction.bias).to(plain.dtype))
                own = scores[1 << number]
                scores[1 << number] = tangent if own is None else own.add_(tangent)
        if inputs.sinks is not None:
            logits = jets.each(block.of_sinks, jets.straight(inputs.sinks, [each.sinks for each in directions]))
            scores = [_with_sink(own, logit, plain) for own, logit in zip(scores, logits, strict=True)]
        assert scores[0] is not None
        weights = self._softmax(scores[0], False)[0]
        return *jets.softmax_(scores, weights), slopes, function

    def _over_keys(self, space: Workspace, weights: Jet, rows: Jet, factor: float) -> Tensor | float:
        """The last term of factor * weights @ rows."""
        return sum(
            self._sum_over_keys(space.matmul, *pair, factor) for pair in jets.pairs(weights, rows, len(rows) - 1)
        )

    def tangent(self, point: Point) -> tuple[Tensor, Tensor]:
        p, (inputs, _, statistics, directions), space = self.problem, point, self._workspace(point.inputs)
        output, lse = memory_order.empty_like(inputs.query, p.output_shape).zero_(), torch.zeros_like(statistics[0])
        if inputs.sinks is not None and len(directions) == 1 and directions[0].sinks is not None:
            lse += sinks.weights(inputs.sinks, statistics) * directions[0].sinks[..., None]  # for rows in no block
        with in_own_precision(output.device, self.operand_dtype):
            for batch in self._head_batches(space, self.crowding):
                key, value = self._keys_and_values(inputs, batch)
                for block in batch.blocks:
                    keys = batch.within(block)
                    q, k, v = self._operands(inputs, directions, block, key[:, keys], value[:, keys])
                    weights, tangent, *_ = self._weight_jets(space, block, directions, q, k)
                    weights = jets.each(_without_sink(block), weights)
                    clear(space.scorer.dropped(block), *weights)
                    output[block.rows] = self._over_keys(space, weights, v, dropout.gain(p.options.dropout))
                    lse[block.rows] = 0.0 if tangent is None else tangent.squeeze(3)
        return output, lse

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
        q, k, v = self._operands(space.inputs, saved.directions, block, pair[0][:, keys], pair[1][:, keys])
        weights, _, slopes, function = self._weight_jets(space, block, saved.directions, q, k)
        d_out, dropped = self._per_key_head(saved.d_output[block.rows], len(pair[0])), space.scorer.dropped(block)
        d_weights = self._pair_products(space, block, jets.straight(d_out, [None] * len(saved.directions)), v, gain)
        clear(dropped, *d_weights)
        if space.inputs.sinks is not None:
            d_weights = jets.each(lambda term: pad(term, (0, 1)), d_weights)
        d_scores = _softmax_gradient(weights, d_weights, None if saved.d_lse is None else saved.d_lse[block.rows])
        if totals.sinks is not None and d_scores[-1] is not None:
            totals.sinks[block.rows] = d_scores[-1][..., -1]
        weights, d_scores = (jets.each(_without_sink(block), jet) for jet in (weights, d_scores))
        clear(space.scorer.foreign(block), weights[-1], *d_scores)
        if totals.value is not None and weights[-1] is not None:
            clear(dropped, weights[-1])
            self._add(space, totals.value, keys, weights[-1], d_out, gain)
        if totals.bias is not None and d_scores[-1] is not None:
            self._add_to_bias(totals.bias, block, d_scores[-1])
        if function is not None:
            if totals.learnt is not None:
                function.add_gradients(totals.learnt, d_scores)
            d_scores = jets.product(d_scores, function.jet((0,)))
        if slopes is not None:
            d_scores = jets.product(d_scores, slopes)
        if totals.query is not None:
            totals.query[block.rows] = self._over_keys(space, d_scores, k, scale)
        if totals.key is not None:
            for factors in jets.pairs(d_scores, q, len(q) - 1):
                self._add(space, totals.key, keys, *factors, scale)


def _with_sink(scores: Tensor | None, logits: Tensor | None, model: Tensor) -> Tensor | None:
    if scores is None and logits is None:
        return None
    joined = pad(torch.zeros_like(model) if scores is None else scores, (0, 1))
    if logits is not None:
        joined[..., -1] = logits[..., None]
    return joined


def _without_sink(block: Block) -> Callable[[Tensor], Tensor]:
    return lambda term: term[..., : block.shape[3]]


def _softmax_gradient(weights: Jet, d_weights: Jet, d_lse: Tensor | None) -> Jet:
    """dS = P * (dP - delta), where delta is rowsum(P * dP) - d_lse."""
    d_scores = jets.product(weights, d_weights)
    delta = jets.each(lambda term: term.sum(3, keepdim=True), d_scores)
    if d_lse is not None and delta[0] is not None:
        delta[0] -= d_lse.unsqueeze(3)
    for index, total in enumerate(d_scores):
        for factors in jets.pairs(weights, delta, index):
            assert total is not None  # where the weights or delta have a term, so has P * dP
            total.addcmul_(*factors, value=-1.0)
    return d_scores
