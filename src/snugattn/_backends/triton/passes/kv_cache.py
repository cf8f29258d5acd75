"""What a pass on a KV cache adds to forward's: the cache's tables as kernel arguments, and the append."""

from __future__ import annotations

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


def tables(kind: CacheKind) -> KVCache:
    """The argument by which kernels find the lengths, the offsets and the pages."""

    def read(name: str, is_given: object, axes: int) -> tuple[Any, ...]:
        return (
            (Slot(name), *(Value(f"{name}.stride({axis})") for axis in range(axes))) if is_given else (0,) * (axes + 1)
        )

    count = Value("key.shape[0]") if kind.pages else 0
    given = *read("lengths", True, 1), *read("q_offsets", kind.offsets, 1), *read("pages", kind.pages, 2)
    return KVCache._make((*given, count, kind.page_size, int(kind.appends)))


def append(problem: Problem, kernel: BuiltKernel[Build], sizes: Sizes) -> list[Instruction]:
    """The instructions that write the new keys and values. They must come before a cache is copied to be read."""
    strides = {name: [f"{name}_step_{axis}" for axis in range(4)] for name in _APPENDED}
    ctas = problem.batches * problem.queries * cdiv(problem.key_heads, kernel.build.tile.queries)
    arguments = [Table._make((Slot(name), *map(Value, strides[name]))) for name in _APPENDED]
    reads = [Let(", ".join(strides[name]), Tensor.stride, (Slot(name),)) for name in _APPENDED]
    return [*reads, Step(kernel, ctas, (*arguments, sizes))]
