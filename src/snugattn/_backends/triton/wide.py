"""Heads too wide for a fused tile: `tiled`'s blocks and matrix products, with our kernels for the softmax between."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..._devices import Device
from ..._problem import Problem
from ..base import Gradients, Saved
from ..tiled.blocks import Block
from ..tiled.passes import Tiled
from .arguments import Launch, Slot
from .kernels.rows import Rows
from .program import Program
from .variant import ROW_ALIGNMENT, Role

_MOST_LAUNCHES = 256  # lengths on the host may give each call blocks of new shapes


def _padded(keys: int) -> int:
    return -(-keys // ROW_ALIGNMENT) * ROW_ALIGNMENT


class Wide(Tiled):
    def __init__(self, problem: Problem, device: Device, programs: Mapping[Role, Program]) -> None:
        super().__init__(problem, device)
        self.programs = programs
        self.launches: dict[tuple[Role, int, int], Launch] = {}
        self.method += ", and our Triton softmax"

    def _new_block(self, like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return like.new_empty((*shape[:-1], _padded(shape[-1])), dtype=dtype)[..., : shape[-1]]

    def _launch(self, role: Role, scores: Tensor, *others: Tensor) -> None:
        rows, keys = scores.shape[:3].numel(), scores.shape[3]
        tensors = {str(index): tensor for index, tensor in enumerate((scores, *others))}
        launch = self.launches.get((role, rows, keys))
        if launch is None:
            launch = self.programs[role].bind(rows, *map(Slot, tensors), Rows(keys, _padded(keys)))
            if len(self.launches) < _MOST_LAUNCHES:
                self.launches[role, rows, keys] = launch
        launch(tensors)

    def _softmax(self, scores: Tensor, keep_statistics: bool) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        weights = self._new_block(scores, scores.shape, self.operand_dtype)
        found = scores.new_empty((2, *scores.shape[:3]))
        self._launch(Role.SOFTMAX, scores, weights, found)
        return weights, (found[0], found[1])

    def _softmax_gradient(
        self, saved: Saved, block: Block, scores: Tensor, d_weights: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        terms = saved.statistics[(slice(None), *block.rows)].contiguous()
        weights, d_scores = (self._new_block(scores, scores.shape, self.operand_dtype) for _ in range(2))
        self._launch(Role.D_SOFTMAX, scores, d_weights, weights, d_scores, terms)
        return weights, d_scores, terms[2]

    def backward(self, saved: Saved) -> Gradients:
        """With each row's offset as a third statistic, which saves every block five launches."""
        offsets = (saved.output.float() * saved.d_output).sum(3)
        if saved.d_lse is not None:
            offsets -= saved.d_lse
        return super().backward(saved._replace(statistics=torch.cat([saved.statistics, offsets[None]])))
