"""Decides, in each Python under `snugattn run`, whether a library's name gives our drop-in or an installed copy.

It decides when the program first asks, since only then is `sys.path` complete.
"""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from ..._compat.import_hook import WrappedLoader
from ..startup.snugattn_notices import say_once
from . import choices, hints, installed
from .catalog import DROP_INS, plain


class _Trial(WrappedLoader):
    """Loads an installed copy, and calls `otherwise` if that fails."""

    def __init__(self, own: Any, then: Callable[[], object], otherwise: Callable[[Exception], None]) -> None:
        super().__init__(own, then)
        self._otherwise = otherwise

    def exec_module(self, module: ModuleType) -> None:
        try:
            super().exec_module(module)
        except Exception as error:
            self._otherwise(error)


class _Provider:
    """The import finder that goes ahead of a drop-in's own, which answers only if `stands_in()`."""

    def __init__(self, library: str, choice: str | None, can_serve: Callable[[], bool]) -> None:
        self._library, self._drop_in, self._choice, self._can_serve = library, DROP_INS[library], choice, can_serve
        self._is_wanted = choice == choices.PROVIDED

    def _copy(self) -> ModuleSpec | None:
        """The installed copy. A folder with no `__init__.py`, as flash-attn 4 has, is none."""
        spec = installed.find(self._library)
        return spec if spec and spec.origin else None

    def stands_in(self) -> bool:
        if installed.search.is_on:
            return False
        if not self._is_wanted and self._choice == choices.NAMED:
            self._is_wanted = self._copy() is None
        return self._is_wanted and self._can_serve()

    def _note_search(self) -> None:
        if self.stands_in() or self._copy():
            hints.note_found(self._library)
        elif self._can_serve():
            hints.note_missed(self._library, in_part=installed.find(self._library) is not None)

    def _take_calls(self) -> None:
        try:
            if self._drop_in.take_calls and self._can_serve():
                self._drop_in.take_calls(sys.modules[self._library])
        except Exception as error:
            say_once(f"the installed {self._library} keeps its own attention: snugattn failed to load ({error!r})")

    def _replace(self, error: Exception) -> None:
        """Imports our drop-in, in the middle of the import of a copy that has turned out to be broken."""
        if not self._can_serve():
            raise error
        for name in [name for name in list(sys.modules) if name.partition(".")[0] == self._library]:
            del sys.modules[name]
        self._is_wanted = True
        importlib.import_module(self._library)
        say_once(f"taking the place of the installed {self._library}, which does not import: {error!r}", self._library)

    def _submodule(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        """Fills the gaps of our drop-in from an installed copy that it stands in for."""
        package, copy = self._drop_in.package, self.stands_in() and installed.find(self._library)
        if not copy:
            return None
        if name.startswith(package):
            return installed.completed(name.removeprefix(f"{package}."), package, path, copy)
        return installed.lacking(name.partition(".")[2], package, copy)

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        if installed.search.is_on:
            return None
        if name.startswith((f"{self._library}.", f"{self._drop_in.package}.")):
            return self._submodule(name, path)
        if name != self._library:
            return None
        self._note_search()
        copy = None if self.stands_in() else self._copy()
        # A lone file of that name is the program's own.
        if not (copy and copy.submodule_search_locations and self._drop_in.provided == "if needed"):
            return None
        copy.loader = _Trial(copy.loader, self._take_calls, self._replace)  # type: ignore[assignment]
        return copy

    def find_distributions(self, context: Any = None) -> Iterator[object]:
        """Finds nothing, but notes that the program asked for the library's version."""
        if plain(getattr(context, "name", None) or "") == self._library and context.path is sys.path:
            self._note_search()
        return iter(())


def install(can_serve: Callable[[], bool]) -> None:
    """Offers the drop-ins that this process should have, for as long as `can_serve()` holds."""
    chosen = choices.for_program(sys.orig_argv[1:])
    if chosen:  # a worker's own arguments name nothing
        os.environ[choices.VARIABLE] = choices.encoded(chosen)
    for library, drop_in in DROP_INS.items():
        if chosen.get(library) == choices.WITHHELD:
            continue
        if drop_in.provided == "always":
            drop_in.offer(can_serve)
        else:
            provider = _Provider(library, chosen.get(library), can_serve)
            drop_in.offer(provider.stands_in)
            sys.meta_path.insert(0, provider)
