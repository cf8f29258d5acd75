"""A job's measurements, with stock PyTorch and with each way in, as the plain data that `--json` prints."""

import itertools
import statistics
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch

from ..._counts import stats
from ..timing import wait
from . import models, steps
from .catalog import Job, LeftOut, Way
from .steps import Built

Data = dict[str, Any]
# Serves a model by one way in for the length of a block, or by none. The caller gives it, as the ways in import us.
Switch = Callable[[Any, Way | None], AbstractContextManager[None]]
# Runs a step, and says which of its calls took int8. The caller gives it for the same reason.
Tally = Callable[[steps.Step], Data]


class InvalidRace(RuntimeError):
    """The reason why a job's times would not compare our attention with PyTorch's."""


class _Lap(NamedTuple):
    seconds: float
    calls: Counter[str]
    peak_bytes: int | None


def _lap(built: Built, way: Way | None) -> _Lap:
    """Times one step from an idle GPU to an idle GPU, and checks whose attention it used."""
    device, before = built.device, Counter(stats())
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    wait(device)
    start = time.perf_counter()
    result = built.step()
    wait(device)
    seconds = time.perf_counter() - start
    peak = torch.cuda.max_memory_allocated(device) if device.type == "cuda" else None
    calls, side = Counter(stats()) - before, f"way {way.value!r}" if way else "stock PyTorch"
    if bool(calls) != bool(way):
        raise InvalidRace(f"snugattn served {calls.total()} calls in a step of {built.job.name} with {side}")
    if not result.isfinite().all():
        raise InvalidRace(f"a step of {built.job.name} with {side} gave a result that is not finite")
    return _Lap(seconds, calls, peak)


def _side(laps: list[_Lap]) -> Data:
    microseconds = statistics.median(lap.seconds for lap in laps) * 1e6
    return {"microseconds": microseconds, "gpu_microseconds": None, "peak_bytes": laps[-1].peak_bytes}


def race(built: Built, switched: Switch, way: Way, pairs: int) -> Data:
    """Times pairs of steps whose order alternates, after one pair that warms up.

    The order is A B, B A, A B, so half of each side's steps follow a switch, and no switch is timed.
    """
    laps: dict[Way | None, list[_Lap]] = {None: [], way: []}
    for side, run in itertools.groupby(itertools.islice(itertools.cycle((None, way, way, None)), 2 * (pairs + 1))):
        with switched(built.model, side):
            if way is not Way.PATCH:  # the others change the model. Both sides settle, so that neither is warmer
                built.settle()
            for _ in run:
                if len(laps[None]) == len(laps[way]):
                    built.renew()
                laps[side].append(_lap(built, side))
    stock, ours = laps[None][1:], laps[way][1:]
    ratios = [theirs.seconds / own.seconds for theirs, own in zip(stock, ours, strict=True)]
    low, median, high = statistics.quantiles(ratios, method="inclusive") if pairs > 1 else ratios * 3
    return {
        "calls": dict(ours[-1].calls),
        "ratio": median,
        "quartiles": [low, high],
        "ratios": ratios,
        "stock": _side(stock),
        "ours": _side(ours),
    }


def measure(
    job: Job, device: torch.device, switched: Switch, ways: Sequence[Way], pairs: int, int8: Tally | None = None
) -> Data:
    """Builds a job once, and races it by each of these ways that reaches it. GPU times are left to `add_gpu_times`.

    Where `switched` permits int8, `int8` is given one more step of each way, which is not timed.
    """
    if int8 is not None and job.trains:
        raise LeftOut("it trains, and a call that needs a derivative is exact")
    reaching = models.ways_into(job)
    if not set(ways) & set(reaching):
        raise LeftOut(f"only --way {' or '.join(way.value for way in reaching)} reaches its attention")
    built = steps.build(job, device)
    races = {way.value: race(built, switched, way, pairs) for way in reaching if way in ways}
    if int8 is not None:
        for name, found in races.items():
            with switched(built.model, Way(name)):
                found["int8"] = int8(built.step)
    return {"name": job.name, "dtype": built.job.dtype, "in_mean": job.in_mean, "ways": races}


def _gpu_microseconds(built: Built, switch: AbstractContextManager[None]) -> float | None:
    """The sum of one step's kernels and copies, or None if the profiler cannot see them."""
    with switch, torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
        built.step()
        wait(built.device)
    # The raw events, since `trace.events()` would first build a tree of them in Python.
    events = trace.profiler.kineto_results.events()  # type: ignore[union-attr]
    on_gpu = [event for event in events if event.device_type().name == "CUDA"]
    return sum(event.duration_ns() for event in on_gpu if not event.is_user_annotation()) / 1e3 or None


def add_gpu_times(built: Built, switched: Switch, races: Data) -> None:
    """Completes a job's races with one profiled step of each side.

    Call it after every wall time has been taken: the profiler stays attached to the process, and can slow its launches.
    """
    built.renew()
    built.step()  # an optimizer's first step also makes its state
    wait(built.device)
    stock = _gpu_microseconds(built, switched(built.model, None))
    for name, found in races.items():
        found["stock"]["gpu_microseconds"] = stock
        found["ours"]["gpu_microseconds"] = _gpu_microseconds(built, switched(built.model, Way(name)))


def summary(jobs: list[Data]) -> Data:
    """For each way in, the geometric mean of the main jobs' ratios, and how many of them it covers."""
    found: Data = {}
    for way in Way:
        if ratios := [job["ways"][way.value]["ratio"] for job in jobs if job["in_mean"] and way.value in job["ways"]]:
            found[way.value] = {"mean": statistics.geometric_mean(ratios), "jobs": len(ratios)}
    return found
