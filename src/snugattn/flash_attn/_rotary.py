"""Rotary position embedding (RoPE) in plain PyTorch, for the cache function and for flash-attn's rotary layers."""

from __future__ import annotations

import torch
from torch import Tensor

from .._core import validate
from .._core.problem import statistics_dtype


def check_tables(cos: Tensor, sin: Tensor, x: Tensor, positions: int) -> None:
    """Checks that cos and sin suit x's head size, and have a row for each of so many positions."""
    for name, table in (("cos", cos), ("sin", sin)):
        validate.same_device(name, validate.floats(name, table), x.device)
    if cos.ndim != 2 or cos.shape != sin.shape or cos.shape[0] < positions or 2 * cos.shape[1] > x.shape[-1]:
        raise ValueError(
            f"cos and sin must both be (at least {positions} positions, at most half of the head size "
            f"{x.shape[-1]}), got {tuple(cos.shape)} and {tuple(sin.shape)}"
        )


def positions_of(x: Tensor, firsts: Tensor | int, cu_seqlens: Tensor | None, step: int = 1) -> Tensor:
    """The position of each of x's tokens, where each sequence starts at its entry of `firsts` and goes on by `step`.

    x is (batch, length, heads, head size), or with `cu_seqlens` (tokens, heads, head size).
    """
    tokens = torch.arange(x.shape[-3], device=x.device)
    if cu_seqlens is None:
        return torch.add(firsts[:, None], tokens, alpha=step) if isinstance(firsts, Tensor) else tokens * step + firsts
    sequence = torch.searchsorted(cu_seqlens[1:-1].contiguous(), tokens, right=True)
    return (tokens - cu_seqlens[sequence]) * step + (firsts[sequence] if isinstance(firsts, Tensor) else firsts)


def rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Turns the first channels of (..., heads, head size) in pairs, in float32 or better. cos and sin are (..., pairs).

    A pair is two neighbours if `interleaved`, and otherwise a channel from each half.
    """
    pairs, wide = cos.shape[-1], statistics_dtype(x.dtype)
    cos, sin = cos.unsqueeze(-2).to(wide), sin.unsqueeze(-2).to(wide)
    axis = -1 if interleaved else -2
    first, second = x[..., : 2 * pairs].unflatten(-1, (pairs, 2) if interleaved else (2, pairs)).unbind(axis)
    turned = torch.stack([(first * cos).addcmul(second, sin, value=-1), (second * cos).addcmul(first, sin)], axis)
    turned = turned.flatten(-2).to(x.dtype)
    return turned if 2 * pairs == x.shape[-1] else torch.cat([turned, x[..., 2 * pairs :]], -1)
