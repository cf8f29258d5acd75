"""The score and mask functions of the benchmark's rows, which we and FlexAttention are both given as they are."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .workloads import Workload

_SINK_TOKENS, _WINDOW = 4, 1024
_REACH = 6  # of a neighbourhood, in each direction
_CAP = 50.0


class Functions(NamedTuple):
    rule: Callable[..., Tensor] | None = None
    score: Callable[..., Tensor] | None = None
    table: Tensor | None = None  # that the score function learns
    by_batch: bool = False  # the rule differs between batches


def _prefix(w: Workload, device: torch.device) -> Functions:
    """A causal mask, after a prefix that every token sees. Its length is from an eighth to a half of the keys."""
    lengths = torch.linspace(w.keys // 8, w.keys // 2, w.batches, device=device).int()
    return Functions(lambda batch, head, i, j: (j <= i) | (j < lengths[batch]), by_batch=True)


def _sinks(w: Workload, device: torch.device) -> Functions:
    return Functions(lambda batch, head, i, j: (j <= i) & ((i - j < _WINDOW) | (j < _SINK_TOKENS)))


def _neighbourhood(w: Workload, device: torch.device) -> Functions:
    """A square of pixels, which is moved inwards at the edges of a square image."""
    side = math.isqrt(w.queries)

    def is_near(own: Tensor, other: Tensor) -> Tensor:
        return (own.clamp(_REACH, side - 1 - _REACH) - other).abs() <= _REACH

    return Functions(lambda batch, head, i, j: is_near(i // side, j // side) & is_near(i % side, j % side))


def _relative(w: Workload, device: torch.device) -> Functions:
    """A learnt bias for each head and each distance."""
    values = torch.randn(w.heads, w.queries + w.keys - 1, generator=torch.Generator().manual_seed(0), device="cpu")
    table, offset = values.to(device).requires_grad_(), w.keys - 1
    return Functions(None, lambda score, batch, head, i, j: score + table[head, i - j + offset], table)


def _cap(w: Workload, device: torch.device) -> Functions:
    return Functions(None, lambda score, batch, head, i, j: _CAP * torch.tanh(score / _CAP))


_MAKERS = {"prefix": _prefix, "sinks": _sinks, "neighbourhood": _neighbourhood, "relative": _relative, "cap": _cap}


def functions_of(w: Workload, device: torch.device) -> Functions:
    return _MAKERS[w.function](w, device) if w.function else Functions()
