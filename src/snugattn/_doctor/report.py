"""Formats a snapshot and its findings as terminal text, as Markdown for a bug tracker, or as JSON."""

import re
import textwrap
from collections import Counter
from collections.abc import Iterator
from typing import Any

import msgspec

from .._backends import registry
from .._hardware.cards import MOST_STOCK_GIB
from .._version import __version__
from . import known_packages
from .rules import gpu_code, platform
from .rules.finding import Finding
from .snapshot import Library, Snapshot, to_data

_WIDTH = 120
_LABEL = 11
_BACKENDS = {name: f"{name} ({entry.kernels})" if entry.kernels else name for name, entry in registry.BACKENDS.items()}


def _printable(text: str) -> str:
    """Blanks control characters, so that a stranger's snapshot cannot steer the terminal or start a line."""
    return "".join(character if character.isprintable() else " " for character in text)


def _joined(*parts: object) -> str:
    return ", ".join(str(part) for part in parts if part)


def _torch(snapshot: Snapshot) -> str:
    torch, package = snapshot.torch, snapshot.package("torch")
    if torch is None:
        return "not installed" * (snapshot.source == "machine")
    kind = f"CUDA {torch.cuda}" if torch.cuda else f"ROCm {torch.hip}" if torch.hip else "CPU only" * torch.cpu_only
    return _joined(torch.version, kind, " ".join(torch.targets) or (package and _common_targets(package.libraries)))


def _common_targets(libraries: list[Library]) -> str:
    containers: Counter[str] = sum((Counter(library.containers) for library in libraries), Counter())
    return "".join(codes for codes, _ in containers.most_common(1))


def _triton(snapshot: Snapshot) -> Iterator[str]:
    triton, toolchain = snapshot.package(*known_packages.TRITONS), snapshot.toolchain
    if triton or toolchain:
        yield str(triton or "not installed")
    if toolchain:
        yield f"C compiler: {toolchain.compiler or 'none found'}"
        yield f"Python's headers: {toolchain.headers or 'none found'}"
        yield f"cache: {toolchain.cache}{'' if toolchain.cache_writable else ', not writable'}"


def _snugattn(snapshot: Snapshot) -> Iterator[str]:
    served = [t.detail for t in snapshot.trials if t.library == "snugattn" and t.outcome == "ok" and t.detail]
    if served:
        yield "served its trials with " + _joined(*(_BACKENDS.get(name, name) for name in served[-1].split()))
    elif snapshot.source == "machine":
        usable = snapshot.cards if snapshot.torch and not snapshot.torch.cpu_only else []
        for card in {card.target: card for card in usable}.values() or [None]:
            if backend := platform.expected_backend(snapshot, card):
                yield f"will use {_BACKENDS[backend]} on {card or 'the CPU'}"
                if backend == registry.TILED:
                    yield f"leaves PyTorch's calls to it there, unless their scores take over {MOST_STOCK_GIB} GiB"


def _gpu_code(snapshot: Snapshot) -> Iterator[str]:
    if snapshot.source == "binary":
        for package in snapshot.packages:
            with_code = [library for library in package.libraries if library.containers]
            yield from (f"{x.path}: {' '.join(gpu_code.targets([x]))}" for x in with_code)
            yield from [f"{package} has no CUDA code"] * (not with_code)
        return
    with_code_too = [package for package in snapshot.in_use if gpu_code.targets(package.libraries)]
    for package in with_code_too:
        if package.name != "torch" and not package.name.startswith("nvidia-"):
            yield f"{package}: {' '.join(gpu_code.targets(package.libraries))}"
    if count := sum(package.name.startswith("nvidia-") for package in with_code_too):
        yield f"and {count} of NVIDIA's own packages"


def _trials(snapshot: Snapshot) -> Iterator[str]:
    for library in dict.fromkeys(trial.library for trial in snapshot.trials):
        trials = [trial for trial in snapshot.trials if trial.library == library]
        heads = dict.fromkeys(trial.step.rpartition(" ")[2] for trial in trials if "head" in trial.step)
        failed = [f"{trial.outcome} at {trial.step}" for trial in trials if trial.outcome != "ok"]
        passed = f"ok at heads {_joined(*heads)}" if heads else "imports; its kernels need a GPU"
        yield f"{library}: {'; '.join(failed) or passed}"


def _facts(snapshot: Snapshot) -> Iterator[str]:
    python, driver = snapshot.python, snapshot.driver
    cards = [f"{card}{f' x {count}' * (count > 1)}" for card, count in Counter(map(str, snapshot.cards)).items()]
    listed = [
        p
        for p in snapshot.in_use
        if p.name in known_packages.WATCHED and p.name not in ("torch", *known_packages.TRITONS)
    ]
    rows = {
        "Python": [_joined(python.version, python.system, python.machine, python.executable)],
        "Cards": cards or ["none found" * (snapshot.source != "text")],
        "Driver": [_joined(driver.version, driver.cuda and f"CUDA {driver.cuda}")],
        "torch": [_torch(snapshot)],
        "Triton": _triton(snapshot),
        "snugattn": _snugattn(snapshot),
        "Packages": [_joined(*(snapshot.packages if snapshot.source == "binary" else listed))],
        "GPU code": _gpu_code(snapshot),
        "Trials": _trials(snapshot),
    }
    for label, values in rows.items():
        for index, value in enumerate(filter(None, values)):
            yield from _wrapped(value, (label * (index == 0)).ljust(_LABEL))


def _wrapped(text: str, label: str) -> list[str]:
    indent = " " * len(label)
    words = _printable(text)
    return textwrap.wrap(
        words, _WIDTH, initial_indent=label, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )


def _details(finding: Finding) -> Iterator[str]:
    """The lines of a finding's evidence, cause and fixes. Commands are never wrapped, so that they can be pasted."""
    for index, line in enumerate(finding.evidence):
        yield from _wrapped(line, ("Evidence" * (index == 0)).ljust(_LABEL))
    yield from _wrapped(finding.cause, "Cause".ljust(_LABEL))
    for index, fix in enumerate(finding.fixes):
        yield from _wrapped(f"{fix.what}:", ("Or" if index else "Fix").ljust(_LABEL))
        yield from (" " * (_LABEL + 2) + _printable(command) for command in fix.commands)


def _kind(finding: Finding) -> str:
    return "Fault" if finding.fault else "Note"


def _verdict(snapshot: Snapshot, findings: list[Finding]) -> str:
    codes = [finding.code for finding in findings if finding.fault]
    if codes == ["unknown-error"]:
        return "The text has an error that the doctor does not know."
    if codes:
        return "1 fault found." if len(codes) == 1 else f"{len(codes)} faults found, the likeliest cause first."
    if snapshot.failures:
        return "The text's messages show no fault of the install."
    untried = snapshot.source == "machine" and not snapshot.trials
    return "No fault found." + " No live trial was run." * untried


def text(snapshot: Snapshot, findings: list[Finding]) -> str:
    parts = ["\n".join(_facts(snapshot))]
    for finding in findings:
        parts.append("\n".join([f"{_kind(finding)}: {_printable(finding.title)} [{finding.code}]", *_details(finding)]))
    return "\n\n".join(filter(None, [*parts, _verdict(snapshot, findings)]))


def _ticks(content: str, least: int) -> str:
    return "`" * max(least, *(len(run) + 1 for run in re.findall("`*", content)))


def _block(lines: Iterator[str]) -> str:
    content = "\n".join(lines)
    return f"{_ticks(content, 3)}text\n{content}\n{_ticks(content, 3)}" if content else ""


def markdown(snapshot: Snapshot, findings: list[Finding]) -> str:
    """The report as Markdown. The user's text is always in a code span or block, so it is never a link or a mention."""
    parts = [f"## snugattn doctor {__version__}", _verdict(snapshot, findings), _block(_facts(snapshot))]
    for finding in findings:
        title = _printable(finding.title)
        parts += [f"### {_kind(finding)}: {_ticks(title, 1)} {title} {_ticks(title, 1)}", _block(_details(finding))]
    return "\n\n".join(filter(None, parts))


def data(snapshot: Snapshot, findings: list[Finding]) -> dict[str, Any]:
    healthy = not any(finding.fault for finding in findings)
    return to_data(snapshot) | {"snugattn": __version__, "ok": healthy, "findings": msgspec.to_builtins(findings)}
