"""Checks a call in one of xformers' layouts, and hands it to `snugattn.attention`.

BMK    (batch, length, head size)
BMHK   (batch, length, heads, head size)
BMGHK  (batch, length, key heads, query heads for each, head size)
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...._compat.torch_internals import may_have_derivative
from ...._core import permission, validate
from ...._front import stock_fallback
from ...._front.api import attention, attention_or_stock
from ...._front.arguments import autocast_dtype
from ._bands import AttentionBias, Translation
from ._blocks import _Blocks

_NOTHING = Translation()
_LAYOUTS = "(batch, length, [[groups,] heads,] head size)"


def _check_operands(query: Tensor, key: Tensor, value: Tensor) -> None:
    for name, x in (("query", query), ("key", key), ("value", value)):
        dense = type(x) is Tensor and x.layout == torch.strided and not x.is_nested
        if not dense or x.dtype not in validate.DTYPES or x.device != query.device:  # asked here to spare nine calls
            validate.same_device(name, validate.floats(name, x), query.device)
    q, k, v = query.shape, key.shape, value.shape
    if not len(q) == len(k) == len(v) or not 3 <= len(q) <= 5:
        wanted = f"must all be {_LAYOUTS}"
    elif not q[0] == k[0] == v[0]:
        wanted = "must have one batch size"
    elif q[-1] != k[-1] or k[:-1] != v[:-1]:
        wanted = "must agree: the first two on the head size, and the last two on all else"
    elif len(q) == 4 and q[2] != k[2] and (k[2] == 0 or q[2] % k[2]):
        wanted = "must have a number of key heads that divides the query's"
    elif len(q) == 5 and (q[2] != k[2] or k[3] not in (1, q[3])):
        wanted = "must have the same groups and heads"
    else:
        return
    raise ValueError(f"query, key and value {wanted}, got {tuple(q)}, {tuple(k)} and {tuple(v)}")


def _check_bias(bias: Tensor, query: Tensor, key: Tensor) -> None:
    validate.same_device("attn_bias", validate.floats("attn_bias", bias, "; it is added to the scores"), query.device)
    validate.broadcast("attn_bias", bias, (len(query), *query.shape[2:-1], query.shape[1], key.shape[1]))


def translate(query: Tensor, key: Tensor, value: Tensor, attn_bias: object) -> Translation:
    """Checks the call, and translates its `attn_bias`. Raises ValueError or TypeError if it is malformed."""
    _check_operands(query, key, value)
    if attn_bias is None:
        return _NOTHING
    if isinstance(attn_bias, Tensor):
        found = Translation(bias=attn_bias)
    elif not isinstance(attn_bias, AttentionBias):
        raise TypeError(f"attn_bias must be a tensor or an AttentionBias, got {type(attn_bias).__name__}")
    elif isinstance(attn_bias, _Blocks) and len(query) != 1:
        raise ValueError(
            f"a {type(attn_bias).__name__} needs a batch size of 1, with the sequences end to end, got {len(query)}"
        )
    else:
        found = attn_bias._for_call(query.shape[1], key.shape[1], query.device)
    if found.bias is not None:
        _check_bias(found.bias, query, key)
    return found


def _shared_in_groups(tensor: Tensor) -> bool:
    """Whether a key or value is one head expanded over each GQA group, with no gradient wanted for each copy."""
    return tensor.shape[3] == 1 or (tensor.stride(3) == 0 and not may_have_derivative(tensor))


def _heads_first(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    if query.ndim == 3:
        return [query.unsqueeze(1), key.unsqueeze(1), value.unsqueeze(1)]
    if query.ndim == 4:
        return [query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)]
    if _shared_in_groups(key) and _shared_in_groups(value):
        key, value = key[:, :, :, :1], value[:, :, :, :1]
    return [x.flatten(2, 3).transpose(1, 2) for x in (query, key, value)]


def _bias_by_head(bias: Tensor, query: Tensor) -> Tensor:
    bias = bias[(None,) * (query.ndim - bias.ndim)]
    if query.ndim == 5:
        return (bias if bias.shape[1:3] == (1, 1) else bias.expand(-1, *query.shape[2:4], -1, -1)).flatten(1, 2)
    return bias.unsqueeze(1) if query.ndim == 3 else bias


def attend(
    query: Tensor, key: Tensor, value: Tensor, attn_bias: object, p: float, scale: float | None, return_lse: bool
) -> tuple[Tensor, Tensor | None]:
    """Returns the output, contiguous in the query's layout, and the (B, [G,] H, Mq) log-sum-exp or None.

    As in xformers, autocast leaves the dtype alone. It decides only between dtypes that differ, which xformers refuses.
    It has the patch's precision. But a call for the log-sum-exp is exact, since the program may run backward from it.
    """
    mask, bias, order = translate(query, key, value, attn_bias)
    dropout = p if type(p) is float and p == 0 else validate.probability("p", p)
    q, k, v = _heads_first(query, key, value)
    if order is not None:
        k, v = k.index_select(2, order), v.index_select(2, order)
    cast = autocast_dtype(query)
    if not q.dtype == k.dtype == v.dtype:
        dtype = cast or torch.promote_types(torch.promote_types(q.dtype, k.dtype), v.dtype)
        q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    options: dict[str, Any] = {
        "mask": mask,
        "bias": None if bias is None else _bias_by_head(bias, query),
        "scale": scale,
    }
    if not return_lse:
        options["precision"] = permission.current()
    serve: Any = attention_or_stock if stock_fallback.applies(q.device) else attention
    if cast in (None, q.dtype):
        found = serve(q, k, v, dropout=dropout, return_lse=return_lse, **options)
    else:
        with torch.autocast(query.device.type, enabled=False):
            found = serve(q, k, v, dropout=dropout, return_lse=return_lse, **options)
    output, lse = found if return_lse else (found, None)
    output = output.squeeze(1) if query.ndim == 3 else output.transpose(1, 2)
    if query.ndim == 5:
        output, lse = output.unflatten(2, query.shape[2:4]), None if lse is None else lse.unflatten(1, query.shape[2:4])
    return output.contiguous(), lse
