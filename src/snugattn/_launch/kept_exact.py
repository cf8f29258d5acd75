"""`snugattn run --keep-exact`: finds the named modules as the program builds them, and runs them in an exact scope.

Like the patch, it is loaded in the middle of whatever import brought in torch, so it uses little of snugattn.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from .._core import permission
from .._core.precisions import EXACT


def forward_exactly(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """A kept module's `forward`. Pickles name this function, so it must keep its name and its place."""
    return permission.in_scope(EXACT, type(module).forward, module, *args, **kwargs)


def _may_attend(module: nn.Module) -> bool:
    return isinstance(module, nn.MultiheadAttention) or not type(module).__module__.startswith("torch.")


def _keep(module: nn.Module) -> None:
    """Replaces `forward` in the instance. torch.compile guards on that, as it does not on hooks."""
    own = vars(module).get("forward")
    if getattr(own, "func", None) in (forward_exactly, permission.in_scope):
        return
    kept = functools.partial(permission.in_scope, EXACT, own) if own else functools.partial(forward_exactly, module)
    vars(module)["forward"] = functools.update_wrapper(kept, module.forward, assigned=(), updated=())


class _Finder:
    """Sees each module join its parent. A model may be built from its leaves up or from its root down."""

    def __init__(self, names: Sequence[str], on_match: Callable[[str], None]) -> None:
        self._names, self._on_match = names, on_match
        self._places: weakref.WeakKeyDictionary[nn.Module, tuple[weakref.ref[nn.Module], str]]
        self._places = weakref.WeakKeyDictionary()

    def _path(self, module: nn.Module | None) -> str:
        """The module's name within the outermost one that is known to hold it."""
        parts: dict[nn.Module, str] = {}
        while module is not None and module in self._places and module not in parts:
            parent, parts[module] = self._places[module]
            module = parent()
        return ".".join(reversed(parts.values()))

    def notice(self, parent: nn.Module, name: str, module: nn.Module | None) -> None:
        if torch.compiler.is_compiling() or module is None:
            return
        if module in self._places and self._places[module][0]() is not None:  # as when a `ModuleList` is sliced
            return
        self._places[module] = weakref.ref(parent), name
        for path, inner in module.named_modules(prefix=self._path(module)):
            for wanted in self._names:
                if fnmatchcase(f".{path}.", f"*.{wanted}.*") and _may_attend(inner):
                    _keep(inner)
                    self._on_match(wanted)


def install(names: Sequence[str], on_match: Callable[[str], None]) -> RemovableHandle:
    """Keeps exact each module that is built from now on, if one of the names is a run of its dotted name's parts."""
    return nn.modules.module.register_module_module_registration_hook(_Finder(names, on_match).notice)
