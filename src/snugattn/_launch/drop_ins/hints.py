"""Notes that the program looked in vain for a library that `--provide` would have given it, and says so at the end.

Libraries such as transformers probe for flash-attn whenever they are imported, which means nothing. So a search counts
if the program's own code made it, or if the program then ended with an error that names the library.
"""

import os
import re
import sys
from contextlib import suppress
from pathlib import Path

from ..startup.snugattn_notices import FOLDER_VARIABLE
from .catalog import DROP_INS, plain

_FOUND, _MISSED, _FATAL = "found", "missed", "fatal"
_MACHINERY = re.compile(r"(_frozen_)?importlib|pkgutil|snugattn|six$|wrapt")
_PROBERS = ("comfy", "diffusers", "kornia", "transformers")  # wherever they are installed
_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}

_missed: set[str] = set()  # by any code in this process


def _mark(event: str, library: str) -> None:
    """Leaves an empty file in the run's folder, which outlasts this process however it ends."""
    if folder := os.environ.get(FOLDER_VARIABLE):
        with suppress(OSError):
            Path(folder, f"{event}-{library}").touch()


def _program_is_asking() -> bool:
    """Whether the code that called the import machinery is the program's own, and not an installed library's."""
    import inspect  # not at the top: every Python under `snugattn run` loads this module

    frame = inspect.currentframe()
    while frame and _MACHINERY.match(str(frame.f_globals.get("__name__"))):
        frame = frame.f_back
    if frame is None:
        return False
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    main = str(getattr(sys.modules.get("__main__"), "__package__", "")).partition(".")[0]
    is_installed = not _LIBRARY_FOLDERS.isdisjoint(Path(frame.f_code.co_filename).parts)
    return package not in _PROBERS and (package in ("__main__", main) or not is_installed)


def note_found(library: str) -> None:
    if _program_is_asking():
        _mark(_FOUND, library)


def note_missed(library: str, in_part: bool) -> None:
    """`in_part` says that a folder of that name was found, which may hold all that the program wants."""
    _missed.add(library)
    if not in_part and _program_is_asking():
        _mark(_MISSED, library)


def note_failure() -> None:
    """Notes the missed libraries that an uncaught error names, in its message or the line that raised it."""
    error = getattr(sys, "last_value", None)
    if _missed and error is not None:
        import traceback

        lines = [frame.line or "" for frame in traceback.extract_tb(error.__traceback__)[-1:]]
        text = plain("\n".join([*lines, *traceback.format_exception_only(error)]))
        for library in _missed:
            if re.search(DROP_INS[library].name, text):
                _mark(_FATAL, library)


def lines(folder: str) -> list[str]:
    """The hints for the run's summary."""

    def happened(library: str | None, *events: str) -> bool:
        return any(Path(folder, f"{event}-{library}").exists() for event in events)

    return [
        f"the program looked for {library}, which is not installed. To give it snugattn's, start it with "
        f"`snugattn run --provide {library}`"
        for library, drop_in in DROP_INS.items()
        if happened(library, _FATAL)
        or (happened(library, _MISSED) and not happened(drop_in.fallback, _FOUND, _MISSED, _FATAL))
    ]
