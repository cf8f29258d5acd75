"""Hands a call in one of SageAttention's layouts to `snugattn.attention`, and permits int8.

HND     (batch, heads, length, head size)
NHD     (batch, length, heads, head size)
Varlen  (tokens, heads, head size), with cu_seqlens
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._core import validate
from .._dropin.operands import BAD_INPUT, check_operands, integers, keeping_halves
from .._front import stock_fallback
from .._front.api import attention, attention_or_stock
from .._masks.bands import Causal
from .._masks.base import Mask
from .._masks.sequences import PackedForOneCall
from ._keywords import scale_and_dropout

_CAUSAL = Causal("top_left")
_AXES = {"HND": ("batch", "heads", "length", "head size"), "NHD": ("batch", "length", "heads", "head size")}
_VARLEN_AXES = ("tokens", "heads", "head size")


def _mask_and_bias(mask: Mask | None, attn_mask: Any, q: Tensor, k: Tensor) -> tuple[Any, Tensor | None]:
    """Joins a bool `attn_mask` to the call's other mask, or makes a float one its bias."""
    if attn_mask is None:
        return mask, None
    validate.same_device("attn_mask", validate.tensor("attn_mask", attn_mask), q.device)
    dense = validate.broadcast("attn_mask", attn_mask, (*q.shape[:3], k.shape[2]))
    if dense.dtype != torch.bool:
        return mask, validate.floats("attn_mask", dense, "; convert a mask of 0 and 1 with .bool()")
    return dense if mask is None else mask.__and__(dense), None


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask | None,
    attn_mask: Tensor | None,
    sm_scale: float | None,
    return_lse: bool,
    keywords: dict[str, Any],
) -> tuple[Tensor, Any]:
    """The output and the log-sum-exp or None, for operands in the HND layout."""
    scale, dropout = scale_and_dropout(sm_scale, keywords)
    mask, bias = _mask_and_bias(mask, attn_mask, q, k)
    serve: Any = attention_or_stock if stock_fallback.applies(q.device) else attention
    options = {"mask": mask, "bias": bias, "scale": scale, "dropout": dropout, "return_lse": return_lse}
    found = keeping_halves(serve, q, k, v, precision="int8", **options)
    return found if return_lse else (found, None)  # type: ignore[no-any-return]


def dense(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str,
    is_causal: bool,
    attn_mask: Tensor | None,
    sm_scale: float | None,
    return_lse: bool,
    keywords: dict[str, Any],
) -> Any:
    """The output, contiguous in q's layout, and with `return_lse` the (batch, heads, length) log-sum-exp."""
    if not isinstance(tensor_layout, str) or tensor_layout not in _AXES:
        raise ValueError(f"tensor_layout must be 'HND' or 'NHD', got {tensor_layout!r}")
    swaps, mask = tensor_layout == "NHD", _CAUSAL if is_causal else None
    try:
        operands = (q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)) if swaps else (q, k, v)
        output, lse = _attend(*operands, mask, attn_mask, sm_scale, return_lse, keywords)
    except BAD_INPUT:
        check_operands(_AXES[tensor_layout], q, k, v)  # only now, to spare every good call its cost
        raise
    output = (output.transpose(1, 2) if swaps else output).contiguous()
    return (output, lse.contiguous()) if return_lse else output


def varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    is_causal: bool,
    attn_mask: Tensor | None,
    sm_scale: float | None,
    return_lse: bool,
    keywords: dict[str, Any],
) -> Any:
    """The contiguous output, and with `return_lse` the (heads, tokens) log-sum-exp."""
    integers("cu_seqlens_k", cu_seqlens_k, integers("cu_seqlens_q", cu_seqlens_q).shape[0])
    try:
        query, key, value = (x.unsqueeze(0).transpose(1, 2) for x in (q, k, v))
        band = _CAUSAL if is_causal else None
        mask = PackedForOneCall(cu_seqlens_q, cu_seqlens_k, band, (1, q.shape[1], q.shape[0]), q.device)
        output, lse = _attend(query, key, value, mask, attn_mask, sm_scale, return_lse, keywords)
    except BAD_INPUT:
        check_operands(_VARLEN_AXES, q, k, v)
        raise
    output = output.transpose(1, 2).squeeze(0).contiguous()
    return (output, lse.squeeze(0).contiguous()) if return_lse else output
