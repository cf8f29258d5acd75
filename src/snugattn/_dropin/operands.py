"""Checks and casts q, k, v and cu_seqlens as flash-attn and SageAttention take them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._core import validate
from .._front.arguments import autocast_dtype

BAD_INPUT = (AttributeError, IndexError, RuntimeError, TypeError, ValueError)  # what unchecked operands may raise
_HALVES = (torch.float16, torch.bfloat16)


def check_axes(name: str, x: Tensor, axes: tuple[str, ...]) -> None:
    if validate.floats(name, x).ndim != len(axes):
        raise ValueError(f"{name} must have {len(axes)} axes ({', '.join(axes)}), got {tuple(x.shape)}") from None


def check_operands(axes: tuple[str, ...], q: Tensor, k: Tensor, v: Tensor) -> None:
    """Raises for what is wrong with the operands, in the terms of a layout with these axes."""
    for name, x in (("q", q), ("k", k), ("v", v)):
        check_axes(name, x, axes)
    heads = axes.index("heads")
    if q.shape[:-3] != k.shape[:-3] or q.shape[-1] != k.shape[-1]:
        wanted = f"q and k must have one {'batch size and one ' * (q.ndim == 4)}head size"
    elif k.shape[:-1] != v.shape[:-1]:
        wanted = "k and v must agree on all but the head size"
    elif q.shape[heads] != k.shape[heads] and (k.shape[heads] == 0 or q.shape[heads] % k.shape[heads]):
        wanted = "k must have a number of heads that divides q's"
    else:
        return
    shapes = f"{tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}"
    raise ValueError(f"{wanted}, got q, k and v of {shapes}, which are ({', '.join(axes)})") from None


def integers(name: str, given: Any, count: int | None = None) -> Tensor:
    """Checks a vector of offsets or lengths. Without a `count`, it must only not be empty."""
    if validate.tensor(name, given).dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must be int32 or int64, got {given.dtype}")
    if given.ndim != 1 or (given.shape[0] == 0 if count is None else given.shape[0] != count):
        raise ValueError(f"{name} must have the shape ({count or 'sequences + 1'},), got {tuple(given.shape)}")
    return given  # type: ignore[no-any-return]


def keeping_halves(
    function: Callable[..., Any], q: Tensor, k: Tensor, v: Tensor, /, *more: Any, **keywords: Any
) -> Any:
    """Calls one of snugattn's functions. As in those libraries, autocast leaves operands of one 16-bit dtype alone."""
    cast = autocast_dtype(q)
    if cast is None or cast == q.dtype or not (q.dtype in _HALVES and q.dtype == k.dtype == v.dtype):
        return function(q, k, v, *more, **keywords)
    with torch.autocast(q.device.type, enabled=False):
        return function(q, k, v, *more, **keywords)
