"""PyTorch's published builds for x86-64, with the drivers and the Tritons that they need. Needs no torch.

From torch 2.6 on, the default builds' targets were read from the wheels, and the others' come from PyTorch's release
notes. Older rows are as commonly reported: they help to read a pasted report, and are never recommended.
"""

import re
from typing import NamedTuple

from . import targets as _targets

Release = tuple[int, ...]

# The first and last Triton releases whose Gluon API our kernels support. Gluon is experimental, so no other is tried.
GLUON_TRITONS = ((3, 6), (3, 9))


def knows_gluon(triton_version: str | None) -> bool:
    return GLUON_TRITONS[0] <= release(triton_version) <= GLUON_TRITONS[1]


def release(version: str | None, length: int = 2) -> Release:
    """The leading numbers of any version string, such as (2, 8) of "2.8.0a0+git1". Empty if it has none."""
    found = re.match(r"v?([0-9]{1,9}(?:\.[0-9]{1,9})*)", version or "")
    return tuple(map(int, found[1].split(".")[:length])) if found else ()


def dotted(numbers: Release) -> str:
    return ".".join(map(str, numbers))


class TorchBuild(NamedTuple):
    """A CUDA build of PyTorch, over a range of torch releases in which its targets stay the same."""

    cuda: str
    first: Release
    last: Release
    targets: tuple[str, ...]

    @property
    def tag(self) -> str:
        return "cu" + self.cuda.replace(".", "")

    def targets_beside(self, card: str) -> tuple[str, ...]:
        """The targets of the wheel that a machine with this card installs."""
        return _CUDA_13_ON_ARM if card in ONLY_ON_ARM and release(self.cuda) >= (13,) else self.targets

    def supports(self, card: str) -> bool:
        return bool(_targets.usable(self.targets_beside(card), card))


_FROM_TURING = ("sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120")
_TO_AMPERE = ("sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86")
_TO_HOPPER = (*_TO_AMPERE, "sm_90")
_CUDA_13_ON_ARM = ("sm_80", "sm_90", "sm_100", "sm_110", "sm_120")
ONLY_ON_ARM = ("sm_110",)  # for these targets alone, the builds for Arm are meant

BUILDS = (
    TorchBuild("11.3", (1, 10), (1, 12), ("sm_37", *_TO_AMPERE)),
    TorchBuild("11.6", (1, 12), (1, 13), ("sm_37", *_TO_AMPERE)),
    TorchBuild("11.7", (1, 13), (2, 0), ("sm_37", *_TO_AMPERE)),
    TorchBuild("11.8", (2, 0), (2, 7), ("sm_37", *_TO_HOPPER)),
    TorchBuild("12.1", (2, 1), (2, 5), _TO_HOPPER),
    TorchBuild("12.4", (2, 4), (2, 6), _TO_HOPPER),
    TorchBuild("12.6", (2, 6), (2, 14), _TO_HOPPER),
    TorchBuild("12.8", (2, 7), (2, 7), _FROM_TURING),
    TorchBuild("12.8", (2, 8), (2, 10), ("sm_70", *_FROM_TURING)),
    TorchBuild("12.8", (2, 11), (2, 11), _FROM_TURING),
    TorchBuild("12.9", (2, 8), (2, 10), ("sm_70", *_FROM_TURING)),  # after torch 2.8, for Linux only
    TorchBuild("12.9", (2, 11), (2, 13), _FROM_TURING),
    TorchBuild("13.0", (2, 9), (2, 14), _FROM_TURING),
    TorchBuild("13.2", (2, 12), (2, 16), _FROM_TURING),
)

# The oldest (Linux, Windows) drivers for each major version of CUDA. They run all of its minor versions.
_OLDEST_DRIVERS = {11: ("450.80.02", "452.39"), 12: ("525.60.13", "528.33"), 13: ("580", "580")}
_BLACKWELL_DRIVER = "570"  # the first driver that supports Blackwell

# The Triton release that torch 2.x pins, by x.
_TRITONS = {4: "3.0", 5: "3.1", 6: "3.2", 7: "3.3", 8: "3.4", 9: "3.5", 10: "3.6", 11: "3.6", 12: "3.7", 13: "3.7"}
_TRITONS |= {14: "3.8", 15: "3.9", 16: "3.9"}
WINDOWS_TRITONS = ((3, 1), (3, 8))  # the first and the last release of triton-windows

# The ROCm builds that uv can name, all for Linux only; then the last torch release and the targets of the newest one.
ROCM_INDEXES = ("6.0", "6.1", "6.2", "6.2.4", "6.3", "6.4", "7.0", "7.1", "7.2")
ROCM_TORCH = (2, 13)
ROCM_TARGETS = (
    *("gfx900", "gfx906", "gfx908", "gfx90a", "gfx942", "gfx950", "gfx1030"),
    *("gfx1100", "gfx1101", "gfx1102", "gfx1103", "gfx1150", "gfx1151", "gfx1200", "gfx1201"),
)


def build_of(torch: str, cuda: str | None) -> TorchBuild | None:
    return next((b for b in BUILDS if release(b.cuda) == release(cuda) and b.first <= release(torch) <= b.last), None)


def builds_for(card: str, since: str) -> list[TorchBuild]:
    """The builds with code for the target `card`, from torch `since` on. Rows of one CUDA version are joined."""
    found: dict[str, TorchBuild] = {}
    for build in BUILDS:
        if build.supports(card) and build.last >= release(since):
            first = found[build.cuda].first if build.cuda in found else max(build.first, release(since))
            found[build.cuda] = build._replace(first=first)
    return list(found.values())


def oldest_driver(cuda: str | None, system: str | None, card: str = "") -> str | None:
    drivers = _OLDEST_DRIVERS.get(sum(release(cuda, 1)))
    if drivers is None:
        return None
    blackwell = _targets.runs("compute_100", card)
    return max(drivers[system == "win32"], _BLACKWELL_DRIVER if blackwell else "", key=release)


def companion(name: str, torch: Release) -> str:
    """The version specifier of the torchvision or torchaudio that goes with a release of torch 2.

    From torchvision 0.29 and torchaudio 2.11 on, one release serves later torches too. torchaudio 2.11.0 does not
    refuse an older torch, so an installer that is given no specifier pairs them wrongly.
    """
    major, minor, last_pinned = (0, torch[-1] + 15, 28) if name == "torchvision" else (2, torch[-1], 10)
    return f"=={major}.{minor}.*" if minor <= last_pinned else f">={major}.{last_pinned + 1}"


def triton_of(torch: str) -> str | None:
    numbers = release(torch)
    return _TRITONS.get(numbers[-1]) if numbers[:-1] == (2,) else None


def oldest_torch_with(triton: str) -> str:
    return f"2.{min(minor for minor, version in _TRITONS.items() if release(version) >= release(triton))}"


def triton_package(system: str | None) -> str:
    return "triton-windows" if system == "win32" else "triton"
