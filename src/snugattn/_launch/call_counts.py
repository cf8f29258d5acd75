"""Counts the calls that each back end serves under `snugattn run`, and prints the summary.

Each process counts in a memory-mapped file of its own, so its counts survive however it ends.
"""

from __future__ import annotations

import os
import shutil
import struct
from collections import Counter
from pathlib import Path

from .._backends import registry
from .._counts import STOCK
from . import int8_options, mapped_file
from .compare import RECORD_PREFIX
from .drop_ins import hints
from .startup.snugattn_notices import say

PROGRAM_VARIABLE = "_SNUGATTN_PROGRAM"  # the id of the process that `snugattn run` became, which prints the summary

_SLOTS = {name: slot for slot, name in enumerate((*registry.NAMES, STOCK))}
_COUNTS = struct.Struct(f"{len(_SLOTS)}q")


class CallCounts:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._counts: memoryview | None = None
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=lambda: setattr(self, "_counts", None))

    def add(self, backend: str) -> None:
        if self._counts is None:
            self._counts = memoryview(mapped_file.zeros(self._folder, _COUNTS.size)).cast("q")
        self._counts[_SLOTS[backend]] += 1


def read(folder: str) -> list[Counter[str]]:
    """The calls by back end, for each process that served any."""
    contents = [file.read_bytes() for file in Path(folder).iterdir()]
    return [+Counter(dict(zip(_SLOTS, _COUNTS.unpack(x), strict=True))) for x in contents if len(x) == _COUNTS.size]


def _summary(processes: list[Counter[str]]) -> str:
    total = sum(processes, Counter[str]())
    if not total:
        return (
            "no attention call was served. The program made none through PyTorch's attention or a drop-in, or it ran "
            "in a Python that lacks snugattn, or in one that a shell started and that ignores PYTHONPATH (it has a "
            "._pth file, -E, -I or -S)."
        )
    left = total.pop(STOCK, 0)
    shares = ", ".join(f"{backend} {count}" for backend, count in total.most_common()) or "none"
    shares += f"; left to PyTorch, since we have no kernel for this device: {left}" * bool(left)
    return f"attention calls served{f' in {len(processes)} processes' if len(processes) > 1 else ''}: {shares}"


def summarize(folder: str) -> None:
    """Prints the run's summary and removes its folder. If the folder is gone, the summary has been printed."""
    if folder and Path(folder).is_dir():
        say(_summary(read(folder)))
        if any(Path(folder).glob(f"{RECORD_PREFIX}*")):
            from .compare import records, report

            for line in report.lines(records.read(folder)):
                say(line)
        for line in (*int8_options.lines(folder), *hints.lines(folder)):
            say(line)
        shutil.rmtree(folder, ignore_errors=True)
