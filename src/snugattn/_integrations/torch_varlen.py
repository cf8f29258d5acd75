"""Stand-ins for the functions of `torch.nn.attention.varlen`, whose kernels and meanings are flash-attn 2's.

Their parameters differ in each release of torch, so a call is read by the signature of the function that it replaces.
One with anything that is not known here is left to that function.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import attention

from .._compat import torch_internals
from .._core import permission
from .._front import stock_fallback
from ..flash_attn import _cache, _call, _layouts

Function = Callable[..., Any]

_OPERANDS = ("query", "key", "value")
_SEQUENCES = ("cu_seq_q", "cu_seq_k", "max_q", "max_k")
_OPTIONS = ("is_causal", "return_aux", "scale", "window_size", "enable_gqa", "seqused_k", "block_table", "num_splits")
_KNOWN = frozenset(("out", *_OPERANDS, *_SEQUENCES, *_OPTIONS))
_activated_kernels: Function = getattr(attention, "current_flash_attention_impl", lambda: None)


def _is_ours(call: dict[str, Any]) -> bool:
    """Whether a call is ours to serve. One that torch would refuse for its heads is left to torch's own words."""
    for name in _OPERANDS:
        if not isinstance(call[name], torch.Tensor) or call[name].ndim < 3 or torch_internals.is_foreign(call[name]):
            return False
    if not call.get("enable_gqa", True) and call["query"].shape[-2] != call["key"].shape[-2]:
        return False
    # One split asks for results that do not depend on the rest of the batch, which torch alone promises.
    return call.get("num_splits") != 1 and _activated_kernels() is None and not torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]


def _is_left(call: dict[str, Any]) -> bool:
    """Whether a call is left to PyTorch's flash kernel, on a device for which we have none."""
    query = call["query"]
    if not stock_fallback.applies(query.device) or query.dtype not in (torch.float16, torch.bfloat16):
        return False
    q, k, v = (call[name].transpose(0, 1) for name in _OPERANDS)
    is_packed = call.get("block_table") is None and call.get("seqused_k") is None
    return is_packed and stock_fallback.takes_packed(q, k, v, enable_gqa=True)


def _attend(call: dict[str, Any]) -> Any:
    q, k, v = call["query"], call["key"], call["value"]
    sequences = call["cu_seq_q"], call["cu_seq_k"], call["max_q"], call["max_k"]
    band = call.get("is_causal", False), call.get("window_size", (-1, -1))
    scoring, used, table = (
        _call.Scoring(0.0, call.get("scale"), None, None),
        call.get("seqused_k"),
        call.get("block_table"),
    )
    with_lse = call["return_aux"] is not None and bool(call["return_aux"].lse)
    if table is None:
        layout = _layouts.varlen(q, k, *sequences, *band, seqused_k=used)
        out, lse = _call.attend(layout, q, k, v, scoring, False, with_lse, permission.current())
    else:
        out, lse = _cache.attend_to_pages((q, k, v), sequences, table, *band, scoring, with_lse, used)
    if "out" in call:
        _call.check_like("out", call["out"], tuple(out.shape), out.device)
        out = call["out"].copy_(out.detach())
    return (out, _call.infinite_where_empty(lse)) if with_lse else out


def stand_in(stock: Function, is_on: Callable[[], bool], refusal: type[Exception]) -> Function:
    """A function that serves `stock`'s calls while `is_on()`, and raises `refusal` for bad input."""
    parameters = inspect.signature(stock).parameters.values()
    names = {parameter.name for parameter in parameters}
    positional = [parameter.name for parameter in parameters if parameter.kind is not parameter.KEYWORD_ONLY]
    defaults = {
        parameter.name: parameter.default for parameter in parameters if parameter.default is not parameter.empty
    }
    allowed, understood = names & _KNOWN, {*_OPERANDS, *_SEQUENCES, "return_aux"} <= names

    @functools.wraps(stock)
    def serve(*args: Any, **kwargs: Any) -> Any:
        given = {**dict(zip(positional, args)), **kwargs}  # noqa: B905
        call = {**defaults, **given}
        fits = len(given) == len(args) + len(kwargs) and len(call) == len(names) and set(given) <= allowed
        if not (understood and fits and is_on() and _is_ours(call)) or _is_left(call):
            return stock(*args, **kwargs)
        try:
            return _attend(call)
        except (TypeError, ValueError) as error:
            raise refusal(*error.args) from error

    return serve
