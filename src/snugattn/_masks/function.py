"""The mask that is given by a function of the four indices."""

from __future__ import annotations

import torch

from .._core.functions import recorder, recording
from .._core.visibility import Visibility
from .base import Extent, Mask
from .rules import Rule


class Function(Mask):
    """A query sees a key when `rule(batch, head, query, key)` is True, as for FlexAttention's `mask_mod`.

    The four are integer tensors, and are the tensors' own indices even under `Packed`. The rule must be made of
    elementwise torch operations, and may index tensors that it captures. It is called in every call of `attention`,
    which so sees the present values of all that it uses.
    """

    _is_rule = True

    def __init__(self, rule: Rule) -> None:
        if not callable(rule):
            raise TypeError(f"rule must be a function of (batch, head, query, key), got {type(rule).__name__}")
        self.rule = rule

    def _rule(self, around: Visibility, scores: tuple[int, ...], device: torch.device | None) -> Rule:
        return self.rule

    def _extent(self) -> Extent:
        found = recorder.record_rule(self.rule, None)
        queries, keys = (min(recording.indexed_sizes(found, x), default=None) for x in (recording.QUERY, recording.KEY))
        return queries, keys

    def __reduce__(self) -> tuple[object, ...]:
        return Function, (self.rule,)

    def __repr__(self) -> str:
        return f"Function({getattr(self.rule, '__name__', None) or repr(self.rule)})"
