"""Makes one of our packages answer to another library's name, in this process alone. No file is touched."""

from __future__ import annotations

import importlib
import importlib.abc
import importlib.util
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from .._compat.import_hook import WrappedLoader


class _Alias(importlib.abc.Loader):
    """Loads our own module under the other name, so that a class is the same class by either name."""

    def __init__(self, own: ModuleSpec) -> None:
        self._own = own

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(self._own.name)

    def get_code(self, name: str) -> CodeType:
        """Lets `python -m` run the module."""
        return self._own.loader.get_code(self._own.name)  # type: ignore[union-attr, no-any-return]


class _Unaware(WrappedLoader):
    """Loads a module as if the library of this name were not installed."""

    def __init__(self, own: Any, library: str) -> None:
        super().__init__(own, lambda: None)
        self._library = library

    def exec_module(self, module: ModuleType) -> None:
        loaded = sys.modules.get(self._library)
        sys.modules[self._library] = None  # type: ignore[assignment]
        try:
            super().exec_module(module)
        finally:
            del sys.modules[self._library]
            if loaded is not None:
                sys.modules[self._library] = loaded


def _distribution(name: str, version: str, modules: Iterable[str]) -> object:
    from importlib import metadata  # not at the top: every Python under `snugattn run` loads this module

    records = {
        "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\nSummary: Served by snugattn\n",
        "top_level.txt": "".join(f"{module}\n" for module in modules),
    }

    class Distribution(metadata.Distribution):
        def read_text(self, filename: str) -> str | None:
            return records.get(filename)

        def locate_file(self, path: Any) -> Any:
            return Path(__file__).parent.parent / path

    return Distribution()


def own_spec(name: str) -> ModuleSpec | None:
    """The spec of one of our modules, or None if we lack it or its parent."""
    try:
        return importlib.util.find_spec(name)
    except ModuleNotFoundError as error:
        if not name.startswith(f"{error.name}."):
            raise
        return None


class Finder(importlib.abc.MetaPathFinder):
    """Serves `import NAME`, its submodules and its distribution's metadata from our `package`.

    `clients` are the libraries that look for NAME only once, as they are imported. The finder answers only while
    `condition()` holds, and otherwise an installed library does. If the distribution has other top-level modules,
    `others` maps their names to ours. The modules that it is `hidden_from` would demand the library's compiled code if
    they found it, and do without if they do not.
    """

    def __init__(
        self,
        name: str,
        package: str,
        version: str,
        clients: Sequence[str] = (),
        others: Mapping[str, str] = {},
        hidden_from: Sequence[str] = (),
    ) -> None:
        self._name, self._version, self._clients, self._hidden_from = name, version, clients, hidden_from
        self._packages = {name: package, **others}
        self.condition: Callable[[], bool] = lambda: True

    def _serves(self, module: str) -> bool:
        return module.partition(".")[0] in self._packages

    def _own_name(self, module: str) -> str:
        top, dot, rest = module.partition(".")
        return self._packages[top] + dot + rest

    def _unaware(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        parent = name.rpartition(".")[0]
        if getattr(sys.modules.get(parent), "__name__", None) != parent:  # it is one of our own drop-ins
            return None
        if spec := PathFinder.find_spec(name, path):
            spec.loader = _Unaware(spec.loader, self._name)  # type: ignore[assignment]
        return spec

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        if name in self._hidden_from and self.condition():
            return self._unaware(name, path)
        own = own_spec(self._own_name(name)) if self._serves(name) and self.condition() else None
        if own is None:
            return None
        spec = ModuleSpec(name, _Alias(own), origin=own.origin)
        spec.submodule_search_locations = own.submodule_search_locations
        return spec

    def find_distributions(self, context: Any = None) -> Iterator[object]:
        """Yields our metadata, except in a search of certain folders, as pip makes before it removes something."""
        wanted, folders = getattr(context, "name", None) or self._name, getattr(context, "path", sys.path)
        is_ours = wanted.lower().replace("-", "_").replace(".", "_") == self._name
        if is_ours and folders is sys.path and self.condition():
            yield _distribution(self._name, self._version, self._packages)

    def install(self) -> None:
        """Puts the finder ahead of all others. If that comes too late, it warns the caller of its caller."""
        loaded = {name: module for name, module in list(sys.modules.items()) if self._serves(name)}
        foreign = [name for name, module in loaded.items() if getattr(module, "__name__", None) != self._own_name(name)]
        early = [name for name in self._packages if name in foreign and loaded[name] is not None]
        if self not in sys.meta_path or not self.condition():
            early += [client for client in self._clients if client in sys.modules]
        self.condition = lambda: True  # a program's own call outranks the terms on which `snugattn run` offered it
        sys.meta_path[:] = [self, *(finder for finder in sys.meta_path if finder is not self)]
        for name in foreign:
            del sys.modules[name]
        if early:
            warnings.warn(
                f"snugattn: {self._name}.install() came after the import of {' and '.join(early)}, so code that is "
                "already loaded will not use it. Call it first, or start the program with `snugattn run`.",
                RuntimeWarning,
                stacklevel=3,
            )
