"""Undoes what consoles, editors and forums do to text."""

import codecs
import html
import re

from ..errors import BadInput

_ESCAPE = re.compile(r"[\x1b\u241b\u2190]\[[0-9;?]{0,40}[A-Za-z]|\[[0-9;]{1,20}m")  # also as old consoles show them
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f\x7f-\x9f\u200b-\u200f\ufeff]")
_PLAIN = {"'": "\u2018\u2019", '"': "\u201c\u201d\u201e", "-": "\u2013\u2014", " ": "\xa0\t", "|": "\u2502\u2503\xb3"}
_LOOKALIKES = {ord(lookalike): plain for plain, lookalikes in _PLAIN.items() for lookalike in lookalikes}
_SAMPLE = 10_000
_MARGIN = " >|#*`"  # quote marks, indentation, and the sides of boxes
_LONGEST_LINE = 2000


def _as_windows(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error("snugattn-windows", _as_windows)


def decoded(data: bytes) -> str:
    """All that is looked for is ASCII, so of a code page only the punctuation matters.

    A statistical detector is no help here: it takes ASCII with a colour code in it for UTF-16.
    """
    high_bytes = data[1:_SAMPLE:2]
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or high_bytes.count(0) > len(high_bytes) / 2
    text = _ESCAPE.sub("", data.decode("utf-16" if wide else "utf-8", "snugattn-windows"))
    if len(_CONTROL.findall(text[:_SAMPLE])) > len(text[:_SAMPLE]) / 20 + 2:
        raise BadInput("this is not text. For a library or a wheel, use --binary")
    return text.lstrip("\ufeff")


def cleaned(text: str) -> str:
    """Plain lines with single spaces, no margins and no blank ones."""
    text = re.sub(r"&(?:quot|gt|lt|amp|nbsp|#39|#x27);", lambda entity: html.unescape(entity[0]), text)
    text = re.sub("  +", " ", _CONTROL.sub("", text).translate(_LOOKALIKES))
    return "\n".join(filter(None, (line.lstrip(_MARGIN)[:_LONGEST_LINE].rstrip(" |") for line in text.splitlines())))
