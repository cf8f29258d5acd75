"""From a block's scaled products to its scores: the cap, the score function, ALiBi and the bias, then the masks."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._core import features, mask_cache
from ..._core.functions import recording
from ..._core.problem import Inputs, Problem
from ..._core.visibility import Reach, Visibility, reach
from .. import dropout
from .blocks import Block, bounds_are_on_gpu, cells_under
from .rule_cells import cells_of
from .score_function import ScoreDerivatives

# The options that `Scorer` applies.
FEATURES = features.MASKS | features.FUNCTIONS | {"bias", "dropout", "softcap", "alibi"}


class Scorer:
    def __init__(self, problem: Problem, inputs: Inputs) -> None:
        self.problem, self.inputs = problem, inputs
        self.device = device = inputs.query.device
        self.masks = [mask_cache.placed(mask, device) for mask in inputs.masks]
        self.reach: Reach | None = None
        if bounds_are_on_gpu(inputs):
            visibility = Visibility(problem.options.band, inputs.lengths, inputs.packing)
            self.reach = reach(visibility, torch.arange(problem.queries, device=device), problem.queries, problem.keys)
        options = problem.options
        self.captured = recording.Captured(inputs.captured, options.integers, options.floats)
        self.rule = recording.of_rule(options.rule, self.captured) if options.rule else None
        self.rule_cells = self.rule and cells_of(self.rule, problem, device)

    def cap_(self, scores: Tensor, keep_slope: bool) -> Tensor | None:
        """Returns the cap's derivative, if there is a cap and it is wanted."""
        cap = self.problem.options.softcap
        if cap is None:
            return None
        scores.div_(cap).tanh_()
        slope = scores.square().neg_().add_(1.0) if keep_slope else None
        scores.mul_(cap)
        return slope

    def function_(self, scores: Tensor, block: Block, keep_derivatives: bool) -> ScoreDerivatives | None:
        """Applies the score function, if there is one. Returns its derivatives if they are wanted."""
        if not (text := self.problem.options.score):
            return None
        if keep_derivatives:
            return ScoreDerivatives(text, self.captured, scores, block.indices(self.device))
        scores[...] = recording.replay(text, (scores, *block.indices(self.device)), self.captured)
        return None

    def add_(self, scores: Tensor, block: Block) -> None:
        if self.inputs.alibi is not None:
            queries, keys = block.positions(self.device)
            shift = block.sequence.keys.stop - block.sequence.queries.stop
            opposite = queries + shift if self.reach is None else block.of(self.reach.opposite)
            slopes = block.of(self.inputs.alibi[:, :, None, None]).to(scores.dtype)
            scores.addcmul_(slopes, (opposite - keys).abs_().to(scores.dtype), value=-1.0)
        if self.inputs.bias is not None:
            scores += block.of(self.inputs.bias)

    def hide_(self, scores: Tensor, block: Block) -> None:
        for mask, size in zip(self.masks, self.problem.options.blocks, strict=True):
            if size == 1:
                visible = block.of_mask(mask)
            else:
                queries, keys = block.positions(self.device)
                rows = cells_under(block.queries, size)
                visible = block._replace(queries=rows, keys=keys // size).of(mask)
                visible = visible if visible.shape[2] == 1 else visible[:, :, queries[:, 0] // size - rows.start]
            scores.masked_fill_(visible.logical_not(), -torch.inf)
        if self.rule is not None and not self._is_full(block):
            scores.masked_fill_(recording.visible_by(self.rule, block.indices(self.device)).logical_not(), -torch.inf)
        foreign = self.foreign(block)
        if foreign is None:
            self._hide_outside_band_(scores, block)
        else:
            scores.masked_fill_(foreign, -torch.inf)

    def _is_full(self, block: Block) -> bool:
        """Whether the mask function is known to show the whole block."""
        if self.rule_cells is None or not isinstance(block.keys, slice):
            return False
        rows, columns = (cells_under(axis, self.rule_cells.side) for axis in (block.queries, block.keys))
        return bool(block._replace(queries=rows, keys=columns).of(self.rule_cells.full).all())

    def foreign(self, block: Block) -> Tensor | None:
        """True outside each row's sequence and band, or None unless the sequences' bounds are on a GPU."""
        if self.reach is None:
            return None
        keys = block.positions(self.device)[1]
        return (keys < block.of(self.reach.first)) | (keys >= block.of(self.reach.stop))

    def _hide_outside_band_(self, scores: Tensor, block: Block) -> None:
        band, rows, columns = self.problem.options.band, block.queries, block.keys
        if not band.has_left and not band.has_right:
            return
        low, high = band.limits(block.sequence.queries, block.sequence.keys)
        if isinstance(columns, Tensor):
            distance = columns - block.positions(self.device)[0]
            scores.masked_fill_((distance < low) | (distance > high), -torch.inf)
            return
        # Only two corners hold hidden keys. On these diagonals of the block, the band starts and stops.
        first, stop = rows.start + low - columns.start, rows.start + high + 1 - columns.start
        left, right = scores[..., : max(first + scores.shape[2] - 1, 0)], scores[..., max(stop, 0) :]
        if left.shape[3]:
            left.masked_fill_(self._ones(left).tril_(first - 1), -torch.inf)
        if right.shape[3]:
            right.masked_fill_(self._ones(right).triu_(min(stop, 0)), -torch.inf)

    def _ones(self, like: Tensor) -> Tensor:
        return torch.ones(like.shape[2:], dtype=torch.bool, device=self.device)

    def dropped(self, block: Block) -> Tensor | None:
        if self.inputs.seed is None:
            return None
        batches, heads = (torch.arange(x.start, x.stop, dtype=torch.int32, device=self.device) for x in block.rows[:2])
        numbers = (batches[:, None] * self.problem.heads + heads)[:, :, None, None]
        queries, keys = (positions.int() for positions in block.positions(self.device))
        seed = (
            self.inputs.seed[block.batches, block.heads, None, None] if self.problem.seed_per_head else self.inputs.seed
        )
        return dropout.dropped(seed, numbers, queries, keys, self.problem.options.dropout)
