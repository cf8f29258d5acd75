"""Times one call in the middle of the program, and leaves no trace in its tensors, autograd graph or random streams.

A call is timed once at each visit and not in a loop, because a model's next layer finds the host's caches cold, which
can make a call's host time several times as long.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from .calls import Contestant
from .records import Times

_HOST_ROOM = 2 << 30  # bytes. A host that runs out of memory kills the program, where a GPU only raises
_HOLDS = 4, 32  # how many reductions keep the GPU busy, at the first try and at the second
_HOLD_PER_SM = 1 << 23  # elements in each, which take some tenths of a millisecond


def room(device: torch.device) -> int:
    """The bytes that timing may take. On a GPU that is half of what is free, since other threads may want some."""
    if device.type != "cuda":
        return _HOST_ROOM
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(torch.cuda.mem_get_info(device)[0] + cached) // 2


def mark(device: torch.device, timed: bool = False) -> Any:
    """An event that follows all that the device's current stream has been given."""
    event = torch.cuda.Event(enable_timing=timed)
    event.record(torch.cuda.current_stream(device))
    return event


@contextmanager
def unnoticed(device: torch.device, draws: bool) -> Iterator[None]:
    """Hides a block from the program's saved-tensor hooks and, if it `draws`, from the device's generator."""
    with ExitStack() as stack:
        try:
            stack.enter_context(torch.autograd.graph.disable_saved_tensors_hooks("snugattn is timing a call"))
        except RuntimeError:  # some are active, such as those of checkpointing, which count the saved tensors
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved))
        # Autograd's own thread may be this one, or be waiting for it.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        if draws:
            generator = (
                torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
            )
            stack.callback(generator.set_state, generator.get_state())
        yield


def _stand_in(argument: Any) -> Any:
    """A tensor's memory, outside the program's graph. It is a view, since autocast would cache the cast of a leaf."""
    if isinstance(argument, Tensor) and argument.requires_grad and torch.is_grad_enabled():
        return argument.detach().requires_grad_()[...]
    return argument


class _Clock:
    """Times passes. It first gives the GPU other work, so that the kernels then run with no gaps left by the host."""

    def __init__(self, device: torch.device, holds: int) -> None:
        self._device, self._holds = device, holds
        self.had_gaps = False

    def __call__(self, run: Callable[[], float]) -> tuple[float, float]:
        """Returns the host's seconds, which `run` returns, and the GPU's."""
        device = self._device
        if device.type != "cuda":
            return run(), 0.0
        size = min(torch.cuda.get_device_properties(device).multi_processor_count * _HOLD_PER_SM, 1 << 30)
        ballast = torch.zeros(1, dtype=torch.float32, device=device).expand(size)
        for _ in range(self._holds):
            ballast.sum()
        start = mark(device, timed=True)
        host = run()
        end = mark(device, timed=True)
        self.had_gaps |= start.query()
        end.synchronize()
        return host, start.elapsed_time(end) / 1e3


def _passes(contestant: Contestant, clock: _Clock) -> Times:
    args = [_stand_in(x) for x in contestant.args]
    kwargs = {name: _stand_in(x) for name, x in contestant.kwargs.items()}
    outputs: list[Tensor] = []

    def forward() -> float:
        start = perf_counter()
        outputs.append(contestant.function(*args, **kwargs))
        return perf_counter() - start

    def backward() -> float:
        """Hooks read the clock, so that the start of autograd's engine is left out. A program pays for it only once."""
        output, stamps = outputs[0], []
        inputs = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor) and x.requires_grad]
        for tensor in (output, inputs[0]):
            tensor.register_hook(lambda _: stamps.append(perf_counter()))
        with torch.autocast(output.device.type, enabled=False):
            torch.autograd.grad(output, inputs, output.detach())
        return stamps[-1] - stamps[0]

    forward_times = clock(forward)
    return Times(*forward_times, *(clock(backward) if outputs[0].requires_grad else ()))


def warm_up(contestant: Contestant, device: torch.device) -> None:
    _passes(contestant, _Clock(device, 0))


def time(contestant: Contestant, device: torch.device) -> Times:
    """Times forward, and backward if the call has one."""
    clock = _Clock(device, _HOLDS[0])
    times = _passes(contestant, clock)
    if clock.had_gaps:
        again = _passes(contestant, _Clock(device, _HOLDS[1]))
        times.gpu, times.backward_gpu = again.gpu, again.backward_gpu
    return times
