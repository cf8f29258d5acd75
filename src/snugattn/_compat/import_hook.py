"""Runs a callback once a module has been imported, without importing it."""

from __future__ import annotations

import importlib.util
import sys
import threading
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class WrappedLoader:
    """Wraps a module's own loader, to run the callback after the module."""

    def __init__(self, own: Any, then: Callable[[], object]) -> None:
        self._own, self._then = own, then

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._own
        self._own.exec_module(module)
        self._then()


class _Watcher(threading.local):
    _asking = False

    def __init__(self, name: str, then: Callable[[], object]) -> None:
        self._name, self._then = name, then

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self._name or self._asking or name in sys.modules:
            return None
        self._asking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._asking = False
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = WrappedLoader(spec.loader, self._then)  # type: ignore[assignment]
        return spec


def when_imported(name: str, then: Callable[[], object]) -> None:
    """Calls `then` now if the module is loaded, or else right after. A failure is logged, and breaks no import."""

    def guarded() -> None:
        try:
            then()
        except Exception as error:
            import logging  # not at the top: every Python under `snugattn run` loads this module

            logging.getLogger("snugattn").warning("snugattn: could not attach to %s (%r)", name, error)

    if sys.modules.get(name) is not None:
        guarded()
    else:
        sys.meta_path.insert(0, _Watcher(name, guarded))
