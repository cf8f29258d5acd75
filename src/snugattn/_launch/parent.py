"""Starts the program, passes signals on to it, and ends as it did."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from . import tally

_STARTUP = Path(__file__).parent / "startup"
_NAMES = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2")
_PASSED_ON = {getattr(signal, name) for name in _NAMES if hasattr(signal, name)}
_FROM_KEYS = {getattr(signal, name) for name in ("SIGINT", "SIGQUIT") if hasattr(signal, name)}


def command_for(words: Sequence[str]) -> list[str]:
    """Python's own arguments go to this Python. A program is looked for in this environment, then on PATH."""
    first = words[0]
    if first.startswith("-") or (first.endswith((".py", ".pyz")) and Path(first).is_file()):
        return [sys.executable, *words]
    folders = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)])
    if program := shutil.which(first, path=folders):
        return [program, *words[1:]]
    if Path(first).exists():
        return [sys.executable, *words]
    raise FileNotFoundError(f"{first} is neither a file nor a program on PATH")


def _wait(child: subprocess.Popen[bytes]) -> int:
    """A terminal sends Ctrl-C to the child too, and a second one would cut its clean-up short."""
    if not hasattr(signal, "sigwaitinfo"):  # the sender cannot be known
        for number in _PASSED_ON:
            signal.signal(number, signal.SIG_IGN if number in _FROM_KEYS else lambda sent, _: child.send_signal(sent))
        return child.wait()
    awaited = {*_PASSED_ON, signal.SIGCHLD}
    signal.signal(signal.SIGCHLD, lambda *_: None)  # one that is ignored may never be delivered
    signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    while child.poll() is None:
        sent = signal.sigwaitinfo(awaited)
        if sent.si_signo in _PASSED_ON and not (sent.si_signo in _FROM_KEYS and sent.si_code > 0):  # from the kernel
            child.send_signal(sent.si_signo)
    return child.returncode


def run(command: Sequence[str]) -> tuple[int, list[Counter[str]]]:
    """(the exit code, or minus the signal that ended it; the calls served in each of its processes)."""
    with tempfile.TemporaryDirectory(prefix="snugattn-", ignore_cleanup_errors=True) as folder:
        paths = os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")]))
        environment = os.environ | {"PYTHONPATH": paths, tally.VARIABLE: folder}
        code = _wait(subprocess.Popen(command, env=environment, close_fds=False))
        return code, tally.read(folder) if Path(folder).is_dir() else []


def end_as(code: int) -> NoReturn:
    if code < 0:
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-code})
        signal.raise_signal(-code)
        code = 128 - code  # as a shell reports it, should this process survive: a container's first one does
    sys.exit(code)
