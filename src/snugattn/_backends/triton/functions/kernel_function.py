"""A recorded function as a kernel is compiled for it, and the arguments that the kernel then takes for it.

Tensors, their sizes and strides, and most numbers are arguments, so that new ones compile nothing.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch

from ...._core.functions import recording
from ...._core.problem import Problem
from ...._core.symbolic import pinned

LONGEST = 1 << 24  # the most of any index, and of an integer that is an argument. Sums of many then fit in 32 bits

# The torch functions that take a tensor with no axes wherever they take a number by position.
_TAKE_TENSORS = frozenset(
    (
        *("add", "sub", "mul", "div", "truediv", "radd", "rsub", "rmul", "rdiv", "rtruediv"),
        *("eq", "ne", "lt", "le", "gt", "ge", "clamp", "clip", "clamp_min", "clamp_max"),
        *("where", "masked_fill", "gather", "return"),
    )
)
_BOUNDS = ("min", "max")  # the keywords that do too


class KernelFunction(NamedTuple):
    text: str
    integers: tuple[tuple[int, int], ...]  # the place and the value of each number that is compiled in
    floats: tuple[tuple[int, float], ...]
    huge: bool  # offsets into its tensors take 64 bits


class Parameter(NamedTuple):
    """One run-time argument of a function."""

    what: str  # "pointer", "size" or "stride" of a tensor; "integer"; or "float"
    place: int  # of the tensor or the number, among the call's
    axis: int = 0
    dtype: torch.dtype | None = None


@functools.lru_cache(1024)
def _compiled_in(text: str) -> frozenset[tuple[str, int]]:
    """The numbers that a kernel must know: divisors and powers, which are then far cheaper, and torch's own options."""
    steps, found = recording.steps_of(text), set()
    for step in steps:
        is_open = step.name.rpartition(".")[2].strip("_") in _TAKE_TENSORS and all(x in _BOUNDS for x in step.keywords)
        found |= {(steps[x].name, steps[x].leaf) for x in step.operands if not is_open}
    return frozenset(found)


def kernel_function(text: str, problem: Problem) -> KernelFunction | None:
    if not text:
        return None
    options, fixed = problem.options, _compiled_in(text)
    integer_places, float_places = recording.number_places(text)
    integers = [n for n in integer_places if ("integer", n) in fixed or not -LONGEST <= options.integers[n] <= LONGEST]
    return KernelFunction(
        text,
        tuple((n, pinned(options.integers[n])) for n in integers),
        tuple((n, pinned(options.floats[n])) for n in float_places if ("float", n) in fixed),
        problem.huge_captures,
    )


@functools.lru_cache(1024)
def parameters_of(function: KernelFunction) -> tuple[Parameter, ...]:
    found = []
    for place, dtype, axes, _ in recording.tensor_kinds(function.text):
        found.append(Parameter("pointer", place, dtype=dtype))
        found += [Parameter(what, place, axis) for axis in range(axes) for what in ("size", "stride")]
    of_each = zip(("integer", "float"), recording.number_places(function.text), function[1:3], strict=True)
    return (*found, *[Parameter(what, n) for what, places, fixed in of_each for n in places if n not in dict(fixed)])
