"""Parses versions and cards from people's own sentences. These count only where no tool's output gives the fact."""

import re
from collections.abc import Iterator

from .. import known_packages

VERSION = r"[0-9](?:[\w.+!]{0,80}\w)?"

_NAMES = "|".join(name.replace("-", "[-_ ]?") for name in sorted(known_packages.WATCHED, key=len, reverse=True))
_MENTION = re.compile(
    rf"(?<![\w/\\.+-])(?P<name>pytorch|python|driver|{_NAMES})(?: version)?(?: is| ?[:=]=?)?[ -]?[('\"`]?v?"
    rf"(?=\d+\.\d|\d{{3}}\b)(?P<version>{VERSION})(?![\w.]*[/\\])",
    re.IGNORECASE,
)
# A version that is wanted, or was tried, is not the one that is installed.
_NOT_INSTALLED = re.compile(
    r"(?:install|requires?|needs?|for:?|(?:up|down)grade to|tried|collecting|downloading|uninstalling|installation:)\s"
    r"(?:\S+==\S+ |-\S+ )*[\"'`]?$",
    re.IGNORECASE,
)
_CUDA_AFTER = re.compile(r"[ ,(+]{1,3}(?:with |and )?(?:cu(1\d)(\d)|cuda[ :]{0,2}(1\d)\.(\d))", re.IGNORECASE)
_CARD = re.compile(
    r"(?<![\w/\\.=-])(?:(?i:(?:[GR]TX|RX|Quadro|Titan|Radeon)(?: ?(?:RTX|RX|PRO))? ?(?:[A-Z]?\d{3,4}[MS]?|Xp?|V|RTX)"
    r"(?: ?(?:Ti|Super|XTX?|GRE|Ada|\(?Pascal))*|(?:(?<=\bmy )|(?<=\ba ))[1-5]0[5-9]0|[1-5]0[5-9]0 ?Ti|\d{4} ?XTX?)"
    r"|(?:NVIDIA|Jetson|AGX) Thor"
    r"|[AHBV][12]00|[AH]800|P100|P40|T4|A10G|A40|L40?S?|GB10|MX ?\d{3}|MI\d{3}X?|gfx[0-9a-f]{3,4})(?![\w/\\]|\.\d)"
)
_LOOK_BACK = 80


def _mentions(text: str) -> Iterator[tuple[str, re.Match[str]]]:
    spellings = {name.replace("-", ""): name for name in known_packages.WATCHED}
    for found in _MENTION.finditer(text):
        if not _NOT_INSTALLED.search(text, max(found.start() - _LOOK_BACK, 0), found.start()):
            name = known_packages.canonical(found["name"])
            yield spellings.get(name.replace("-", ""), name), found


def versions(text: str) -> dict[str, str]:
    """The first version given for each watched package, and for "python" and "driver".

    "cuda" is a version that directly follows torch's, as in "torch 2.7.1 + cu128".
    """
    found: dict[str, str] = {}
    for name, mention in _mentions(text):
        if name == "torch" and name not in found and (cuda := _CUDA_AFTER.match(text, mention.end())):
            found["cuda"] = ".".join(filter(None, cuda.groups()))
        found.setdefault(name, mention["version"])
    return found


def card_names(text: str) -> list[str]:
    return list(dict.fromkeys(_CARD.findall(text)))
