"""SageAttention 2's functions, with its parameters in its order.

There each of the dense ones names a kernel. Here all mean `sageattn`, and snugattn chooses the kernel for the card, so
the arguments that tune one have no effect.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import _call


def get_cuda_arch_versions() -> list[str]:
    """Each visible GPU's architecture, such as "sm89". Clients choose among the functions by it."""
    return ["sm{}{}".format(*torch.cuda.get_device_capability(index)) for index in range(torch.cuda.device_count())]


def sageattn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    sm_scale: float | None = None,
    return_lse: bool = False,
    *,
    attn_mask: Tensor | None = None,  # ComfyUI passes masks only if it finds this name in the signature
    **kwargs: Any,
) -> Any:
    """Attention with `precision="int8"`. A call that needs a gradient, or that int8 would not speed up, is exact.

    Args:
        q, k, v: (batch, heads, length, head size). k and v may have fewer heads than q (GQA).
        tensor_layout: "HND", or "NHD" for (batch, length, heads, head size).
        is_causal: query i sees key j when j <= i.
        sm_scale: 1 / sqrt(head size) by default.
        return_lse: also return the natural log-sum-exp, which is (batch, heads, length) in either layout.
        attn_mask: broadcasts to (batch, heads, queries, keys). A bool one selects keys, and a float one is added.
        kwargs: `dropout_p` applies, and `scale` and `softmax_scale` mean `sm_scale`. One that is unknown, and is not
            None, False or 0, raises TypeError.

    Returns:
        The output, contiguous in q's layout, or with `return_lse` the pair.
    """
    return _call.dense(q, k, v, tensor_layout, is_causal, attn_mask, sm_scale, return_lse, kwargs)


def sageattn_qk_int8_pv_fp16_triton(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    quantization_backend: str = "triton",
    is_causal: bool = False,
    attn_mask: Tensor | None = None,
    sm_scale: float | None = None,
    smooth_k: bool = True,
    return_lse: bool = False,
    **kwargs: Any,
) -> Any:
    """`sageattn`, with the parameters of SageAttention's Triton kernel."""
    return _call.dense(q, k, v, tensor_layout, is_causal, attn_mask, sm_scale, return_lse, kwargs)


def sageattn_qk_int8_pv_fp16_cuda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    qk_quant_gran: str = "per_thread",
    sm_scale: float | None = None,
    pv_accum_dtype: str = "fp32",
    smooth_k: bool = True,
    smooth_v: bool = False,
    return_lse: bool = False,
    *,
    attn_mask: Tensor | None = None,
    **kwargs: Any,
) -> Any:
    """`sageattn`, with the parameters of SageAttention's kernel for Ampere."""
    return _call.dense(q, k, v, tensor_layout, is_causal, attn_mask, sm_scale, return_lse, kwargs)


def sageattn_qk_int8_pv_fp8_cuda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    qk_quant_gran: str = "per_thread",
    sm_scale: float | None = None,
    pv_accum_dtype: str = "fp32+fp16",
    smooth_k: bool = True,
    smooth_v: bool = False,
    return_lse: bool = False,
    *,
    attn_mask: Tensor | None = None,
    **kwargs: Any,
) -> Any:
    """`sageattn`, with the parameters of SageAttention's kernel for Ada and Blackwell."""
    return _call.dense(q, k, v, tensor_layout, is_causal, attn_mask, sm_scale, return_lse, kwargs)


def sageattn_qk_int8_pv_fp8_cuda_sm90(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    qk_quant_gran: str = "per_thread",
    sm_scale: float | None = None,
    pv_accum_dtype: str = "fp32+fp32",
    smooth_k: bool = True,
    return_lse: bool = False,
    *,
    attn_mask: Tensor | None = None,
    **kwargs: Any,
) -> Any:
    """`sageattn`, with the parameters of SageAttention's kernel for Hopper."""
    return _call.dense(q, k, v, tensor_layout, is_causal, attn_mask, sm_scale, return_lse, kwargs)


def sageattn_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    is_causal: bool = False,
    sm_scale: float | None = None,
    smooth_k: bool = True,
    *,
    attn_mask: Tensor | None = None,
    return_lse: bool = False,
    tensor_layout: str | None = None,
    **kwargs: Any,
) -> Any:
    """`sageattn` for sequences that lie end to end, as (tokens, heads, head size) whatever `tensor_layout` says.

    Positions restart with each sequence. `attn_mask` broadcasts to (heads, q's tokens, k's tokens), and the
    log-sum-exp is (heads, tokens). The longest lengths are not needed.
    """
    return _call.varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, is_causal, attn_mask, sm_scale, return_lse, kwargs)
