"""Do the driver, torch and Triton suit the cards and each other?"""

from collections.abc import Iterator

from ..._compat.requirements import OLDEST_TORCH
from ..._hardware import releases
from ..._hardware.cards import ARCHITECTURES
from ..._hardware.releases import release
from .. import known
from ..snapshot import Card, Snapshot
from . import coverage
from .finding import Finding, Fix
from .remedies import Remedies, driver_runs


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
            [Fix("Ask torch for its reason", [f'{remedies.python} -c "import torch; torch.cuda.init()"'])],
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
    makers = {"AMD" if (card.target or "").startswith("gfx") else "NVIDIA" for card in snapshot.cards}
    if built_for and makers and built_for not in makers and not torch.sees_gpu:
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
    architecture = ARCHITECTURES.get(card.target or "")
    return architecture and architecture.oldest_triton


def _triton_suffices(snapshot: Snapshot, card: Card) -> bool:
    triton, oldest = snapshot.package(*known.TRITONS), _oldest_triton(card)
    return bool(triton and oldest and release(triton.version or oldest) >= release(oldest))


def expected_backend(snapshot: Snapshot, card: Card | None) -> str | None:
    """That would serve an ordinary call, going by the files alone. None if snugattn cannot run."""
    torch, toolchain = snapshot.torch, snapshot.toolchain
    if torch is None or release(torch.version) < release(OLDEST_TORCH):
        return None
    if card is None:
        return "torch"
    if (code := coverage.of_torch(snapshot, card.target or "")) and not code[0]:
        return None
    architecture = ARCHITECTURES.get(card.target or "")
    if architecture is None:
        return "tiled"
    launches = architecture.target.startswith("sm_") or toolchain is None or (toolchain.compiler and toolchain.headers)
    if not launches or not _triton_suffices(snapshot, card):
        return architecture.fallback
    triton = snapshot.package(*known.TRITONS)
    return architecture.backend if triton and releases.knows_gluon(triton.version) else "triton"


def _compiler_fixes(remedies: Remedies) -> list[Fix]:
    if remedies.on_windows:
        what = "Use a full Python, or copy the include and libs folders of one beside an embedded Python. Then"
        return [Fix(what, [remedies.pip("install --force-reinstall triton-windows")])]
    series = releases.dotted(release(remedies.snapshot.python.version)) or "3"
    what = "Install a C compiler and Python's headers, or point CC at a compiler. On Debian and Ubuntu"
    return [Fix(what, [f"sudo apt install gcc python{series}-dev"])]


def no_compiler(name: str, evidence: list[str], remedies: Remedies) -> Finding:
    cause = "Triton builds a small C module at first use. torch.compile needs it, as snugattn's kernels do on AMD."
    return Finding("no-compiler", name, "Triton cannot build its launcher", evidence, cause, _compiler_fixes(remedies))


def _triton(snapshot: Snapshot, remedies: Remedies) -> Iterator[Finding]:
    torch, toolchain, triton = snapshot.torch, snapshot.toolchain, snapshot.package(*known.TRITONS)
    cards = [card for card in snapshot.cards if _oldest_triton(card)]
    if not cards or toolchain is None or torch is None or torch.cpu_only:
        return
    matching = releases.triton_of(torch.version)
    name = triton.name if triton else releases.triton_package(snapshot.python.system)
    install = [Fix("Install the Triton that matches torch", [remedies.pip(f'install "{name}=={matching}.*"')])]
    if card := next((card for card in cards if not _triton_suffices(snapshot, card)), None):
        oldest = _oldest_triton(card) or ""
        enough = releases.oldest_torch_with(oldest)
        upgrade = Fix(f"Install torch {enough} or later, and its Triton", [remedies.pip(f'install "torch>={enough}"')])
        yield Finding(
            "triton-missing",
            name,
            f"snugattn's own kernels need Triton {oldest} or later on {card}",
            [f"{triton} is installed" if triton else "Triton is not installed"],
            "Results stay right, but slower kernels compute them.",
            install if release(matching) >= release(oldest) else [upgrade],
            fault=False,
        )
    elif triton and triton.version and matching and release(triton.version) != release(matching):
        title, evidence = f"{triton} does not match torch", [f"torch {torch.version} goes with Triton {matching}"]
        yield Finding("triton-mismatch", name, title, evidence, "torch.compile may fail.", install, fault=False)
    if triton is None:
        return
    lacking = {"no C compiler was found": toolchain.compiler, "Python.h was not found": toolchain.headers}
    if evidence := [words for words, found in lacking.items() if not found]:
        yield no_compiler(name, evidence, remedies)
    if not toolchain.cache_writable:
        fix = Fix("Name a writable folder", remedies.setting("TRITON_CACHE_DIR", "FOLDER", remedies.doctor))
        cause = "snugattn then compiles anew in every process, and other users of Triton fail."
        yield Finding("cache-read-only", name, "Triton's cache cannot be written", [toolchain.cache], cause, [fix])


def findings(snapshot: Snapshot, remedies: Remedies) -> Iterator[Finding]:
    if snapshot.source != "binary":
        yield from _driver(snapshot, remedies)
        yield from _torch(snapshot, remedies)
        yield from _triton(snapshot, remedies)
