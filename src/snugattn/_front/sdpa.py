"""The drop-in for PyTorch's `scaled_dot_product_attention`: its signature and conventions, over `attention`."""

from __future__ import annotations

import math
import sys
from typing import Any

import torch

from .._compat import torch_internals, tracing
from .._core import memory_order, permission, validate
from .._core.precisions import EXACT
from .._masks.bands import Causal
from .._masks.base import Mask
from . import call_cache, jagged, stock_fallback, stock_kernel
from .api import attention
from .arguments import autocast
from .stock_kernel import StockKernel

_CAUSAL = Causal()


def _causal_object(attn_mask: object) -> Causal | None:
    """The mask that one of PyTorch's `CausalBias` tensors stands for, whose shape is not the mask's. Else None."""
    # Importing their module takes a second, and whoever holds one has done it.
    module = sys.modules.get("torch.nn.attention.bias")
    if module is None or not isinstance(attn_mask, module.CausalBias):
        return None
    # PyTorch takes one that was made square for `is_causal`, whatever the operands' lengths.
    lower = attn_mask.variant == module.CausalVariant.LOWER_RIGHT and attn_mask.seq_len_q != attn_mask.seq_len_kv
    return Causal("bottom_right" if lower else "top_left")


def _compact(dense: torch.Tensor) -> torch.Tensor:
    """Shrinks a mask's expanded axes to size 1, unless each of its elements needs a derivative of its own."""
    return (
        dense
        if dense.is_floating_point() and torch_internals.may_have_derivative(dense)
        else memory_order.compact(dense)
    )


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


def _attend(
    operands: list[torch.Tensor], dense: torch.Tensor | None, causal: Mask | None, options: dict[str, Any]
) -> torch.Tensor:
    """Attention over one or more batch axes. The options are the scale, the dropout and the precision."""
    query, key, value = operands
    if query.ndim == 4:
        if dense is None or dense.dtype != torch.bool:
            return attention(query, key, value, mask=causal, bias=dense, **options)  # type: ignore[no-any-return]
        mask = dense if causal is None else causal.__and__(dense)
        return attention(query, key, value, mask=mask, **options)  # type: ignore[no-any-return]
    outer = query.shape[:2]
    if dense is not None and dense.shape[:2] != (1, 1):
        dense = dense.expand(*outer, *dense.shape[2:])
        if outer[0] > 0 and dense.stride(0) != dense.stride(1) * outer[1]:
            # Merging the two axes would copy the mask once for every batch that shares it.
            each = [_attend([x[i] for x in operands], dense[i], causal, options) for i in range(outer[0])]
            return torch.stack(each)
    dense = None if dense is None else dense.flatten(0, 1)
    output = _attend([x.flatten(0, 1) for x in operands], dense, causal, options)
    return output.view(*outer, *output.shape[1:])


def _is_for_pytorch(query: object, key: object, value: object) -> bool:
    """Whether an operand is a DTensor or another subclass, an fx proxy, or a nested tensor that `jagged` leaves."""
    return any(torch_internals.is_foreign(x) or getattr(x, "is_nested", False) for x in (query, key, value))


def _may_fall_back_at_once(query: Any, key: object, value: object, attn_mask: object) -> bool:
    """Whether a call can go to `stock_fallback` before it has been validated."""
    is_plain = type(query) is type(key) is type(value) is torch.Tensor and type(attn_mask) in tracing.PLAIN_TYPES
    return is_plain and stock_fallback.applies(query.device)


def _is_jagged_for_pytorch(query: Any, key: Any, value: Any, attn_mask: object) -> bool:
    """Whether jagged operands are left to PyTorch, whose fused kernels take them with heads and without gaps."""
    if not stock_fallback.applies(query.device) or attn_mask is not None or query.ndim != 4:
        return False
    has_gaps = any(x.lengths() is not None for x in (query, key, value))
    return not has_gaps and stock_fallback.takes_packed(query.values(), key.values(), value.values(), False)


def _attend_jagged(
    operands: tuple[torch.Tensor, ...], dropout_p: float, is_causal: bool, enable_gqa: bool, **options: Any
) -> torch.Tensor:
    def serve(operands: list[torch.Tensor], packed: Mask) -> torch.Tensor:
        mask = packed.__and__(_CAUSAL) if is_causal else packed
        dropout = validate.probability("dropout_p", dropout_p)
        return attention(*_match_heads(*operands, enable_gqa), mask=mask, dropout=dropout, **options)  # type: ignore[call-arg, arg-type, no-any-return]

    return jagged.attend(*operands, serve)  # type: ignore[call-arg, arg-type]


def _checked_mask(attn_mask: object, device: torch.device) -> torch.Tensor:
    dense = validate.tensor("attn_mask", attn_mask)
    if dense.dtype != torch.bool and dense.dtype not in validate.DTYPES:
        raise TypeError(f"attn_mask must be a bool or float tensor, got {dense.dtype}")
    validate.same_device("attn_mask", dense, device)
    return dense


def _attend_dense(
    given: list[torch.Tensor],
    dense: torch.Tensor | None,
    causal: Mask | None,
    options: dict[str, Any],
    kernel: StockKernel,
    enable_gqa: bool,
) -> torch.Tensor:
    """Broadcasts the operands and the mask, and copies those that PyTorch would leave the program free to change."""
    training = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (*given, dense))
    if training and kernel is StockKernel.COPYING:
        given = [x.clone() for x in given]
    axes = max(given[0].ndim, given[1].ndim, given[2].ndim)
    missing = max(4 - axes, 0)
    query, key, value = (x if x.ndim >= max(axes, 4) else x[(None,) * (axes + missing - x.ndim)] for x in given)
    operands = _match_batches(*_match_heads(query, key, value, enable_gqa))
    if dense is not None:
        copied = training and dense.is_floating_point() and (kernel is StockKernel.COPYING or stock_kernel.pads(dense))
        scores = (*operands[0].shape[missing:-1], key.shape[-2])
        dense = autocast(_compact(validate.broadcast("attn_mask", dense, scores)))
        dense = dense.clone() if copied else dense
        dense = dense[(None,) * missing] if missing else dense
    output = _attend(operands, dense, causal, options)
    output = output[(0,) * missing] if missing else output
    # A view that is made without gradients could not be changed in place with them, as PyTorch's output can.
    return output.detach() if axes != 4 and not torch_internals.may_have_derivative(output) else output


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
    The output has the memory order that PyTorch's would have, and whatever PyTorch would let the program change in
    place before backward may be changed. Jagged nested tensors are served as packed sequences. Other tensor subclasses
    are handed to PyTorch. So is any call on a device for which we have no kernel, unless its scores would be too large.
    """
    return at_precision(EXACT, query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)


def at_precision(
    precision: str,
    /,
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
    """`scaled_dot_product_attention`, whose signature has no place for the precision that a call permits."""
    if precision != EXACT and permission.is_withheld():
        precision = EXACT
    if type(is_causal) is bool and not torch.compiler.is_dynamo_compiling():
        mask: object = _CAUSAL if is_causal else None
        if stock_fallback.in_use and _may_fall_back_at_once(query, key, value, attn_mask):
            left = stock_fallback.attend(query, key, value, mask, attn_mask, scale, dropout_p, enable_gqa)
            if left is not None:
                return left
        bias = attn_mask
        if type(attn_mask) is torch.Tensor and attn_mask.dtype is torch.bool:  # a subclass may refuse to say
            mask, bias = _CAUSAL.__and__(attn_mask) if is_causal else attn_mask, None
        settings = scale, dropout_p, None, False, None, precision
        output = call_cache.attend(
            query, key, value, mask, bias, None, None, settings, (attn_mask, is_causal, enable_gqa)
        )
        if output is not None:
            return output  # type: ignore[return-value]
    if jagged.are_served(query, key, value) and not _is_jagged_for_pytorch(query, key, value, attn_mask):
        if attn_mask is not None:
            raise ValueError("attn_mask must be None for nested tensors, whose sequences are the mask")
        return _attend_jagged((query, key, value), dropout_p, is_causal, enable_gqa, scale=scale, precision=precision)
    if _is_for_pytorch(query, key, value):
        keywords = {"scale": scale, "enable_gqa": enable_gqa}
        return torch_internals.stock_attention(query, key, value, attn_mask, dropout_p, is_causal, **keywords)
    for name, operand in (("query", query), ("key", key), ("value", value)):
        if validate.tensor(name, operand).ndim < 2:
            raise ValueError(f"{name} must have at least 2 axes (length, head size), got {tuple(operand.shape)}")
    if torch.compiler.is_compiling() or torch_internals.may_autocast():
        query, key, value = autocast(query), autocast(key), autocast(value)
    dropout = validate.probability("dropout_p", dropout_p)
    causal: Mask | None = _CAUSAL if is_causal else None
    dense = None
    if attn_mask is not None:
        if (described := _causal_object(attn_mask)) is not None:
            causal = described if causal is None else causal.__and__(described)
        else:
            dense = _checked_mask(attn_mask, query.device)
    if stock_fallback.applies(query.device):
        left = stock_fallback.attend(query, key, value, causal, dense, scale, dropout, enable_gqa)
        if left is not None:
            return left
    kernel = stock_kernel.chosen_for(query, key, value, dense, dropout, bool(is_causal), bool(enable_gqa))
    options = {"scale": scale, "dropout": dropout, "precision": precision}
    output = _attend_dense([query, key, value], dense, causal, options, kernel, enable_gqa)
    return stock_kernel.as_it_returns(kernel, output)
