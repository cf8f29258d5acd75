"""Each process's count of calls, in a mapped file of its own, so that it is known however the process ends."""

from __future__ import annotations

import mmap
import os
import struct
import tempfile
from collections import Counter
from pathlib import Path

VARIABLE = "_SNUGATTN_TALLY"  # the folder

# Dispatch's back ends, named again because neither the parent nor a starting child may import torch.
_PLACES = {name: place for place, name in enumerate(("hopper", "triton", "torch", "tiled"))}
_COUNTS = struct.Struct(f"{len(_PLACES)}q")


class Tally:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._counts: memoryview | None = None
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=lambda: setattr(self, "_counts", None))

    def _open(self) -> memoryview:
        try:
            with os.fdopen(tempfile.mkstemp(dir=self._folder)[0], "r+b", buffering=0) as file:
                file.write(bytes(_COUNTS.size))
                return memoryview(mmap.mmap(file.fileno(), _COUNTS.size)).cast("q")
        except (OSError, ValueError):  # the process has outlived `snugattn run`, or is on another machine
            return memoryview(bytearray(_COUNTS.size)).cast("q")

    def add(self, backend: str) -> None:
        if self._counts is None:
            self._counts = self._open()
        self._counts[_PLACES[backend]] += 1


def read(folder: str) -> list[Counter[str]]:
    """For each process that served a call."""
    contents = [file.read_bytes() for file in Path(folder).iterdir()]
    return [+Counter(dict(zip(_PLACES, _COUNTS.unpack(x), strict=True))) for x in contents if len(x) == _COUNTS.size]
