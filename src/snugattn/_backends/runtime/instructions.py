"""The instructions of a pass: the preparing of its tensors, its buffers and its launches."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from . import operands
from .arguments import Value
from .kernel_set import BuiltKernel


class Buffer(NamedTuple):
    """A tensor that a step allocates."""

    name: str
    shape: tuple[int, ...]
    strides: operands.Strides
    dtype: torch.dtype


def float32_buffer(name: str, *shape: int) -> Buffer:
    return Buffer(name, shape, operands.dense_strides(shape), torch.float32)


class Conform(NamedTuple):
    """Copies an operand if the kernels cannot read it in place, and defines `arguments.strides_of` for it."""

    name: str
    dtype: torch.dtype
    alignment: int


class Let(NamedTuple):
    """Gives a variable, or several with commas between them, the result of a function."""

    names: str
    function: Callable[..., Any]
    arguments: tuple[Any, ...]


class Step(NamedTuple):
    """One kernel's launch. It `drops` buffers that earlier steps are done with before it `makes` its own."""

    kernel: BuiltKernel[Any]
    ctas: Any
    arguments: tuple[Any, ...]
    makes: tuple[Buffer, ...] = ()
    drops: tuple[str, ...] = ()


class Derive(NamedTuple):
    """Defines a variable by instructions whose result `mask_cache` keeps, if their sources are constant masks."""

    name: str
    sources: tuple[Value, ...]
    key: tuple[Any, ...]  # integers, which with the sources decide the result
    instructions: tuple[Instruction, ...]
    wanted: Value | int = 1  # where this is 0, nothing is derived, and the variable's address is null


class Repeat(NamedTuple):
    """Runs its instructions for each result of a function. That gives a value to each of the names, as in `Let`."""

    names: str
    function: Callable[..., Iterable[Any]]
    arguments: tuple[Any, ...]
    instructions: tuple[Instruction, ...]


Instruction = Conform | Let | Step | Derive | Repeat
