"""The host's side of the Gluon passes: their TMA descriptors, buffers and grids."""

from __future__ import annotations

from typing import Any

import torch

from ..._core.problem import Gradients, Problem
from .. import sinks
from ..runtime.arguments import Slot, TmaSlot, strides_of
from ..runtime.instructions import Buffer, Instruction, Let, Step, float32_buffer
from ..runtime.program import Sized
from ..triton.heuristics.sizes import cdiv, query_slots
from ..triton.passes import backward as portable
from ..triton.passes.context import NO_VIEW, OPERANDS, Kernels, LaunchContext, PortableKernel
from ..triton.passes.forward import Forward
from ..triton.variant import Build, Role
from .heuristics import schedules
from .heuristics.tile_shapes import ROWS, form_of
from .kernels import tile_table
from .kernels.backward_params import BackwardDescriptors, QueryGradient
from .kernels.backward_pre_post import LSE_DELTA_ROWS
from .kernels.backward_scheduler import BackwardSchedule
from .kernels.dq_accum import LINE, DqAccum
from .kernels.forward_params import ForwardDescriptors, ForwardOutputs
from .kernels.tile_scheduler import Schedule
from .roles import HopperRole

_TABLE = Slot("tile_table")


def _descriptor(name: str, shape: tuple[int, ...], strides: tuple[Any, ...], packed: bool) -> TmaSlot:
    """For packed sequences the axis of rows comes twice; see `tma_coords`."""
    axes = (0, 1, 2, 2, 3) if packed else range(4)
    return TmaSlot(name, tuple(shape[axis] for axis in axes), tuple(strides[axis] for axis in axes))


def _descriptors(problem: Problem, build: Build, names: tuple[str, ...]) -> list[tuple[TmaSlot, ...]]:
    """The TMA descriptors of the query, key and value, and of the output's gradient if it is named after them."""
    qk, v = form_of(build)[:2]
    shapes = (problem.query.shape, problem.key.shape, problem.value.shape, problem.output_shape)
    return [
        tuple(_descriptor(name, shape, strides_of(name), build.variant.packed) for width in pair if width)
        for name, shape, pair in zip(names, shapes, (qk, qk, v, v), strict=False)
    ]


def _table_steps(context: LaunchContext, kernel: PortableKernel | None) -> list[Step]:
    """The launch that makes the table of work tiles, if the pass has a kernel for that."""
    if kernel is None:
        return []
    p, (role, _, tile) = context.problem, kernel.build
    arguments: tuple[Any, ...]
    if role is HopperRole.QUERY_TABLE:
        slots, arguments = context.slots(p.queries, tile.queries), (_TABLE, context.scoring, context.sizes)
    else:
        slots, arguments = context.slots(p.keys, tile.keys), (_TABLE, context.sizes)
    size = tile_table.HEADER.value + p.batches * slots * tile_table.RECORD.value
    count = p.batches * cdiv(slots, tile_table.SORTED_SLOTS.value)
    return [Step(kernel, count, arguments, (Buffer(_TABLE.name, (size,), (1,), torch.int32),))]


class HopperForward(Forward):
    def __init__(self, context: LaunchContext, kernel: PortableKernel, kernels: Kernels) -> None:
        super().__init__(context, kernel, kernels)
        self.tabling = _table_steps(context, kernels.get(HopperRole.QUERY_TABLE))

    def _launch(self, statistics: tuple[Any, int]) -> tuple[Any, tuple[Any, ...]]:
        p, context, build = self.problem, self.context, self.kernel.build
        most_ctas = schedules.most_ctas(p, query_slots(p, build.tile.queries), context.splits.sm_count)
        schedule = Schedule(*schedules.forward_schedule(p, build, most_ctas), self.lists, _TABLE if self.tabling else 0)
        query, key, value = _descriptors(p, build, OPERANDS)
        if self.quantiser:
            key = (_descriptor(*self.quantiser.keys[:3], build.variant.packed),) * len(key)
        sources = ForwardDescriptors(query, key, value), *([self.quantiser.buffers] if self.quantiser else [])
        results = ForwardOutputs(self.output, *statistics)
        arguments = *sources, results, context.sinks, context.scoring, schedule, context.sizes
        return min(schedule.work_tiles, most_ctas), arguments

    def _steps(self, keep_statistics: bool) -> list[Step]:
        return self.tabling + super()._steps(keep_statistics)


class HopperBackward:
    """Preprocessing, the one pass for dQ, dK and dV, and then the steps that finish dK and dV, and dQ."""

    def __init__(self, context: LaunchContext, kernels: Kernels) -> None:
        self.problem, self.context, self.kernels = context.problem, context, kernels
        self.sizes, self.build = context.sizes, kernels[HopperRole.BACKWARD].build
        self.tiles = query_slots(context.problem, ROWS)
        self.lse_delta_shape = (self.tiles, LSE_DELTA_ROWS.value * ROWS)
        self.claimed = Slot("lse_delta", self.tiles * self.lse_delta_shape[1])  # the counter shares its buffer
        self.results = portable.GradientBuffers(context, kernels[Role.COMBINE_DKDV])
        self.one_key_tile = self.build.variant.one_key_tile  # then dQ needs no accumulator
        self.dq_accum = 0 if self.one_key_tile else Slot("dq_accum")
        self.tabling = _table_steps(context, kernels.get(HopperRole.KEY_TABLE))

    def _preprocess(self) -> Step:
        """It makes the main kernel's buffers too, so that that one is launched while this one still runs."""
        dq_accum = float32_buffer("dq_accum", self.tiles * ROWS * self.problem.head_size)
        d_query = self.results.query if self.one_key_tile else dq_accum
        deltas = [float32_buffer("delta", *self.problem.output_shape[:3])] * self.problem.needs.sinks
        makes = float32_buffer("lse_delta", self.claimed.offset + 1), d_query, *self.results.keys, *deltas
        writes = Slot("lse_delta"), Slot("delta") if deltas else 0, self.dq_accum, self.claimed
        arguments = *portable.saved_arguments(self.context), *writes, self.sizes
        return Step(self.kernels[HopperRole.PREPROCESS], self.tiles, arguments, makes)

    def _mainloop(self) -> Step:
        p, results = self.problem, self.results
        splits, key_heads = results.of_keys.splits, p.batches * p.key_heads
        whole_heads = results.whole_heads if splits > 1 else key_heads
        count = (whole_heads + splits * (key_heads - whole_heads)) * self.context.slots(p.keys, self.build.tile.keys)
        lse_delta = TmaSlot("lse_delta", self.lse_delta_shape, (self.lse_delta_shape[1], 1))
        sources = BackwardDescriptors._make((*_descriptors(p, self.build, (*OPERANDS, "d_output")), lse_delta))
        # A kernel that never uses this descriptor still needs one.
        lines = (self.tiles, p.head_size * ROWS // LINE.value, LINE.value)
        name = "lse_delta" if self.one_key_tile else "dq_accum"
        descriptor = TmaSlot(name, lines, (p.head_size * ROWS, LINE.value, 1))
        target = QueryGradient(results.d_query if self.one_key_tile else NO_VIEW, DqAccum(self.dq_accum, descriptor))
        schedule = BackwardSchedule(count, whole_heads, self.claimed, _TABLE if self.tabling else 0)
        arguments = sources, target, results.of_keys, schedule, self.context.scoring, self.sizes
        ctas = min(count, schedules.most_ctas(p, count, self.context.splits.sm_count))
        return Step(self.kernels[HopperRole.BACKWARD], ctas, arguments)

    def program(self) -> Sized:
        results = self.results
        instructions: list[Instruction] = [*portable.preparation(self.context), *self.tabling]
        instructions += self._preprocess(), self._mainloop(), *results.combining
        if not self.one_key_tile:
            arguments = self.dq_accum, results.d_query, self.context.scoring.scale, self.sizes
            postprocess, spent = self.kernels[HopperRole.POSTPROCESS], ("lse_delta", *results.spent)
            instructions.append(Step(postprocess, self.tiles, arguments, (results.query,), spent))
        d_sinks = Slot("d_sinks") if self.problem.needs.sinks else None
        if d_sinks:
            instructions.append(Let("d_sinks", sinks.gradient, (Slot("sinks"), Slot("statistics"), Slot("delta"))))
        gradients = Gradients(Slot("d_query"), Slot("d_key"), Slot("d_value"), None, d_sinks)  # type: ignore[arg-type]
        return self.context.program(portable.SAVED, instructions, gradients)
