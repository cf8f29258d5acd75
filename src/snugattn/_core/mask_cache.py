"""Caches what is derived from a mask's tensor, such as its GPU copy or block lists, for as long as that tensor lives.

Only a tensor that was made by `constant` has anything cached, because a caller's own may change without a trace.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from .._compat import torch_internals, tracing

_kept: dict[int, dict[Hashable, Any]] = {}  # by the constant's id, then by name, then by stream
_in_graphs: dict[int, Tensor] = {}  # a replay may read these at any time, and nothing says when a graph is gone


def constant(make: Callable[[], Tensor]) -> Tensor:
    """Calls `make` for a tensor that nobody else holds, and declares it constant."""
    if tracing.hides_values():
        return make()
    with torch.inference_mode(False):  # or a later training call could not save it for backward
        tensor = make()
    if not capturing(tensor.device):
        _kept[id(tensor)] = {}
        weakref.finalize(tensor, _kept.pop, id(tensor), None)
    return tensor


def is_constant(tensor: Tensor) -> bool:
    return id(tensor) in _kept


def if_constant(tensors: Sequence[Tensor], number: int) -> int:
    """The number if all the tensors are constants, or else 0."""
    return number if all(map(_kept.__contains__, map(id, tensors))) else 0


def constants_among(tensors: Sequence[Any]) -> dict[int, Tensor]:
    """The constants, by their indices."""
    return {index: tensor for index, tensor in enumerate(tensors) if id(tensor) in _kept}


def kept_for(tensor: Tensor) -> dict[Hashable, Any] | None:
    """A constant's cache, in which the C++ module has an entry of its own. None for any other tensor."""
    return _kept.get(id(tensor))


def capturing(device: torch.device) -> bool:
    """Whether the device's current stream is being captured in a CUDA graph."""
    if device.type != "cuda":
        return False
    if device.index == torch_internals.current_device():
        return torch_internals.is_capturing()  # type: ignore[no-any-return]
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def is_readable(tensor: Tensor) -> bool:
    """Whether the host can read the tensor's values now, if need be by waiting for the GPU."""
    return not tracing.hides_values(tensor) and not capturing(tensor.device)


def derived(
    source: Tensor, name: Hashable, device: torch.device, make: Callable[[], Tensor], *others: Tensor
) -> Tensor:
    """The tensor that `make` derives from `source` and any `others`, which is cached while they all live.

    Each stream has its own, since another might read it too early. During a graph's capture nothing runs, so what is
    made then is not kept. What was made before is ready by the time of a replay, whichever stream made it.
    """
    made = None if torch.compiler.is_compiling() else _kept.get(id(source))
    if made is None or tracing.hides_values():
        return make()
    for other in others:
        if not is_constant(other):
            return make()
        made = made.setdefault("others", WeakTensorKeyDictionary()).setdefault(other, {})  # type: ignore[no-untyped-call]
    by_stream: dict[int | None, Tensor] = made.setdefault((name, device), {})
    if capturing(device):
        if not by_stream:
            return make()
        found = next(iter(by_stream.values()))
        return _in_graphs.setdefault(id(found), found)
    stream = torch_internals.current_stream(device.index) if device.type == "cuda" else None
    if stream not in by_stream:
        by_stream[stream] = constant(make)
    return by_stream[stream]


def _upload(tensor: Tensor, device: torch.device) -> Tensor:
    if device.type != "cuda" or tracing.is_traced(tensor):
        return tensor.to(device, non_blocking=device.type == "cuda")
    # From ordinary memory, a copy may wait for all that the GPU has queued.
    pinned = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    if capturing(device):
        _in_graphs[id(pinned)] = pinned
    return pinned.to(device, non_blocking=True)


def placed(tensor: Tensor, device: torch.device) -> Tensor:
    """Puts a tensor on `device` without waiting for the GPU. It must be there already, or on the host."""
    return tensor if tensor.device == device else derived(tensor, "copy", device, lambda: _upload(tensor, device))


def together(*tensors: Tensor | None) -> list[Tensor | None]:
    """Moves the tensors that are on the host to the first other device among them, if there is one."""
    devices = [tensor.device for tensor in tensors if tensor is not None and tensor.device.type != "cpu"]
    return [placed(x, devices[0]) if devices and x is not None and x.device.type == "cpu" else x for x in tensors]
