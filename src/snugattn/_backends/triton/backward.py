"""Runs a problem's backward kernels: buffers, arguments and grids."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ..._problem import Gradients
from .. import sinks
from ..base import Saved
from . import operands
from .arguments import Slot, Step
from .call import Call, tiles
from .kernels.backward_bias import BiasGradient
from .kernels.backward_keys import KeyGradients
from .kernels.terms import DRIFT_STEP, WIDTH, Operands
from .listing import NO_LISTS, Lister
from .operands import NO_VIEW, Strides
from .program import Program
from .variant import Role, d_bias_form

OPERANDS = ("query", "key", "value", "d_output")


def saved_tensors(call: Call, saved: Saved, **rows: Tensor) -> dict[str, Tensor]:
    tensors = call.tensors(saved.inputs, output=saved.output, d_output=saved.d_output, **rows)
    tensors["statistics"] = saved.statistics.contiguous()
    if saved.d_lse is not None:
        tensors["d_lse"] = saved.d_lse.contiguous()
    return tensors


def saved_arguments(call: Call, output: Strides, d_output: Strides) -> tuple[Any, ...]:
    """The first ones of a kernel that works out the terms."""
    d_lse = Slot("d_lse") if call.problem.options.return_lse else 0
    return operands.view("output", output), operands.view("d_output", d_output), Slot("statistics"), d_lse


class Results:
    """The buffers for dQ, dK and dV, and for the partial sums of the last two."""

    def __init__(self, call: Call, adder: Program) -> None:
        p, self.parts = call.problem, call.parts.queries
        self.forms = {
            name: (tuple(x.shape), operands.writable_strides(x, x.shape, call.alignment))
            for name, x in (("d_query", p.query), ("d_key", p.key), ("d_value", p.value))
        }
        self.d_query, *views = (operands.view(name, strides) for name, (_, strides) in self.forms.items())
        self.partial_shapes = {
            name: (self.parts * p.batches, *x.shape[1:]) for name, x in (("key sums", p.key), ("value sums", p.value))
        }
        partial = [operands.view(name, operands.dense_strides(shape)) for name, shape in self.partial_shapes.items()]
        self.of_keys = KeyGradients._make((*views, self.parts, *(partial if self.parts > 1 else (NO_VIEW, NO_VIEW))))
        count = 2 * p.batches * p.key_heads * tiles(p.keys, adder.build.tile.keys)
        self._sum = Step(adder, lambda: (count, self.of_keys, call.sizes))

    def allocate_for_queries(self, tensors: dict[str, Tensor]) -> None:
        tensors["d_query"] = tensors["query"].new_empty_strided(*self.forms["d_query"])

    def allocate_for_keys(self, tensors: dict[str, Tensor]) -> None:
        tensors["d_key"] = tensors["key"].new_empty_strided(*self.forms["d_key"])
        tensors["d_value"] = tensors["value"].new_empty_strided(*self.forms["d_value"])
        if self.parts > 1:
            for name, shape in self.partial_shapes.items():
                tensors[name] = tensors["statistics"].new_empty(shape)

    def add_parts(self, tensors: dict[str, Tensor]) -> None:
        if self.parts > 1:
            self._sum(tensors)
            for name in self.partial_shapes:
                del tensors[name]


class Backward:
    """A pass whose results are not needed gets no programs."""

    role = Role.BACKWARD  # of the kernel with the two passes
    more_operands: tuple[str, ...] = ()  # that it reads

    def __init__(self, call: Call, programs: Mapping[Role, Program]) -> None:
        p = self.problem = call.problem
        self.call, self.programs = call, programs
        self.key_pass = p.needs.key or p.needs.value
        wanted = {Role.D_KEY_LIST: p.needs.query, Role.D_QUERY_LIST: self.key_pass}
        self.listers = {role: Lister(call, programs[role]) for role in wanted if wanted[role] and role in programs}
        rows = p.queries + tiles(p.queries, DRIFT_STEP.value * WIDTH.value)
        self.terms_shape = (p.batches, p.heads, rows, WIDTH.value)
        self.prepare = Step(programs[Role.PREPARE], self._arrange_prepare, "output", "d_output")
        if self.role in programs:
            self.results = Results(call, programs[Role.SUM])
            self.passes = Step(programs[self.role], self._arrange_passes, *OPERANDS, *self.more_operands)
        if Role.D_BIAS in programs:
            self.bias_pass = Step(programs[Role.D_BIAS], self._arrange_bias_pass, *OPERANDS)

    def _arrange_prepare(self, output: Strides, d_output: Strides) -> tuple[Any, ...]:
        p = self.problem
        count = p.batches * p.heads * tiles(p.queries, self.programs[Role.PREPARE].build.tile.queries)
        return count, *saved_arguments(self.call, output, d_output), Slot("terms"), self.call.sizes

    @staticmethod
    def _operands(strides: tuple[Strides, ...]) -> Operands:
        return Operands._make((*map(operands.view, OPERANDS, strides), Slot("terms")))

    def _arrange_passes(self, *strides: Strides) -> tuple[Any, ...]:
        p, call, tile = self.problem, self.call, self.programs[self.role].build.tile
        d_query, of_keys, key_programs = NO_VIEW, KeyGradients(NO_VIEW, NO_VIEW, 0, NO_VIEW, NO_VIEW), 0
        if self.key_pass:
            of_keys = self.results.of_keys
            key_programs = of_keys.parts * p.batches * p.key_heads * call.slots(p.keys, tile.of_key_pass().keys)
        count = key_programs
        if p.needs.query:
            d_query, count = self.results.d_query, count + call.query_programs(tile.queries)
        lists = (
            self.listers[role].lists if role in self.listers else NO_LISTS
            for role in (Role.D_KEY_LIST, Role.D_QUERY_LIST)
        )
        return count, self._operands(strides), d_query, of_keys, key_programs, *lists, call.scoring, call.sizes

    def _arrange_bias_pass(self, *strides: Strides) -> tuple[Any, ...]:
        shape, tile = d_bias_form(self.problem)[0], self.programs[Role.D_BIAS].build.tile
        count = math.prod(shape[:2]) * tiles(shape[2], tile.queries) * tiles(shape[3], tile.keys)
        return count, self._operands(strides), BiasGradient(Slot("d_bias"), *shape), self.call.scoring, self.call.sizes

    def _tensors(self, saved: Saved) -> dict[str, Tensor]:
        return saved_tensors(self.call, saved)

    def _offsets(self, saved: Saved, tensors: dict[str, Tensor]) -> Tensor:
        return tensors["terms"][:, :, : self.problem.queries, 1]

    def __call__(self, saved: Saved) -> Gradients:
        p, inputs, tensors = self.problem, saved.inputs, self._tensors(saved)
        tensors["terms"] = saved.statistics.new_empty(self.terms_shape)
        self.prepare(tensors)
        if p.needs.query:
            self.results.allocate_for_queries(tensors)
        if self.key_pass:
            self.results.allocate_for_keys(tensors)
        for lister in self.listers.values():
            lister.add_to(tensors, inputs)
        if p.needs.query or self.key_pass:
            self.passes(tensors)
        if self.key_pass:
            self.results.add_parts(tensors)
        d_bias = d_sinks = None
        if inputs.bias is not None and p.needs.bias:
            dtype = self.programs[Role.D_BIAS].build.variant.d_bias_dtype
            tensors["d_bias"] = inputs.bias.new_empty(d_bias_form(p)[0], dtype=dtype)
            self.bias_pass(tensors)
            d_bias = tensors["d_bias"].sum_to_size(inputs.bias.shape).to(inputs.bias.dtype)
        if inputs.sinks is not None and p.needs.sinks:
            d_sinks = sinks.gradient(inputs.sinks, saved.statistics, self._offsets(saved, tensors))
        return Gradients(tensors.get("d_query"), tensors.get("d_key"), tensors.get("d_value"), d_bias, d_sinks)
