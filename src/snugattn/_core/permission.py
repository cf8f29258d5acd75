"""The precision of the calls that cannot name one, since they have PyTorch's or xformers' signature.

It is that of the latest open patch, unless the thread is in a scope. An exact scope also withholds the permission from
the calls that do name one, and from the scopes within it. torch.compile guards on all of this.
"""

import threading
from collections.abc import Callable
from typing import Any

from .precisions import EXACT

of_patch = EXACT

_thread = threading.local()
_has_scopes = False  # until there has been one, no call pays for asking its thread


def _scope() -> str | None:
    return getattr(_thread, "precision", None) if _has_scopes else None


def current() -> str:
    return (_has_scopes and _scope()) or of_patch


def is_withheld() -> bool:
    return _scope() == EXACT


def in_scope(precision: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    global _has_scopes
    _has_scopes, outer = True, _scope()
    _thread.precision = EXACT if outer == EXACT else precision
    try:
        return function(*args, **kwargs)
    finally:
        _thread.precision = outer


def at(precision: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls a function whose calls of attention name no precision. It opens a scope only if they would get another."""
    return function(*args, **kwargs) if precision == current() else in_scope(precision, function, *args, **kwargs)
