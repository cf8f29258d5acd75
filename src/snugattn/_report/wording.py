"""Makes the text of a warning or an error fit to publish.

The doctor keeps only the errors that it knows, but a report matters most for one that nobody has seen. So here a
message is kept word by word: a word stays if snugattn's own source has it, which is public, or if drivers use it.
"""

import contextlib
import functools
import getpass
import os
import platform
import re
from pathlib import Path

from .._backends import registry
from .._doctor.paths import HIDDEN

_DRIVERS_WORDS = """
    abort aborted aborting agent aotriton aperture aspect asynchronously attempting bus capable caught consider
    corruption currently debugging denied detected dumped ecc encountered exceeded execution experimental failure fault
    following framework frontend hardware hip hipblas hipblaslt hsa illegal implemented incorrect instance insufficient
    internally intrinsic legal llvm metal misaligned mps mpsndarray nonetype nvvm occurred operand overflow overriding
    peer permission permitted present primitive privilege resources rocblas segmentation stacktrace terminate terminated
    throwing timed triggered unallocated unavailable uncorrectable unexpected unhandled unspecified ur violation
"""
# A variable may well hold one of these, as conda's does for an environment named torch. Every report has them anyway.
_IN_EVERY_REPORT = {"snugattn", "python", "pytorch", "cuda", *registry.NAMES}
_SHORTEST_VALUE = 4  # a shorter one, such as 1 or off, says nothing of its owner
_LONGEST_LINE, _MOST_LINES = 600, 4

_PLACES = (
    r"[^\s'\"(]*[/\\@][^'\",;:)]*",  # a path, a URL or an e-mail address, to the clause's end, since paths have spaces
    r"\b\d+(?:\.\d+){3}\b|\w*(?::+[0-9a-f]+){3,}",  # a network address
    r"(?:\w+-)?[0-9a-f]{8}(?:-[0-9a-f]{4,12}){4}",  # a UUID
)
_NUMBER = re.compile(r"(?:gfx[0-9a-f]{3,4}|\d{1,6})")
_GAP = re.escape(HIDDEN)


@functools.cache
def _vocabulary() -> frozenset[str]:
    sources = (file.read_text("utf-8") for file in Path(__file__).parent.parent.rglob("*.py"))
    return frozenset(re.findall(r"[a-z][a-z0-9]*", " ".join([_DRIVERS_WORDS, *sources]).lower()))


def _private() -> re.Pattern[str]:
    """Matches the user's and the host's names and the environment's values, which may be ordinary words."""
    names = [*platform.node().split(".")]
    with contextlib.suppress(OSError, KeyError, ImportError):  # a container's user may have no name
        names.append(getpass.getuser())
    with contextlib.suppress(RuntimeError):
        names += Path.home().name.split()
    values = [value.strip() for value in os.environ.values() if len(value.strip()) >= _SHORTEST_VALUE]
    texts = sorted({text for text in (*names, *values) if text and text.lower() not in _IN_EVERY_REPORT}, key=len)
    return re.compile(
        rf"(?<![^\W_])(?:{'|'.join([*map(re.escape, reversed(texts)), '(?!)'])})(?![^\W_])", re.IGNORECASE
    )


def _word(word: re.Match[str]) -> str:
    pieces = filter(None, word[0].lower().split("_"))
    return word[0] if all(piece in _vocabulary() or _NUMBER.fullmatch(piece) for piece in pieces) else HIDDEN


def public(message: str) -> str:
    """The first lines of a message in printable ASCII, with "..." for all that may be private."""
    kept = []
    for line in filter(str.strip, _private().sub(HIDDEN, message).splitlines()):
        line = re.sub("|".join(_PLACES), HIDDEN, " ".join(line.split())[: 2 * _LONGEST_LINE], flags=re.IGNORECASE)
        line = re.sub(r"[^ -~]", "?", re.sub(r"\w+", _word, line)).replace("`", "'")
        kept.append(re.sub(rf"{_GAP}(?:[ .-]*{_GAP})+", HIDDEN, line)[:_LONGEST_LINE])
    return "\n".join(kept[:_MOST_LINES])
