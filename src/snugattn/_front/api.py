"""The public functions `attention` and `explain`."""

from __future__ import annotations

import dataclasses
from typing import Any, Literal, overload

import torch

from .. import _dispatch
from .._core import memory_order, permission
from .._core.precisions import EXACT, INT8
from .._core.problem import Problem
from .._decision import Decision
from .._hardware import devices
from .._masks.base import Mask, band_and_tensor
from . import autograd, call_cache, mask_snapshots, stock_fallback
from .arguments import normalise
from .functions import ScoreFunction


@overload
def attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *,
    mask: Mask | torch.Tensor | None = ...,
    bias: torch.Tensor | None = ...,
    scale: float | None = ...,
    dropout: float = ...,
    softcap: float | None = ...,
    alibi: torch.Tensor | None = ...,
    sinks: torch.Tensor | None = ...,
    return_lse: Literal[False] = ...,
    backend: str | None = ...,
    score: ScoreFunction | None = ...,
    precision: str = ...,
) -> torch.Tensor: ...


@overload
def attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *,
    mask: Mask | torch.Tensor | None = ...,
    bias: torch.Tensor | None = ...,
    scale: float | None = ...,
    dropout: float = ...,
    softcap: float | None = ...,
    alibi: torch.Tensor | None = ...,
    sinks: torch.Tensor | None = ...,
    return_lse: Literal[True],
    backend: str | None = ...,
    score: ScoreFunction | None = ...,
    precision: str = ...,
) -> tuple[torch.Tensor, torch.Tensor]: ...


def attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *,
    mask: Mask | torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    scale: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    alibi: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    return_lse: bool = False,
    backend: str | None = None,
    score: ScoreFunction | None = None,
    precision: str = EXACT,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """dropout(softmax(scale * query @ key.mT + bias)) @ value over the visible keys, in linear memory.

    Args:
        query: (B, H, Lq, D), with any strides.
        key: (B, Hkv, Lk, D), where Hkv divides H.
        value: (B, Hkv, Lk, Dv).
        mask: an object from `snugattn.masks`, or a bool tensor (True = attend) that broadcasts to (B, H, Lq, Lk).
        bias: a float tensor that broadcasts to (B, H, Lq, Lk). It may require a gradient.
        scale: 1 / sqrt(D) by default.
        dropout: the probability of dropping a weight.
        softcap: the scaled products become softcap * tanh(products / softcap), before any bias.
        alibi: (H,) or (B, H) slopes. Adds -slope * |i + Lk - Lq - j| to the score of query i and key j.
        sinks: (H,) logits. Each joins its head's denominator as a key with no value. They may require a gradient.
        return_lse: also return the differentiable natural log-sum-exp of the scores, (B, H, Lq).
        backend: "hopper", "triton", "torch" or "tiled". Raises `Unsupported` if that one cannot serve the call.
        score: score(score, batch, head, query, key) returns the new score, by elementwise operations. It comes after
            the scale and the cap, and before ALiBi, the bias and the masks. Tensors that it indexes get gradients.
        precision: "int8" permits 8-bit query-key products, in a call that needs no derivative and that they make
            faster. Any other call stays exact. `explain` says which.

    Returns:
        (B, H, Lq, Dv), in the query's memory order. A query that sees no key gives zeros, and a log-sum-exp of -inf,
        or of its sink.
    """
    if precision == INT8 and permission.is_withheld():
        precision = EXACT
    if score is None and not torch.compiler.is_dynamo_compiling():
        found = call_cache.attend(
            query, key, value, mask, bias, sinks, alibi, (scale, dropout, softcap, return_lse, backend, precision)
        )
        if found is not None:
            return found
    inputs, options = normalise(
        query,
        key,
        value,
        mask=mask,
        bias=bias,
        scale=scale,
        dropout=dropout,
        softcap=softcap,
        alibi=alibi,
        sinks=sinks,
        return_lse=return_lse,
        score=score,
        precision=precision,
    )
    _dispatch.check_name("backend", backend)
    output, lse = autograd.attend(inputs, options, backend)
    if value.shape[3] == 0:
        output = output[..., :0]
    return output if lse is None else (output, lse)


def attention_or_stock(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **options: Any) -> Any:
    """`attention`, for a stand-in for another library on a device where `stock_fallback` applies."""
    is_plain = not options["return_lse"] and options.get("softcap") is None and options.get("alibi") is None
    # PyTorch would broadcast a batch, and does not compare the lengths of the keys and the values.
    agree = query.ndim == key.ndim == value.ndim == 4 and query.shape[0] == key.shape[0]
    if is_plain and agree and key.shape[:3] == value.shape[:3]:
        settings = options["scale"], options["dropout"], query.shape[1] != key.shape[1]
        mask, bias = options["mask"], options.get("bias")
        mask, dense = band_and_tensor(mask) if bias is None else (mask, bias)  # PyTorch takes one tensor
        if (left := stock_fallback.attend(query, key, value, mask, dense, *settings)) is not None:
            return left
    return attention(query, key, value, **options)


def explain(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *, gpu: str | None = None, **options: Any
) -> Decision:
    """How `attention(query, key, value, **options)` would be served. Compiles, but runs nothing.

    The tensors may be on the meta device. `gpu` is a card's name ("RTX 3060") or target ("sm_86", "gfx1100"), and
    need not be in this machine. Backward's kernels are included when an input requires a gradient.
    """
    backend = options.pop("backend", None)
    _dispatch.check_name("backend", backend)
    unknown = options.keys() - normalise.__kwdefaults__.keys()  # type: ignore[union-attr]
    if unknown:
        raise TypeError(f"explain() takes the options of attention(), got {', '.join(sorted(unknown))}")
    inputs, normalised = normalise(query, key, value, **options)
    device = devices.describe(query.device) if gpu is None else devices.named(gpu)
    is_here = gpu is None and not query.is_meta
    left, words = (False, "") if backend else stock_fallback.explained(device, inputs, normalised, is_here)
    needs = autograd.needs_of(inputs)
    if any(needs):  # the kernels then read the copies, whose layout is all that matters here
        inputs = mask_snapshots.take(
            inputs._replace(masks=tuple(map(memory_order.on_meta, inputs.masks))), normalised.blocks, as_bits=True
        )
    decision = _dispatch.explain(Problem.of(inputs, normalised, needs), device, backend)
    return dataclasses.replace(decision, left_to_pytorch=left, _in_pytorchs_place=words)
