"""Batched matrix products, added to a total."""

import torch
from torch import Tensor


def multiply(total: Tensor, left: Tensor, right: Tensor, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    """total = beta * total + alpha * left @ right, where the operands may be narrower than the total."""
    if left.dtype == total.dtype:
        return total.baddbmm_(left, right, beta=beta, alpha=alpha)
    return torch.baddbmm(total, left, right, total.dtype, beta=beta, alpha=alpha, out=total)


def multiply_apart(total: Tensor, weights: Tensor, rows: Tensor, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    """The same, but a row that is not finite spoils only the results that give it some weight.

    This is for a block that spans several sequences, where 0 * NaN would carry one's NaN into the others.
    """
    spoilt = rows.isfinite().all(2, keepdim=True).logical_not_()
    multiply(total, weights, rows.masked_fill(spoilt, 0.0), alpha, beta)
    return total.masked_fill_(torch.bmm(weights, spoilt.to(weights.dtype)) != 0, torch.nan)
