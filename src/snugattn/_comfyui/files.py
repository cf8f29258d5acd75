"""Writes the custom node's two files into a ComfyUI folder."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path

from .._compat.requirements import package_folders

FOLDER = "ComfyUI-snugattn"  # no module can have this name, so the folder never shadows the package

_PRESTARTUP = """\
import importlib.machinery
import importlib.util
import logging
import sys

# Where snugattn and its dependencies are, for a Python that lacks them.
FOLDERS = {folders!a}

try:
    if not getattr(importlib.util.find_spec("snugattn"), "origin", None):
        spec = importlib.machinery.PathFinder.find_spec("snugattn", FOLDERS)
        if not getattr(spec, "origin", None):
            raise ImportError("snugattn is not installed. Install it and run `snugattn comfyui`, or delete this folder")
        sys.modules["snugattn"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["snugattn"])
    from snugattn._comfyui.startup import start

    start(FOLDERS, per_model={per_model})
except Exception as error:
    logging.warning("snugattn: ComfyUI keeps its own attention. %s: %s", __file__, error)
"""
_INIT = """\
try:
    from snugattn._comfyui.node import NODE_CLASS_MAPPINGS, NODE_DISPLAY_NAME_MAPPINGS
except Exception:  # prestartup_script.py has said why
    NODE_CLASS_MAPPINGS = {}
"""


def node_folder(path: Path) -> Path:
    """The node's folder, given ComfyUI's folder, the portable build's, or `custom_nodes`."""
    path = Path(os.path.abspath(path))  # noqa: PTH100 - custom_nodes may be a link to a folder of another name
    if not path.is_dir():
        raise NotADirectoryError(f"{path} is not a folder" if path.exists() else f"{path} does not exist")
    if path.name.lower() == "custom_nodes":
        return path / FOLDER
    for sign in ("comfy/cli_args.py", "custom_nodes"):  # a base directory has only the second
        for folder in (path, path / "ComfyUI"):
            if (folder / sign).exists():
                return folder / "custom_nodes" / FOLDER
    raise NotADirectoryError(f"{path} is not a ComfyUI folder: it holds neither custom_nodes nor ComfyUI")


def _signed(body: bytes) -> bytes:
    """A file's content, whose first line has a digest of the rest."""
    digest = hashlib.sha256(body).hexdigest()[:16]
    return f"# Written by `snugattn comfyui`, which will not replace it once edited. {digest}\n".encode() + body


def _is_ours(file: Path) -> bool:
    if file.is_symlink() or not file.is_file():
        return False
    content = file.read_bytes().replace(b"\r\n", b"\n")  # git may have changed the line ends
    return content == _signed(content.partition(b"\n")[2])


def _replace(file: Path, content: bytes) -> None:
    """Writes the whole file or none of it, since half of one would pass for the user's edit."""
    draft = file.with_name(f"{file.name}.{os.urandom(8).hex()}.tmp")
    try:
        draft.write_bytes(content)
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)


def write(folder: Path, per_model: bool) -> None:
    """Writes or updates the node. If a file that is not ours is in the way, it raises before it writes anything."""
    folders = list(dict.fromkeys(package_folders().values()))
    bodies = {
        folder / "prestartup_script.py": _PRESTARTUP.format(folders=folders, per_model=per_model),
        folder / "__init__.py": _INIT,
    }
    if foreign := [str(file) for file in bodies if os.path.lexists(file) and not _is_ours(file)]:
        raise FileExistsError(
            f"nothing was written, because snugattn did not write {' and '.join(foreign)} as found there. "
            "Move that away, and run the command again"
        )
    folder.mkdir(parents=True, exist_ok=True)
    for file, body in bodies.items():
        _replace(file, _signed(body.encode("ascii")))
