"""Starts the user's program for `snugattn run`, in an environment that switches snugattn on."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
from collections.abc import Mapping, Sequence
from typing import NoReturn

from . import call_counts, compare, int8_options, interpreters, isolated
from .drop_ins import choices
from .startup.snugattn_notices import FOLDER_VARIABLE, say


def _shared_folder() -> str:
    try:
        return tempfile.mkdtemp(prefix="snugattn-")
    except OSError as error:
        say(f"calls will not be counted: {error}")
        return ""


def _reached(command: list[str], environment: Mapping[str, str]) -> list[str]:
    """The command, with our main script if it needs that. Warns now if its Python is known to be out of reach."""
    if isolated.is_embedded(sys.executable) and isolated.python_of(command, environment) is None:
        say(
            f"{sys.executable} has a ._pth file and ignores PYTHONPATH, so it is not served if a shell or batch file "
            "starts it. In that file, put `-m snugattn run` after the Python's name."
        )
    try:
        return isolated.reach(command, environment) or command
    except isolated.Unreachable as error:
        say(str(error))
        return command


def run(
    words: Sequence[str],
    comparing: bool = False,
    chosen: Mapping[str, str] = {},
    int8: int8_options.Int8Options = int8_options.DEFAULTS,
) -> NoReturn:
    """Runs the program with the `chosen` drop-ins, and exits with its status. Raises OSError if it cannot start."""
    command, folder = interpreters.command_for(words), _shared_folder()
    paths = os.pathsep.join(filter(None, [str(isolated.STARTUP), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths, FOLDER_VARIABLE: folder, compare.VARIABLE: "1" * comparing}
    environment[choices.VARIABLE] = choices.encoded({**choices.for_program(words), **chosen})
    environment |= int8.variables()
    int8_options.prepare(int8, folder)
    try:
        command = _reached(command, environment)
        if interpreters.WINDOWS:
            from . import windows

            code = windows.wait_for(command, environment)
            call_counts.summarize(folder)
            sys.exit(code)
        from . import posix

        posix.exec_program(command, environment, folder)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
