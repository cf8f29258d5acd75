"""Errors and their frames, as Python, rich, IPython and faulthandler print them."""

import re
from collections.abc import Iterator

from .. import known
from ..snapshot import Failure, Frame
from .text import cleaned

_FRAMES = (
    re.compile(r"File [\"'](?P<path>[^\"']{1,500})[\"'], line \d+(?:,? in (?P<function>\S+))?"),
    re.compile(r"^(?:File )?(?P<path>.{1,500}?\.py)(?::\d+,? ?| )in ?(?P<function>[\w.<>]+)"),
)
_PATH_FIRST = re.compile(r"/|[A-Za-z]:\\|File [\"']")
_START = re.compile(r"Traceback \(most recent call last\)|most recent call first")
# A raised exception, or a message that native code prints before it exits. Lines of source code match neither.
_ERROR = re.compile(
    r"^(?:\[\w{1,20}\]: |E |!!! Exception during processing ?!!! )?"
    r"((?:[\w.]{0,80}(?:Error|Exception|OutOfResources)(?::|$)|CUDA [Ee]rror\b|FATAL: |No operator found).*)"
)
_ANYWHERE = re.compile(
    r"no kernel image is available|undefined symbol: |out of resource: |No operator found for|CUDA error: invalid arg"
)
_RANK = re.compile(r"^\[(?:rank)?\d{1,4}\]: ?")
_INSTALLED = re.compile(r"(?:site|dist)-packages/(?:[^/]+\.egg/)?")
_OWN_FOLDERS = {known.module(name) for name in known.WATCHED} | {"flash-attention"}
_CHAINED = re.compile(r"During handling of the above|The above exception was")
_MOST_FAILURES, _MOST_FRAMES, _MOST_LINES = 20, 200, 60


def locate(path: str) -> tuple[str | None, str]:
    """(the package, the path from its folder on) of any system's path. Of other files, only the name is kept."""
    path = re.sub(r"[\\/]+", "/", path)
    *before, inside = _INSTALLED.split(path)
    parts = inside.split("/")
    if before:
        return known.canonical(parts[0].partition(".")[0]), inside
    # A checkout. Innermost first, since the folders above it may be called anything.
    start = next((index for index in reversed(range(len(parts) - 1)) if parts[index] in _OWN_FOLDERS), None)
    if start is None:
        return None, parts[-1]
    if parts[start - 1 : start] == ["third_party"] and "xformers" in parts[:start]:
        start = parts.index("xformers")
    return known.canonical(parts[start]), "/".join(parts[start:])


def _frame(line: str) -> Frame | None:
    if ".py" not in line and "File " not in line:
        return None
    found = next(filter(None, (pattern.search(line) for pattern in _FRAMES)), None)
    return found and Frame(*locate(found["path"]), found["function"] or "")


def _unwrapped(lines: list[str]) -> Iterator[str]:
    """rich and Windows' consoles break a long path anywhere."""
    index = 0
    while index < len(lines):
        counts = (1, 2, 3) if _PATH_FIRST.match(lines[index]) else ()
        pieces = [lines[index : index + count] for count in counts]
        whole = (x for x in pieces if not any(map(_PATH_FIRST.match, x[1:])) and _frame("".join(x)))
        taken = next(whole, lines[index : index + 1])
        yield "".join(taken)
        index += len(taken)


def _message(lines: list[str], start: int) -> str:
    """With the lines that belong to it: xformers' reasons, or the rest of one that a console has wrapped."""
    most = _MOST_LINES if "No operator found" in lines[start] else 2
    message = [lines[start]]
    for line in lines[start + 1 : start + most]:
        if _START.search(line) or _CHAINED.match(line) or _ERROR.match(line) or _frame(line):
            break
        message.append(line)
    joined = " ".join(message)
    wrapped = _ANYWHERE.search(joined) and not _ANYWHERE.search(lines[start])
    return "\n".join(message)[:4000] if most > 2 else joined if wrapped else lines[start]


def failures(text: str) -> list[Failure]:
    """Of cleaned text. An error that a log repeats counts once, with its longest trace."""
    lines = list(_unwrapped([_RANK.sub("", line).strip() for line in text.splitlines()]))
    found: dict[str, Failure] = {}
    frames: list[Frame] = []
    for index, line in enumerate(lines):
        error, telling = _ERROR.match(line), _ANYWHERE.search(line)
        if _START.search(line):
            frames = []
        elif error or telling:
            key, room = (error[1] if error else line)[:200], _MOST_FAILURES * (2 if telling else 1)
            if len(found) < room and (key not in found or len(frames) > len(found[key].frames)):
                found[key] = Failure(_message(lines, index), frames[-_MOST_FRAMES:])
            frames = []
        elif frame := _frame(line):
            frames.append(frame)
    return list(found.values())


def of_exception(printed: str) -> Failure:
    """The last of a chain that Python has just printed, whatever its class is called."""
    *_, last = printed.split("Traceback (most recent call last):\n")
    lines = last.splitlines()
    start = next((index for index, line in enumerate(lines) if not line.startswith(" ")), len(lines))
    frames = [frame for frame in map(_frame, lines[:start]) if frame and frame.file != "trial.py"]
    message = cleaned("\n".join(lines[start:])).splitlines() or [""]
    return Failure(_message(message, 0), frames[-_MOST_FRAMES:])
