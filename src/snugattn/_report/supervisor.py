"""Runs the worker, and starts it again at the next row whenever one ends it. This process never imports torch."""

from __future__ import annotations

import re
import sys
import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .._doctor.collect import child_process
from .._doctor.pasted import frames, tracebacks
from .._doctor.snapshot import Failure
from . import steps

# The worker gets this process's search path, so it finds the same snugattn and the same torch.
_START = (
    f"import sys; sys.path[:] = sys.argv[3:]; from {__package__}.worker import main; "
    "main(int(sys.argv[1]), float(sys.argv[2]))"
)
# One step counts as a hang after this many seconds, or this share of the whole time if that is more.
_LEAST_PATIENCE, _SHARE_OF_PATIENCE = 120, 0.4
_OUT_OF_MEMORY = re.compile(
    r"out of memory|OutOfMemory|^MemoryError|can't allocate memory|not enough memory|ALLOC_FAIL"
)
_DUMP = re.compile(r"^(?:Fatal Python error|Windows fatal exception|Timeout \().*", re.MULTILINE)  # faulthandler's
_LAST_WORDS = 3  # lines


class Trouble(NamedTuple):
    row: int | None
    step: str
    outcome: str  # "error", "out of memory", "crash", "hang" or "out of time"
    detail: str  # how the process ended, if it did
    failure: Failure  # as it was printed, so it is private


@dataclass
class Measurements:
    cards: list[dict[str, str]] | None = None  # that torch sees
    machine: dict[str, Any] = field(default_factory=dict)
    rows: list[dict[str, Any]] = field(default_factory=list)
    troubles: list[Trouble] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def _death(result: child_process.ChildResult, patience: float) -> tuple[str, str, Failure]:
    """The outcome, the detail and the failure of a worker that did not end by itself."""
    if result.code is None:
        return "out of time", "", Failure("")
    dump = _DUMP.search(result.output)
    said, stacks = (result.output[: dump.start()], result.output[dump.end() :]) if dump else (result.output, "")
    # The thread that crashed, or else the main one, which is listed last. Each has its deepest frame first.
    threads = re.split(r"^(?=Thread |Current thread )", stacks, flags=re.MULTILINE)
    stack = next((thread for thread in threads if thread.startswith("Current")), threads[-1])
    found = [frame for frame in map(frames.frame, reversed(stack.splitlines())) if frame]
    if dump and dump[0].startswith("Timeout"):
        return "hang", f"no answer within {patience:g} s", Failure("", found)
    last_words = [*said.splitlines()[-_LAST_WORDS:], *([dump[0]] if dump else [])]
    return "crash", result.summary, Failure("\n".join(last_words), found)


def _take(result: child_process.ChildResult, patience: float, found: Measurements) -> int | None:
    """Adds what one worker said. Returns the row that it ended in, or None if it ended outside the rows."""
    row: int | None = None
    step, explained = steps.START, False
    for event in result.events:
        if "step" in event:
            row, step, explained = event["row"], event["step"], event["step"] == steps.EXIT and result.code == 0
        elif "cards" in event:
            found.cards = event["cards"]
        elif "machine" in event:
            found.machine = event["machine"] | found.machine
        elif "rows" in event:
            found.rows = found.rows or event["rows"]
        elif "warning" in event:
            found.warnings.append(event["warning"])
        elif "failure" in event:
            failure, explained = tracebacks.of_exception(event["failure"]), True
            outcome = "out of memory" if _OUT_OF_MEMORY.search(failure.message) else "error"
            found.troubles.append(Trouble(row, step, outcome, "", failure))
        elif row is not None:
            found.rows[row] |= event["found"]
    if not explained or result.code is None:
        found.troubles.append(Trouble(row, step, *_death(result, patience)))
    return row


def measure(seconds: float) -> Measurements:
    """Measures as many rows as `seconds` allow."""
    found, first = Measurements(), 0
    deadline, patience = time.monotonic() + seconds, max(_LEAST_PATIENCE, seconds * _SHARE_OF_PATIENCE)
    while True:
        command = [sys.executable, "-c", _START, str(first), str(patience), *map(str, sys.path)]
        result = child_process.run(command, deadline - time.monotonic())
        row = _take(result, patience, found)
        if row is None or row + 1 == len(found.rows) or result.code is None:
            return found
        first = row + 1
