"""Rules on whether the driver, torch and Triton suit the cards and each other."""

from collections.abc import Iterator

from ..._backends import registry
from ..._compat.requirements import OLDEST_TORCH
from ..._hardware import releases
from ..._hardware.cards import architecture_of
from ..._hardware.releases import release
from .. import known_packages
from ..snapshot import Card, Snapshot
from . import gpu_code
from .finding import Finding, Fix
from .remedies import Remedies
from .torch_builds import driver_runs


def _listed(snapshot: Snapshot) -> str:
    return ", ".join(dict.fromkeys(map(str, snapshot.cards)))


def _driver(snapshot: Snapshot, remedies: Remedies) -> Iterator[Finding]:
    driver, torch = snapshot.driver, snapshot.torch
    if driver.error and not (torch and torch.sees_gpu):
        cause = "The driver was updated and not yet restarted, is not loaded, or this machine has no NVIDIA card."
        fault = "mismatch" in driver.error or snapshot.source == "text"
        yield Finding("driver-broken", None, "nvidia-smi fails", [driver.error], cause, [remedies.driver(None)], fault)
    elif torch and not torch.sees_gpu and not driver_runs(snapshot, torch.cuda):
        oldest = releases.oldest_driver(torch.cuda, snapshot.python.system)
        found = f"is version {driver.version}" if driver.version else f"supports CUDA {driver.cuda}"
        yield Finding(
            "driver-too-old",
            None,
            f"The driver is too old for torch {torch.version}",
            [f"the driver {found}", f"torch was built for CUDA {torch.cuda}, which needs {oldest or 'a newer one'}"],
            "CUDA does not start on it, so torch sees no GPU.",
            [remedies.driver(oldest), *remedies.torch()],
        )
    elif torch and snapshot.cards and torch.sees_gpu is False and (torch.hip or (torch.cuda and snapshot.nvidia_cards)):
        yield Finding(
            "gpu-unseen",
            None,
            "torch sees no GPU",
            [f"this machine has {_listed(snapshot)}", "torch.cuda.is_available() is False"],
            "CUDA_VISIBLE_DEVICES may hide it, a container may lack it, or the driver is at fault.",
            [Fix("Ask torch for its reason", [remedies.shell.evaluate("import torch; torch.cuda.init()")])],
        )


def _torch(snapshot: Snapshot, remedies: Remedies) -> Iterator[Finding]:
    torch = snapshot.torch
    if torch is None:
        if snapshot.source == "machine":
            evidence = [f"{snapshot.python.executable} finds no package torch"]
            cause = "Either it is missing, or your program uses another Python: name that one with --python."
            yield Finding("torch-missing", "torch", "torch is not installed", evidence, cause, remedies.torch())
        return
    built_for = "no GPU" if torch.cpu_only else "NVIDIA" if torch.cuda else "AMD" if torch.hip else None
    vendors = {"AMD" if card.target.startswith("gfx") else "NVIDIA" for card in snapshot.cards if card.target}
    if built_for and vendors and built_for not in vendors and not torch.sees_gpu:
        yield Finding(
            "torch-without-gpu",
            "torch",
            "torch is a CPU-only build, beside a GPU" if torch.cpu_only else f"torch is built for {built_for} cards",
            [f"torch {torch.version} was built for {built_for}", f"the card is {_listed(snapshot)}"],
            "It cannot use the card. On Windows, a plain pip install gives a CPU-only build.",
            remedies.torch(),
        )
    if () < release(torch.version) < release(OLDEST_TORCH):
        yield Finding(
            "torch-too-old",
            "torch",
            "torch is too old for snugattn",
            [f"torch {torch.version} is installed, and snugattn needs {OLDEST_TORCH}"],
            "Other programs may work with it. snugattn's attention refuses to load.",
            remedies.torch(),
            fault=snapshot.source == "machine",
        )


def _oldest_triton(card: Card) -> str | None:
    architecture = architecture_of(card.name, card.target)
    return architecture and architecture.oldest_triton


def _triton_suffices(snapshot: Snapshot, card: Card) -> bool:
    triton, oldest = snapshot.package(*known_packages.TRITONS), _oldest_triton(card)
    return bool(triton and oldest and release(triton.version or oldest) >= release(oldest))


def expected_backend(snapshot: Snapshot, card: Card | None) -> str | None:
    """The back end that would serve an ordinary call, going by the files alone. None if snugattn cannot run."""
    torch, toolchain = snapshot.torch, snapshot.toolchain
    if torch is None or release(torch.version) < release(OLDEST_TORCH):
        return None
    if card is None:
        return registry.TORCH
    if (code := gpu_code.of_torch(snapshot, card.target or "")) and not code[0]:
        return None
    architecture = architecture_of(card.name, card.target)
    if architecture is None:
        return registry.TILED
    launches = architecture.target.startswith("sm_") or toolchain is None or (toolchain.compiler and toolchain.headers)
    if not launches or not _triton_suffices(snapshot, card):
        return registry.without_triton(architecture)
    triton = snapshot.package(*known_packages.TRITONS)
    return registry.best_for(architecture) if triton and releases.knows_gluon(triton.version) else registry.TRITON


def _windows_fixes(remedies: Remedies, compiler: bool, headers: bool) -> list[Fix]:
    python, shell = remedies.snapshot.python, remedies.shell
    folder = shell.embedded_folder or "PYTHON_FOLDER"
    series = releases.dotted(release(python.version)) or "of the same version"
    what = f"Copy the folders include and libs, not Lib, from a full install of Python {series} to beside python.exe"
    copy = Fix(what, [f'xcopy /e /i "FULL_PYTHON\\{name}" {folder}\\{name}' for name in ("include", "libs")])
    again = remedies.triton(again=True)[0]
    again.what = f"triton-windows brings a compiler from 3.2 on, which it uses unless CC is set. {again.what}"
    return [copy] * headers + [again] * compiler


def no_compiler(evidence: list[str], remedies: Remedies, *, compiler: bool, headers: bool) -> Finding:
    """The finding for a Triton that cannot build its C module. `compiler` and `headers` say what is missing."""
    cause = "Triton builds a small C module at first use, which needs a C compiler and Python's headers."
    title = "Triton finds no C compiler" if compiler else "This Python lacks the headers that Triton needs"
    if remedies.shell.on_windows:
        cause += " An embedded Python comes without its headers and libraries." * headers
        fixes = _windows_fixes(remedies, compiler, headers)
    else:
        series = releases.dotted(release(remedies.snapshot.python.version)) or "3"
        names = " ".join(["gcc", "libc6-dev"] * compiler + [f"python{series}-dev"] * headers)
        fixes = [Fix("Install what is missing. On Debian and Ubuntu", [f"sudo apt install {names}"])]
    return Finding("no-compiler", remedies.triton_name, title, evidence, cause, fixes)


def _triton(snapshot: Snapshot, remedies: Remedies) -> Iterator[Finding]:
    torch, toolchain, triton = snapshot.torch, snapshot.toolchain, snapshot.package(*known_packages.TRITONS)
    cards = [card for card in snapshot.cards if _oldest_triton(card)]
    if not cards or toolchain is None or torch is None or torch.cpu_only:
        return
    matching = releases.triton_of(torch.version)
    name, install = remedies.triton_name, remedies.triton()
    if card := next((card for card in cards if not _triton_suffices(snapshot, card)), None):
        oldest = _oldest_triton(card) or ""
        yield Finding(
            "triton-missing",
            name,
            f"snugattn's own kernels need Triton {oldest} or later on {card}",
            [f"{triton} is installed" if triton else "Triton is not installed"],
            "Results stay right, but slower kernels compute them.",
            install if release(matching) >= release(oldest) else remedies.torch(releases.oldest_torch_with(oldest)),
            fault=False,
        )
    elif triton and triton.version and matching and release(triton.version) != release(matching):
        title, evidence = f"{triton} does not match torch", [f"torch {torch.version} goes with Triton {matching}"]
        yield Finding("triton-mismatch", name, title, evidence, "torch.compile may fail.", install, fault=False)
    if triton is None:
        return
    lacking = {
        "no C compiler was found": not toolchain.compiler,
        "Python.h was not found": not toolchain.headers,
        "Python's folder libs was not found": toolchain.lacks_libs,
    }
    if evidence := [words for words, lacks in lacking.items() if lacks]:
        headers = not toolchain.headers or toolchain.lacks_libs
        yield no_compiler(evidence, remedies, compiler=not toolchain.compiler, headers=headers)
    if not toolchain.cache_writable:
        fix = Fix(
            "Name a writable folder", remedies.shell.with_variables(remedies.shell.doctor, TRITON_CACHE_DIR="FOLDER")
        )
        cause = "snugattn then compiles anew in every process, and other users of Triton fail."
        yield Finding("cache-read-only", name, "Triton's cache cannot be written", [toolchain.cache], cause, [fix])


def findings(snapshot: Snapshot, remedies: Remedies) -> Iterator[Finding]:
    if snapshot.source != "binary":
        yield from _driver(snapshot, remedies)
        yield from _torch(snapshot, remedies)
        yield from _triton(snapshot, remedies)
