"""The attention that converted models call. Wrappers and function modes around PyTorch's still see each call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from .._compat import torch_internals
from .._core import permission
from .._core.precisions import EXACT, INT8
from . import overrides, patch

_intercepted: set[int] = set()  # the ids of the layers that were intercepted in their last forward


def _is_wrapped() -> bool:
    current = functional.scaled_dot_product_attention
    return current is not torch_internals.stock_attention and current is not patch.scaled_dot_product_attention


def is_intercepted(layer: object) -> bool:
    """Whether the layer must call PyTorch's function, for a wrapper, a function mode or TorchScript's tracer to see.

    Checkpointing recomputes after those have gone, and needs the same tensors to be saved. So a layer is answered in
    backward as it was in its last forward.
    """
    found = _is_wrapped() or bool(overrides.overriders((), {}))
    if torch.compiler.is_compiling():
        return found
    if found or torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        _intercepted.add(id(layer))
    elif _intercepted and not torch_internals.is_in_backward():
        _intercepted.discard(id(layer))
    return id(layer) in _intercepted


def _attend(
    function: Callable[..., Any], intercepted: bool, precision: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if intercepted or overrides.overriders(args, kwargs):  # the call may then come back through the patch
        return permission.at(precision, overrides.serving_last, patch.serve, function, args, kwargs)
    return patch.serve(args, kwargs, precision)


def attend(*args: Any, **kwargs: Any) -> Any:
    """Replaces a call that is spelt `F.scaled_dot_product_attention(...)`."""
    return _attend(functional.scaled_dot_product_attention, _is_wrapped(), EXACT, args, kwargs)


def attend_as_imported(*args: Any, **kwargs: Any) -> Any:
    """Replaces a call of PyTorch's function that was imported by name, which no later wrapper would see."""
    return _attend(torch_internals.stock_attention, False, EXACT, args, kwargs)


def attend_int8(*args: Any, **kwargs: Any) -> Any:
    return _attend(functional.scaled_dot_product_attention, _is_wrapped(), INT8, args, kwargs)


def attend_int8_as_imported(*args: Any, **kwargs: Any) -> Any:
    return _attend(torch_internals.stock_attention, False, INT8, args, kwargs)


# By precision. Each is a function of its own, because the pickle of a layer that holds one names it.
ATTEND = {EXACT: attend, INT8: attend_int8}
ATTEND_AS_IMPORTED = {EXACT: attend_as_imported, INT8: attend_int8_as_imported}
