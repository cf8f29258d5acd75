"""A problem's forward pass: its buffers, grids and arguments."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ...runtime import operands
from ...runtime.arguments import Slot
from ...runtime.instructions import Buffer, Let, Step, float32_buffer
from ...runtime.program import Sized
from ..heuristics.sizes import cdiv, query_slots
from ..kernels.decode import SplitKV
from ..variant import Role
from . import kv_cache
from .block_lists import NO_LISTS, BlockListPass
from .context import OPERANDS, Kernels, LaunchContext, PortableKernel, view
from .quantise import QuantisePass


def _in_float32(sinks: Tensor) -> Tensor:
    return sinks.float().contiguous()


class Forward:
    def __init__(self, context: LaunchContext, kernel: PortableKernel, kernels: Kernels) -> None:
        """`kernel` is the one that attends, and `kernels` has those that prepare for it."""
        p = self.problem = context.problem
        self.context, self.kernel = context, kernel
        self.of_cache = kv_cache.preparation(p, kernels.get(Role.APPEND), context.sizes) if p.cache else []
        self.lister = BlockListPass(context, kernels, Role.KEY_LIST) if Role.KEY_LIST in kernels else None
        self.lists = NO_LISTS if self.lister is None else self.lister.lists
        self.quantiser = QuantisePass(context, kernels) if Role.QUANTISE in kernels else None
        strides = operands.writable_strides(p.query, p.output_shape, context.alignment)
        self.output = view("output", strides)
        self.results = (
            Buffer("output", p.output_shape, strides, p.dtype),
            float32_buffer("statistics", 2, *p.output_shape[:3]),
        )

    def _last_arguments(self) -> tuple[Any, ...]:
        return self.context.sinks, self.lists, self.context.scoring, self.context.sizes

    def _launch(self, statistics: tuple[Any, int]) -> tuple[Any, tuple[Any, ...]]:
        """The CTAs and the arguments, given the statistics' pointer and the flag that has them stored."""
        count = query_slots(self.problem, self.kernel.build.tile.queries)
        sources = (view("query"), view("value"), self.quantiser.buffers) if self.quantiser else map(view, OPERANDS)
        return count, (*sources, self.output, *statistics, *self._last_arguments())

    def _steps(self, keep_statistics: bool) -> list[Step]:
        launch = self._launch((Slot("statistics"), 1) if keep_statistics else (0, 0))
        return [Step(self.kernel, *launch, self.results[: 1 + keep_statistics])]

    def program(self, keep_statistics: bool) -> Sized:
        """The program that takes `Inputs` and returns (output, statistics or None)."""
        instructions = self.of_cache + self.context.preparation()
        if self.problem.sinks:
            instructions.append(Let("sinks", _in_float32, (Slot("sinks"),)))
        instructions += self.quantiser.steps if self.quantiser else ()
        instructions += (*(self.lister.instructions if self.lister else ()), *self._steps(keep_statistics))
        return self.context.program((), instructions, (Slot("output"), Slot("statistics") if keep_statistics else None))


class Decode(Forward):
    """Forward for few queries: the decode kernel, then the combine kernel if the keys are split."""

    def __init__(self, context: LaunchContext, kernels: Kernels) -> None:
        super().__init__(context, kernels[Role.DECODE], kernels)
        self.combiner = kernels[Role.COMBINE]

    def _steps(self, keep_statistics: bool) -> list[Step]:
        p, context, statistics = self.problem, self.context, Slot("statistics")
        packed_heads, splits, rows = context.splits.packed_heads, context.splits.keys, p.batches * p.heads * p.queries
        split_kv, makes = SplitKV(packed_heads, splits, 0, 0), [*self.results]
        if splits > 1:  # one buffer has the splits' outputs, their statistics, and the rows' if those are not kept
            outputs, both = rows * splits * p.value_size, rows * splits * (p.value_size + 2)
            split_kv = SplitKV(packed_heads, splits, Slot("splits"), Slot("splits", outputs))
            if not keep_statistics:
                statistics, makes = Slot("splits", both), makes[:1]
            makes.append(float32_buffer("splits", both + 2 * rows))
        queries = self.kernel.build.tile.queries // packed_heads
        tiles = p.batches * (p.heads // packed_heads) * context.slots(p.queries, queries)
        arguments = *map(view, OPERANDS), self.output, statistics, split_kv, *self._last_arguments()
        steps = [Step(self.kernel, tiles * splits, arguments, tuple(makes))]
        if splits > 1:
            slices = cdiv(p.value_size, self.combiner.build.tile.queries)
            arguments = self.output, statistics, split_kv, context.sizes_without_cache
            steps.append(Step(self.combiner, rows * slices, arguments))
        return steps
