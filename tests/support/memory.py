import ctypes
import itertools
import re
from pathlib import Path

import torch

from snugattn._bench.timing import release_gradients


def peak_bytes(call, device):
    """The most that the call has allocated at any time."""
    if device == "cuda":
        release_gradients(torch.device(device))
        # As it was requested: the allocator hands out a larger block if that leaves too little of one to be of use.
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        torch.cuda.reset_peak_memory_stats()
        call()
        return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        call()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def peak_resident_bytes(call):
    """The most that the process grows by, for memory that other threads free, which the profiler would miss.

    Such a thread may be late, which raises either a call's peak or the next call's floor. So the call is repeated,
    and the lowest peak and the lowest floor are each taken by themselves.
    """

    def kibibytes(name):
        return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    mmap_threshold = -3
    ctypes.CDLL(None).mallopt(mmap_threshold, 1 << 16)  # so that a freed tensor goes back to the system
    call()  # the first call also loads code
    floors, peaks = [], []
    for _ in range(5):
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        floors.append(kibibytes("VmRSS"))
        call()
        peaks.append(kibibytes("VmHWM"))
    return (min(peaks) - min(floors)) * 1024
