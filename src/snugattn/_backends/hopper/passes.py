"""The host's side of the Gluon passes: their TMA descriptors, buffers and grids."""

from __future__ import annotations

from typing import Any

from ..._core.problem import Gradients, Problem
from ..runtime.arguments import Slot, TmaSlot, strides_of
from ..runtime.instructions import Step, float32_buffer
from ..runtime.program import Sized
from ..triton.heuristics.sizes import cdiv
from ..triton.passes import backward as portable
from ..triton.passes.context import NO_VIEW, OPERANDS, Kernels, LaunchContext
from ..triton.passes.forward import Forward
from ..triton.variant import Build, Role
from . import signature
from .heuristics import schedules
from .heuristics.tile_shapes import ROWS
from .kernels import forward
from .kernels.backward_dq import QueryGradient
from .kernels.backward_pre_post import LSE_DELTA_ROWS
from .kernels.backward_scheduler import BackwardDescriptors
from .kernels.dq_accum import LINE, DqAccum
from .kernels.spec import HopperSizes
from .kernels.tile_scheduler import Schedule
from .roles import HopperRole


def _sizes(context: LaunchContext) -> HopperSizes:
    sizes = context.sizes
    return HopperSizes(*sizes[:5], sizes.band.right, sizes.band.end_right, sizes.table, sizes.swizzle)


def _descriptors(problem: Problem, build: Build, names: tuple[str, ...]) -> list[tuple[TmaSlot, ...]]:
    """The TMA descriptors of the query, key and value, and of the output's gradient if it is named after them."""
    qk, v = signature.form_for(build)[:2]
    shapes = (problem.query.shape, problem.key.shape, problem.value.shape, problem.output_shape)
    return [
        tuple(TmaSlot(name, tuple(shape), strides_of(name)) for width in pair if width)
        for name, shape, pair in zip(names, shapes, (qk, qk, v, v), strict=False)
    ]


class HopperForward(Forward):
    def _launch(self, statistics: tuple[Any, int]) -> tuple[Any, tuple[Any, ...]]:
        p, build = self.problem, self.kernel.build
        most_ctas = schedules.most_forward_ctas(p, build, self.context.splits.sm_count)
        schedule = Schedule(*schedules.forward_schedule(p, build, most_ctas), self.lists)
        results = forward.ForwardOutputs(self.output, *statistics)
        sources = forward.ForwardDescriptors(*_descriptors(p, build, OPERANDS))
        return min(schedule.work_tiles, most_ctas), (sources, results, p.options.scale, schedule, _sizes(self.context))


class HopperBackward:
    """Preprocessing, the one pass for dQ, dK and dV, and then the steps that finish dK and dV, and dQ."""

    def __init__(self, context: LaunchContext, kernels: Kernels) -> None:
        self.problem, self.context, self.kernels = context.problem, context, kernels
        self.sizes, self.build = _sizes(context), kernels[HopperRole.BACKWARD].build
        self.tiles = context.query_ctas(ROWS)
        self.lse_delta_shape = (self.tiles, LSE_DELTA_ROWS.value * ROWS)
        self.results = portable.GradientBuffers(context, kernels[Role.COMBINE_DKDV])
        self.one_key_tile = self.build.variant.one_key_tile  # then dQ needs no accumulator
        self.dq_accum = 0 if self.one_key_tile else Slot("dq_accum")

    def _preprocess(self) -> Step:
        """It makes the main kernel's buffers too, so that that one is launched while this one still runs."""
        dq_accum = float32_buffer("dq_accum", self.tiles * ROWS * self.problem.head_size)
        d_query = self.results.query if self.one_key_tile else dq_accum
        makes = float32_buffer("lse_delta", *self.lse_delta_shape), d_query, *self.results.keys
        arguments = *portable.saved_arguments(self.context), Slot("lse_delta"), self.dq_accum, self.sizes
        return Step(self.kernels[HopperRole.PREPROCESS], self.tiles, arguments, makes)

    def _mainloop(self) -> Step:
        p, results = self.problem, self.results
        count = results.of_keys.splits * p.batches * p.key_heads * cdiv(p.keys, self.build.tile.keys)
        lse_delta = TmaSlot("lse_delta", self.lse_delta_shape, (self.lse_delta_shape[1], 1))
        sources = BackwardDescriptors._make((*_descriptors(p, self.build, (*OPERANDS, "d_output")), lse_delta))
        # A kernel that never uses this descriptor still needs one.
        lines = (self.tiles, p.head_size * ROWS // LINE.value, LINE.value)
        name = "lse_delta" if self.one_key_tile else "dq_accum"
        descriptor = TmaSlot(name, lines, (p.head_size * ROWS, LINE.value, 1))
        target = QueryGradient(results.d_query if self.one_key_tile else NO_VIEW, DqAccum(self.dq_accum, descriptor))
        arguments = sources, target, results.of_keys, p.options.scale, self.sizes
        return Step(self.kernels[HopperRole.BACKWARD], count, arguments)

    def program(self) -> Sized:
        results = self.results
        instructions = [*portable.preparation(self.context), self._preprocess(), self._mainloop(), *results.combining]
        if not self.one_key_tile:
            arguments = self.dq_accum, results.d_query, self.problem.options.scale, self.sizes
            postprocess, spent = self.kernels[HopperRole.POSTPROCESS], ("lse_delta", *results.spent)
            instructions.append(Step(postprocess, self.tiles, arguments, (results.query,), spent))
        gradients = Gradients._make((Slot("d_query"), Slot("d_key"), Slot("d_value"), None, None))  # type: ignore[arg-type]
        return self.context.program(portable.SAVED, instructions, gradients)
