"""Finds an installed copy of a library, and keeps the parts that our drop-in lacks within the program's reach."""

import importlib.util
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from ..._compat.import_hook import WrappedLoader
from ..._dropin.finder import own_spec


class _Search(threading.local):
    is_on = False


search = _Search()  # our finders must not answer during one, though another finder may well ask them


def find(library: str) -> ModuleSpec | None:
    """What `import library` would find without our drop-ins. None if it would fail."""
    search.is_on = True
    try:
        for finder in list(sys.meta_path):
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(library, None, None)):
                return spec
    except Exception:  # a program may bar a library with a finder that raises
        return None
    finally:
        search.is_on = False
    return None


def _lend_names(ours: ModuleType, twin: ModuleSpec) -> None:
    """Makes one of our modules look in its installed twin for the names that it lacks. The twin loads at the first."""
    loaded: list[ModuleType] = []
    own_fallback = vars(ours).get("__getattr__")

    def borrow(name: str) -> Any:
        if own_fallback:
            with suppress(AttributeError):
                return own_fallback(name)
        missing = AttributeError(f"module {twin.name!r} has no attribute {name!r}")
        # Pickle and others ask every module for names. The twin is loaded only for one that it may have.
        if name.startswith("__") or name.encode() not in Path(str(twin.origin)).read_bytes():
            raise missing
        if not loaded:
            loaded.append(importlib.util.module_from_spec(twin))
            try:
                twin.loader.exec_module(loaded[0])  # type: ignore[union-attr]
            except Exception as error:
                loaded[0] = ModuleType(twin.name)
                raise missing from error
        return getattr(loaded[0], name)

    vars(ours)["__getattr__"] = borrow


def _twin(submodule: str, copy: ModuleSpec) -> ModuleSpec | None:
    """The installed copy's own spec for a submodule, whose name is given without the package's."""
    folders = [str(Path(folder, *submodule.split(".")[:-1])) for folder in copy.submodule_search_locations or ()]
    return PathFinder.find_spec(f"{copy.name}.{submodule}", folders)


def lacking(submodule: str, own_package: str, copy: ModuleSpec) -> ModuleSpec | None:
    """The installed copy's submodule, if our package has none of that name."""
    return None if own_spec(f"{own_package}.{submodule}") else _twin(submodule, copy)


def completed(submodule: str, own_package: str, path: Sequence[str] | None, copy: ModuleSpec) -> ModuleSpec | None:
    """Our submodule, which will borrow names from the installed copy's. None if either lacks it, or for a package."""
    name, twin = f"{own_package}.{submodule}", _twin(submodule, copy)
    own = PathFinder.find_spec(name, path)
    if own is None or twin is None or twin.submodule_search_locations is not None:
        return None
    own.loader = WrappedLoader(own.loader, lambda: _lend_names(sys.modules[name], twin))  # type: ignore[assignment]
    return own
