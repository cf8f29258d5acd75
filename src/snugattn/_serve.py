"""Runs one pass on real tensors, with the plan that dispatch gives it. Autograd sees none of this."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import _counts, _dispatch
from ._backends.base import Point, Saved
from ._compat import torch_internals
from ._core import kv_cache, mask_cache, memory_order
from ._core.kv_cache import CacheInputs
from ._core.problem import Direction, Gradients, Inputs, Needs, Options, Problem, is_huge

_NO_NEEDS = Needs()


def route(
    inputs: Inputs, options: Options, needs: Needs, backend: str | None, directions: Sequence[Direction] = ()
) -> _dispatch.Route:
    """The call's route. One with no table or seed is found again without describing its problem."""
    query, key, value, bias, sinks, _, alibi, lengths, packing, seed, masks, captured = inputs
    if masks or not bias is sinks is alibi is lengths is packing is seed is None:
        return _dispatch.route(Problem.of(inputs, options, needs).along(directions), query.device, backend)
    absent = [tangent is None for direction in directions for tangent in direction]
    tf32 = query.dtype is torch.float32 and torch_internals.allows_tf32()
    huge = captured and any(map(is_huge, captured))
    kind = options[2:-2], huge, needs, backend, query.dtype, query.device, tf32, _dispatch.environment(), *absent
    geometry = options, query.shape, query.stride(), key.shape, key.stride(), value.shape, value.stride()
    family = _dispatch.families.get(kind) or _dispatch.add_family(kind)
    found: _dispatch.Route | None = family.known.get(geometry)
    if found is None:
        found = _dispatch.route(Problem.of(inputs, options, needs).along(directions), query.device, backend)
        if found.lasting:
            family.remember(geometry, found)
    return found


def forward(found: _dispatch.Route, inputs: Inputs, keep_statistics: bool) -> tuple[Tensor, Tensor | None]:
    output, statistics = found.plan.forward(inputs, keep_statistics)
    _counts.count(found.backend)
    if output.stride() != found.output_strides:
        output = memory_order.with_strides(output, found.output_strides)
    return output, statistics


def on_one_device(inputs: CacheInputs) -> CacheInputs:
    """Checks the lengths, offsets and pages that are on the host, and puts them beside the cache."""
    kv_cache.check_values(inputs)
    return CacheInputs.of([x if x is None else mask_cache.placed(x, inputs.key.device) for x in inputs])


def apart_from_caches(inputs: CacheInputs) -> CacheInputs:
    """Copies the query and the new keys and values, if the append might overwrite them before they are read."""
    if not kv_cache.overwrites_operands(inputs):
        return inputs
    operands: list[Any] = [inputs.query, inputs.new_key, inputs.new_value]
    query, key, value = map(memory_order.dense_copy, operands)
    return inputs._replace(query=query, new_key=key, new_value=value)


def with_cache(found: _dispatch.Route, inputs: CacheInputs) -> Tensor | tuple[Tensor, Tensor]:
    output, statistics = forward(found, inputs, found.options.return_lse)  # type: ignore[arg-type]
    if inputs.new_key is not None:  # a kernel's writes are hidden from autograd, which may have saved the cache
        torch.autograd.graph.increment_version(inputs[1:3])
    return (output, lse(statistics)) if found.options.return_lse else output


def backward(saved: Saved, options: Options, needs: Needs, backend: str | None) -> Gradients:
    return route(saved.inputs, options, needs, backend, saved.directions).plan.backward(saved)


def tangent(point: Point, options: Options, backend: str | None) -> tuple[Tensor, Tensor]:
    found = route(point.inputs, options, _NO_NEEDS, backend, point.directions)
    output, lse = found.plan.tangent(point)
    return memory_order.with_strides(output, found.output_strides), lse


def lse(statistics: Tensor | None) -> Tensor:
    assert statistics is not None
    return statistics[1].log().add_(statistics[0])
