"""Tells PyTorch of the operators.

`torch.library.custom_op` would drop forward-mode tangents without a word, and cannot be used under `torch.func.grad`.
So before autograd or a transform sees an operator, it hands itself to an autograd function that has every rule.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from .._compat import torch_internals
from . import batching, results
from .call import SCHEMAS, Call, differentiable
from .rules import Differentiated

_library = torch.library.Library("snugattn", "DEF")  # type: ignore[no-untyped-call]


def _as_declared(call: Call, found: Any) -> Any:
    return tuple(found) if call.d_output is None else list(found)


def _differentiated(call: Call) -> Any:
    frame, tensors = call.split()
    return _as_declared(call, Differentiated.apply(frame, *tensors))  # type: ignore[no-untyped-call]


def _under_autograd(operator: Any, *arguments: Any) -> Any:
    """Every call in a compiled graph passes here, and has no derivative to record."""
    tensors = differentiable(arguments)
    recorded = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    if recorded or torch_internals.have_tangents(tensors):
        return _differentiated(Call.of(arguments))
    with torch_internals.below_autograd():
        if not torch_internals.OPERATORS_ARE_TRACEABLE:  # so only eager derivatives come here
            return results.computed(Call.of(arguments))
        return operator(*arguments)


def _stacked(call: Call) -> Any:
    frame, tensors = call.split()
    found = torch_internals.over_stack(tensors, lambda *mapped: batching.run_mapped(frame, *mapped))
    return _as_declared(call, found)


def _kernel(serve: Callable[[Call], Any]) -> Callable[..., Any]:
    return torch_internals.never_compiled(lambda *arguments: serve(Call.of(arguments)))


for _name, _schema in SCHEMAS.items():
    _library.define(_name + _schema, tags=(torch.Tag.pt2_compliant_tag,))  # type: ignore[no-untyped-call]
    torch.library.register_fake(f"snugattn::{_name}", lambda *given: results.shaped(Call.of(given)), lib=_library)
    _operator = getattr(torch.ops.snugattn, _name).default
    _library.impl(_name, torch_internals.never_compiled(functools.partial(_under_autograd, _operator)), "Autograd")  # type: ignore[no-untyped-call]
    for _key, _serve in (
        ("CompositeExplicitAutograd", results.computed),
        (torch_internals.TRANSFORMS_KEY, _differentiated),
        (torch_internals.STACKS_KEY, _stacked),
    ):
        if _key is not None:
            _library.impl(_name, _kernel(_serve), _key)  # type: ignore[no-untyped-call]


def join_flop_counter() -> None:
    from torch.utils.flop_counter import register_flop_formula

    operators = [getattr(torch.ops.snugattn, name) for name in SCHEMAS]
    register_flop_formula(operators, get_raw=True)(lambda *arguments, **_: results.flops(Call.of(arguments)))
