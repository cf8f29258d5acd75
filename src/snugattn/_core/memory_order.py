"""Computes strides that keep a tensor's memory order. It works on symbolic sizes too, so that traced results agree."""

from collections.abc import Sequence
from typing import Any

import torch


def strides_like(shape: Sequence[int], model_shape: Sequence[int], model_strides: Sequence[int]) -> tuple[int, ...]:
    """Dense strides for `shape`, with the axes in the memory order of another tensor, called the model.

    An axis of the model that has size 1 or is expanded has no order of its own, and keeps its place.
    """
    places = [axis for axis in range(len(shape)) if model_shape[axis] != 1 and model_strides[axis] != 0]
    order = list(range(len(shape)))
    for place, axis in zip(places, sorted(places, key=lambda axis: -model_strides[axis]), strict=True):
        order[place] = axis
    strides = [1] * len(shape)
    step: Any = 1  # an int, or a symbolic one
    # Dynamo makes the builtin symbolic itself, and that of torch 2.11 cannot trace `sym_max` of plain integers.
    traced = not torch.compiler.is_dynamo_compiling() and any(isinstance(size, torch.SymInt) for size in shape)
    larger: Any = torch.sym_max if traced else max
    for axis in reversed(order):
        strides[axis] = step
        step = step * larger(shape[axis], 1)
    return tuple(strides)


def token_major_strides(shape: Sequence[int]) -> tuple[int, ...]:
    """Dense strides for a (batch, head, length, feature) shape whose heads lie side by side for each token."""
    return strides_like(shape, (2, 2, 2, 2), (8, 2, 4, 1))


def compact(tensor: torch.Tensor) -> torch.Tensor:
    """A view with the expanded axes back at size 1, so that a copy or a cast does not fill them in."""
    for axis, stride in enumerate(tensor.stride()):
        if stride == 0 and tensor.shape[axis] > 1:
            tensor = tensor.narrow(axis, 0, 1)
    return tensor


def on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def empty_like(model: torch.Tensor, shape: Sequence[int] | None = None) -> torch.Tensor:
    shape = model.shape if shape is None else shape
    return model.new_empty_strided(shape, strides_like(shape, model.shape, model.stride()))


def dense_copy(tensor: torch.Tensor) -> torch.Tensor:
    """A copy whose memory order `strides_like` reads as it does the original's. `clone` may reorder an expanded one."""
    return empty_like(tensor).copy_(tensor)


def with_strides(tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    """The tensor with these strides. It is copied only if that moves an element."""
    if tensor.stride() == strides:
        return tensor
    if all(size == 1 or has == wants for size, has, wants in zip(tensor.shape, tensor.stride(), strides, strict=True)):
        return tensor.new_empty(0).set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, strides)
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
