"""PyTorch's signature and conventions, translated to `attention`."""

from __future__ import annotations

import math
import sys

import torch

from .. import _validate
from .._compat import torch_internals
from .._masks.bands import Causal
from .._masks.base import Mask
from . import jagged
from .api import attention, autocast

_CAUSAL = Causal()


def _causal_object(attn_mask: object) -> Causal | None:
    """PyTorch's causal bias objects are tensors whose shape is not the mask's, so they are known by type."""
    # Importing their module takes a second, and whoever holds one has done it.
    module = sys.modules.get("torch.nn.attention.bias")
    if module is None or not isinstance(attn_mask, module.CausalBias):
        return None
    # PyTorch takes one that was made square for `is_causal`, whatever the operands' lengths.
    lower = attn_mask.variant == module.CausalVariant.LOWER_RIGHT and attn_mask.seq_len_q != attn_mask.seq_len_kv
    return Causal("bottom_right" if lower else "top_left")


def _compact(table: torch.Tensor) -> torch.Tensor:
    """With its expanded axes back at size 1, or a cast would give it the scores' full size."""
    if 0 not in table.stride() or (table.is_floating_point() and torch_internals.may_have_derivative(table)):
        return table
    return table[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in table.stride())]


def _match_heads(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, enable_gqa: bool
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Gives the key and the value one number of heads, which divides the query's."""
    heads, key_heads, value_heads = query.shape[-3], key.shape[-3], value.shape[-3]
    if heads == key_heads == value_heads:
        return query, key, value
    if heads == 1 and not enable_gqa:
        heads = key_heads if key_heads != 1 else value_heads
        query = query.expand(*query.shape[:-3], heads, -1, -1)
    for name, count in (("key", key_heads), ("value", value_heads)):
        if enable_gqa and (count == 0 or heads % count != 0):
            raise ValueError(f"{name} must have a number of heads that divides the query's {heads}, got {count}")
        if not enable_gqa and count != 1 and count != heads:
            raise ValueError(f"{name} must have 1 head or the query's {heads} unless enable_gqa=True, got {count}")
    if key_heads == value_heads:
        return query, key, value
    common = math.lcm(key_heads, value_heads)
    key, value = (
        x.unsqueeze(-3).expand(*x.shape[:-2], common // x.shape[-3], -1, -1).flatten(-4, -3) for x in (key, value)
    )
    return query, key, value


def _match_batches(*operands: torch.Tensor) -> list[torch.Tensor]:
    shapes = [operand.shape[:-3] for operand in operands]
    if shapes[0] == shapes[1] == shapes[2]:
        return list(operands)
    try:
        batches = torch.broadcast_shapes(*shapes)
    except RuntimeError:
        raise ValueError(
            f"query, key and value must have batch axes that broadcast, got {', '.join(str(tuple(s)) for s in shapes)}"
        ) from None
    return [operand.expand(*batches, -1, -1, -1) for operand in operands]


def _as_they_are(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, enable_gqa: bool) -> bool:
    """Whether `attention` takes them with nothing to broadcast."""
    if (
        not type(query) is type(key) is type(value) is torch.Tensor
        or query.is_nested
        or key.is_nested
        or value.is_nested
    ):
        return False
    q, k, v = query.shape, key.shape, value.shape
    return len(q) == len(k) == len(v) == 4 and q[0] == k[0] == v[0] and k[1] == v[1] and (q[1] == k[1] or enable_gqa)


def _attend(
    operands: list[torch.Tensor], table: torch.Tensor | None, causal: Mask | None, scale: float | None, dropout: float
) -> torch.Tensor:
    """Attention over one or more batch axes."""
    query, key, value = operands
    if query.ndim == 4:
        if table is None or table.dtype != torch.bool:
            return attention(query, key, value, mask=causal, bias=table, scale=scale, dropout=dropout)
        mask = table if causal is None else causal.__and__(table)
        return attention(query, key, value, mask=mask, scale=scale, dropout=dropout)
    outer = query.shape[:2]
    if table is not None and table.shape[:2] != (1, 1):
        table = table.expand(*outer, *table.shape[2:])
        if outer[0] > 0 and table.stride(0) != table.stride(1) * outer[1]:
            # Merging the two axes would copy the mask once for every batch that shares it.
            parts = [_attend([x[i] for x in operands], table[i], causal, scale, dropout) for i in range(outer[0])]
            return torch.stack(parts)
    table = None if table is None else table.flatten(0, 1)
    output = _attend([x.flatten(0, 1) for x in operands], table, causal, scale, dropout)
    return output.view(*outer, *output.shape[1:])


def _is_for_pytorch(query: object, key: object, value: object) -> bool:
    """DTensors and other subclasses, `torch.fx` proxies, and the nested tensors that jagged.py leaves."""
    return any(torch_internals.is_foreign(x) or getattr(x, "is_nested", False) for x in (query, key, value))


def scaled_dot_product_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """A drop-in for `torch.nn.functional.scaled_dot_product_attention`.

    Takes (..., heads, length, head size) tensors of two or more axes, whose leading axes broadcast. A bool
    `attn_mask` selects keys, and a float one is added. Given together with `is_causal`, both apply.
    Jagged nested tensors are served as packed sequences. Other tensor subclasses are handed to PyTorch.
    """
    if (
        attn_mask is None
        and type(dropout_p) is float
        and dropout_p == 0
        and _as_they_are(query, key, value, enable_gqa)
    ):
        return attention(query, key, value, mask=_CAUSAL if is_causal else None, scale=scale)
    if jagged.are_served(query, key, value):
        if attn_mask is not None:
            raise ValueError("attn_mask must be None for nested tensors, whose sequences are the mask")

        def serve(operands: list[torch.Tensor], packed: Mask) -> torch.Tensor:
            mask = packed.__and__(_CAUSAL) if is_causal else packed
            dropout = _validate.probability("dropout_p", dropout_p)
            return attention(*_match_heads(*operands, enable_gqa), mask=mask, scale=scale, dropout=dropout)  # type: ignore[call-arg, arg-type]

        return jagged.attend(query, key, value, serve)
    if _is_for_pytorch(query, key, value):
        settings = {"scale": scale, "enable_gqa": enable_gqa}
        return torch_internals.stock_attention(query, key, value, attn_mask, dropout_p, is_causal, **settings)
    for name, operand in (("query", query), ("key", key), ("value", value)):
        if _validate.tensor(name, operand).ndim < 2:
            raise ValueError(f"{name} must have at least 2 axes (length, head size), got {tuple(operand.shape)}")
    axes = max(query.ndim, key.ndim, value.ndim)
    missing = max(4 - axes, 0)
    query, key, value = (
        x if x.ndim >= max(axes, 4) else x[(None,) * (axes + missing - x.ndim)] for x in (query, key, value)
    )
    operands = _match_batches(*_match_heads(query, key, value, enable_gqa))

    causal: Mask | None = _CAUSAL if is_causal else None
    table = None
    if attn_mask is not None:
        described = _causal_object(attn_mask)
        if described is not None:
            causal = described if causal is None else causal.__and__(described)
        else:
            table = _validate.tensor("attn_mask", attn_mask)
            if table.dtype != torch.bool and table.dtype not in _validate.DTYPES:
                raise TypeError(f"attn_mask must be a bool or float tensor, got {table.dtype}")
            _validate.same_device("attn_mask", table, query.device)
            scores = (*operands[0].shape[missing:-1], key.shape[-2])
            table = autocast(_compact(_validate.broadcast("attn_mask", table, scores)))[(None,) * missing]
    output = _attend(operands, table, causal, scale, _validate.probability("dropout_p", dropout_p))
    return output[(0,) * missing] if missing else output
