"""The operators through which tracers see `attention_with_cache`: one that appends, and one that only reads."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import _dispatch, _serve
from .._compat import torch_internals
from .._core import cache_writes, memory_order
from .._core.kv_cache import CacheInputs, check_no_gradient
from .._core.problem import Options, statistics_dtype
from .._core.visibility import Band

_INPUTS = (
    "Tensor query, Tensor{} key_cache, Tensor{} value_cache, Tensor lengths, Tensor? key, Tensor? value, "
    "Tensor? pages, Tensor? q_offsets, Tensor? sinks, Tensor? alibi"
)
_SCHEMA = f"({_INPUTS}, float scale, float? softcap, bool return_lse, SymInt[] band, str? backend) -> (Tensor, Tensor)"
_TENSORS = len(CacheInputs._fields)


def _real(*arguments: Any) -> tuple[Tensor, Tensor]:
    """The output, and a log-sum-exp that is empty unless it was asked for."""
    check_no_gradient(arguments)  # an exported program may be run with gradients on
    inputs = _serve.on_one_device(CacheInputs(*arguments[:_TENSORS]))
    scale, softcap, return_lse, band, backend = arguments[_TENSORS:]
    options = Options(scale, softcap=softcap, return_lse=return_lse, band=Band(*band))
    found = _serve.with_cache(_dispatch.route(inputs.problem(options), inputs.query.device, backend), inputs)
    return found if isinstance(found, tuple) else (found, found.new_empty(0, dtype=statistics_dtype(found.dtype)))


def _fake(*arguments: Any) -> tuple[Tensor, Tensor]:
    (query, _, value_cache), return_lse = arguments[:3], arguments[_TENSORS + 2]
    lse = query.new_empty(query.shape[:3] if return_lse else 0, dtype=statistics_dtype(query.dtype))
    return memory_order.empty_like(query, (*query.shape[:3], value_cache.shape[3])), lse


def _checked_lengths(*tensors: Any) -> Tensor:
    """Checks the tables that are on the host, and returns a copy of the lengths, for a write to depend on."""
    return _serve.on_one_device(CacheInputs(*tensors)).lengths.clone(memory_format=torch.contiguous_format)


def _fake_lengths(*tensors: Any) -> Tensor:
    inputs = CacheInputs(*tensors)
    return inputs.key.new_empty(inputs.lengths.shape, dtype=inputs.lengths.dtype)


def _has_known_place(cache: Tensor) -> bool:
    """Whether Inductor hands this cache to an operator that writes it, and not other memory.

    It takes a view's storage offset for 0 if that is symbolic, and some releases count that of its base twice.
    """
    base_offset, offset = torch_internals.base_in_graph(cache).storage_offset(), cache.storage_offset()
    return isinstance(offset, int) and isinstance(base_offset, int) and base_offset == 0


def _write(cache: Tensor, page: Tensor, slot: Tensor, rows: Tensor) -> None:
    """Inductor copies a view that is indexed, so a cache that is only transposed is written through its base."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq  # it takes a second to import

    base = torch_internals.base_in_graph(cache)
    layouts = [(*x.shape, *x.stride(), x.storage_offset()) for x in (base, cache.transpose(1, 2))]
    if statically_known_true(sym_eq(*layouts)):
        base[page, slot] = rows
    else:
        cache[page, :, slot] = rows


def _functionalize(mode: Any, operator: Any, types: Any, arguments: Any, keywords: Any) -> Any:
    """Leaves the operator to the compiler where that is safe. Otherwise it appends by indexing, and then reads."""
    inputs = CacheInputs(*arguments[:_TENSORS])
    if all(map(_has_known_place, (inputs.key, inputs.value))):
        return mode.__torch_dispatch__(operator, types, arguments, keywords)
    with mode:
        if any(x is not None and x.is_cpu for x in (inputs.lengths, inputs.pages, inputs.q_offsets)):
            inputs = inputs._replace(lengths=torch.ops.snugattn.checked_lengths(*inputs))
            inputs = CacheInputs.of([x if x is None else x.to(inputs.key.device) for x in inputs])
        if inputs.query.numel() != 0 and inputs.capacity != 0:
            for write in cache_writes.writes(inputs):
                _write(*write)
        inputs = inputs._replace(lengths=cache_writes.lengths_after(inputs), new_key=None, new_value=None)
        return torch.ops.snugattn.attend_to_cache(*inputs, *arguments[_TENSORS:])


_library = torch.library.Library("snugattn", "FRAGMENT")  # type: ignore[no-untyped-call]
for _name, _schema, _kernel, _fake_kernel in (
    ("append_and_attend", _SCHEMA.format("(a!)", "(b!)"), _real, _fake),
    ("attend_to_cache", _SCHEMA.format("", ""), _real, _fake),
    ("checked_lengths", f"({_INPUTS.format('', '')}) -> Tensor", _checked_lengths, _fake_lengths),
):
    _library.define(_name + _schema, tags=(torch.Tag.pt2_compliant_tag,))  # type: ignore[no-untyped-call]
    _library.impl(_name, torch_internals.never_compiled(_kernel), "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    torch.library.register_fake(f"snugattn::{_name}", _fake_kernel, lib=_library)
torch.library.register_torch_dispatch(
    "snugattn::append_and_attend", torch_internals.FUNCTIONALIZATION, _functionalize, lib=_library
)


def attend(inputs: CacheInputs, options: Options, backend: str | None) -> Tensor | tuple[Tensor, Tensor]:
    operator = torch.ops.snugattn.attend_to_cache if inputs.new_key is None else torch.ops.snugattn.append_and_attend
    output, lse = operator(*inputs, options.scale, options.softcap, options.return_lse, [*options.band], backend)
    return (output, lse) if options.return_lse else output  # type: ignore[no-any-return]
