"""Validates the arguments of `attention`, and brings them to `Inputs` and `Options`."""

from __future__ import annotations

import torch
from torch.nn.functional import pad

from .._core import precisions, validate
from .._core.problem import Inputs, Options
from .._core.visibility import EVERYTHING
from .._masks.base import Mask, for_call
from .functions import NO_FUNCTIONS, ScoreFunction, functions_of


def autocast_dtype(tensor: torch.Tensor) -> torch.dtype | None:
    """The dtype to which autocast casts on the tensor's device, or None if it is off."""
    kind = "cuda" if tensor.is_cuda else tensor.device.type
    return torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else None


def autocast(tensor: torch.Tensor) -> torch.Tensor:
    """Casts as PyTorch's own attention does under autocast: every float but float64."""
    dtype = autocast_dtype(tensor)
    if dtype is None or tensor.dtype == dtype or not tensor.is_floating_point() or tensor.dtype == torch.float64:
        return tensor
    return tensor.to(dtype)


def normalise(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *,
    mask: Mask | torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    scale: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    alibi: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    return_lse: bool = False,
    score: ScoreFunction | None = None,
    precision: str = precisions.EXACT,
) -> tuple[Inputs, Options]:
    query = autocast(validate.tensor("query", query))
    key = autocast(validate.tensor("key", key))
    value = autocast(validate.tensor("value", value))
    validate.operands(query, key, value)
    batches, heads, queries, head_size = query.shape
    scores = (batches, heads, queries, key.shape[2])
    visible = EVERYTHING if mask is None else for_call(mask, scores, query.device)
    if bias is not None:
        validate.same_device("bias", validate.floats("bias", bias, "; pass a bool tensor as mask="), query.device)
        bias = validate.broadcast("bias", bias, scores)
    sinks = None if sinks is None else validate.head_logits("sinks", sinks, query)
    alibi = None if alibi is None else validate.alibi(alibi, query)
    functions = (
        NO_FUNCTIONS if score is None and visible.rule is None else functions_of(visible.rule, score, query, key)
    )
    options = Options(
        scale=validate.scale(scale, head_size),
        dropout=validate.probability("dropout", dropout),
        softcap=None if softcap is None else validate.cap("softcap", softcap),
        return_lse=bool(return_lse),
        band=visible.band,
        blocks=visible.blocks,
        precision=precisions.checked(precision),
        rule=functions.rule,
        score=functions.score,
        integers=functions.captured.integers,
        floats=functions.captured.floats,
    )
    # A feature of zeros changes no result, and spares every back end the heads of size 0.
    if head_size == 0:
        query, key = pad(query, (0, 1)), pad(key, (0, 1))
    if value.shape[3] == 0:
        value = pad(value, (0, 1))
    inputs = Inputs(
        query,
        key,
        value,
        bias=bias,
        sinks=sinks,
        learnt=functions.learnt,
        alibi=alibi,
        lengths=visible.lengths,
        packing=visible.packing,
        masks=visible.masks,
        captured=functions.captured.tensors,
    )
    return inputs, options
