"""The operators through which tracers see `attention_with_cache`: one that appends, and one that only reads."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import _dispatch, _serve
from .._compat import torch_internals
from .._core import memory_order
from .._core.kv_cache import CacheInputs
from .._core.problem import Options, statistics_dtype
from .._core.visibility import Band

_SCHEMA = (
    "(Tensor query, Tensor{} key_cache, Tensor{} value_cache, Tensor lengths, Tensor? key, Tensor? value, "
    "Tensor? pages, Tensor? q_offsets, Tensor? sinks, Tensor? alibi, float scale, float? softcap, bool return_lse, "
    "SymInt[] band, str? backend) -> (Tensor, Tensor)"
)
_TENSORS = len(CacheInputs._fields)


@torch_internals.never_compiled
def _real(*arguments: Any) -> tuple[Tensor, Tensor]:
    """The output, and a log-sum-exp that is empty unless it was asked for."""
    inputs = _serve.on_one_device(CacheInputs(*arguments[:_TENSORS]))
    scale, softcap, return_lse, band, backend = arguments[_TENSORS:]
    options = Options(scale, softcap=softcap, return_lse=return_lse, band=Band(*band))
    found = _serve.with_cache(_dispatch.route(inputs.problem(options), inputs.query.device, backend), inputs)
    return found if isinstance(found, tuple) else (found, found.new_empty(0, dtype=statistics_dtype(found.dtype)))


def _fake(*arguments: Any) -> tuple[Tensor, Tensor]:
    (query, _, value_cache), return_lse = arguments[:3], arguments[_TENSORS + 2]
    lse = query.new_empty(query.shape[:3] if return_lse else 0, dtype=statistics_dtype(query.dtype))
    return memory_order.empty_like(query, (*query.shape[:3], value_cache.shape[3])), lse


_library = torch.library.Library("snugattn", "FRAGMENT")  # type: ignore[no-untyped-call]
for _name, _writes in (("append_and_attend", ("(a!)", "(b!)")), ("attend_to_cache", ("", ""))):
    _library.define(_name + _SCHEMA.format(*_writes), tags=(torch.Tag.pt2_compliant_tag,))  # type: ignore[no-untyped-call]
    _library.impl(_name, _real, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    torch.library.register_fake(f"snugattn::{_name}", _fake, lib=_library)


def attend(inputs: CacheInputs, options: Options, backend: str | None) -> Tensor | tuple[Tensor, Tensor]:
    operator = torch.ops.snugattn.attend_to_cache if inputs.new_key is None else torch.ops.snugattn.append_and_attend
    output, lse = operator(*inputs, options.scale, options.softcap, options.return_lse, [*options.band], backend)
    return (output, lse) if options.return_lse else output  # type: ignore[no-any-return]
