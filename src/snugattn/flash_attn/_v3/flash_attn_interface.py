"""flash-attn 3's functions, with its parameters in its order. The layouts and the masks are those of flash-attn 2.

`num_splits`, `pack_gqa`, `sm_margin` and `scheduler_metadata` only tune flash-attn's kernels, and have no effect here.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._core import validate
from ..._dropin.operands import check_axes
from ..._front.merge import merge
from .. import _cache, _call, _layouts

_FLOAT8 = "; it is for float8 operands, so multiply those by it and cast them to 16 bits instead"


def _scoring(
    scale: float | None, softcap: float, qv: object, descales: tuple[object, ...], chunk: int
) -> _call.Scoring:
    """Refuses the options that snugattn lacks, and returns the rest."""
    if qv is not None:
        raise NotImplementedError("qv must be None; concatenate it to q, and v to k, along the head size instead")
    for name, descale in zip(("q_descale", "k_descale", "v_descale"), descales, strict=True):
        if descale is not None:
            raise NotImplementedError(f"{name} must be None{_FLOAT8}")
    if chunk:
        raise NotImplementedError(
            f"attention_chunk must be 0, got {chunk}; pass the chunks as varlen sequences instead"
        )
    return _call.Scoring(0.0, scale, softcap, None)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: None = None,
    q_descale: None = None,
    k_descale: None = None,
    v_descale: None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """The output, or with `return_attn_probs` (output, the (batch, heads, length) log-sum-exp)."""
    scoring = _scoring(softmax_scale, softcap, qv, (q_descale, k_descale, v_descale), attention_chunk)
    layout = _layouts.Dense(_layouts.band(causal, window_size, None))
    out, lse = _call.attend(layout, q, k, v, scoring, deterministic, bool(return_attn_probs))
    return out if lse is None else (out, lse)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: None = None,
    k_descale: None = None,
    v_descale: None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on (batch, length, 3, heads, head size), or on the heads of q, k and v side by side."""
    q, k, v = _call.unpack_qkv(qkv, num_heads_q)
    rest = q_descale, k_descale, v_descale, window_size, attention_chunk, softcap, 1, None, deterministic, sm_margin
    return flash_attn_func(q, k, v, softmax_scale, causal, None, *rest, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: None = None,
    q_descale: None = None,
    k_descale: None = None,
    v_descale: None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` for packed sequences, of which only the first `seqused_q` and `seqused_k` tokens count."""
    scoring = _scoring(softmax_scale, softcap, qv, (q_descale, k_descale, v_descale), attention_chunk)
    sequences = cu_seqlens_q, cu_seqlens_k, None, None
    layout = _layouts.varlen(q, k, *sequences, causal, window_size, seqused_q=seqused_q, seqused_k=seqused_k)
    out, lse = _call.attend(layout, q, k, v, scoring, deterministic, bool(return_attn_probs))
    return out if lse is None else (out, lse)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: None = None,
    k_descale: None = None,
    v_descale: None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """flash-attn 2's cache function, in which the queries and the new tokens may each be packed, with cu_seqlens.

    `rotary_seqlens` gives the new tokens other positions than their slots. With `return_softmax_lse` it returns
    (output, log-sum-exp, and two empty tensors in the place of flash-attn's partial results).
    """
    scoring = _scoring(softmax_scale, softcap, qv, (q_descale, k_descale, v_descale), attention_chunk)
    cache = _cache.cache_of(q, k_cache, v_cache, cache_seqlens, cache_batch_idx, page_table, cu_seqlens_q)
    new = _cache.NewTokens(k, v, rotary_cos, rotary_sin, rotary_interleaved, cu_seqlens_k_new, rotary_seqlens)
    new.check(cache, cache_seqlens)
    mask = _layouts.band(causal, window_size, None)
    out, lse = _cache.attend(q, cu_seqlens_q, cache, cache_leftpad, new, mask, scoring, bool(return_softmax_lse))
    return out if lse is None else (out, lse, lse.new_empty(0), lse.new_empty(0))


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Merges (splits, batch, length, heads, head size) outputs by their (splits, batch, length, heads) log-sum-exps."""
    check_axes("out_partial", out_partial, ("splits", *_layouts.Dense.AXES))
    _call.check_like("lse_partial", lse_partial, tuple(out_partial.shape[:-1]), out_partial.device)
    # A split without keys may never have been written.
    parts = out_partial.masked_fill((lse_partial == -torch.inf).unsqueeze(-1), 0.0)
    merged, lse = merge(parts.unbind(), lse_partial.unbind())
    if out is None:
        return merged.to(out_dtype or merged.dtype).contiguous(), lse
    _call.check_like("out", out, tuple(merged.shape), merged.device)
    return out.copy_(merged), lse


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """An empty schedule for `flash_attn_with_kvcache`. snugattn's kernels work theirs out from the lengths."""
    return validate.tensor("cache_seqlens", cache_seqlens).new_empty(0, dtype=torch.int32)
