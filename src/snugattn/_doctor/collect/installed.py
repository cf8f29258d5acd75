"""The packages of an environment, read from its files alone."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from .. import binaries, known
from ..pasted import facts
from ..snapshot import Package, Torch
from . import libraries, metadata
from .interpreter import Interpreter

_RECORD_NAME = re.compile(r"(?P<name>[^-]+)(-(?P<version>[^-]+).*)?\.(dist|egg)-info")


def _text(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""


def _entries(folder: Path) -> list[Path]:
    with suppress(OSError):
        return sorted(folder.iterdir())
    return []


@dataclass(eq=False)
class _Found:
    package: Package
    folder: Path
    record: Path | None = None
    scanned: list[libraries.Scanned] = field(default_factory=list)

    def read(self, name: str) -> str:
        return "" if self.record is None else _text(self.record / name)


def _distributions(folder: Path) -> Iterator[_Found]:
    for entry in _entries(folder):
        # pip renames what it is about to delete to ~..., and may be stopped before it has.
        if (named := _RECORD_NAME.fullmatch(entry.name)) and not entry.name.startswith("~"):
            stated = (
                None if named["version"] else re.search(r"^Version: (\S+)", _text(entry / "PKG-INFO"), re.MULTILINE)
            )
            version = stated[1] if stated else named["version"]
            yield _Found(Package(known.canonical(named["name"]), version, location=str(folder)), folder, entry)


def _tops(folder: Path) -> Iterator[Path]:
    """Any other folder on the path may be a whole project or home, so there only plain packages count."""
    entries = _entries(folder)
    installed_into = folder.name.endswith("-packages") or any(entry.suffix == ".dist-info" for entry in entries)
    for entry in entries:
        if not entry.name.startswith("~") and (
            installed_into or binaries.NATIVE_NAME.search(entry.name) or os.access(entry / "__init__.py", os.F_OK)
        ):
            yield entry


def _give_out_libraries(found: list[_Found], tops: list[Path]) -> None:
    """To the distribution that lists each, or else its top-level folder. What is left becomes a package of its own."""
    by_file, by_top = {}, {}
    for one in reversed(found):
        for line in one.read("RECORD").splitlines():
            if binaries.NATIVE_NAME.search(path := line.partition(",")[0]):
                by_file[one.folder, path] = one
        for name in (one.package.name, *one.read("top_level.txt").split()):
            by_top[known.canonical(name)] = one
    for top in tops:
        name = known.canonical(top.name.partition(".")[0])
        for scanned in libraries.under(top):
            owner = by_file.get((top.parent, scanned.library.path))
            if owner is None:
                owner = next((one for one in found if (one.folder, one.package.name) == (top.parent, name)), None)
            if owner is None and name not in by_top:
                by_top[name] = _Found(Package(name, record="none", location=str(top.parent)), top.parent)
                found.append(by_top[name])
            (owner or by_top[name]).scanned.append(scanned)


def _module_in(folder: Path, name: str) -> Path | None:
    module = known.module(name)
    return next((x for x in (folder / module / "__init__.py", folder / f"{module}.py") if os.access(x, os.F_OK)), None)


def _add_watched(found: list[_Found], interpreter: Interpreter) -> None:
    """Those that no record lists, and those that something else is imported in place of."""
    for name, origin in interpreter.origins.items():
        recorded = [one for one in found if known.module(one.package.name) == known.module(name)]
        if not recorded and known.canonical(known.module(name)) == name:
            folder = origin.parents[origin.stem == "__init__"]
            found.append(_Found(Package(name, record="none", location=str(folder)), folder))
        elif recorded and (own := _module_in(recorded[0].folder, name)):
            winner = _module_in(Path(), name) or origin  # a script here would find that first
            recorded[0].package.shadowed_by = None if winner.samefile(own) else str(winner.absolute())


def _conda_packages(prefix: Path) -> Iterator[Package]:
    for entry in _entries(prefix / "conda-meta"):
        if entry.suffix == ".json" and entry.stem.count("-") >= 2:
            name, version, build = entry.stem.rsplit("-", 2)
            if known.canonical(name) in known.WATCHED or "py" in build:
                yield Package(known.canonical(name), version, "conda")


def _torch(interpreter: Interpreter, found: list[_Found]) -> Torch | None:
    origin = interpreter.origins.get("torch")
    stated = dict(
        re.findall(
            r"^(__version__|cuda|hip)\b[^=\n]*= *['\"]?([^'\"\s]+)",
            _text(origin.with_name("version.py")) if origin else "",
            re.MULTILINE,
        )
    )
    if "__version__" in stated:
        cuda, hip = (None if stated.get(key, "None") == "None" else stated[key] for key in ("cuda", "hip"))
        return Torch(stated["__version__"], cuda, hip, not cuda and not hip and "xpu" not in stated["__version__"])
    package = next((one.package for one in found if one.package.name == "torch"), None)
    return None if origin is None or package is None else facts.torch(package.version or "of unknown version")


def _note_missing_attention(found: list[_Found]) -> None:
    names = {one.package.name for one in found}
    for one in found:
        if one.package.name == "xformers" and "mslk" in metadata.requirements(one.read).keys() - names:
            one.package.no_attention = "its attention lives in the package mslk, which is not installed"


def _that_matter(packages: list[Package], python: str | None) -> list[Package]:
    """The rest are nobody's business, in a report that may be published."""
    versions = defaultdict(set)
    for package in packages:
        versions[package.name].add(package.version)
    return [
        package
        for package in packages
        if package.name in known.WATCHED
        or package.libraries
        or len(versions[package.name]) > 1
        or not facts.satisfies(python, package.needs.python)
    ]


def find(interpreter: Interpreter) -> tuple[Torch | None, list[Package], list[libraries.Scanned]]:
    found = [one for folder in interpreter.path for one in _distributions(folder)]
    _give_out_libraries(found, [top for folder in interpreter.path for top in _tops(folder)] + interpreter.editable)
    _add_watched(found, interpreter)
    _note_missing_attention(found)
    hidden_torches = [one for one in found if one.package.name == "torch" and one.scanned][1:]
    offering = [scanned for one in found if one not in hidden_torches for scanned in one.scanned]
    for one in found:
        if one.package.name != "torch":
            libraries.link(one.scanned, offering)
        if one.scanned:
            build_record = _text(one.folder / "xformers" / "cpp_lib.json") if one.package.name == "xformers" else ""
            metadata.add_build(one.package, one.read, one.scanned, build_record)
    packages = [*(one.package for one in found), *_conda_packages(interpreter.prefix)]
    return _torch(interpreter, found), _that_matter(packages, interpreter.python.version), offering
