"""The table of known GPUs by architecture, and look-up by a card's name. Needs no torch."""

import difflib
import re
from typing import NamedTuple

KIB = 1024
MOST_STOCK_GIB = 2  # on a device that has only `tiled`, the memory that PyTorch's attention may take for scores
TURING = "sm_75"
INT8_TARGETS = ("sm_80", "sm_86", "sm_87", "sm_89", "sm_90", "sm_120", "sm_121")  # that the int8 kernels are built for


class Architecture(NamedTuple):
    target: str  # "sm_86" or "gfx1100"
    shared_bytes: int  # the most shared memory that one CTA (thread block) may opt in to
    oldest_triton: str | None  # the first Triton release with which our kernels use its tensor cores, if any
    cards: tuple[str, ...]


def _architecture(target: str, shared_kib: int, oldest_triton: str | None, *series: str) -> Architecture:
    """Each of `series` is a list of cards, such as "A10, A40", or of models with a prefix, such as "GTX: 970, 980"."""
    split = (names.rpartition(": ") for names in series)
    cards = tuple(f"{prefix} {model}".strip() for prefix, _, models in split for model in models.split(", "))
    return Architecture(target, shared_kib * KIB, oldest_triton, cards)


ARCHITECTURES = {
    architecture.target: architecture
    for architecture in (
        _architecture(
            "sm_50",
            48,
            None,
            "GTX: 750, 750 Ti, 850M, 950M, 960M",
            "GeForce: 840M, 930M, 940M, 940MX",
            "Quadro: K620, K1200, K2200, M1000M, M1200, M2000M",
            "MX110, MX130, M10",
        ),
        _architecture(
            "sm_52",
            48,
            None,
            "GTX: 950, 960, 970, 980, 980 Ti, Titan X",
            "Quadro: M2000, M4000, M5000, M6000",
            "Titan X (Maxwell), M40, M60",
        ),
        _architecture("sm_60", 48, None, "P100, GP100"),
        _architecture(
            "sm_61",
            48,
            None,
            "GTX: 1050, 1050 Ti, 1060, 1070, 1070 Ti, 1080, 1080 Ti",
            "Titan: X, X (Pascal), Xp",  # the driver calls the Maxwell card "GTX TITAN X"
            "GT 1030, MX150, MX230, MX250, MX330, MX350, P4, P40, P102, P104, P106",
            "Quadro: P400, P520, P600, P620, P1000, P2000, P2200, P3200, P4000, P5000, P6000",
        ),
        _architecture("sm_70", 96, None, "V100, GV100, Titan V"),
        _architecture(
            TURING,
            64,
            "3.4",
            "GTX: 1630, 1650, 1650 Super, 1660, 1660 Super, 1660 Ti",
            "RTX: 2060, 2060 Super, 2070, 2070 Super, 2080, 2080 Super, 2080 Ti",
            "Quadro RTX: 3000, 4000, 5000, 6000, 8000",
            "Titan RTX, MX450, MX550, T4, T400, T500, T550, T600, T1000, T1200, T2000",
        ),
        _architecture("sm_80", 163, "3.4", "A100, A800, A30"),
        _architecture(
            "sm_86",
            99,
            "3.4",
            "RTX: 2050, 3050, 3050 Ti, 3060, 3060 Ti, 3070, 3070 Ti, 3080, 3080 Ti, 3090, 3090 Ti",
            "RTX: A400, A500, A1000, A2000, A3000, A4000, A4500, A5000, A5500, A6000",
            "MX570, A2, A10, A16, A40",
        ),
        _architecture("sm_87", 163, "3.4", "Jetson Orin, Orin"),
        _architecture(
            "sm_89",
            99,
            "3.4",
            "RTX: 4050, 4060, 4060 Ti, 4070, 4070 Super, 4070 Ti, 4070 Ti Super, 4080, 4080 Super, 4090",
            "RTX: 500 Ada, 1000 Ada, 2000 Ada, 3000 Ada, 3500 Ada, 4000 Ada, 4500 Ada, 5000 Ada, 5880 Ada, 6000 Ada",
            "L4, L20, L40, L40S",
        ),
        _architecture("sm_90", 227, "3.4", "H100, H200, H800, H20, GH200"),
        _architecture("sm_100", 227, "3.4", "B200, GB200"),
        _architecture("sm_103", 227, "3.6", "B300, GB300"),
        _architecture("sm_110", 227, "3.7", "Jetson: Thor, T4000, T5000", "Thor"),
        _architecture(
            "sm_120",
            99,
            "3.4",
            "RTX: 5050, 5060, 5060 Ti, 5070, 5070 Ti, 5080, 5090",
            "RTX PRO: 500, 1000, 2000, 3000, 4000, 4500, 5000, 6000",
        ),
        _architecture("sm_121", 99, "3.6", "GB10, DGX Spark"),
        _architecture("gfx906", 64, None, "Radeon VII, MI50, MI60"),
        _architecture("gfx90a", 64, "3.4", "MI210, MI250, MI250X"),
        _architecture("gfx942", 64, "3.4", "MI300A, MI300X, MI325X"),
        _architecture("gfx950", 160, "3.4", "MI350X, MI355X"),
        _architecture("gfx1010", 64, None, "RX: 5600, 5600 XT, 5700, 5700 XT"),
        _architecture("gfx1012", 64, None, "RX: 5500, 5500 XT"),
        _architecture("gfx1030", 64, None, "RX: 6800, 6800 XT, 6900 XT, 6950 XT", "W6800, V620"),
        _architecture("gfx1031", 64, None, "RX: 6700, 6700 XT, 6750, 6750 XT, 6800M, 6850M"),
        _architecture("gfx1032", 64, None, "RX: 6600, 6600 XT, 6650, 6650 XT, 6700S, 6800S", "W6600"),
        _architecture("gfx1034", 64, None, "RX: 6400, 6500, 6500 XT"),
        _architecture("gfx1035", 64, None, "Radeon: 660M, 680M"),
        _architecture("gfx1100", 64, "3.4", "RX: 7900 GRE, 7900 XT, 7900 XTX, 7900", "W7800, W7900"),
        _architecture("gfx1101", 64, "3.4", "RX: 7700, 7700 XT, 7800, 7800 XT", "W7700"),
        _architecture("gfx1102", 64, "3.4", "RX: 7600, 7600 XT, 7700S", "W7500, W7600"),
        _architecture("gfx1103", 64, "3.7", "Radeon: 740M, 760M, 780M"),
        _architecture("gfx1150", 64, "3.4", "Radeon: 880M, 890M"),
        _architecture("gfx1151", 64, "3.4", "Radeon: 8040S, 8050S, 8060S, 8065S"),
        _architecture("gfx1200", 64, "3.4", "RX: 9060, 9060 XT"),
        _architecture("gfx1201", 64, "3.4", "RX: 9070, 9070 XT", "R9700"),
    )
}

_CARDS = {card: architecture for architecture in ARCHITECTURES.values() for card in architecture.cards}
_IGNORED = {"nvidia", "geforce", "tesla", "amd", "radeon", "instinct", "sff"}
# GTX 16 cards have none, nor have the MX and small T cards with their chips. The driver tells them apart only by name.
_TURING_WITH_TENSOR_CORES = re.compile(rf"RTX|\b(T4G?|T10|T40|[45]0HX|{TURING})\b", re.IGNORECASE)
_SERIES = {"gt", "gtx", "rtx", "rx", "quadro"}
# Words that name a vendor, by the prefix of its targets. Model numbers repeat across vendors, so these narrow a search.
_VENDORS = {
    "sm_": re.compile(r"\b(nvidia|geforce|tesla|quadro|[gr]tx)"),
    "gfx": re.compile(r"\b(amd|radeon|instinct)"),
    "other": re.compile(r"\b(intel|arc|apple)\b"),
}


def architecture_of(name: str, target: str | None) -> Architecture | None:
    """The architecture of a card whose target is known. A Turing card without tensor cores has no `oldest_triton`."""
    found = ARCHITECTURES.get(target or "")
    if found is not None and target == TURING and not _TURING_WITH_TENSOR_CORES.search(name):
        return found._replace(oldest_triton=None)
    return found


def _words(name: str) -> list[str]:
    return [word for word in re.findall(r"[a-z]+|\d+", name.lower()) if word not in _IGNORED]


def _match_length(card: str, typed: list[str]) -> tuple[int, bool]:
    """Ranks a card against a typed name: (characters matched, whether the series was typed too, unlike in "1080ti")."""
    words = _words(card)
    if any(typed[start : start + len(words)] == words for start in range(len(typed))):
        return len("".join(words)), True
    model = words[1:]
    return len("".join(model)) if words[0] in _SERIES and typed[: len(model)] == model else 0, False


def find(name: str) -> tuple[str, Architecture]:
    """Looks up a target, or a card's name as people and drivers write it. Returns (usual spelling, architecture)."""
    target = re.sub(r"^(?:sm_?(\d+)[af]?|(\d+)\.(\d))$", r"sm_\1\2\3", name.strip().lower())
    if target in ARCHITECTURES:
        return target, ARCHITECTURES[target]
    typed = _words(name)
    vendors = tuple(prefix for prefix, words in _VENDORS.items() if words.search(name.lower())) or ("",)
    possible = [card for card, architecture in _CARDS.items() if architecture.target.startswith(vendors)]
    card = max(possible, key=lambda card: _match_length(card, typed), default=None)
    if card is not None and _match_length(card, typed)[0]:
        return card, architecture_of(card, _CARDS[card].target) or _CARDS[card]
    spellings = {"".join(_words(known)): known for known in (*possible, *ARCHITECTURES)}
    near = [spellings[spelling] for spelling in difflib.get_close_matches("".join(typed), spellings)]
    hint = f" Did you mean {' or '.join(near)}?" if near else ""
    raise ValueError(f"{name!r} is not a known card or target.{hint} `snugattn gpus` lists them.")


def is_geforce(name: str) -> bool:
    """Whether this is a card of the RTX 20 to 50 series, on which float32 sums halve the rate of a float16 matmul."""
    return re.search(r"RTX [2-5]0[5-9]0", name) is not None
