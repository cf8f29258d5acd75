"""Wraps the ways into snugattn as their modules load. Without `--compare` nothing is wrapped, so no call pays for it.

This module is loaded as Python starts, so it imports torch and the observer only when they are needed.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ... import _counts
from ..._compat.import_hook import when_imported

if TYPE_CHECKING:
    from .observer import Observer

Function = Callable[..., Any]


class _Hooks:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        # By process, since a forked one must not write in its parent's record.
        self._observers: dict[int, Observer] = {}
        self._thread = threading.local()

    def _observer(self) -> Observer:
        process = os.getpid()
        if process not in self._observers:
            from .observer import Observer

            self._observers.setdefault(process, Observer(self._folder))
        return self._observers[process]

    def _observe(self, function: Function, is_attention: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        observer = self._observer()
        try:
            self._thread.inside = True
            return observer.observe(function, is_attention, args, kwargs)
        finally:
            self._thread.inside = False

    def watched(self, function: Function, is_attention: bool) -> Function:
        """Wraps a function that takes the arguments of `attention` if `is_attention`, and else those of PyTorch's."""
        from torch.compiler import is_compiling

        from ..._compat.torch_internals import never_compiled

        thread, observe = self._thread, self._observe
        uncompiled = never_compiled(lambda *call: observe(*call))

        @functools.wraps(function)
        def watching(*args: Any, **kwargs: Any) -> Any:
            if is_compiling() or getattr(thread, "inside", False):  # one way in may lead to another
                return function(*args, **kwargs)
            # `never_compiled` would import the compiler, which takes seconds.
            return (uncompiled if "torch._dynamo" in sys.modules else observe)(function, is_attention, args, kwargs)

        return watching

    def watched_serve(self, serve: Function) -> Function:
        """Wraps the patch's `serve`. It loads in the middle of an import that may be ours, so this imports none."""
        from torch.compiler import is_compiling

        @functools.cache
        def watching(precision: str | None) -> Function:
            return self.watched(lambda *args, **kwargs: serve(args, kwargs, precision), is_attention=False)

        @functools.wraps(serve)
        def serving(args: tuple[Any, ...], kwargs: dict[str, Any], precision: str | None = None) -> Any:
            return serve(args, kwargs, precision) if is_compiling() else watching(precision)(*args, **kwargs)

        return serving

    def watched_count(self, count: Callable[[str], None]) -> Callable[[str], None]:
        """Wraps the count of served calls, to keep our own out of it and to notice those that passed no wrapper."""

        def counting(backend: str) -> None:
            observer = self._observer()
            if not getattr(self._thread, "inside", False):
                observer.note_unseen(was_left=backend == _counts.STOCK)
            if observer.timing_thread != threading.get_ident():
                count(backend)

        return counting


def _rebind(module: str, name: str, wrap: Callable[[Function], Function]) -> None:
    when_imported(module, lambda: setattr(sys.modules[module], name, wrap(getattr(sys.modules[module], name))))


def install(folder: str) -> None:
    """Each function is rebound before any other module can import it, so xformers and transformers get the wrapper."""
    hooks = _Hooks(folder)
    _rebind(_counts.__name__, "count", hooks.watched_count)
    _rebind("snugattn._integrations.patch", "serve", hooks.watched_serve)
    _rebind(
        "snugattn._front.sdpa", "scaled_dot_product_attention", functools.partial(hooks.watched, is_attention=False)
    )
    _rebind("snugattn._front.api", "attention", functools.partial(hooks.watched, is_attention=True))
