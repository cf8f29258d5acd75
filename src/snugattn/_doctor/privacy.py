"""Takes user names and home folders out of what may be published."""

import getpass
import os
import re
from contextlib import suppress
from typing import Any

import msgspec

from .snapshot import Snapshot

# The name runs to the next separator. On Windows it may have spaces.
_HOME = re.compile(
    r"(?:\b[A-Za-z]:|/mnt/[a-z])[\\/]+Users[\\/]+(?P<windows>[^\\/\n\"':]{1,64}(?=[\\/])|[^\\/\s\"':]{1,64})"
    r"|(?:/[\w.-]{1,64}){0,4}/(?:home\d?|Users)/(?P<posix>[^\\/\s\"':]{1,64})"
    r"|(?<![\w.])/root\b",
    re.IGNORECASE,
)
# Nothing else in a snapshot is a path or a message, and a user may well be called torch or linux.
_FREE_TEXT = {
    *("cache", "compiler", "damage", "detail", "error", "executable", "headers", "location", "message", "shadowed_by")
}
_NOBODY = {"root", "user"}


def _rewritten(value: Any, rewrite: Any, free: bool = False) -> Any:
    if isinstance(value, dict):
        return {key: _rewritten(item, rewrite, key in _FREE_TEXT) for key, item in value.items()}
    if isinstance(value, list):
        return [_rewritten(item, rewrite) for item in value]
    return rewrite(value) if free and isinstance(value, str) else value


def anonymous(snapshot: Snapshot) -> Snapshot:
    names = set()
    with suppress(OSError, KeyError, ImportError):
        names.add(getpass.getuser())
    home = os.path.expanduser("~").rstrip("\\/")  # noqa: PTH111 - pathlib raises where there is no home

    def tilde(found: re.Match[str]) -> str:
        names.update(filter(None, found.groups()))
        return "~"

    def without_homes(text: str) -> str:
        return _HOME.sub(tilde, re.sub(re.escape(home) + r"(?![\w.-])", "~", text) if home else text)

    def without_names(text: str) -> str:
        """Where a name is a folder or the end of one, as in /data/NAME/venv or /tmp/torchinductor_NAME."""
        for name in sorted(names - _NOBODY, key=len, reverse=True):
            part = rf"(?<=[\\/_-])(?<!-packages[\\/]){re.escape(name)}(?![A-Za-z0-9])|\b{re.escape(name)}(?=@)"
            text = re.sub(part, "USER", text, flags=re.IGNORECASE)
        return text

    data = _rewritten(_rewritten(msgspec.to_builtins(snapshot), without_homes), without_names)
    return msgspec.convert(data, Snapshot)
