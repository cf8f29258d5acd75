"""Validates the arguments of `attention_with_cache`, and brings them to `CacheInputs` and `Options`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._compat import tracing
from .._core import mask_cache, validate
from .._core.kv_cache import CacheInputs, check_no_gradient
from .._core.problem import Options
from .._core.visibility import OPEN, Band
from .._masks.base import Mask, band_of
from .arguments import autocast_dtype


def _operand(name: str, given: object, cache: Tensor) -> Tensor:
    """Checks a tensor against the key cache. Under autocast it takes that one's dtype, since a cache cannot be cast."""
    found = validate.tensor(name, given)
    if found.ndim != 4:
        raise ValueError(f"{name} must have 4 axes, with the heads second, got {tuple(found.shape)}")
    if found.device != cache.device:
        raise ValueError(f"{name} must be on the key cache's device, {cache.device}, got {found.device}")
    if found.dtype != cache.dtype:
        if name == "value_cache" or not found.is_floating_point() or autocast_dtype(found) is None:
            raise TypeError(f"{name} must have the key cache's dtype, {cache.dtype}, got {found.dtype}")
        found = found.to(cache.dtype)
    return found


def _integers(name: str, given: Any, axes: int, device: torch.device) -> Tensor:
    if not isinstance(given, (Tensor, str)) and hasattr(given, "__len__"):  # a list, a range or a NumPy array
        try:
            given = torch.tensor(given, device="cpu")
        except (RuntimeError, TypeError, ValueError) as error:
            raise ValueError(f"{name} must be a tensor or a rectangular list of integers: {error}") from None
        if given.numel() == 0:  # an empty list says neither its dtype nor the axes of its rows
            given = given.long().view(*given.shape, *[0] * (axes - given.ndim))
    elif validate.tensor(name, given).is_cpu and not tracing.is_traced() and mask_cache.capturing(device):
        raise ValueError(
            f"{name} on the host cannot be captured in a CUDA graph, whose replays would not see it change; "
            "move it to the GPU"
        )
    found = validate.integers(name, given, axes)
    if not found.is_cpu and found.device != device:
        raise ValueError(f"{name} must be on the host or on the query's device, {device}, got {found.device}")
    return found if found.dtype in (torch.int32, torch.int64) else found.long()


def _check_shape(name: str, found: Tensor, expected: tuple[int, ...], meaning: str) -> None:
    if tuple(found.shape) != expected:
        raise ValueError(f"{name} must have the shape {expected}, which is {meaning}, got {tuple(found.shape)}")


def _check_shapes(inputs: CacheInputs) -> None:
    query, key_cache, value_cache, lengths, key, value, pages, q_offsets, _, _ = inputs
    (batches, heads, queries, head_size), (_, key_heads, _, key_size) = query.shape, key_cache.shape
    if key_size != head_size:
        raise ValueError(f"key_cache must have the query's head size, {head_size}, got {tuple(key_cache.shape)}")
    if head_size == 0 or value_cache.shape[3] == 0:
        raise ValueError(f"the caches' heads must not be empty, got sizes of {head_size} and {value_cache.shape[3]}")
    if not 0 < key_heads <= heads or heads % key_heads != 0:
        raise ValueError(
            f"key_cache must have a number of heads that divides the query's {heads} on its second axis, got "
            f"{tuple(key_cache.shape)}; if heads come after the slots, pass .transpose(1, 2)"
        )
    _check_shape("value_cache", value_cache, (*key_cache.shape[:3], value_cache.shape[3]), "the key cache's")
    count = batches if q_offsets is None else lengths.shape[0]
    _check_shape("lengths", lengths, (count,), "one for each sequence")
    if q_offsets is not None:
        if batches != 1:
            raise ValueError(f"with q_offsets, query must have a batch size of 1 and every sequence, got {batches}")
        _check_shape("q_offsets", q_offsets, (count + 1,), "one more than the lengths")
    if pages is not None:
        _check_shape("pages", pages, (count, pages.shape[1]), "a row for each sequence")
    elif key_cache.shape[0] != count:
        raise ValueError(
            f"key_cache must have one entry for each of {count} sequences, got {tuple(key_cache.shape)}; "
            "a paged cache needs pages="
        )
    for name, new, cache in (("key", key, key_cache), ("value", value, value_cache)):
        if new is not None:
            _check_shape(name, new, (batches, key_heads, queries, cache.shape[3]), "one for each query")
            if any([stride == 0 and size > 1 for size, stride in zip(cache.shape, cache.stride())]):  # noqa: B905, C419 - for torch 2.6
                raise ValueError(f"{name}_cache is expanded, so its slots share memory and cannot be written; clone it")


def _band(mask: object) -> Band:
    band = OPEN if mask is None else band_of(mask) if isinstance(mask, Mask) else None
    if band is None:
        given = repr(mask) if isinstance(mask, Mask) else type(mask).__name__
        raise TypeError(f"with a cache, mask must be masks.Causal(...) or masks.Window(...), got {given}")
    return band


def normalise(
    given: tuple[Any, ...], mask: object, scale: object, softcap: object, return_lse: bool
) -> tuple[CacheInputs, Options]:
    """`given` are the call's tensors, in the order of `CacheInputs`."""
    query, key_cache, value_cache, lengths, key, value, pages, q_offsets, sinks, alibi = given
    check_no_gradient(given)
    if validate.tensor("key_cache", key_cache).dtype not in validate.DTYPES:
        raise TypeError(f"key_cache must be float16, bfloat16, float32 or float64, got {key_cache.dtype}")
    if (key is None) != (value is None):
        raise ValueError("key and value must be given together, or neither")
    query, device = _operand("query", query, key_cache), key_cache.device
    lengths = _integers("lengths", lengths, 1, device)
    if alibi is not None:
        validate.alibi(alibi, query, lengths.shape[0])
    inputs = CacheInputs(
        query,
        _operand("key_cache", key_cache, key_cache),
        _operand("value_cache", value_cache, key_cache),
        lengths,
        None if key is None else _operand("key", key, key_cache),
        None if value is None else _operand("value", value, key_cache),
        None if pages is None else _integers("pages", pages, 2, device),
        None if q_offsets is None else _integers("q_offsets", q_offsets, 1, device),
        None if sinks is None else validate.head_logits("sinks", sinks, query),
        alibi,
    )
    _check_shapes(inputs)
    options = Options(
        scale=validate.scale(scale, query.shape[3]),
        softcap=None if softcap is None else validate.cap("softcap", softcap),
        return_lse=bool(return_lse),
        band=_band(mask),
    )
    return inputs, options
