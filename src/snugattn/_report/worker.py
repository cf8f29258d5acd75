"""The child process that measures a report's rows. It says what it does and finds as it goes, since it may die."""

from __future__ import annotations

import faulthandler
import functools
import gc
import os
import sys
import traceback
import warnings
from typing import TYPE_CHECKING

from .._compat.requirements import require_torch
from .._doctor.child_scripts.trial import cards, say
from . import steps

if TYPE_CHECKING:
    from collections.abc import Callable

    import torch

    from .._bench.workloads import Workload

_TURNS, _TURNS_IF_SHORT = 5, 31  # a few short turns are easily upset by a desktop or another program
_SHORT = 5000  # microseconds


def _has_bfloat16(device: torch.device) -> bool:
    """Whether the device, or the card that it pretends to be, has bfloat16 that is not emulated by PyTorch."""
    import torch

    from .._bench import contestants

    if device.type == "cuda":
        return not contestants.lacks_flash(device)
    try:
        ones = torch.ones(8, 8, dtype=torch.bfloat16, device=device)
        return bool((ones @ ones).sum() > 0)
    except (RuntimeError, TypeError):
        return False


def _start() -> tuple[torch.device, list[Workload]]:
    require_torch()
    import torch

    from .._bench import checks, measure
    from .._hardware import devices

    say(cards=cards(torch))
    device = measure.any_device()
    described = devices.describe(device)
    pretended = described.host and {"card": described.name, "on": described.host.name}
    say(machine={"device": measure.machine(device)["device"], "pretended": pretended})
    if device.type == "cuda":
        say(machine=dict(zip(("free_bytes", "total_bytes"), torch.cuda.mem_get_info(device), strict=True)))
    on_gpu = device.type != "cpu"
    workloads = checks.for_report(on_gpu, on_gpu and _has_bfloat16(device))
    say(rows=[measure.describe(workload) for workload in workloads])
    return device, workloads


def _measure(workload: Workload, device: torch.device, begin: Callable[[str], None]) -> None:
    from .._bench import contestants, measure, timing
    from .._bench.case import Case
    from .._front import native

    begin(steps.OURS)
    case = Case(workload, device)
    say(found=measure.accuracy(case, workload.modes))
    calls = {
        mode: {"snugattn": functools.partial(getattr(case, mode), contestants.ours(None))} for mode in workload.modes
    }
    with contestants.as_on_the_card(case):
        begin(steps.STOCK)
        try:
            for mode in workload.modes:
                stock = functools.partial(getattr(case, mode), contestants.stock)
                say(found={"pytorch_error": case.error(stock(), every_head=True)})
                calls[mode]["pytorch"] = stock
        except RuntimeError:  # ours can be timed alone
            say(failure=traceback.format_exc())
            if not _recovers(device):
                return
        begin(steps.TIMING)
        for mode in workload.modes:
            times = timing.wall_times(calls[mode], device, _TURNS)
            if max(times.values()) < _SHORT:
                times = timing.wall_times(calls[mode], device, _TURNS_IF_SHORT)
            say(found={mode: times, "native": native.module is not None})


def _recovers(device: torch.device) -> bool:
    """Frees what the last row held. Returns False if its failure has spoilt the device for this process."""
    import torch

    gc.collect()
    try:
        torch.cuda.empty_cache()
        return bool(torch.ones(1, device=device).item())
    except RuntimeError:
        return False


def main(first: int, patience: float) -> None:
    """Measures the rows from `first` on. A step that lasts over `patience` seconds ends the process."""

    def begin(row: int | None, step: str) -> None:
        say(row=row, step=step)
        faulthandler.dump_traceback_later(patience, exit=True)

    os.environ.pop("CUDA_LAUNCH_BLOCKING", None)  # the doctor's launcher sets it, and it would distort the times
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a crash would leave gigabytes in the user's folder
    for category in (RuntimeWarning, UserWarning):
        warnings.simplefilter("default", category)
    warnings.showwarning = lambda message, *_, **__: say(warning=str(message))
    begin(None, steps.START)
    try:
        device, workloads = _start()
    except Exception:
        say(failure=traceback.format_exc())
        return
    for row in range(first, len(workloads)):
        try:
            _measure(workloads[row], device, functools.partial(begin, row))
        except Exception:
            say(failure=traceback.format_exc())
        if not _recovers(device):
            return
    begin(None, steps.EXIT)
