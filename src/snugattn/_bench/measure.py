"""One workload's measurements, as the plain data that `--json` prints."""

import functools
import importlib.metadata
import itertools
import platform
import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from .._counts import stats
from .._hardware import devices
from .._version import __version__
from . import contestants, timing
from .case import Case
from .derivatives import DerivativeCase
from .libraries import trial
from .libraries.discovery import Library
from .workloads import MODES, Workload

# The largest relative L2 errors that pass. Rounding gives less than a fifth of these on Stable Diffusion's shapes.
ERROR_LIMITS = {"float16": 2e-3, "bfloat16": 1.6e-2, "float32": 1e-5}

Data = dict[str, Any]


def best_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def any_device() -> torch.device:
    """The best device, counting Apple's and Intel's GPUs, for which the benchmark has no rows."""
    device = best_device()
    others = (torch.device(kind) for kind in timing.APPLE_AND_INTEL if torch.get_device_module(kind).is_available())
    return next(others, device) if device.type == "cpu" else device


def _device_name(device: torch.device) -> str:
    name = str(devices.describe(device))
    if device.type == "cpu":
        return f"{name} ({platform.machine()}, {torch.get_num_threads()} threads)"
    if device.type == "xpu":
        return f"{name} ({torch.xpu.get_device_name(device)})"
    if device.type == "mps" and hasattr(torch.backends.mps, "get_name"):  # torch 2.6 lacks it
        return f"{name} ({torch.backends.mps.get_name()})"
    return name


def machine(device: torch.device) -> Data:
    tritons = [found for name in ("triton", "triton-windows") for found in importlib.metadata.distributions(name=name)]
    return {
        "device": _device_name(device),
        "snugattn": __version__,
        "torch": str(torch.__version__),
        "triton": tritons[0].version if tritons else None,
    }


def describe(workload: Workload) -> Data:
    return {"name": workload.name, "shape": workload.shape, "dtype": workload.dtype}


def _race(case: Case, mode: str, turns: int, libraries: Sequence[Library]) -> Data:
    device = case.query.device
    default = contestants.served_by(case, mode)
    backends = {"own": contestants.own_backend(case, mode, default), "default": default}
    peers = contestants.peers(case, mode)
    others, left_out = trial.admit(libraries, case, mode, ERROR_LIMITS[case.workload.dtype])
    entrants = {
        backends["own"]: contestants.ours(backends["own"]),
        **others,
        **peers,
        # A borrowed kernel follows a peer, as stock will follow it, so that both find the caches warm.
        backends["default"]: contestants.ours(None),
    }
    if case.workload.is_vae:
        entrants["plain"] = contestants.plain
    calls = {name: functools.partial(getattr(case, mode), attend) for name, attend in entrants.items()}
    with contestants.as_on_the_card(case):
        stock = {"stock": functools.partial(getattr(case, mode), contestants.stock)}
        stock = stock if contestants.runs(case, mode, contestants.stock) else {}
        wall = timing.wall_times({**calls, **stock}, device, turns if device.type == "cpu" else 5)
    times = timing.gpu_times(calls, device, turns) if device.type == "cuda" else wall
    fastest, of_pytorch = (min(names, key=times.__getitem__, default=None) for names in (peers | others, peers))

    def ratios(peer: str | None) -> Data:
        return {kind: times[peer] / times[name] if peer else None for kind, name in backends.items()}

    return {
        "backend": backends,
        "fastest_peer": fastest,
        "ratio": ratios(fastest),
        "fastest_pytorch_peer": of_pytorch,
        "pytorch_ratio": ratios(of_pytorch),
        "left_out": left_out,
        "stock_microseconds": wall.get("stock"),
        "stock_ratio": wall["stock"] / wall[default] if stock else None,
        "contestants": {
            name: {
                "microseconds": times[name],
                "eager_microseconds": wall[name],
                "peak_bytes": timing.peak_bytes(call, device),
                "error": case.error(call(), every_head=False),
            }
            for name, call in calls.items()
        },
    }


@contextmanager
def _allowing_tf32() -> Iterator[None]:
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def race(workload: Workload, device: torch.device, turns: int, libraries: Sequence[Library] = ()) -> Data:
    """Measures our own kernels, default dispatch and every peer on one workload, in each of its modes."""
    with timing.side_stream(device), _allowing_tf32() if workload.tf32 else nullcontext():
        case = (DerivativeCase if workload.derivative else Case)(workload, device)
        row = describe(workload) | {"in_means": workload.in_means, "lacks_flash": contestants.lacks_flash(device)}
        return row | {mode: _race(case, mode, turns, libraries) for mode in workload.modes}


def summary(rows: list[Data]) -> Data:
    """The geometric mean and the median of each mode's ratios, against the fastest peer and against PyTorch's."""
    found: Data = {}
    for mode, kind, prefix in itertools.product(MODES, ("own", "default"), ("", "pytorch_")):
        races = [row[mode] for row in rows if row["in_means"] and mode in row]
        if ratios := [ratio for race in races if (ratio := race[f"{prefix}ratio"][kind])]:
            centres = found.setdefault(mode, {}).setdefault(kind, {})
            centres[f"{prefix}mean"] = statistics.geometric_mean(ratios)
            centres[f"{prefix}median"] = statistics.median(ratios)
    return found


def accuracy(case: Case, modes: Sequence[str]) -> Data:
    """Runs default dispatch in each mode, and compares every head with float64. It names the back ends that ran."""
    backends, errors = [], []
    for mode in modes:
        before = stats()
        errors.append(case.error(getattr(case, mode)(contestants.ours(None)), every_head=True))
        backends += [name for name, calls in stats().items() if calls > before.get(name, 0)]
    error, limit = max(error for error in errors if error is not None), ERROR_LIMITS[case.workload.dtype]
    return {"backend": ", ".join(dict.fromkeys(backends)), "error": error, "error_limit": limit, "ok": error <= limit}


def verify(workload: Workload, device: torch.device) -> Data:
    """Compares default dispatch, forward and backward, with float64, and times it beside PyTorch's attention."""
    with timing.side_stream(device), contestants.as_on_the_card(case := Case(workload, device)):
        row = describe(workload) | accuracy(case, ["training"])
        calls = {"snugattn": functools.partial(case.training, contestants.ours(None))}
        if contestants.runs(case, "training", contestants.stock):  # its failure is no fault of ours
            calls["pytorch"] = functools.partial(case.training, contestants.stock)
        times = timing.gpu_times(calls, device, 5) if device.type == "cuda" else timing.wall_times(calls, device, 1)
        return row | {"microseconds": times["snugattn"], "pytorch_microseconds": times.get("pytorch")}
