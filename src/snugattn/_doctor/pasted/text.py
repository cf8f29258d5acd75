"""Undoes what consoles, editors and forums do to text."""

import html
import re

from charset_normalizer import from_bytes

from ..errors import BadInput

# All that is looked for is ASCII, so cp850, which has every byte, stands for any console's code page.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252", "cp850"]
_ESCAPE = re.compile(r"[\x1b\u241b\u2190]\[[0-9;?]{0,40}[A-Za-z]|\[[0-9;]{1,20}m")  # also as old consoles show them
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f\x7f-\x9f\u200b-\u200f\ufeff]")
_LOOKALIKES = str.maketrans("\u2018\u2019\u201c\u201d\u201e\u2013\u2014\xa0\t\u2502\u2503", '\'\'"""--  ||')
_MARGIN = " >|#*`"  # quote marks, indentation, and the sides of boxes
_LONGEST_LINE = 2000


def decoded(data: bytes) -> str:
    best = from_bytes(data, cp_isolation=_ENCODINGS, threshold=10.0, preemptive_behaviour=False).best()
    text = "\0" if best is None else _ESCAPE.sub("", str(best))
    if len(_CONTROL.findall(text[:10_000])) > len(text[:10_000]) / 10:
        raise BadInput("this is not text. For a library or a wheel, use --binary")
    return text.lstrip("\ufeff")


def cleaned(text: str) -> str:
    """Plain lines with single spaces, no margins and no blank ones."""
    text = re.sub(r"&(?:quot|gt|lt|amp|nbsp|#39|#x27);", lambda entity: html.unescape(entity[0]), text)
    text = re.sub("  +", " ", _CONTROL.sub("", text).translate(_LOOKALIKES))
    return "\n".join(filter(None, (line.lstrip(_MARGIN)[:_LONGEST_LINE].rstrip(" |") for line in text.splitlines())))
