"""Each query's largest score, from a second call. The row max that a back end saves may be only near it.

The log-sum-exp of n scores exceeds the largest by log(n) at most. Multiplying the scores by a power of two is exact,
and makes that excess vanish beside them.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..functions import ScoreFunction

_GAIN = 2.0**64
_HUGE = 2.0**60  # times the gain it still fits in float32, and even in float64 it absorbs any log(n)


def magnified(score_mod: ScoreFunction | None) -> ScoreFunction:
    """The score function of the second call."""

    def score_function(score: Tensor, *indices: Tensor) -> Any:
        if score_mod is None:
            return score * _GAIN
        return (torch.zeros_like(score) + score_mod(score, *indices)) * _GAIN  # its result may have a narrower dtype

    return score_function


def of_lses(lse: Tensor, magnified_lse: Tensor) -> Tensor:
    """The largest scores, given both calls' log-sum-exps. Where the second may have overflowed, the first is exact."""
    lse = lse.detach()
    return torch.where(lse.abs() < _HUGE, magnified_lse.detach() / _GAIN, lse)
