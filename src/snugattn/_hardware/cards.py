"""Known GPUs and their architectures. Needs no torch."""

import difflib
import re
from typing import NamedTuple

KIB = 1024


class Architecture(NamedTuple):
    target: str
    shared_bytes: int  # the most that one block may ask for
    oldest_triton: str | None  # that compiles for its matrix units; None if no release does
    cards: tuple[str, ...]

    @property
    def fallback(self) -> str:
        """The back end that serves an ordinary float16 call when ours cannot."""
        return "torch" if self.target.startswith("sm_") else "tiled"

    @property
    def backend(self) -> str:
        """That serves a long float16 call."""
        if self.target == "sm_90":
            return "hopper"
        return "triton" if self.oldest_triton else self.fallback


def _series(prefix: str, models: str) -> tuple[str, ...]:
    return tuple(f"{prefix} {model}" for model in models.split(", "))


ARCHITECTURES = {
    architecture.target: architecture
    for architecture in (
        Architecture("sm_50", 48 * KIB, None, (*_series("GTX", "750, 750 Ti, 950M, 960M"), "M10")),
        Architecture("sm_52", 48 * KIB, None, (*_series("GTX", "950, 960, 970, 980, 980 Ti, Titan X"), "M40", "M60")),
        Architecture("sm_60", 48 * KIB, None, ("P100",)),
        Architecture(
            "sm_61",
            48 * KIB,
            None,
            (*_series("GTX", "1050, 1050 Ti, 1060, 1070, 1070 Ti, 1080, 1080 Ti"), "Titan Xp", "P4", "P40"),
        ),
        Architecture("sm_70", 96 * KIB, None, ("V100", "Titan V")),
        Architecture(
            "sm_75",
            64 * KIB,
            None,
            (
                *_series("GTX", "1630, 1650, 1650 Super, 1660, 1660 Super, 1660 Ti"),
                *_series("RTX", "2060, 2060 Super, 2070, 2070 Super, 2080, 2080 Super, 2080 Ti"),
                *_series("Quadro RTX", "4000, 5000, 6000, 8000"),
                "Titan RTX",
                "T4",
            ),
        ),
        Architecture("sm_80", 163 * KIB, "3.4", ("A100", "A800", "A30")),
        Architecture(
            "sm_86",
            99 * KIB,
            "3.4",
            (
                *_series("RTX", "3050, 3050 Ti, 3060, 3060 Ti, 3070, 3070 Ti, 3080, 3080 Ti, 3090, 3090 Ti"),
                *_series("RTX", "A2000, A4000, A4500, A5000, A6000"),
                "A10",
                "A16",
                "A40",
            ),
        ),
        Architecture("sm_87", 163 * KIB, "3.4", ("Jetson Orin",)),
        Architecture(
            "sm_89",
            99 * KIB,
            "3.4",
            (
                *_series(
                    "RTX", "4050, 4060, 4060 Ti, 4070, 4070 Super, 4070 Ti, 4070 Ti Super, 4080, 4080 Super, 4090"
                ),
                *_series("RTX", "2000 Ada, 4000 Ada, 5000 Ada, 6000 Ada"),
                "L4",
                "L20",
                "L40",
                "L40S",
            ),
        ),
        Architecture("sm_90", 227 * KIB, "3.4", ("H100", "H200", "H800", "H20", "GH200")),
        Architecture("sm_100", 227 * KIB, "3.4", ("B200", "GB200")),
        Architecture("sm_103", 227 * KIB, "3.6", ("B300", "GB300")),
        Architecture(
            "sm_120",
            99 * KIB,
            "3.4",
            _series("RTX", "5050, 5060, 5060 Ti, 5070, 5070 Ti, 5080, 5090, PRO 4000, PRO 5000, PRO 6000"),
        ),
        Architecture("sm_121", 99 * KIB, "3.6", ("GB10", "DGX Spark")),
        Architecture("gfx90a", 64 * KIB, "3.4", ("MI210", "MI250", "MI250X")),
        Architecture("gfx942", 64 * KIB, "3.4", ("MI300A", "MI300X", "MI325X")),
        Architecture("gfx1030", 64 * KIB, None, _series("RX", "6800, 6800 XT, 6900 XT, 6950 XT")),
        Architecture(
            "gfx1100", 64 * KIB, "3.4", (*_series("RX", "7900 GRE, 7900 XT, 7900 XTX, 7900"), "W7800", "W7900")
        ),
        Architecture("gfx1101", 64 * KIB, "3.4", _series("RX", "7700 XT, 7800 XT")),
        Architecture("gfx1102", 64 * KIB, "3.4", _series("RX", "7600, 7600 XT")),
        Architecture("gfx1200", 64 * KIB, "3.4", _series("RX", "9060, 9060 XT")),
        Architecture("gfx1201", 64 * KIB, "3.4", (*_series("RX", "9070, 9070 XT"), "R9700")),
    )
}

_CARDS = {card: architecture for architecture in ARCHITECTURES.values() for card in architecture.cards}
_BRANDS = {"nvidia", "geforce", "tesla", "amd", "radeon", "instinct"}
_SERIES = {"gtx", "rtx", "rx"}


def _words(name: str) -> list[str]:
    return [word for word in re.findall(r"[a-z]+|\d+", name.lower()) if word not in _BRANDS]


def _match_length(card: str, typed: list[str]) -> int:
    """How many of the typed words the card's name accounts for. Its series may be left out: "1080ti"."""
    words = _words(card)
    if any(typed[start : start + len(words)] == words for start in range(len(typed))):
        return len(words)
    model = words[1:]
    return len(model) if words[0] in _SERIES and typed[: len(model)] == model else 0


def find(name: str) -> tuple[str, Architecture]:
    """(the usual spelling, the architecture) of a card's name as people and drivers write it, or of a target."""
    target = re.sub(r"^(?:sm_?(\d+)[af]?|(\d+)\.(\d))$", r"sm_\1\2\3", name.strip().lower())
    if target in ARCHITECTURES:
        return target, ARCHITECTURES[target]
    typed = _words(name)
    card = max(_CARDS, key=lambda card: _match_length(card, typed))
    if _match_length(card, typed):
        return card, _CARDS[card]
    spellings = {"".join(_words(known)): known for known in (*_CARDS, *ARCHITECTURES)}
    near = [spellings[spelling] for spelling in difflib.get_close_matches("".join(typed), spellings)]
    hint = f" Did you mean {' or '.join(near)}?" if near else ""
    raise ValueError(f"{name!r} is not a known card or target.{hint} `snugattn gpus` lists them.")
