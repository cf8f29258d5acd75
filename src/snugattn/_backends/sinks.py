"""A sink is one more score in every row of its head, with no value. These serve every back end that has sinks."""

import torch
from torch import Tensor


def join(sinks: Tensor, peak: Tensor, total: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """(the peak with the sink, the sum with the sink, the keys' share of that sum), for (batch, head, query) rows."""
    sinks = sinks.to(peak.dtype)[..., None]
    top = peak.maximum(sinks)
    base = top.masked_fill(top == -torch.inf, 0.0)
    of_keys = total * (peak - base).exp()
    total = of_keys + (sinks - base).exp()
    return top, total, of_keys / total.masked_fill(total == 0, 1.0)


def weights(sinks: Tensor, statistics: Tensor) -> Tensor:
    """The sink's in each row."""
    peak, total = statistics[0], statistics[1]
    return (sinks.to(peak.dtype)[..., None] - peak).exp_().div_(total).masked_fill_(peak == -torch.inf, 0.0)


def summed(of_rows: Tensor, sinks: Tensor) -> Tensor:
    """The gradient, from each row's share of it."""
    return of_rows.sum((0, 2) if sinks.ndim == 1 else 2).to(sinks.dtype)


def gradient(sinks: Tensor, statistics: Tensor, offsets: Tensor) -> Tensor:
    """The sum of dS = P * (0 - offset) over a head's rows, where an offset is rowsum(P * dP) - d_lse."""
    return summed(weights(sinks, statistics) * offsets, sinks).neg_()
