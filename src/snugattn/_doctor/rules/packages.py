"""Packages that are damaged, built for something else, or installed more than once."""

from collections import defaultdict
from collections.abc import Iterator

from ..._hardware.releases import release
from .. import known
from ..pasted.facts import satisfies
from ..snapshot import Package, Snapshot
from .finding import Finding, Fix
from .remedies import Remedies

_SYSTEMS = {"win32": "Windows", "linux": "Linux", "darwin": "macOS"}
_MOST_SHOWN = 4


def _matters(snapshot: Snapshot, package: Package) -> bool:
    on_gpu = any(library.containers or library.uses_torch for library in package.libraries)
    return on_gpu or snapshot.source == "binary" or package.name in known.WATCHED or package.name.startswith("nvidia-")


def _reinstall(package: Package, remedies: Remedies) -> Fix:
    if package.record == "none":
        return remedies.rebuild(package.name)
    tied_to_torch = package.needs.torch is not None
    return remedies.matching(package.name)[0] if tied_to_torch else remedies.reinstall(package.name)


def _damaged(snapshot: Snapshot, remedies: Remedies, package: Package) -> Iterator[Finding]:
    if evidence := [f"{library.path}: {library.damage}" for library in package.libraries if library.damage]:
        title, cause = (
            f"A library of {package} is damaged",
            "A download or an install was cut short, as on a full disk.",
        )
        fixes, fault = [_reinstall(package, remedies)], _matters(snapshot, package)
        yield Finding("damaged", package.name, title, evidence[:_MOST_SHOWN], cause, fixes, fault)


def _other_python(snapshot: Snapshot, remedies: Remedies, package: Package) -> Iterator[Finding]:
    python, needs, evidence = snapshot.python, package.needs, []
    if not satisfies(python.version, needs.python):
        evidence.append(f"it needs Python {needs.python}, and this is {python.version}")
    if needs.system in _SYSTEMS and python.system in _SYSTEMS and needs.system != python.system:
        evidence.append(f"it is for {_SYSTEMS[needs.system]}, and this is {_SYSTEMS[python.system]}")
    if evidence:
        title, cause = f"{package} was built for another Python", "Its native modules will not load in this one."
        fixes, fault = [_reinstall(package, remedies)], _matters(snapshot, package)
        yield Finding("other-python", package.name, title, evidence, cause, fixes, fault)


def _other_torch(snapshot: Snapshot, remedies: Remedies, package: Package) -> Iterator[Finding]:
    torch, needs = snapshot.torch, package.needs
    if torch is None or package.name == "torch":
        return
    users = [library for library in package.libraries if library.uses_torch]
    broken = [library for library in users if library.missing]
    pin = (
        [] if satisfies(torch.version, needs.torch) else [f"it needs torch {needs.torch}, and this is {torch.version}"]
    )
    cuda = []
    if release(needs.cuda) and (torch.cpu_only or release(torch.cuda, 1) not in ((), release(needs.cuda, 1))):
        cuda = [f"it was built for CUDA {needs.cuda}, and torch for {'no GPU' if torch.cpu_only else torch.cuda}"]
    if not (pin or cuda or broken):
        return
    symbols = [f"{x.path} wants {x.missing} symbols that this torch lacks, such as {x.first_missing}" for x in broken]
    other = "CUDA" if cuda and not pin else "torch"
    # Bug-fix releases of torch mostly keep their symbols, and some packages ship spare libraries.
    other_series = pin and release((needs.torch or "").lstrip("=")) != release(torch.version)
    yield Finding(
        f"other-{other.lower()}",
        package.name,
        f"{package} was built for another {other}",
        pin + cuda + symbols[:_MOST_SHOWN],
        'An extension is tied to the torch and the CUDA that it was built with. Beside others it fails with "undefined '
        'symbol" or "DLL load failed", or silently loads without its kernels.',
        remedies.torch() if cuda and torch.cpu_only and snapshot.cards else remedies.matching(package.name),
        fault=bool(cuda or other_series) or 2 * len(broken) >= max(len(users), 1),
    )


def _shadowed(snapshot: Snapshot, remedies: Remedies, package: Package) -> Iterator[Finding]:
    if package.shadowed_by:
        look = f'{remedies.python} -c "import {known.module(package.name)} as m; print(m.__file__)"'
        yield Finding(
            "shadowed",
            package.name,
            f"Something else is imported in place of {package}",
            [f"it is installed in {package.location}", f"Python finds {package.shadowed_by} first"],
            "The script's folder and PYTHONPATH come before installed packages, so a reinstall changes nothing.",
            [Fix("Rename that file or folder, run from elsewhere, or take it out of PYTHONPATH. Then check", [look])],
        )


def no_attention(name: str, evidence: list[str], remedies: Remedies) -> Finding:
    fixes = remedies.other_attention(name)
    if any("mslk" in line for line in evidence):
        fixes.insert(0, Fix("Install mslk", [remedies.pip("install mslk")]))
    cause = "Programs see that it imports and switch it on. Their first attention call then fails."
    return Finding("no-attention", name, f"{name} imports, but has no attention", evidence, cause, fixes)


def _no_attention(snapshot: Snapshot, remedies: Remedies, package: Package) -> Iterator[Finding]:
    if package.no_attention:
        yield no_attention(package.name, [package.no_attention], remedies)


def _twice(name: str, copies: list[Package], remedies: Remedies) -> Iterator[Finding]:
    pips = [copy for copy in copies if copy.record == "pip"]
    condas = [copy for copy in copies if copy.record == "conda"]
    uninstall = remedies.pip(f"uninstall {name}")
    install = remedies.torch()[0].commands if name == "torch" else [remedies.pip(f"install {name}")]
    if len({copy.version for copy in pips}) > 1:
        together = len({copy.location for copy in pips}) < len(pips)
        yield Finding(
            "installed-twice",
            name,
            f"{name} is installed twice",
            [f"{copy} in {copy.location}" if copy.location else str(copy) for copy in pips[:_MOST_SHOWN]],
            "Their files may be mixed, and tools disagree about the version."
            if together
            else "Python uses the first, so a change to the other has no effect.",
            [Fix("Uninstall it until pip finds none, then install it once", [uninstall, uninstall, *install])],
            fault=together or name in known.WATCHED,
        )
    if pips and condas and all(_numbers(pips[0]) != _numbers(conda) for conda in condas):
        remove = f"conda remove --force {'pytorch' if name == 'torch' else name}"
        yield Finding(
            "pip-and-conda",
            name,
            f"pip and conda disagree about {name}",
            [f"pip has {pips[0].version}", f"conda has {condas[0].version}"],
            "One was installed over the other, or they are looking at different environments.",
            [Fix("Remove both, then install it with one of them", [remove, uninstall, *install])],
            fault=name in known.WATCHED,
        )


def _numbers(package: Package) -> str:
    return ".".join(map(str, release(package.version, 3))).removesuffix(".0").removesuffix(".0")


def findings(snapshot: Snapshot, remedies: Remedies) -> Iterator[Finding]:
    for rule in (_shadowed, _damaged, _other_python, _other_torch, _no_attention):
        for package in snapshot.in_use:
            yield from rule(snapshot, remedies, package)
    copies = defaultdict(list)
    for package in snapshot.packages:
        copies[package.name].append(package)
    for name, found in copies.items():
        yield from _twice(name, found, remedies)
