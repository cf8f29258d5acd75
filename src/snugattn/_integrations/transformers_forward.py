"""Wraps the `forward` of transformers' modules, and lets the layers of one forward pass share what they prepare.

It is wrapped in the class, since a hook would miss peft's direct calls. So nothing is added to a model, which saves and
pickles as before, and each wrapper must leave the other models of that class as they are.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Hashable
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import nn

Forward = Callable[..., Any]
Wrap = Callable[[type, Forward], Forward | None]  # (class, its forward) -> the wrapper, or None if it needs none
T = TypeVar("T")

_wrappers: dict[Forward, Wrap] = {}  # each with the function that made it


class _Pass(threading.local):
    def __init__(self) -> None:
        self.prepared: dict[Hashable, Any] | None = None


_pass = _Pass()


def wrap_forward(module: nn.Module, wrap: Wrap) -> bool:
    """Wraps `forward` in the class that defines it, unless that has been done. Returns whether it is wrapped now."""
    kind: Any = next(base for base in type(module).__mro__ if "forward" in vars(base))
    stock = inner = kind.forward
    while _wrappers.get(inner, wrap) is not wrap:  # another of our wrappers
        inner = inner.__wrapped__
    if inner not in _wrappers:
        if kind is nn.Module or (wrapper := wrap(kind, stock)) is None:
            return False
        kind.forward = functools.wraps(stock)(wrapper)
        _wrappers[wrapper] = wrap
    for name, held in list(vars(module).items()):  # accelerate's hooks hold on to the bound method
        if isinstance(held, MethodType) and held.__func__ is kind.forward.__wrapped__:
            vars(module)[name] = MethodType(kind.forward, module)
    return True


def as_one_pass(forward: Forward, /, *arguments: Any, **keywords: Any) -> Any:
    """Calls `forward`, whose layers then share the results of `once_in_pass`."""
    if torch.compiler.is_compiling():
        return forward(*arguments, **keywords)
    outer, _pass.prepared = _pass.prepared, {}
    try:
        return forward(*arguments, **keywords)
    finally:
        _pass.prepared = outer


def once_in_pass(key: Hashable, prepare: Callable[[], T]) -> T:
    """The result of `prepare`, which is kept only until the pass ends, since the next one may refill its tensors."""
    if torch.compiler.is_compiling() or _pass.prepared is None:
        return prepare()
    if key not in _pass.prepared:
        _pass.prepared[key] = prepare()
    return _pass.prepared[key]  # type: ignore[no-any-return]
