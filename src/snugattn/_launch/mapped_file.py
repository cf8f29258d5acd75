"""Memory that is a file in the run's folder, so that what a process writes there survives however it ends."""

from __future__ import annotations

import mmap
import os
import tempfile


def zeros(folder: str, size: int, prefix: str | None = None) -> mmap.mmap | bytearray:
    """A new file of zeros, mapped for writing."""
    try:
        with os.fdopen(tempfile.mkstemp(prefix=prefix, dir=folder)[0], "r+b", buffering=0) as file:
            file.write(bytes(size))
            return mmap.mmap(file.fileno(), size)
    except (OSError, ValueError):  # the process has outlived `snugattn run`, or is on another machine
        return bytearray(size)
