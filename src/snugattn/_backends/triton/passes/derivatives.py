"""The passes of forward mode (JVP) and of double backward: their buffers, grids and arguments."""

from __future__ import annotations

import torch
from torch import Tensor

from ...._core.problem import Gradients, Problem
from ...._core.symbolic import Call
from ...._hardware.devices import Device
from ... import sinks
from ...base import Plan, Point, Saved
from ...runtime import operands
from ...runtime.arguments import Slot
from ...runtime.instructions import Buffer, Instruction, Let, Step, float32_buffer
from ...runtime.program import Sized
from ...tiled.passes import Tiled
from ..heuristics.sizes import query_slots
from ..kernels.common.tangents import Tangents
from ..variant import Role
from .backward import SAVED, Backward
from .block_lists import NO_LISTS, BlockListPass
from .context import NO_TABLE, OPERANDS, Kernels, LaunchContext, table, view

_TANGENTS = ("t_query", "t_key", "t_value")
_DIRECTION = (*_TANGENTS, "t_bias", "t_sinks")


def _direction(point: Point | Saved) -> list[Tensor | None]:
    """The tangents. The kernels never read those of the operands that are absent, so any tensor can stand in."""
    query, (direction,) = point.inputs.query, point.directions
    return [query if tangent is None else tangent for tangent in direction[:3]] + [direction.bias, direction.sinks]


def _tangents(problem: Problem) -> Tangents:
    t_bias = NO_TABLE if problem.bias_tangent is None else table("t_bias", problem.bias_tangent)
    return Tangents._make((*map(view, _TANGENTS), t_bias))


def _jvp_program(context: LaunchContext, kernels: Kernels) -> Sized:
    p, kernel = context.problem, kernels[Role.JVP]
    instructions = context.preparation("output", *_TANGENTS)
    instructions.append(Let("statistics", Tensor.contiguous, (Slot("statistics"),)))
    lists = NO_LISTS
    if Role.KEY_LIST in kernels:
        lister = BlockListPass(context, kernels, Role.KEY_LIST)
        instructions += lister.instructions
        lists = lister.lists
    strides = operands.writable_strides(p.query, p.output_shape, context.alignment)
    makes = Buffer("t_output", p.output_shape, strides, p.dtype), float32_buffer("t_lse", *p.output_shape[:3])
    sources = *map(view, (*OPERANDS, "output")), Slot("statistics"), _tangents(p)
    arguments = *sources, view("t_output", strides), Slot("t_lse"), lists, context.scoring, context.sizes
    instructions.append(Step(kernel, query_slots(context.problem, kernel.build.tile.queries), arguments, makes))
    return context.program(("output", "statistics", *_DIRECTION), instructions, (Slot("t_output"), Slot("t_lse")))


def _sink_delta(delta: Tensor, t_lse_delta: Tensor, t_sinks: Tensor | None) -> Tensor:
    """What takes delta's place in the tangent of a sink's dS = -P * delta."""
    t_lse, t_delta = t_lse_delta.unbind(3)
    return t_delta.addcmul(delta, -t_lse if t_sinks is None else t_sinks[..., None] - t_lse)


class _DoubleBackward(Backward):
    role = Role.DOUBLE_BACKWARD
    parameters = (*SAVED, *_DIRECTION, "t_lse_delta")
    more_operands = _TANGENTS

    def __init__(self, context: LaunchContext, kernels: Kernels) -> None:
        super().__init__(context, kernels)
        self.more_arguments = _tangents(self.problem), Slot("t_lse_delta")

    def _sink_gradient(self) -> list[Instruction]:
        delta, gradient = super()._sink_gradient()
        return [delta, Let("delta", _sink_delta, (Slot("delta"), Slot("t_lse_delta"), Slot("t_sinks"))), gradient]


class Derivatives(Tiled):
    """The plan of a problem with a tangent. Its forward is `tiled`'s, and serves only the first-use check."""

    def __init__(self, problem: Problem, device: Device, jvp: Sized, double_backward: Sized | None) -> None:
        super().__init__(problem, device)
        self.method, self._jvp, self._double_backward = "our fused Triton kernels", jvp, double_backward

    def remade(self) -> Call:
        return Call(Derivatives, (self.problem, self.device, self._jvp, self._double_backward))

    def tangent(self, point: Point) -> tuple[Tensor, Tensor]:
        (inputs, output, statistics, (direction,)), (program, sizes) = point, self._jvp
        t_output, t_lse = program.run(sizes, *inputs, output, statistics, *_direction(point))
        if inputs.sinks is not None and direction.sinks is not None:
            of_sinks = sinks.weights(inputs.sinks, statistics).mul_(direction.sinks[..., None])
            t_output.addcmul_(output, of_sinks.unsqueeze(3), value=-1.0)
            t_lse += of_sinks
        return t_output, t_lse

    def _t_lse_delta(self, saved: Saved) -> Tensor:
        t_output, t_lse = self.tangent(Point(saved.inputs, saved.output, saved.statistics, saved.directions))
        return torch.stack([t_lse, t_output.float().mul_(saved.d_output).sum(3)], 3)

    def backward(self, saved: Saved) -> Gradients:
        assert self._double_backward is not None
        program, sizes = self._double_backward
        return program.run(sizes, *saved.inputs, *saved[1:5], *_direction(saved), self._t_lse_delta(saved))  # type: ignore[no-any-return]


def plan(context: LaunchContext, kernels: Kernels) -> Plan:
    double_backward = _DoubleBackward(context, kernels).program() if context.problem.training else None
    return Derivatives(context.problem, context.device, _jvp_program(context, kernels), double_backward)
