"""The path of every eager call: a look-up, and then its plan's allocations and launches.

A call's family is found by all that validation and dispatch would look at, apart from its geometry. So only the first
call of a family is validated and planned. A later one with new lengths replays that planning, as `_core/symbolic.py`
describes, and a repeated one does not even that. The code is flat because each Python call here shows in a job's time.
"""

from __future__ import annotations

from math import sqrt
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _dispatch
from .._backends import registry
from .._compat import torch_internals, tracing
from .._core import mask_cache, memory_order, validate
from .._core.problem import Geometry, Inputs, Needs, Options, Problem
from .._core.visibility import EVERYTHING, Visibility
from .._masks.bands import Causal, Window
from .._masks.base import Mask, band_and_tensor, for_eager_call
from . import mask_snapshots, native, shortcuts, stock_fallback, stock_kernel
from .arguments import autocast, autocast_dtype, normalise
from .autograd import PlannedCall, Result
from .stock_kernel import StockKernel

Settings = tuple[Any, Any, Any, Any, Any, Any]  # the first fields of `Options`, back end and precision, as given
Stock = tuple[Any, Any, Any]  # the drop-in function's attn_mask, is_causal and enable_gqa, as they were given

_BANDS = (type(None), Causal, Window)
_NO_NEEDS = Needs()
_BAD_INPUT = (ArithmeticError, AttributeError, IndexError, RuntimeError, TypeError, ValueError)
_new: Any = tuple.__new__  # makes a named tuple without a call of Python code


class _Entry(NamedTuple):
    planned: PlannedCall
    stock: StockKernel | None  # the kernel whose output the drop-in function must imitate, if ours differs


def _resolved(query: Tensor, key: Tensor, mask: Mask) -> Visibility | None:
    """The mask's `Visibility`, or None if the call is bad, has a mask function or needs the operators."""
    try:
        return for_eager_call(mask, (*query.shape[:3], key.shape[2]), query.device)
    except _BAD_INPUT:
        return None


def _sequences(visible: Visibility, query: Tensor, *others: Tensor | None) -> Tensor | None:
    """The lengths or the packing as the C++ module takes them: beside the query, and private if backward reads them."""
    found = visible.lengths
    if found is None:
        found = visible.packing
    elif torch.is_grad_enabled() and True in [x is not None and x.requires_grad for x in (query, *others)]:
        found = mask_snapshots.of_lengths(found)
    return None if found is None else mask_cache.placed(found, query.device)


def _with_extras(inputs: Inputs, mask: Any, training: bool, is_drop_in: bool) -> tuple[Inputs, Any, Geometry] | None:
    """Prepares the tensors beyond the operands. Returns the inputs, and what they add to the family and geometry."""
    query, key, value, bias, sinks, _, alibi = inputs[:7]
    (batches, heads, queries, _), band = query.shape, mask
    scores, (_, lengths, packing, masks, blocks, _) = (batches, heads, queries, key.shape[2]), EVERYTHING
    if isinstance(mask, Tensor) and mask.dtype is torch.bool:
        masks, blocks, band = (validate.broadcast("mask", mask, scores),), (1,), None
    elif type(mask) is Visibility:
        band, lengths, packing, masks, blocks, _ = mask
    elif type(mask) not in _BANDS:
        return None
    if bias is not None:
        given, bias = bias, validate.broadcast("bias", bias, scores)
        if is_drop_in and (training or torch_internals.may_autocast()):
            bias = bias if training and bias.requires_grad else memory_order.compact(bias)
            bias = autocast(bias).clone() if training and stock_kernel.pads(given) else autocast(bias)
    kind: tuple[Any, ...] = band, blocks, bias is None, lengths is None, packing is None
    if alibi is not None:
        alibi = validate.alibi(alibi, query)
    inputs = _new(Inputs, (query, key, value, bias, sinks, None, alibi, lengths, packing, None, masks, ()))
    if training:
        inputs = mask_snapshots.take(inputs, blocks, as_bits=True)
    geometry: Geometry = ()
    for table in inputs.masks if bias is None else (bias, *inputs.masks):
        kind += table.dtype, table.device, table.layout, table.data_ptr() % 16 == 0
        geometry += table.shape, table.stride()
    if packing is not None:
        geometry += ((packing.shape[1] - 1,),)
    of_sinks = None if sinks is None else (sinks.shape, sinks.dtype, sinks.device, sinks.layout)
    return inputs, (*kind, of_sinks, alibi is None), geometry


def named(settings: Settings) -> dict[str, Any]:
    """The settings as `normalise` takes them, which is without the back end."""
    return dict(zip(Options._fields, settings[:4], strict=False), precision=settings[5])


def _options(inputs: Inputs, mask: Any, bias: Any, settings: Settings, stock: Stock | None) -> Options | None:
    """Validates a call. None if it is bad, or needs more done to its arguments than `attend` does."""
    query, key, value, _, sinks, _, alibi = inputs[:7]
    try:
        _dispatch.check_name("backend", settings[4])
        normal, options = normalise(
            query, key, value, mask=mask, bias=bias, sinks=sinks, alibi=alibi, **named(settings)
        )
    except _BAD_INPUT:
        return None
    padded = normal.query is not query or normal.value is not value
    broadcasts = stock is not None and not stock[2] and query.shape[1] != key.shape[1]
    return None if padded or broadcasts or any(isinstance(x, Tensor) for x in settings[2:]) else options


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    bias: Tensor | None,
    sinks: Tensor | None,
    alibi: Tensor | None,
    settings: Settings,
    stock: Stock | None = None,
) -> Result | None:
    """Serves a call whose arguments have not been validated. With `stock`, it is one of the drop-in function's.

    It returns None, and has had no effect, if the call is traced or transformed, needs broadcasting or padding, has a
    mask function or a bad argument, or is the first to be left to PyTorch. The caller then validates it.
    """
    for_native: tuple[Any, ...] | None = None
    for_shortcut: tuple[Any, ...] | None = None
    band, table = (mask, None) if type(mask) in _BANDS else band_and_tensor(mask)
    if sinks is alibi is None and type(band) in _BANDS:
        if native.module is not None:
            rest: Any = band, settings, stock and stock[2], _dispatch.environment()
            kept = None if table is None else mask_cache.kept_for(table)
            for_native = query, key, value, table, bias, None, *native.NO_CACHE, rest, kept
            if (output := native.module.attend(*for_native)) is not None:
                return output  # type: ignore[no-any-return]
        if table is None or bias is None:
            rest = band, bias is None, settings, stock and stock[2]
            for_shortcut = query, key, value, bias if table is None else table, rest
            if _dispatch.shortcuts and (output := shortcuts.attend(*for_shortcut, for_native)) is not None:
                return output
    if tracing.needs_operators(query, key, value, bias, sinks, alibi, mask if isinstance(mask, Tensor) else None):
        return None
    visible = mask
    if type(mask) not in _BANDS and isinstance(mask, Mask):
        if (visible := _resolved(query, key, mask)) is None:
            return None
        if native.module is not None and sinks is alibi is None and not visible.masks:
            rest = visible.band, settings, stock and stock[2], _dispatch.environment()
            sequences = _sequences(visible, query, key, value, bias)
            for_native = query, key, value, None, bias, sequences, *native.NO_CACHE, rest, None
            if (output := native.module.attend(*for_native)) is not None:
                return output  # type: ignore[no-any-return]
    try:
        if torch_internals.may_autocast() and not query.dtype is key.dtype is value.dtype is autocast_dtype(query):
            query, key, value = autocast(query), autocast(key), autocast(value)
        needs: Any = _NO_NEEDS
        if torch.is_grad_enabled():
            more = bias is not None and bias.requires_grad, sinks is not None and sinks.requires_grad, False
            needs = query.requires_grad, key.requires_grad, value.requires_grad, *more
        training, q, k, dtype = True in needs, query.shape, key.shape, query.dtype
        _, heads, queries, head_size = q
        inputs: Inputs = _new(Inputs, (query, key, value, bias, sinks, None, alibi, None, None, None, (), ()))
        scale, dropout, *flags = settings
        numbers = (
            scale
            if type(scale) is float
            else 1 / sqrt(head_size)
            if scale is None
            else validate.scale(scale, head_size),
            float(dropout) if type(dropout) in (float, int) else validate.probability("dropout", dropout),
        )
        geometry: Geometry = numbers, q, query.stride(), k, key.stride(), value.shape, value.stride()
        extras = mask
        if type(mask) not in _BANDS or not bias is sinks is alibi is None:
            if (prepared := _with_extras(inputs, visible, training, stock is not None)) is None:
                return None
            inputs, extras, geometry = prepared[0], prepared[1], geometry + prepared[2]
        kind = (
            heads, head_size, k[1], queries == 1, dtype, key.dtype, value.dtype, query.device, key.device, value.device,
            query.layout, key.layout, value.layout, needs, extras, *flags, _dispatch.environment(),
            dtype is torch.float32 and torch_internals.allows_tf32(), stock and bool(stock[2]),
        )  # fmt: skip
        exact: tuple[Any, ...] = geometry
        if stock is not None:  # all else that PyTorch's choice of kernel depends on
            given = stock[0]
            exact += torch_internals.attention_switches(), given is None or (given.shape, given.stride(), given.dtype)
        family = _dispatch.families.get(kind)
        entry: _Entry | None = None if family is None else family.known.get(exact)
        route = None if family is None or entry is not None else family.replay(geometry)
    except _BAD_INPUT:
        return None
    if entry is None:
        for_shortcut = None  # only a call that recurs is worth one
        if family is None or route is None:
            if (options := _options(inputs, mask, bias, settings, stock)) is None:
                return None
            if stock is not None and stock_fallback.leaves(query, key, value, stock[0], numbers[1], *stock[1:]):
                return None
            if query.is_cuda:
                native.start(query.device)
            family, problem = family or _dispatch.add_family(kind), Problem.of(inputs, options, Needs(*needs))
            route = _dispatch.new_route(family, problem, geometry, query.device, settings[4])
        kernel = None
        if stock is not None:
            kernel = stock_kernel.chosen_eagerly(
                query, key, value, stock[0], numbers[1], bool(stock[1]), bool(stock[2])
            )
            if stock_kernel.returns_these_strides(kernel, (*q[:3], value.shape[3]), route.output_strides):
                kernel = None
        entry = _new(_Entry, (_new(PlannedCall, (route, _new(Needs, needs), settings[4])), kernel))
        if route.lasting:
            family.remember(exact, entry)
    planned, kernel = entry
    if isinstance(scale, Tensor) or isinstance(dropout, Tensor):
        for_native = for_shortcut = None  # they would know the tensor again, but not see its value change
    if for_native is not None and (output := native.learn(for_native, inputs, planned, kernel)) is not None:
        return output  # type: ignore[no-any-return]
    if training and visible is not mask and planned.route.plan.is_fused:
        inputs = mask_snapshots.beside_query(inputs)
    if training and kernel is StockKernel.COPYING:
        if bias is not None:  # its copy could have another layout than the plan's
            return None
        inputs = inputs._replace(query=query.clone(), key=key.clone(), value=value.clone())
        for_shortcut = None
    found: Any = planned.run(inputs)
    if kernel is not None:
        found = stock_kernel.as_it_returns(kernel, found)
    if for_shortcut is not None and planned.route.backend == registry.TORCH:
        shortcuts.learn(for_shortcut, planned, inputs, found)
    return found  # type: ignore[no-any-return]
