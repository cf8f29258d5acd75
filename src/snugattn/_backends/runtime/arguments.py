"""Stand-ins, among a kernel's arguments, for what changes from call to call. Each names a variable of a `Program`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..._core.symbolic import Call


@dataclass(frozen=True)
class Value:
    """Stands for the value of a Python expression over the program's variables."""

    expression: str


@dataclass(frozen=True, eq=False)
class Slot:
    """Stands for the tensor with this name, from an element on. Only a flat float32 buffer takes an offset."""

    name: str
    offset: Any = None


@dataclass(frozen=True, eq=False)
class Address:
    """Stands for the address of a slot's tensor."""

    slot: Slot


@dataclass(frozen=True, eq=False)
class TmaSlot:
    """Stands for a TMA descriptor (a tensor map) of the tensor with this name. Strides are in elements."""

    name: str
    shape: Sequence[Any]
    strides: Sequence[Any]


Launch = Call  # starts a kernel, once a program has put values in the place of the stand-ins

QUEUE = Value("queue")  # the CUDA context and the stream in which to launch
NOTHING = torch.empty(0, dtype=torch.int32, device="cpu")  # a null pointer, with the type that the interpreter needs


def strides_of(name: str) -> tuple[Any, ...]:
    """Stands for the strides of an operand that a `Conform` has made readable."""
    return *(Value(f"{name}_stride_{axis}") for axis in range(3)), 1
