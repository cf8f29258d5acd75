"""Rotary position embedding (RoPE) in plain PyTorch, for the cache function and for flash-attn's rotary layers."""

from __future__ import annotations

import torch
from torch import Tensor

from .._core import validate
from .._core.problem import statistics_dtype
from .._dropin.operands import check_axes, integers
from ._layouts import Dense, Varlen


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


def in_pairs(x: Tensor, interleaved: bool) -> tuple[Tensor, Tensor, int]:
    """The first and the second channel of each pair, and the axis on which to stack them again.

    A pair is two neighbours if `interleaved`, and otherwise a channel from each half.
    """
    pairs, axis = x.shape[-1] // 2, -1 if interleaved else -2
    first, second = torch.unflatten(x, -1, (pairs, 2) if interleaved else (2, pairs)).unbind(axis)
    return first, second, axis


def rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Turns the first channels of (..., heads, head size), in float32 or better. cos and sin are (..., pairs)."""
    pairs, wide = cos.shape[-1], statistics_dtype(x.dtype)
    cos, sin = cos.unsqueeze(-2).to(wide), sin.unsqueeze(-2).to(wide)
    first, second, axis = in_pairs(x[..., : 2 * pairs], interleaved)
    turned = torch.stack([(first * cos).addcmul(second, sin, value=-1), (second * cos).addcmul(first, sin)], axis)
    turned = turned.flatten(-2).to(x.dtype)
    return turned if 2 * pairs == x.shape[-1] else torch.cat([turned, x[..., 2 * pairs :]], -1)


def at_positions(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
    firsts: Tensor | int,
    cu_seqlens: Tensor | None = None,
    longest: int | None = None,
) -> Tensor:
    """Rotates sequences whose positions start at `firsts`. A token beyond the tables stays as it is."""
    check_axes("x", x, Dense.AXES if cu_seqlens is None else Varlen.AXES)
    sequences = x.shape[0] if cu_seqlens is None else integers("cu_seqlens", cu_seqlens).shape[0] - 1
    longest = x.shape[1] if cu_seqlens is None else longest if isinstance(longest, int) else 0
    if isinstance(firsts, Tensor):
        check_tables(cos, sin, x, longest)
        integers("seqlen_offsets", firsts, sequences)
    else:
        check_tables(cos, sin, x, validate.count("seqlen_offsets", firsts) + longest)
    cos, sin = cos.detach(), sin.detach()
    if cu_seqlens is None and not isinstance(firsts, Tensor):
        return rotated(x, cos[firsts : firsts + longest], sin[firsts : firsts + longest], interleaved)
    positions = positions_of(x, firsts, cu_seqlens)
    rows = positions.clamp(0, cos.shape[0] - 1)
    listed = (rows == positions).unsqueeze(-1)
    return rotated(x, cos[rows].where(listed, 1.0), sin[rows].where(listed, 0.0), interleaved)


def written(x: Tensor, result: Tensor) -> Tensor:
    """Overwrites x with a function of it, and returns x, or the result itself if that carries a gradient.

    flash-attn's kernels write behind autograd's back, so its callers pass tensors that autograd would refuse to change.
    """
    (x.data if x.requires_grad else x).copy_(result.detach())
    return result if result.requires_grad else x
