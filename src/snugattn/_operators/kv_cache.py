"""The operators through which tracers see `attention_with_cache`: one that appends, and one that only reads.

The compiler remakes a view that an operator writes from its storage offset, and often gets that wrong. So it is never
given one: `_functionalize` puts other operators in the place of such a call.
"""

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
_READS, _WRITES = _INPUTS.format("", ""), _INPUTS.format("(a!)", "(b!)")
_SETTINGS = "float scale, float? softcap, bool return_lse, SymInt[] band, str? backend"
_TENSORS = len(CacheInputs._fields)


def _real(*arguments: Any) -> tuple[Tensor, Tensor]:
    """The output, and a log-sum-exp that is empty unless it was asked for."""
    check_no_gradient(arguments)  # an exported program may be run with gradients on
    inputs = _serve.apart_from_caches(_serve.on_one_device(CacheInputs(*arguments[:_TENSORS])))
    scale, softcap, return_lse, band, backend = arguments[_TENSORS:]
    options = Options(scale, softcap=softcap, return_lse=return_lse, band=Band(*band))
    found = _serve.with_cache(_dispatch.route(inputs.problem(options), inputs.query.device, backend), inputs)
    return found if isinstance(found, tuple) else (found, found.new_empty(0, dtype=statistics_dtype(found.dtype)))


def _fake(*arguments: Any) -> tuple[Tensor, Tensor]:
    (query, _, value_cache), return_lse = arguments[:3], arguments[_TENSORS + 2]
    lse = query.new_empty(query.shape[:3] if return_lse else 0, dtype=statistics_dtype(query.dtype))
    return memory_order.empty_like(query, (*query.shape[:3], value_cache.shape[3])), lse


def _real_on_views(query: Tensor, key_base: Tensor, value_base: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
    """`_real` on the caches' bases, of which the second is None if they have the same one.

    The last two arguments are each cache's `_layout` in its base, and then the strides that the base was traced with.
    """
    given, views = [key_base] if value_base is None else [key_base, value_base], rest[-2:]
    # Inductor may lay out a tensor that it computes in another way.
    bases = [memory_order.with_strides(base, tuple(view[9:])) for base, view in zip(given, views, strict=False)]
    pairs = zip((bases[0], bases[-1]), views, strict=True)
    found = _real(query, *(x.as_strided(at[:4], at[4:8], x.storage_offset() + at[8]) for x, at in pairs), *rest[:-2])
    for target, base in zip(given, bases, strict=True):
        if base.data_ptr() != target.data_ptr():
            target.copy_(base)
    return found


def _fake_on_views(query: Tensor, key_base: Tensor, _: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
    return _fake(query, None, key_base.new_empty(rest[-1][:4]), *rest[:-2])


def _checked_lengths(*tensors: Any) -> Tensor:
    """Checks the tables that are on the host, and returns a copy of the lengths, for a write to depend on."""
    return _serve.on_one_device(CacheInputs(*tensors)).lengths.clone(memory_format=torch.contiguous_format)


def _fake_lengths(*tensors: Any) -> Tensor:
    inputs = CacheInputs(*tensors)
    return inputs.key.new_empty(inputs.lengths.shape, dtype=inputs.lengths.dtype)


def _layout(x: Tensor) -> tuple[Any, ...]:
    return *x.shape, *x.stride(), x.storage_offset()


def _has_known_place(cache: Tensor, base: Tensor) -> bool:
    """Whether an operator can write this cache through its base.

    Inductor takes a symbolic storage offset for 0. It copies one of two bases that share their storage, and in some
    releases from the wrong place unless that one starts the storage.
    """
    return all(isinstance(x.storage_offset(), int) for x in (cache, base)) and base.storage_offset() == 0


def _write(cache: Tensor, page: Tensor, slot: Tensor, rows: Tensor) -> None:
    """Inductor copies a view that is indexed, so a cache that is only transposed is written through its base."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq  # it takes a second to import

    base = torch_internals.base_in_graph(cache)
    if statically_known_true(sym_eq(_layout(base), _layout(cache.transpose(1, 2)))):
        base[page, slot] = rows
    else:
        # In deterministic mode PyTorch copies a tensor whose indexed axes are not adjacent.
        cache[page[:, None], torch.arange(cache.shape[1], device=cache.device), slot[:, None]] = rows


def _functionalize(mode: Any, operator: Any, types: Any, arguments: Any, keywords: Any) -> Any:
    """Hands on a call that writes the caches' bases. Where their place is not known, it appends by indexing."""
    if torch_internals.has_merged_inputs():
        # The graph would remake them at the traced offsets. A guard is no cure, as the disk cache ignores offsets too.
        raise torch_internals.CannotCompile(
            "attention_with_cache cannot be compiled with caches that are interleaved or overlapping arguments, "
            "such as kv[:, 0] and kv[:, 1]; pass kv, and take the views inside the compiled code"
        )
    inputs, caches = CacheInputs(*arguments[:_TENSORS]), arguments[1:3]
    bases = [torch_internals.base_in_graph(cache) for cache in caches]
    if all(map(_has_known_place, caches, bases)):
        if bases[0] is not caches[0] or bases[1] is not caches[1]:
            operator = torch.ops.snugattn.append_to_views_and_attend.default
            views = [[*_layout(cache), *base.stride()] for cache, base in zip(caches, bases, strict=True)]
            arguments = inputs.query, bases[0], None if bases[1] is bases[0] else bases[1], *arguments[3:], *views
        return mode.__torch_dispatch__(operator, types, arguments, keywords)
    with mode:
        inputs = inputs._replace(query=memory_order.dense_copy(inputs.query))  # it may lie in slots that are written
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
    ("append_and_attend", f"({_WRITES}, {_SETTINGS}) -> (Tensor, Tensor)", _real, _fake),
    ("attend_to_cache", f"({_READS}, {_SETTINGS}) -> (Tensor, Tensor)", _real, _fake),
    (
        "append_to_views_and_attend",
        f"({_INPUTS.format('(a!)', '(b!)?')}, {_SETTINGS}, SymInt[] key_view, SymInt[] value_view) -> (Tensor, Tensor)",
        _real_on_views,
        _fake_on_views,
    ),
    ("checked_lengths", f"({_READS}) -> Tensor", _checked_lengths, _fake_lengths),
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
