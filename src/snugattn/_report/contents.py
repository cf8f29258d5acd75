"""A report's contents, as the plain data that `--json` prints. Nothing private gets past this module."""

from __future__ import annotations

import os
import platform
import re
import sys
import traceback
from typing import Any

from .._doctor import collect, error_patterns, known_packages, privacy, rules
from .._doctor.pasted import facts, tracebacks
from .._doctor.snapshot import Failure, Python, Snapshot, Trial
from .._version import __version__
from . import steps, wording
from .supervisor import Measurements, Trouble

Data = dict[str, Any]

_PACKAGES = ("torch", "snugattn", "numpy", *known_packages.TRITONS)  # with NVIDIA's, all that the rows run on
# These change what is measured. Only their names are published.
_VARIABLES = (
    *("SNUGATTN_BACKEND", "SNUGATTN_NATIVE", "TRITON_INTERPRET", "TRITON_PTXAS_PATH", "HSA_OVERRIDE_GFX_VERSION"),
    *("TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL", "PYTORCH_ENABLE_MPS_FALLBACK"),
)


def _system() -> str:
    """The operating system, with only the numbers of its release, since a kernel's builder may add any name."""
    release = {"darwin": platform.mac_ver()[0], "win32": platform.version()}.get(sys.platform, platform.release())
    name = "macOS" if sys.platform == "darwin" else platform.system()
    numbers = re.split(r"[^\d.]", release)[0]
    return f"{name} {numbers}{' under WSL' * ('microsoft' in release.lower())}, {platform.machine()}"


def _snapshot(measured: Measurements) -> Snapshot:
    """The doctor's snapshot of what the rows ran on. The errors that it knows take the place of its own trials."""
    try:
        snapshot = collect.machine(None, None, None, lambda _: None)
    except Exception:  # the measurements are worth having even so
        failure = tracebacks.of_exception(traceback.format_exc())
        measured.troubles.append(Trouble(None, "reading the environment", "error", "", failure))
        return Snapshot("binary", Python(platform.python_version(), sys.platform))  # of which no rule expects a torch
    snapshot.packages = [x for x in snapshot.packages if x.name in _PACKAGES or x.name.startswith("nvidia-")]
    if measured.cards is not None and snapshot.torch is not None:
        snapshot.torch.sees_gpu = bool(measured.cards)
        snapshot.cards = snapshot.cards or [facts.card(**card) for card in measured.cards]
    snapshot.trials = [
        Trial("torch" if trouble.step in (steps.START, steps.STOCK) else "snugattn", trouble.step, "error", "", failure)
        for trouble in measured.troubles
        if error_patterns.kind_of((failure := trouble.failure).message) not in (None, "out-of-memory")
    ]
    return privacy.anonymous(snapshot)


def _places(failure: Failure) -> list[str]:
    """The deepest frame in a well-known package, and the deepest in snugattn."""
    (anonymous,) = privacy.anonymous(Snapshot("text", failures=[failure])).failures
    known = [frame for frame in anonymous.frames if frame.package in _PACKAGES]
    ours = [frame for frame in known if frame.package == "snugattn"]
    return [*dict.fromkeys(f"{frame.file}, {frame.function}" for frame in (*known[-1:], *ours[-1:]))]


def _troubles(measured: Measurements) -> list[Data]:
    """One entry for each way in which things went wrong, with the rows in which they did."""
    alike: dict[str, Data] = {}
    for row, step, outcome, detail, failure in measured.troubles:
        message, places = wording.public(failure.message), _places(failure)
        entry: Data = {"outcome": outcome, "step": step, "detail": detail, "message": message, "places": places}
        rows = alike.setdefault(re.sub(r"[\d.]+", "", str(entry)), entry | {"rows": []})["rows"]
        rows += [] if row is None else [measured.rows[row]["name"]]
    return [*alike.values()]


def _outcome(index: int, measured: Measurements) -> str:
    """A row's result in a word or two. A failure of PyTorch's own attention is no fault of the row."""
    row = measured.rows[index]
    if not row.get("ok", True):
        return "wrong"
    troubles = [trouble for trouble in measured.troubles if trouble.row == index]
    failed = (x.outcome for x in troubles if x.step != steps.STOCK or x.outcome == "out of time")
    return next(failed, "ok" if "ok" in row else "not run")


def of(measured: Measurements) -> Data:
    snapshot = _snapshot(measured)
    torch, triton = snapshot.torch, snapshot.package(*known_packages.TRITONS)
    rows = [
        {name: value for name, value in row.items() if name != "ok"} | {"outcome": _outcome(index, measured)}
        for index, row in enumerate(measured.rows)
    ]
    findings = [
        # The evidence is left out, since it has paths.
        {"code": x.code, "fault": x.fault, "title": x.title, "cause": x.cause}
        | {"fixes": [{"what": fix.what, "commands": fix.commands} for fix in x.fixes]}
        for x in rules.diagnose(snapshot)
    ]
    faults = (
        *(row["outcome"] != "ok" for row in rows),
        *(trouble.row is None for trouble in measured.troubles),
        *(finding["fault"] for finding in findings),
    )
    return {
        "ok": not any(faults),
        "machine": measured.machine
        | {
            "cards": [*map(str, snapshot.cards)],
            "driver": snapshot.driver.version,
            "driver_cuda": snapshot.driver.cuda,
            "system": _system(),
            "python": snapshot.python.version,
            "torch": torch and torch.version,
            "torch_for": torch and (f"CUDA {torch.cuda}" if torch.cuda else torch.hip and f"ROCm {torch.hip}"),
            "triton": triton and str(triton),
            "snugattn": __version__,
            "variables": [name for name in _VARIABLES if os.environ.get(name)],
        },
        "rows": rows,
        "troubles": _troubles(measured),
        "warnings": [*dict.fromkeys(map(wording.public, measured.warnings))],
        "findings": findings,
    }
