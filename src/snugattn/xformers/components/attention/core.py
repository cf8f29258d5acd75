from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ...._core import permission, validate
from ...._front.api import attention as _attention
from ...._front.arguments import autocast_dtype as _autocast_dtype
from ...._masks.bands import Causal as _Causal
from ...triton.utils import gpu_capabilities_older_than_70 as _has_old_card
from ._sputnik_sparse import SparseCS
from .attention_mask import AttentionMask

__all__ = ["AttentionMask", "SparseCS", "scaled_dot_product_attention"]


def _probability(dropout: nn.Module | None) -> float:
    if dropout is None or isinstance(dropout, nn.Identity):
        return 0.0
    if not isinstance(dropout, nn.Dropout):
        raise TypeError(
            f"dropout must be an nn.Dropout, as no weights are kept to give it, got {type(dropout).__name__}"
        )
    return dropout.p if dropout.training else 0.0


def _attend(q: Tensor, k: Tensor, v: Tensor, dense: Tensor | None, **options: Any) -> Tensor:
    """Attention with a dense mask or bias. A stack of n repeats along the leading axes, as n heads would have it."""
    shape = (*q.shape[:-1], v.shape[-1])
    if dense is not None:
        options["mask" if dense.dtype == torch.bool else "bias"] = dense
    if dense is not None and dense.ndim == 3 and len(dense) != 1:
        count = q.shape[:-2].numel()
        if not len(dense) or count % len(dense):
            raise ValueError(f"att_mask must have a batch size that divides {count}, got {tuple(dense.shape)}")
        q, k, v = (x.reshape(-1, len(dense), *x.shape[-2:]) for x in (q, k, v))
    elif q.ndim == 3:
        q, k, v = q.unsqueeze(1), k.unsqueeze(1), v.unsqueeze(1)
    output: Tensor = _attention(q, k, v, precision=permission.current(), **options)
    return output.reshape(shape)


def _was_block_sparse(q: Tensor, k: Tensor, block_size: int) -> bool:
    """Whether xformers sent a causal call to its block-sparse kernel, whose result had the input's dtype."""
    half = q.dtype == torch.float16 or _autocast_dtype(q) is not None
    return q.is_cuda and half and q.shape[-2] == k.shape[-2] and q.shape[-2] % block_size == 0 and not _has_old_card()


def _stored(sparse: Tensor) -> Tensor:
    """Makes a sparse mask dense. A bool one's stored entries attend, whatever they hold; a float one's are added."""
    sparse = sparse.coalesce()
    if sparse.dtype != torch.bool:
        return sparse.to_dense()
    dense = torch.zeros(sparse.shape, dtype=torch.bool, device=sparse.device)
    dense[tuple(sparse.indices())] = True
    return dense


def scaled_dot_product_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    att_mask: AttentionMask | SparseCS | Tensor | None,
    dropout: nn.Module | None = None,
    block_size: int = 128,
) -> Tensor:
    """Attention on (N, S, D) or (B, H, S, D): in float32 with a sparse mask, and otherwise as autocast says."""
    shapes = [tuple(validate.tensor(name, x).shape) for name, x in (("q", q), ("k", k), ("v", v))]
    if q.ndim not in (3, 4) or not q.shape[:-2] == k.shape[:-2] == v.shape[:-2]:
        raise ValueError(f"q, k and v must be (N, S, D) or (B, H, S, D) with the same leading axes, got {shapes}")
    if not isinstance(att_mask, (AttentionMask, SparseCS, Tensor, type(None))):
        raise TypeError(
            f"att_mask must be a tensor, an AttentionMask, a SparseCS or None, got {type(att_mask).__name__}"
        )
    lengths, chance = (q.shape[-2], k.shape[-2]), _probability(dropout)
    structured = isinstance(att_mask, SparseCS) or (isinstance(att_mask, AttentionMask) and att_mask._only_causal)
    if att_mask is not None and structured and att_mask.shape[-2:] != lengths:
        raise ValueError(f"att_mask must have the shape (queries, keys), {lengths}, got {tuple(att_mask.shape)}")
    if isinstance(att_mask, AttentionMask):
        rerouted = att_mask.is_causal and _was_block_sparse(q, k, block_size)
        mask = _Causal() if att_mask._only_causal or rerouted else None
        output = _attend(q, k, v, None if att_mask._only_causal else att_mask.values, mask=mask, dropout=chance)
        return output.to(q.dtype) if rerouted else output
    if att_mask is None or not att_mask.is_sparse:
        return _attend(q, k, v, att_mask, dropout=chance)  # type: ignore[arg-type]
    with torch.autocast(q.device.type, enabled=False):
        q, k, v = q.float(), k.float(), v.float()
        if isinstance(att_mask, SparseCS):
            return _attend(q, k, v, None, mask=att_mask._as_mask(q.device), dropout=chance)
        return _attend(q, k, v, _stored(att_mask), dropout=chance)
