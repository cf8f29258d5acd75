"""A problem's backward pass: its buffers, grids and arguments."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ...._core.problem import Gradients
from ... import sinks
from ...base import Saved
from ...runtime import operands
from ...runtime.arguments import Slot, Value
from ...runtime.instructions import Buffer, Instruction, Let, Step, float32_buffer
from ...runtime.program import Sized
from ..heuristics.sizes import cdiv, query_slots
from ..kernels.backward_dbias import BiasGradient
from ..kernels.backward_dkdv import KeyGradients
from ..kernels.backward_dq import LearntGradient
from ..kernels.common.backward_operands import Operands
from ..kernels.common.lse_delta import LSE_DELTA_WIDTH, SUMMARY_STEP
from ..variant import Role, d_bias_form
from .block_lists import NO_LISTS, BlockListPass
from .context import NO_VIEW, OPERANDS, Kernels, LaunchContext, PortableKernel, view

_MOST_LEARNT_SUMS = 256
SAVED = Saved._fields[1:5]  # a backward program's parameters, after those of `Inputs`
BACKWARD_OPERANDS = Operands._make((*map(view, (*OPERANDS, "d_output")), Slot("lse_delta")))


def preparation(context: LaunchContext, *more_operands: str) -> list[Instruction]:
    dense = ("statistics", "d_lse") if context.problem.options.return_lse else ("statistics",)
    conformed = context.preparation("output", "d_output", *more_operands)
    return conformed + [Let(name, Tensor.contiguous, (Slot(name),)) for name in dense]


def saved_arguments(context: LaunchContext) -> tuple[Any, ...]:
    """The first arguments of a preprocess kernel."""
    d_lse = Slot("d_lse") if context.problem.options.return_lse else 0
    return view("output"), view("d_output"), Slot("statistics"), d_lse


def _delta(lse_delta: Tensor, queries: int) -> Tensor:
    return lse_delta[:, :, :queries, 1]


def _learnt_sums(learnt: Tensor, room: int) -> Tensor:
    """Zeros for `LearntGradient`: as many sums as have room in so many elements, up to a limit."""
    count = min(max(room // learnt.numel(), 1), _MOST_LEARNT_SUMS)
    return learnt.new_zeros((count, learnt.numel()), dtype=torch.float32)


class GradientBuffers:
    """The buffers for dQ, dK and dV, and for the splits of dK and dV with the step that combines them."""

    def __init__(self, context: LaunchContext, combiner: PortableKernel) -> None:
        p, splits = context.problem, context.splits.queries
        self.query, *whole = (
            Buffer(name, x.shape, operands.writable_strides(x, x.shape, context.alignment), p.dtype)
            for name, x in (("d_query", p.query), ("d_key", p.key), ("d_value", p.value))
        )
        self.whole_heads = context.splits.whole_heads
        split_heads = p.batches * p.key_heads - self.whole_heads
        outer = (splits, split_heads) if self.whole_heads else (splits * p.batches, p.key_heads)
        partial = [float32_buffer(f"{x.name}_sums", *outer, *x.shape[2:]) for x in whole if splits > 1]
        self.keys, self.spent = (*whole, *partial), tuple(buffer.name for buffer in partial)
        self.d_query, *views = (view(buffer.name, buffer.strides) for buffer in (self.query, *self.keys))
        self.of_keys = KeyGradients._make((*views[:2], splits, *(views[2:] or (NO_VIEW, NO_VIEW))))
        count = 2 * split_heads * cdiv(p.keys, combiner.build.tile.keys)
        self.combining = [Step(combiner, count, (self.of_keys, self.whole_heads, context.sizes))] if partial else []


class Backward:
    """Preprocessing, then the dK/dV and dQ passes in one launch, then dBias. A pass that is not needed gets no CTAs."""

    role = Role.BACKWARD  # of the kernel that has the two passes
    parameters: tuple[str, ...] = SAVED
    more_operands: tuple[str, ...] = ()  # the further tensors that it reads as it does the query

    def __init__(self, context: LaunchContext, kernels: Kernels) -> None:
        p = self.problem = context.problem
        self.context, self.kernels = context, kernels
        self.dq, self.dkdv = p.needs.query or p.needs.learnt, p.needs.key or p.needs.value
        d_learnt = (Slot("d_learnt"), Value("len(d_learnt)"), Value("learnt.numel()")) if p.needs.learnt else (0, 0, 0)
        self.more_arguments: tuple[Any, ...] = (LearntGradient(*d_learnt),)
        wanted = {Role.D_KEY_LIST: self.dq, Role.D_QUERY_LIST: self.dkdv}
        self.listers = {
            role: BlockListPass(context, kernels, role) for role in wanted if wanted[role] and role in kernels
        }

    def _preprocess(self) -> Step:
        p, kernel = self.problem, self.kernels[Role.PREPROCESS]
        rows = p.queries + cdiv(p.queries, SUMMARY_STEP.value * LSE_DELTA_WIDTH.value)
        lse_delta = float32_buffer("lse_delta", p.batches, p.heads, rows, LSE_DELTA_WIDTH.value)
        count = p.batches * p.heads * cdiv(p.queries, kernel.build.tile.queries)
        return Step(
            kernel, count, (*saved_arguments(self.context), Slot("lse_delta"), self.context.sizes), (lse_delta,)
        )

    def _passes(self, results: GradientBuffers) -> Step:
        p, context, kernel = self.problem, self.context, self.kernels[self.role]
        d_query, of_keys, dkdv_ctas = NO_VIEW, KeyGradients(NO_VIEW, NO_VIEW, 0, NO_VIEW, NO_VIEW), 0
        if self.dkdv:
            of_keys, slots = results.of_keys, context.slots(p.keys, kernel.build.tile.of_dkdv().keys)
            dkdv_ctas = of_keys.splits * p.batches * p.key_heads * slots
        count = dkdv_ctas
        if self.dq:
            d_query, count = results.d_query, count + query_slots(context.problem, kernel.build.tile.queries)
        lists = (
            self.listers[role].lists if role in self.listers else NO_LISTS
            for role in (Role.D_KEY_LIST, Role.D_QUERY_LIST)
        )
        shared = context.scoring, context.sizes, *self.more_arguments
        arguments = BACKWARD_OPERANDS, d_query, of_keys, dkdv_ctas, *lists, *shared
        return Step(kernel, count, arguments, (results.query,) * self.dq + results.keys * self.dkdv)

    def _bias_pass(self, drops: tuple[str, ...]) -> Step:
        shape, kernel = d_bias_form(self.problem)[0], self.kernels[Role.D_BIAS]
        _, variant, tile = kernel.build
        assert variant.d_bias_dtype is not None
        d_bias = Buffer("d_bias", shape, operands.dense_strides(shape), variant.d_bias_dtype)
        count = math.prod(shape[:2]) * cdiv(shape[2], tile.queries) * cdiv(shape[3], tile.keys)
        arguments = BACKWARD_OPERANDS, BiasGradient(Slot("d_bias"), *shape), self.context.scoring, self.context.sizes
        return Step(kernel, count, arguments, (d_bias,), drops)

    def _sink_gradient(self) -> list[Instruction]:
        return [
            Let("delta", _delta, (Slot("lse_delta"), self.problem.queries)),
            Let("d_sinks", sinks.gradient, (Slot("sinks"), Slot("statistics"), Slot("delta"))),
        ]

    def program(self) -> Sized:
        """The program that takes `Inputs` and then its `parameters`, and returns `Gradients`."""
        needs, instructions = self.problem.needs, preparation(self.context, *self.more_operands)
        instructions += [instruction for lister in self.listers.values() for instruction in lister.instructions]
        instructions.append(self._preprocess())
        if needs.learnt:
            instructions.append(
                Let("d_learnt", _learnt_sums, (Slot("learnt"), self.problem.tokens * self.problem.heads))
            )
        spent: tuple[str, ...] = ()
        if self.role in self.kernels:
            results = GradientBuffers(self.context, self.kernels[Role.COMBINE_DKDV])
            instructions.append(self._passes(results))
            if self.dkdv:
                instructions += results.combining
                spent = results.spent
        if needs.bias:
            instructions += self._bias_pass(spent), Let("d_bias", operands.summed_like, (Slot("d_bias"), Slot("bias")))
        if needs.learnt:
            instructions.append(Let("d_learnt", operands.summed_like, (Slot("d_learnt"), Slot("learnt"))))
        if needs.sinks:
            instructions += self._sink_gradient()
        made = zip(needs._fields, needs._replace(key=self.dkdv, value=self.dkdv), strict=True)
        gradients = Gradients._make(Slot(f"d_{name}") if is_made else None for name, is_made in made)  # type: ignore[misc]
        return self.context.program(self.parameters, instructions, gradients)
