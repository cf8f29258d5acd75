"""The cross-entropy module."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..ops.triton.cross_entropy import cross_entropy_loss


class CrossEntropyLoss(torch.nn.Module):
    """`cross_entropy_loss` with a reduction. The mean is over the rows that are not ignored."""

    def __init__(
        self,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        logit_scale: float = 1.0,
        lse_square_scale: float = 0.0,
        inplace_backward: bool = False,
        process_group: Any = None,
        return_z_loss: bool = False,
    ) -> None:
        super().__init__()
        if reduction not in ("mean", "sum", "none"):
            raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")
        self.ignore_index, self.reduction, self.return_z_loss = ignore_index, reduction, return_z_loss
        self.label_smoothing, self.logit_scale, self.lse_square_scale = label_smoothing, logit_scale, lse_square_scale
        self.inplace_backward, self.process_group = inplace_backward, process_group

    def _reduced(self, losses: Tensor, target: Tensor) -> Tensor:
        if self.reduction == "none":
            return losses
        return losses.sum() if self.reduction == "sum" else losses.sum() / target.ne(self.ignore_index).sum()

    def forward(self, input: Tensor, target: Tensor, precomputed_lse: Tensor | None = None) -> Any:
        numbers = self.label_smoothing, self.logit_scale, self.lse_square_scale, self.ignore_index
        found = cross_entropy_loss(input, target, precomputed_lse, *numbers, self.inplace_backward, self.process_group)
        loss = self._reduced(found[0], target)
        return (loss, self._reduced(found[1], target)) if self.return_z_loss else loss
