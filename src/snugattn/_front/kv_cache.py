"""The public function `attention_with_cache`.

A repeated eager call is one look-up and its launches, as in `call_cache.py`, and in C++ once that module has
learnt it. Any other is validated first.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _dispatch, _operators, _serve
from .._compat import torch_internals, tracing
from .._core.kv_cache import CacheInputs, overwrites_operands
from .._core.problem import Inputs, Needs
from .._core.visibility import Band
from .._masks.bands import Causal, Window
from .._masks.base import Mask, band_of
from . import native
from .autograd import PlannedCall
from .kv_cache_arguments import normalise

Integers = Tensor | Sequence[int]

_KEYED_BY_VALUE = frozenset((type(None), Causal, Window, Band, bool, int, float, str))
_NO_NEEDS = Needs()
_new: Any = tuple.__new__  # makes a named tuple without a call of Python code


def _by_value(mask: object, *settings: object) -> tuple[object, ...] | None:
    """The settings as a key, with the environment. None if one is a tensor or the like, whose value may change."""
    if type(mask) not in _KEYED_BY_VALUE and isinstance(mask, Mask):
        mask = band_of(mask) or mask
    found = mask, *settings
    return (*found, _dispatch.environment()) if _KEYED_BY_VALUE.issuperset(map(type, found)) else None


def _fingerprint(tensors: tuple[Tensor | None, ...], settings: tuple[object, ...]) -> tuple[Any, ...] | None:
    """All that validation and dispatch look at. None if the call is no plain eager one."""
    if tracing.needs_operators(*tensors):
        return None
    found: list[Any] = [settings]
    trains = torch.is_grad_enabled()
    for x in tensors:
        if x is None:
            found.append(None)
        elif (trains and x.requires_grad) or x.is_nested or x.layout is not torch.strided:
            return None
        else:
            found += x.shape, x.stride(), x.dtype, x.device
    return *found, getattr(tensors[0], "dtype", None) is torch.float32 and torch_internals.allows_tf32()


def attention_with_cache(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    lengths: Integers,
    *,
    key: Tensor | None = None,
    value: Tensor | None = None,
    pages: Tensor | Sequence[Sequence[int]] | None = None,
    q_offsets: Integers | None = None,
    mask: Mask | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi: Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> Any:
    """Attention over a contiguous or paged KV cache, to which it can first append. It has no gradient.

    Args:
        query: (B, H, Lq, D), or with `q_offsets` (1, H, total, D).
        key_cache: (B, Hkv, capacity, D), or with `pages` (page count, Hkv, page size, D). Any strides.
        value_cache: the same, with Dv in place of D.
        lengths: (B,) keys that the cache holds before this call. They are not advanced.
        key: one for each query, with Hkv heads. They are written in place after those, and then attended to.
        value: their values.
        pages: (B, pages for each sequence) integers, which is a block table.
        q_offsets: (B + 1,) cu_seqlens of the queries, for a batch that mixes prompts and single tokens.
        mask: `Causal` or `Window`, by each sequence's own lengths. New tokens want `align="bottom_right"`.
        scale, softcap, alibi, sinks, return_lse: as in `attention`.
        backend: "triton", "torch" or "tiled". Raises `Unsupported` if that one cannot serve the call.

    Returns:
        The query's shape with Dv in place of D, in its memory order, and with `return_lse` the log-sum-exp too.
    """
    given: Any = query, key_cache, value_cache, lengths, key, value, pages, q_offsets, sinks, alibi
    fingerprint = for_native = route = None
    if not torch.compiler.is_dynamo_compiling() and (settings := _by_value(mask, scale, softcap, return_lse, backend)):
        if native.module is not None and sinks is alibi is None:
            for_native = *given[:3], None, None, None, *given[3:8], settings, None
            if (output := native.module.attend(*for_native)) is not None:
                return output
        fingerprint, family = _fingerprint(given, settings), _dispatch.families.get(__name__)
        route = family and family.known.get(fingerprint)
    if route:
        inputs = _new(CacheInputs, given)
    if not route or (key is not None and overwrites_operands(inputs)):
        _dispatch.check_name("backend", backend)
        inputs, options = normalise(given, mask, scale, softcap, return_lse)
        if tracing.needs_operators(*inputs):
            return _operators.kv_cache.attend(inputs, options, backend)
        inputs = _serve.apart_from_caches(_serve.on_one_device(inputs))
        route = _dispatch.route(inputs.problem(options), query.device, backend)
        if query.is_cuda:
            native.start(query.device)
        # Tables that are on the host have their values checked at every call.
        if fingerprint and route.lasting and not query.is_cpu and all(map(operator.is_, inputs, given)):
            _dispatch.add_family(__name__).remember(fingerprint, route)
    if for_native and fingerprint:
        planned = PlannedCall(route, _NO_NEEDS, backend)
        if (output := native.learn(for_native, Inputs(*inputs[:3]), planned, None, inputs[3:8])) is not None:
            return output
    return _serve.with_cache(route, inputs)
