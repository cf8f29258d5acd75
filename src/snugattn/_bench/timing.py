"""Times contestants in turns (A B A B ...), because a cool card is faster than a warm one."""

import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext

import torch

Contestant = Callable[[], object]

APPLE_AND_INTEL = ("mps", "xpu")  # torch's device types

_DROPPED_TURNS = 2
# Seconds that a turn should last, so that starting it costs nothing in comparison.
_EAGER_TURN = 2e-2
_REPLAYED_TURN = 2e-3
_MOST_CALLS = 20
_SUSTAINED_TURN = 0.5  # seconds, in which a card's clock settles at what its power limit allows for the kernel


def wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    elif device.type in APPLE_AND_INTEL:
        torch.get_device_module(device).synchronize()


@contextmanager
def side_stream(device: torch.device) -> Iterator[None]:
    """Runs a block on a new stream: the default one cannot capture graphs, and backward runs where forward did."""
    # On a Mac even torch.cuda.stream(None) raises.
    with torch.cuda.stream(torch.cuda.Stream(device)) if device.type == "cuda" else nullcontext():
        yield
        wait(device)


def _seconds(call: Contestant, count: int, device: torch.device) -> float:
    wait(device)
    start = time.perf_counter()
    for _ in range(count):
        call()
    wait(device)
    return (time.perf_counter() - start) / count


def _calls_in_a_turn(call: Contestant, turn: float, device: torch.device) -> int:
    call()
    return min(max(round(turn / _seconds(call, 1, device)), 1), _MOST_CALLS)


def wall_times(calls: Mapping[str, Contestant], device: torch.device, turns: int) -> dict[str, float]:
    """The median wall time of each eager call, host time included, in microseconds."""
    counts = {name: _calls_in_a_turn(call, _EAGER_TURN, device) for name, call in calls.items()}
    laps = [{name: _seconds(call, counts[name], device) for name, call in calls.items()} for _ in range(turns)]
    return {name: statistics.median(times[name] for times in laps) * 1e6 for name in calls}


def _sustained_calls(call: Contestant, device: torch.device) -> int:
    brief = _calls_in_a_turn(call, _SUSTAINED_TURN / 10, device)
    return max(round(_SUSTAINED_TURN / _seconds(call, brief, device)), 1)


def sustained_laps(calls: Mapping[str, Contestant], device: torch.device, turns: int) -> dict[str, list[float]]:
    """Each eager call's time in each of its long turns, in microseconds, after one turn that warms the card.

    A turn ends with a wait for the whole device, so a kernel counts whichever stream it is launched on.
    """
    counts = {name: _sustained_calls(call, device) for name, call in calls.items()}
    laps = [{name: _seconds(call, counts[name], device) for name, call in calls.items()} for _ in range(1 + turns)]
    return {name: [times[name] * 1e6 for times in laps[1:]] for name in calls}


def _captured(call: Contestant, count: int) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    try:
        for _ in range(count):
            call()
    finally:
        graph.capture_end()
    return graph


def replayed(call: Callable[[], list[torch.Tensor]]) -> list[torch.Tensor]:
    """The results that a replay of the call writes. It raises if the call cannot be captured."""
    # A failed capture leaves torch's state in doubt, so its commonest cause, a wait for the GPU, is sought first.
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        call()
    finally:
        torch.cuda.set_sync_debug_mode(before)
    results: list[torch.Tensor] = []
    torch.cuda.empty_cache()
    try:
        graph = _captured(lambda: results.extend(call()), 1)
    except Exception:
        _captured(lambda: None, 1)  # the random generator refuses eager calls until a capture has ended well
        raise
    for result in results:
        result.fill_(math.nan)  # which stays if a kernel went to another stream, and so escaped the graph
    graph.replay()
    copies = [result.clone() for result in results]
    wait(copies[0].device)
    return copies


def gpu_times(calls: Mapping[str, Contestant], device: torch.device, turns: int) -> dict[str, float]:
    """The median time of each call in CUDA graph replays, in microseconds. Each call must have run once before."""
    torch.cuda.empty_cache()  # a capture cannot reclaim memory
    graphs = {}
    for name, call in calls.items():
        once = _captured(call, 1)
        count = _calls_in_a_turn(once.replay, _REPLAYED_TURN, device)
        if count > 1:
            call()  # each graph takes over a warm-up's block lists, and one that finds none builds them in every call
        graphs[name] = once if count == 1 else _captured(call, count), count
    laps: dict[str, list[tuple[torch.cuda.Event, ...]]] = {name: [] for name in calls}
    for _ in range(_DROPPED_TURNS + turns):
        for name, (graph, _) in graphs.items():
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            graph.replay()
            end.record()
            laps[name].append((start, end))
    wait(device)
    return {
        name: statistics.median(start.elapsed_time(end) for start, end in laps[name][_DROPPED_TURNS:]) * 1e3 / count
        for name, (_, count) in graphs.items()
    }


def release_gradients(device: torch.device) -> None:
    """Frees the last backward's gradients, which autograd's thread may hold until it is given other work."""
    nothing = torch.zeros(0, device=device, requires_grad=True)
    with torch.enable_grad():
        torch.autograd.grad(-nothing, nothing, nothing)


def peak_bytes(call: Contestant, device: torch.device) -> int | None:
    """The call's peak GPU memory above what was allocated before, its results included, or None on a CPU."""
    if device.type != "cuda":
        return None
    release_gradients(device)  # or they would be freed during the call, and hide as much of its memory
    before = torch.cuda.memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    call()
    return torch.cuda.max_memory_allocated(device) - before
