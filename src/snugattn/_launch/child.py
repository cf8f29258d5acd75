"""What a Python does as it starts under `snugattn run`. It imports no torch: programs set variables before they do."""

import os

from .. import _counts, xformers
from .._compat.import_hook import when_imported
from . import tally


def _patch() -> None:
    from .._integrations.patch import patch_torch

    patch_torch()


def switch_on() -> None:
    folder = os.environ.get(tally.VARIABLE)
    if folder:
        _counts.listeners.append(tally.Tally(folder).add)
    xformers.install()
    when_imported("torch", _patch)
