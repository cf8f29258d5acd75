"""Attention decomposed into standard operators, for ONNX and `torch.func.functionalize`.

It holds all the scores at once, and is exact whatever precision is permitted.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from .._compat import onnx, torch_internals
from .._core import features, mask_cache
from .._core.functions import recording
from .._core.problem import Inputs, Options, statistics_dtype
from .._core.visibility import OPEN, Visibility, dense_rows, reach

_SERVED = features.MASKS | {"bias", "sinks", "alibi", "dropout", "softcap", "return_lse", features.PRECISION}
_SERVED |= features.FUNCTIONS


def is_wanted() -> bool:
    return onnx.exporting() or (not torch.compiler.is_dynamo_compiling() and torch_internals.is_functionalized())


def _scores(inputs: Inputs, options: Options, key: Tensor) -> Tensor:
    query, dtype = inputs.query, key.dtype
    scores = (query.to(dtype) * options.scale) @ key.transpose(2, 3)
    if options.softcap is not None:
        scores = torch.tanh(scores / options.softcap) * options.softcap
    _, lengths, packing, *masks = mask_cache.together(query, inputs.lengths, inputs.packing, *inputs.masks)
    captured = recording.Captured(inputs.captured, options.integers, options.floats)
    rule = recording.Recording(options.rule, captured) if options.rule else None
    visibility = Visibility(options.band, lengths, packing, tuple(masks), options.blocks, rule)  # type: ignore[arg-type]
    place = (torch.arange(query.shape[2], device=query.device), query.shape[2], key.shape[2])
    if options.score:
        indices = recording.index_grid(*[torch.arange(size, device=query.device) for size in scores.shape])
        captured = recording.with_learnt(options.score, captured, inputs.learnt)
        scores = recording.replay(options.score, (scores, *indices), captured) + torch.zeros_like(scores)
    if inputs.alibi is not None:
        distances = reach(visibility, *place).opposite - torch.arange(key.shape[2], device=query.device)
        scores = scores - inputs.alibi[:, :, None, None].to(dtype) * distances.abs().to(dtype)
    if inputs.bias is not None:
        scores = scores + inputs.bias.to(dtype)
    if options.band != OPEN or lengths is not None or packing is not None or masks or rule:
        scores = torch.where(dense_rows(visibility, *place, query.shape[:2]), scores, -torch.inf)
    return scores


def attend(inputs: Inputs, options: Options) -> tuple[Tensor, Tensor | None]:
    """Returns (output, log-sum-exp or None)."""
    if unknown := features.of_call(inputs, options) - _SERVED:
        raise ValueError(f"{', '.join(sorted(unknown))} is not supported under ONNX export or torch.func.functionalize")
    query, dtype = inputs.query, statistics_dtype(inputs.query.dtype)
    key, value = inputs.key.to(dtype), inputs.value.to(dtype)
    if key.shape[1] != query.shape[1]:
        owners = torch.arange(query.shape[1], device=query.device) // (query.shape[1] // key.shape[1])
        key, value = key.index_select(1, owners), value.index_select(1, owners)
    scores = _scores(inputs, options, key)
    if inputs.sinks is not None:
        scores = torch.cat([scores, inputs.sinks.to(dtype).view(-1, 1, 1).expand(*scores.shape[:3], 1)], 3)
    row_max = scores.amax(3, keepdim=True)
    empty = row_max == -torch.inf
    weights = torch.where(empty, 0.0, scores.softmax(3))
    lse = None
    if options.return_lse:  # the largest weight is 1 / row sum
        lse = torch.where(empty, row_max, row_max - weights.amax(3, keepdim=True).log()).squeeze(3)
    if inputs.sinks is not None:
        weights = weights[..., :-1]
    if options.dropout:
        weights = functional.dropout(weights, options.dropout)
    return (weights @ value).to(query.dtype), lse
