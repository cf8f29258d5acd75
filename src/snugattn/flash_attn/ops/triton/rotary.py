"""Rotary position embedding without autograd, on which clients build autograd functions of their own."""

from __future__ import annotations

import torch
from torch import Tensor

from ... import _rotary


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """`apply_rotary_emb`, which turns the other way if `conjugate`."""
    with torch.no_grad():
        sin = -sin if conjugate else sin
        turned = _rotary.at_positions(x, cos, sin, interleaved, seqlen_offsets, cu_seqlens, max_seqlen)
        return _rotary.written(x, turned) if inplace else turned
