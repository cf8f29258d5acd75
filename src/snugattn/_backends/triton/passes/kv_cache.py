"""What a pass on a KV cache adds to forward's: the cache's tables as kernel arguments, and the append."""

from __future__ import annotations

import itertools
from typing import Any

from torch import Tensor

from ...._core.problem import CacheKind, Problem
from ...runtime.arguments import Slot, Value
from ...runtime.instructions import Instruction, Let, Step
from ...runtime.kernel_set import BuiltKernel
from ..heuristics.sizes import cdiv
from ..kernels.common.mask_loads import Table
from ..kernels.common.seqlen import KVCache, Sizes
from ..variant import Build

_APPENDED = ("new_key", "new_value", "key", "value")
_TABLE_AXES = {"lengths": 1, "q_offsets": 1, "pages": 2}  # in the order of `KVCache`


def _with_strides(name: str, axes: int) -> tuple[Any, ...]:
    """Stands for a tensor and for its strides as it was given, which `_read_strides` defines."""
    return Slot(name), *(Value(f"{name}_step_{axis}") for axis in range(axes))


def _read_strides(name: str, axes: int) -> Let:
    return Let("".join(f"{x.expression}," for x in _with_strides(name, axes)[1:]), Tensor.stride, (Slot(name),))


def _given_tables(kind: CacheKind) -> list[str]:
    return [name for name, dtype in zip(_TABLE_AXES, (kind.lengths, kind.offsets, kind.pages), strict=True) if dtype]


def tables(kind: CacheKind) -> KVCache:
    """The argument by which kernels find the lengths, the offsets and the pages."""
    given = _given_tables(kind)
    found = [_with_strides(name, axes) if name in given else (0,) * (axes + 1) for name, axes in _TABLE_AXES.items()]
    return KVCache._make((*itertools.chain(*found), Value("page_count"), kind.page_size, int(kind.appends)))


def preparation(problem: Problem, appender: BuiltKernel[Build] | None, sizes: Sizes) -> list[Instruction]:
    """Defines what `tables` names, and writes any new keys and values. That must precede a copy of the cache."""
    assert problem.cache is not None
    found: list[Instruction] = [_read_strides(name, _TABLE_AXES[name]) for name in _given_tables(problem.cache)]
    found.append(Let("page_count", Tensor.size, (Slot("key"), 0)))
    if appender is not None:
        ctas = problem.batches * problem.queries * cdiv(problem.key_heads, appender.build.tile.queries)
        found += [_read_strides(name, 4) for name in _APPENDED]
        found.append(Step(appender, ctas, (*[Table._make(_with_strides(name, 4)) for name in _APPENDED], sizes)))
    return found
