"""Rules on which packages have GPU code for which card.

Coverage is counted by container (fatbin), since a kernel can use only the cubins and PTX in its own.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from ..._hardware import releases
from ..._hardware import targets as _targets
from ..._hardware.releases import dotted, release
from .. import known_packages
from ..snapshot import Library, Package, Snapshot
from .finding import MOST_SHOWN, Finding, Fix
from .remedies import Remedies

# The share of a library's containers that must run on a card. It is low because libraries keep the kernels that are
# tuned for each architecture in separate containers, so no card can use them all.
_ENOUGH = 0.1
# The NVIDIA packages that torch cannot do without.
_ESSENTIAL = ("nvidia-cublas", "nvidia-cudnn")
_VARIANT = re.compile(r"cuda_?(1[0-9])([0-9])[^/]*$")


class Share(NamedTuple):
    """How many of a library's containers run on one card."""

    library: Library
    usable: int
    total: int

    @property
    def enough(self) -> bool:
        return self.usable >= _ENOUGH * self.total

    def __str__(self) -> str:
        some = f"; {self.usable} of its {self.total} containers run on this card" if self.usable else ""
        return f"{self.library.path} has {' '.join(targets([self.library]))}{some}"


def targets(libraries: list[Library]) -> list[str]:
    return _targets.in_order(code for library in libraries for codes in library.containers for code in codes.split())


def variants(package: Package) -> dict[str, releases.Release]:
    """The version of CUDA that each library's name shows, where a package ships one library for each."""
    return {x.path: tuple(map(int, found.groups())) for x in package.libraries if (found := _VARIANT.search(x.path))}


def _loaded(snapshot: Snapshot, package: Package) -> list[Library]:
    """A package's libraries with GPU code. If it ships one for each CUDA version, only the one for torch's counts."""
    libraries = [library for library in package.libraries if sum(library.containers.values())]
    cuda = release(snapshot.torch.cuda if snapshot.torch else None)
    versions = variants(package)
    if cuda not in versions.values():
        return libraries
    return [library for library in libraries if versions.get(library.path, cuda) == cuda]


def shares(snapshot: Snapshot, package: Package, card: str) -> list[Share]:
    """The `Share` of each of a package's libraries on a card, the largest library first."""
    found = [
        Share(
            library,
            sum(count for codes, count in library.containers.items() if _targets.usable(codes.split(), card)),
            sum(library.containers.values()),
        )
        for library in _loaded(snapshot, package)
    ]
    return sorted(found, key=lambda share: -share.total)


def of_torch(snapshot: Snapshot, card: str) -> tuple[bool, str] | None:
    """Returns (whether torch has code for the card, the evidence), or None if that cannot be told."""
    torch, package = snapshot.torch, snapshot.package("torch")
    if package and (found := shares(snapshot, package, card)):
        return found[0].enough, str(found[0])
    if torch and torch.targets:
        return bool(_targets.usable(torch.targets, card)), f"torch lists {' '.join(torch.targets)}"
    build = torch and releases.build_of(torch.version, torch.cuda)
    # The table is of Linux on x86-64. On Windows, 2.7 for CUDA 12.8 has the older cards too.
    differs = snapshot.python.system == "win32" and build and (build.cuda, build.last) == ("12.8", (2, 7))
    if not torch or not build or differs or snapshot.python.on_arm:
        return None
    published = f"the published torch {dotted(release(torch.version))} for CUDA {build.cuda}"
    return build.supports(card), f"{published} has {' '.join(build.targets_beside(card))}"


def _comes_with_torch(name: str) -> bool:
    return name in ("torch", *known_packages.COMPANIONS) or name.startswith("nvidia-")


def fixes_for_card(name: str, remedies: Remedies) -> list[Fix]:
    if _comes_with_torch(name):
        return remedies.torch()
    if name == "bitsandbytes":
        return remedies.matching(name)
    without = remedies.without(name)
    too_old = name in ("flash-attn", "flash-attn-3") and remedies.before_ampere
    return without if without and too_old else [*without, remedies.rebuild(name)]


def _torch(snapshot: Snapshot, remedies: Remedies, card: str) -> Iterator[Finding]:
    has_code, evidence = of_torch(snapshot, card) or (True, "")
    if not has_code:
        yield Finding(
            "no-code",
            "torch",
            f"torch has no code for {snapshot.nvidia_cards[card]}",
            [evidence],
            "Each build of torch covers a range of cards, and this card is outside this build's. Every operation on it "
            'fails with "no kernel image is available".',
            remedies.torch(),
        )


def _package(snapshot: Snapshot, remedies: Remedies, package: Package, card: str) -> Iterator[Finding]:
    found, nvidias = shares(snapshot, package, card), package.name.startswith("nvidia-")
    lacking = [share for share in found if share.usable < share.total]
    evidence, name = [str(share) for share in lacking[:MOST_SHOWN]], snapshot.nvidia_cards[card]
    if found and not any(share.enough for share in found):
        if snapshot.source != "binary" and nvidias and not package.name.startswith(_ESSENTIAL):
            return  # torch calls these only on the cards that they support
        little = "almost no" if any(share.usable for share in found) else "no"
        if (torch := of_torch(snapshot, card)) and torch[0]:
            evidence.append("torch itself has code for this card")
        cause = f'{package.name} brings its own GPU code. Calling it fails with "no kernel image is available".'
        title = f"{package} has {little} code for {name}"
        yield Finding("no-code", package.name, title, evidence, cause, fixes_for_card(package.name, remedies))
    elif lacking and not nvidias:
        cause = "That does no harm if those kernels are meant for other cards. Calling one of them here fails."
        title = f"Part of {package} has no code for {name}"
        whole_library = package.name != "torch" and not all(share.enough for share in lacking)
        fixes = fixes_for_card(package.name, remedies) if whole_library else []
        yield Finding("part-no-code", package.name, title, evidence, cause, fixes, fault=False)


def _cuda_of_ptx(version: str | None) -> releases.Release:
    """The first CUDA toolkit that emits this version of PTX."""
    major, minor, *_ = (*release(version), 0, 0)
    return major + 4, minor + (major == 8 and minor > 5)


def _ptx(snapshot: Snapshot, remedies: Remedies, package: Package, card: str) -> Iterator[Finding]:
    driver = release(snapshot.driver.cuda)
    for library in _loaded(snapshot, package) if driver and not package.name.startswith("nvidia-") else ():
        usable, needed = _targets.usable(targets([library]), card), _cuda_of_ptx(library.ptx)
        if usable and all(code.startswith("compute_") for code in usable) and needed > driver:
            yield Finding(
                "ptx-too-new",
                package.name,
                f"The driver cannot compile {package} for {snapshot.nvidia_cards[card]}",
                [
                    f"for this card, {library.path} has only PTX, of version {library.ptx} (CUDA {dotted(needed)})",
                    f"the driver supports CUDA {snapshot.driver.cuda}",
                ],
                'A driver compiles only PTX that is no newer than itself. It fails with "unsupported toolchain".',
                [remedies.driver(None), *fixes_for_card(package.name, remedies)],
            )
            return


def findings(snapshot: Snapshot, remedies: Remedies) -> Iterator[Finding]:
    torch_counts = snapshot.source != "binary" or snapshot.package("torch") is not None
    for card in snapshot.nvidia_cards:
        about_torch = list(_torch(snapshot, remedies, card)) if torch_counts else []
        yield from about_torch
        for package in snapshot.in_use:
            follows_torch = _comes_with_torch(package.name) or variants(package)
            if not (about_torch and follows_torch):  # else the fix for torch is theirs too
                yield from _package(snapshot, remedies, package, card)
                yield from _ptx(snapshot, remedies, package, card)
