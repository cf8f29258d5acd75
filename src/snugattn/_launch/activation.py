"""Switches snugattn on in a Python that starts under `snugattn run`.

It does not import torch, since programs set environment variables before they do. The patch waits for their import.
"""

import atexit
import os
import sys
from collections.abc import Callable
from contextlib import suppress

from .. import _counts
from .._compat.import_hook import when_imported
from .._compat.requirements import check_torch_without_importing, require_torch
from . import call_counts, comfyui_attention, compare, int8_options, subprocesses
from .drop_ins import hints, provider
from .startup.snugattn_notices import FOLDER_VARIABLE, say_left_alone, say_once

_torch_is_unfit = False
_is_patched = False


def _leave_alone(error: Exception) -> None:
    say_left_alone(error if isinstance(error, ImportError) else f"snugattn failed to load ({error!r})")


def _torch_passes(check: Callable[[], None]) -> bool:
    """Runs a check of the installed torch. After one failure, which is reported, it always returns False."""
    global _torch_is_unfit
    if not _torch_is_unfit:
        try:
            check()
        except Exception as error:
            _torch_is_unfit = True
            _leave_alone(error)
    return not _torch_is_unfit


def _patch(int8: int8_options.Int8Options) -> None:
    global _is_patched
    if _torch_passes(require_torch):
        try:
            from .._integrations.patch import patch_torch

            if int8.kept_exact:
                int8_options.keep_exact(int8.kept_exact, os.environ.get(FOLDER_VARIABLE, ""))
            patch_torch(int8.precision)
            _is_patched = True
        except Exception as error:
            _leave_alone(error)


def _announce(backend: str) -> None:
    """Prints a notice at the first attention call, since a server never exits and so never prints the summary."""
    _counts.listeners = [listener for listener in _counts.listeners if listener is not _announce]
    say_once(f"serving this program's attention; the first call went to {_counts.destination(backend)}", "first call")


def _summarize_at_exit(folder: str, standard_error: os.stat_result) -> None:
    """Prints the summary from the program's own process where it can, so that it comes before the shell's prompt."""
    with suppress(AttributeError, OSError, ValueError):  # then the watcher process of `posix` prints it
        if os.environ.get(call_counts.PROGRAM_VARIABLE) == str(os.getpid()) and os.path.samestat(
            os.fstat(2), standard_error
        ):
            sys.stdout.flush()
            sys.stderr.flush()
            if sys.__stderr__ is not None and not sys.__stderr__.closed:
                call_counts.summarize(folder)


def switch_on() -> None:
    int8 = int8_options.Int8Options.of(os.environ)
    _counts.listeners.append(_announce)
    if folder := os.environ.get(FOLDER_VARIABLE):
        _counts.listeners.append(call_counts.CallCounts(folder).add)
        with suppress(OSError):
            atexit.register(_summarize_at_exit, folder, os.fstat(2))
        atexit.register(hints.note_failure)  # the last to be registered runs first
        if os.environ.get(compare.VARIABLE):
            from .compare import hooks

            hooks.install(folder)
        if int8.measures_error:
            int8_options.measure_error(folder)
    subprocesses.install_hooks()
    # Libraries ask for xformers before they import torch, and with an old torch they must find their own.
    provider.install(lambda: _torch_passes(check_torch_without_importing))
    comfyui_attention.install_hooks(lambda: _is_patched)
    when_imported("torch", lambda: _patch(int8))
