"""Registers the operators with PyTorch's dispatcher and its FLOP counter.

They are not `torch.library.custom_op`s, which drop forward-mode tangents without a word and cannot be used under
`torch.func.grad`. Instead each hands itself to `levels`, which has every rule, both at the autograd key and
at the key where torch.func first sees a call. So compiled and exported graphs have every transform too.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .._compat import torch_internals
from . import batching, implementations, levels
from .call import SCHEMAS, OperatorCall
from .fields import picked, spread

_library = torch.library.Library("snugattn", "DEF")  # type: ignore[no-untyped-call]


def _under_legacy_vmap(call: OperatorCall) -> Any:
    spec, slots = call.flatten()
    given = [x is not None for x in slots]
    return torch_internals.over_legacy_batch(
        picked(slots, given),
        lambda tensors, axes, count: batching.run_mapped(spec, spread(tensors, given), spread(axes, given), count),
    )


def _kernel(serve: Callable[[OperatorCall], Any], declared: Callable[[Any], Any]) -> Callable[..., Any]:
    return torch_internals.never_compiled(lambda *arguments: declared(serve(OperatorCall.of(arguments))))


for _name, _schema in SCHEMAS.items():
    _library.define(_name + _schema, tags=(torch.Tag.pt2_compliant_tag,))  # type: ignore[no-untyped-call]
    torch.library.register_fake(
        f"snugattn::{_name}", lambda *given: implementations.fake(OperatorCall.of(given)), lib=_library
    )
    for _key, _serve in (
        (torch_internals.FUNCTORCH_KEY, levels.run),
        (torch_internals.LEGACY_VMAP_KEY, _under_legacy_vmap),
        ("Autograd", levels.from_autograd_key),
        ("CompositeExplicitAutograd", implementations.real),
    ):
        _library.impl(_name, _kernel(_serve, list if _name.startswith("backward") else tuple), _key)  # type: ignore[no-untyped-call]


def join_flop_counter() -> None:
    from torch.utils.flop_counter import register_flop_formula

    operators = [getattr(torch.ops.snugattn, name) for name in SCHEMAS]
    register_flop_formula(operators, get_raw=True)(
        lambda *arguments, **_: implementations.flops(OperatorCall.of(arguments))
    )
