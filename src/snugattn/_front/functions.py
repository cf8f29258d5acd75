"""Brings a call's score and mask functions, and the tensors that they capture, to fields of `Inputs` and `Options`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat import torch_internals, tracing
from .._core import mask_cache, validate
from .._core.functions import recorder, recording
from .._core.functions.recording import Captured, Recording
from .._core.problem import statistics_dtype

ScoreFunction = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Any]  # (score, batch, head, query, key) -> score


class Functions(NamedTuple):
    rule: str = ""
    score: str = ""
    captured: Captured = Captured()
    learnt: Tensor | None = None


NO_FUNCTIONS = Functions()
_RETURNS_SCORE = f"return {recording.SCORE}"  # such a function is dropped. transformers gives one to most models


@torch_internals.constant_when_compiled
def _learnt_places(text: str) -> tuple[int, ...]:
    return tuple(kind.place for kind in recording.tensor_kinds(text) if kind.learnt)


def _beside(tensor: Tensor, query: Tensor, is_needed: bool) -> Tensor:
    """A captured tensor's values, on the query's device."""
    validate.tensor("a tensor that a function captures", tensor)
    if is_needed and tracing.is_certain(tensor.numel() == 0):
        raise ValueError(f"a function must not index an empty tensor, got one of shape {tuple(tensor.shape)}")
    tensor = tensor.detach() if tensor.is_floating_point() else tensor
    if tensor.device == query.device:
        return tensor
    if tensor.device.type != "cpu":
        raise ValueError(
            f"a tensor that a function captures must be on the host or on the query's device, {query.device}, "
            f"got {tensor.device}"
        )
    if tracing.is_traced(query) or mask_cache.is_constant(tensor) or not mask_cache.capturing(query.device):
        return mask_cache.placed(tensor, query.device)
    raise ValueError(
        "a function that captures a tensor on the host cannot be captured in a CUDA graph, whose replays would not see "
        "the tensor change; move it to the GPU"
    )


def functions_of(rule: Recording | None, score: ScoreFunction | None, query: Tensor, key: Tensor) -> Functions:
    rule_text, captured = ("", NO_FUNCTIONS.captured) if rule is None else rule
    score_text, learnt = "", None
    if score is not None:
        if not callable(score):
            raise TypeError(f"score must be a function of (score, batch, head, query, key), got {type(score).__name__}")
        found = recorder.record_score(score, captured, statistics_dtype(query.dtype), query.device)
        if not found.text.endswith(_RETURNS_SCORE):
            score_text, captured = found
    is_needed = query.numel() != 0 and key.numel() != 0
    tensors = tuple([_beside(tensor, query, is_needed) for tensor in captured.tensors])
    if parts := [captured.tensors[place].reshape(-1).to(query.device) for place in _learnt_places(score_text)]:
        learnt = parts[0] if len(parts) == 1 else torch.cat(parts)
    return Functions(rule_text, score_text, Captured(tensors, captured.integers, captured.floats), learnt)
