"""Cross entropy in float32 over a few rows at a time, so that the logits never have a float32 copy."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, distributed

from ...._core import validate
from ...._core.problem import statistics_dtype

_ELEMENTS_AT_ONCE = 1 << 25


def _runs(logits: Tensor) -> list[slice]:
    """The runs of rows that are widened together. The compiler makes no copy, so it gets them all."""
    if torch.compiler.is_compiling():
        return [slice(None)]
    step = max(_ELEMENTS_AT_ONCE // logits.shape[1], 1)
    return [slice(first, first + step) for first in range(0, max(len(logits), 1), step)]


class _CrossEntropy(torch.autograd.Function):
    """A row's loss is its log-sum-exp less its mean logit under the target, which is the smoothed label."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, labels: Tensor, lse: Any, smoothing: float, scale: float, z_scale: float,
        ignore_index: int, in_place: bool, group: Any,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        wide, width = statistics_dtype(logits.dtype), logits.shape[1]
        rank, ranks = (0, 1) if group is None else (distributed.get_rank(group), distributed.get_world_size(group))
        if lse is None or scale != 1 or smoothing:
            lse = torch.cat([(logits[run].to(wide) * scale).logsumexp(1) for run in _runs(logits)])
        counted, column = labels != ignore_index, labels.long() - rank * width
        here, column = (column >= 0) & (column < width), column.clamp(0, width - 1)[:, None]
        mean = (logits.gather(1, column)[:, 0].to(wide) * (1 - smoothing)).where(here, 0.0)
        if smoothing:
            mean += torch.cat([logits[run].sum(1, dtype=wide) for run in _runs(logits)]) * (smoothing / (width * ranks))
        if ranks > 1:
            shards = [torch.empty((2, len(mean)), dtype=wide, device=mean.device) for _ in range(ranks)]
            distributed.all_gather(shards, torch.stack([lse, mean]), group)
            lses, means = torch.stack(shards, 1)
            lse, mean = lses.logsumexp(0), means.sum(0)
        # The target's total weight. A label that is no class adds none.
        mass = ((labels >= 0) & (labels < width * ranks)).to(wide) * (1 - smoothing) + smoothing
        z_losses = (lse.square() * z_scale).where(counted, 0.0)
        ctx.save_for_backward(logits, lse, mass, counted, here, column)
        ctx.settings = smoothing, scale, z_scale, in_place, width * ranks
        ctx.mark_non_differentiable(z_losses)
        return (lse * mass - mean * scale + z_losses).where(counted, 0.0), z_losses

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_losses: Tensor, _d_z_losses: Tensor) -> tuple[Tensor | None, ...]:
        logits, lse, mass, counted, here, column = ctx.saved_tensors
        smoothing, scale, z_scale, in_place, classes = ctx.settings
        d_logits = logits.data if in_place and not torch.compiler.is_compiling() else torch.empty_like(logits)
        factor = (d_losses * scale).where(counted, 0.0)
        of_softmax, of_label = factor * (mass + 2 * z_scale * lse), factor * here * (smoothing - 1)
        for run in _runs(logits):
            rows = torch.add(-lse[run, None], logits[run], alpha=scale).exp_().mul_(of_softmax[run, None])
            rows = rows.sub_(factor[run, None], alpha=smoothing / classes) if smoothing else rows
            d_logits[run] = rows.scatter_add_(1, column[run], of_label[run, None])
        return d_logits, *[None] * 8


def cross_entropy_loss(
    logits: Tensor,
    labels: Tensor,
    precomputed_lse: Tensor | None = None,
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    lse_square_scale: float = 0.0,
    ignore_index: int = -100,
    inplace_backward: bool = False,
    process_group: Any = None,
) -> tuple[Tensor, Tensor]:
    """Each row's loss, and the z-loss that it includes, which has no gradient of its own. Both are float32 or better.

    Args:
        logits: (rows, classes). With `process_group` they are this rank's equal share of the classes.
        precomputed_lse: their log-sum-exp, which is used unless there is smoothing or a scale.
        lse_square_scale: the z-loss is this times the square of the log-sum-exp.
        inplace_backward: backward writes the gradient over the logits.
    """
    if validate.floats("logits", logits).ndim != 2 or logits.shape[1] == 0:
        raise ValueError(f"logits must be (rows, classes), got {tuple(logits.shape)}")
    if validate.tensor("labels", labels).is_floating_point():
        raise TypeError(f"labels must hold integers, got {labels.dtype}")
    for name, given in (("labels", labels), ("precomputed_lse", precomputed_lse)):
        if given is not None and given.shape != logits.shape[:1]:
            raise ValueError(f"{name} must have one entry for each of {len(logits)} rows, got {tuple(given.shape)}")
    numbers = validate.probability("label_smoothing", label_smoothing), logit_scale, lse_square_scale, ignore_index
    return _CrossEntropy.apply(logits, labels, precomputed_lse, *numbers, inplace_backward, process_group)  # type: ignore[no-any-return, no-untyped-call]
