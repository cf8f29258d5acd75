"""Picks out the fields of a call that have a derivative, and puts them back."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from .._core.problem import Direction, Inputs

PER_DIRECTION = len(Direction._fields)
ALIBI = Inputs._fields.index("alibi")  # the last input that may arrive with a derivative, and the one that has none


def picked(tensors: Iterable[Any], wanted: Iterable[bool]) -> list[Any]:
    """The tensors whose flag is true."""
    return [tensor for tensor, flag in zip(tensors, wanted, strict=False) if flag]


def spread(tensors: Sequence[Any], wanted: Sequence[bool]) -> list[Any]:
    """Undoes `picked`, with None wherever the flag is false."""
    found = iter(tensors)
    return [next(found) if flag else None for flag in wanted]


def differentiable_fields(inputs: Inputs) -> Direction:
    """The fields of the inputs that can have a gradient or a tangent."""
    return Direction._make(inputs[:PER_DIRECTION])
