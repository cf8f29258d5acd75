"""Single facts, as collect_env, xformers.info, nvidia-smi, warnings and version numbers state them."""

import itertools
import re
from contextlib import suppress

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from ..._hardware.cards import find
from ..._hardware.releases import dotted, release
from ..snapshot import Card, Driver, Python, Torch

VERSION = r"[0-9][\w.+!]{0,80}"

_STABLE_XFORMERS = (0, 0, 34)  # from here on, one build serves every later torch
_MOST_MENTIONS = 64
_CAPABILITY = r"(?P<capability>sm_\d{2,3}|\d{1,2}\.\d)\b"
_CARD_MENTIONS = (
    r"^gpu\.compute_capability: (?P<capability>.{1,8})\ngpu\.name: (?P<name>.{1,80})",
    rf"(?:^|Warning: )(?P<name>[A-Z][\w -]{{1,60}}) with CUDA capability {_CAPABILITY}",
    rf"Found GPU\d+ (?P<name>.{{1,80}}) which is of \w+ capability (?:\(CC\) )?{_CAPABILITY}",
    r"(?:^|configuration: )GPU \d+: (?P<name>[^(\n]{1,80})",
    r"^(?:GPU models and configuration|gpu\.name|Product Name ?): (?!GPU \d|Could not|No CUDA)(?P<name>.{1,80})",
    r"^\d{1,2} (?P<name>[A-Z][^|\n]{1,50}?) (?:On|Off|WDDM|TCC|MCDM) \|",
    r"Device: cuda:\d (?P<name>[^:\n]{1,80}) :",  # ComfyUI's log
)


def first(text: str, *patterns: str) -> str | None:
    """The group of the first pattern that is found."""
    return next((found[1] for pattern in patterns if (found := re.search(pattern, text, re.MULTILINE))), None)


def satisfies(version: str | None, specifier: str | None) -> bool:
    """True too if either is unknown or unreadable. Local and pre-release parts do not count."""
    with suppress(ValueError):
        plain = re.sub(r"\+[\w.]+", "", specifier or "")
        return SpecifierSet(plain).contains(Version(version or "").base_version, prereleases=True)
    return True


def card(name: str, target: str = "") -> Card:
    """`target` may be a capability. Without one, the name is looked up."""
    name = name.strip()
    if found := re.fullmatch(r"(?:sm_)?([0-9]{1,2})\.?([0-9])|gfx[0-9a-f]{3,5}", target.strip()):
        return Card(name or found[0], f"sm_{found[1]}{found[2]}" if found[1] else found[0])
    if gfx := re.search(r"\bgfx[0-9a-f]{3,4}\b", name):
        return Card(name, gfx[0])
    with suppress(ValueError):
        return Card(name, find(name)[1].target)
    return Card(name)


def cards(text: str) -> list[Card]:
    found: dict[str, Card] = {}
    for pattern in _CARD_MENTIONS:
        for mention in itertools.islice(re.finditer(pattern, text, re.MULTILINE), _MOST_MENTIONS):
            if (name := mention["name"].strip()) not in found:
                found[name] = card(name, mention.groupdict().get("capability") or "")
    if not any(one.target for one in found.values()) and (
        capability := first(text, r"your GPU has capability \((\d+, \d)\)", rf"^gpu\.compute_capability: {_CAPABILITY}")
    ):
        return [card(f"a card of capability {capability.replace(', ', '.')}", capability.replace(", ", "."))]
    # nvidia-smi cuts long names short.
    return [one for one in found.values() if not one.name.endswith("...")] or list(found.values())


def driver(text: str) -> Driver:
    return Driver(
        first(text, r"(?:Driver|KMD) Version ?: +(\d{3}[.\d]{0,10})", r"Nvidia driver version: (\d{3}[.\d]{0,10})"),
        first(text, r"(?:Driver|KMD) Version ?: +[.\d]{1,14}\s+CUDA (?:UMD )?Version ?: +(\d\d\.\d+)")
        or _cuda_number(first(text, r"driver on your system is too old \(found version (\d{4,5})\)"), 1000, 10),
        first(text, r"(Failed to initialize NVML: .{1,200}|NVIDIA-SMI has failed .{1,200})"),
    )


def python(text: str) -> Python:
    platform = first(text, r"^Python platform: (.{1,200})", r"^OS: (.{1,200})") or ""
    windows = "Windows" in platform or re.search(r"[A-Za-z]:\\|\bWDDM\b", text)
    system = "win32" if windows else "linux" if re.search("Linux|Ubuntu", platform) else None
    return Python(
        first(text, r"^Python version: (3\.\d+(?:\.\d+)?)", r"Python 3\.[.\d]{1,8} \(you have (3\.[.\d]{1,8})\)"),
        "darwin" if "macOS" in platform else system,
        first(platform, r"(x86_64|aarch64|arm64)"),
    )


def _cuda_number(digits: str | None, major: int = 100, minor: int = 1) -> str | None:
    """xformers writes 12.8 as 1208, and the driver as 12080."""
    if digits is None or not re.fullmatch("[0-9]{3,5}", digits):
        return None
    return f"{int(digits) // major}.{int(digits) % major // minor}"


def cuda_of(version: str) -> str | None:
    """Of a version such as 2.8.0+cu128 or 2.8.3+cu12torch2.8."""
    found = re.search(r"\+[\w.]{0,40}?cu(1[0-9]|9)([0-9])?", version)
    return found and ".".join(filter(None, found.groups()))


def torch(version: str) -> Torch:
    return Torch(version, cuda_of(version), first(version, r"\+rocm([.\d]+)"), "+cpu" in version)


def built_for(version: str) -> tuple[str | None, str | None]:
    """(torch's specifier, CUDA) of an extension whose version says so: 2.8.3+cu12torch2.8 or 2.1.2+pt28cu128."""
    found = re.search(r"\+[\w.]{0,40}?(?:torch|pt)([12])\.?([0-9]{1,2})(?![0-9])", version)
    return found and f"=={found[1]}.{found[2]}.*", cuda_of(version)


def xformers_built_for(version: str | None, torch: str, cuda: str) -> tuple[str | None, str | None]:
    series = dotted(release(torch))
    specifier = f">={series}" if release(version, 3) >= _STABLE_XFORMERS else f"=={series}.*"
    return specifier if series else None, _cuda_number(cuda)
