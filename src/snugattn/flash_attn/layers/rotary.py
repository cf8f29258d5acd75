"""Rotary position embedding (RoPE). Tensors are (batch, length, heads, head size), and cos and sin (positions, pairs).

Only the first 2 * pairs channels turn. A pair is two neighbours if `interleaved`, and otherwise one from each half.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import _call, _rotary
from .._layouts import Dense
from ..ops.triton.rotary import apply_rotary as apply_rotary


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Turns each pair of channels by a right angle."""
    first, second, axis = _rotary.in_pairs(x, interleaved)
    return torch.stack([-second, first], axis).flatten(-2)


def apply_rotary_emb_torch(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Rotates by tables that have a row for each token: (length, pairs) or (batch, length, pairs)."""
    return _rotary.rotated(x.to(torch.promote_types(x.dtype, cos.dtype)), cos, sin, interleaved)


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Rotates each sequence from its position in `seqlen_offsets` on. With `cu_seqlens`, x is (tokens, heads, size)."""
    turned = _rotary.at_positions(x, cos, sin, interleaved, seqlen_offsets, cu_seqlens, max_seqlen)
    return _rotary.written(x, turned) if inplace else turned


apply_rotary_emb_func = apply_rotary_emb


def _joined(packed: Tensor, parts: list[Tensor]) -> Tensor:
    """Writes a packed tensor's parts back into it, and returns it as `written` does."""
    return _rotary.written(packed, (torch.stack if packed.ndim == 5 else torch.cat)(parts, 2))


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Rotates q and k in place in (batch, length, 3, heads, head size), or with `num_heads_q` on one axis of heads."""
    q, k, v = _call.unpack_qkv(qkv, num_heads_q)
    q = _rotary.at_positions(q, cos, sin, interleaved, seqlen_offsets)
    cos, sin = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    return _joined(qkv, [q, _rotary.at_positions(k, cos, sin, interleaved, seqlen_offsets), v])


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: int | Tensor = 0
) -> Tensor:
    """Rotates k in place in (batch, length, 2, heads, head size)."""
    k, v = _call.unpack("kv", kv, 2, Dense.AXES)
    return _joined(kv, [_rotary.at_positions(k, cos, sin, interleaved, seqlen_offsets), v])


class RotaryEmbedding(torch.nn.Module):
    """Rotates packed operands in place, by tables that it keeps. With `scale_base` it is xPos.

    Clients' subclasses use the private names here, so those are flash-attn's.
    """

    inv_freq: Tensor
    scale: Tensor | None

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: torch.device | None = None,
    ) -> None:
        super().__init__()
        self.dim, self.base, self.interleaved, self.scale_base = dim, float(base), interleaved, scale_base
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        decay = None if scale_base is None else (self._fractions(device) + 0.4) / 1.4
        self.register_buffer("scale", decay, persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None
        self._sin_k_cached: Any = None

    def _fractions(self, device: torch.device | None) -> Tensor:
        """How far along the rotated channels each pair is."""
        return torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim

    def _compute_inv_freq(self, device: torch.device | None = None) -> Tensor:
        return torch.pow(self.base, self._fractions(device)).reciprocal()

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: Any = None) -> None:
        """Makes the tables unless they suit. Angles are float32 even if the module has been cast."""
        old = self._cos_cached
        suits = old is not None and seqlen <= self._seq_len_cached and old.device == device and old.dtype == dtype
        if suits and (not self.training or torch.compiler.is_compiling() or not old.is_inference()):
            return
        frequencies = self.inv_freq if self.inv_freq.dtype == torch.float32 else self._compute_inv_freq(device)
        positions = torch.arange(seqlen, dtype=torch.float32, device=device)[:, None]
        angles = positions * frequencies.to(device)
        cos, sin = angles.cos(), angles.sin()
        if self.scale is not None and self.scale_base is not None:
            gain = self.scale.to(device) ** ((positions - seqlen // 2) / self.scale_base)
            self._cos_k_cached, self._sin_k_cached = (cos / gain).to(dtype), (sin / gain).to(dtype)
            cos, sin = cos * gain, sin * gain
        self._seq_len_cached, self._cos_cached, self._sin_cached = seqlen, cos.to(dtype), sin.to(dtype)

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Any:
        """Returns qkv. If `kv` is given, `qkv` is q alone, and it returns (q, kv)."""
        if max_seqlen is None and not isinstance(seqlen_offset, Tensor):
            max_seqlen = qkv.shape[1] + seqlen_offset
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, qkv.device, qkv.dtype)
        elif self._cos_cached is None:
            raise ValueError(
                "max_seqlen must be given when seqlen_offset is a tensor, to say how many positions to keep"
            )
        of_q = self._cos_cached, self._sin_cached
        of_k = of_q if self.scale is None else (self._cos_k_cached, self._sin_k_cached)
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, *of_q, *of_k, self.interleaved, seqlen_offset, num_heads_q)
        q = apply_rotary_emb(qkv, *of_q, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, *of_k, self.interleaved, seqlen_offset)
