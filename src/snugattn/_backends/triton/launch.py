"""Runs a problem's kernels: buffers, arguments and grids."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from ..._problem import Inputs, Problem
from .. import dropout
from ..base import Gradients, Plan, Saved
from . import operands
from .kernels.backward_bias import BiasGradient
from .kernels.backward_keys import KeyGradients
from .kernels.dropout import Dropout
from .kernels.scores import Scoring
from .kernels.sequences import Sizes
from .kernels.terms import WIDTH, Operands
from .kernels.views import View
from .program import Program, on_device_of
from .variant import Role, d_bias_form


def _tiles(length: int, size: int) -> int:
    return -(-length // size)


class Launcher(Plan):
    method = "our fused Triton kernels"

    def __init__(self, problem: Problem, programs: Mapping[Role, Program], query_parts: int) -> None:
        p = self.problem = problem
        self.programs = programs
        self.query_parts = query_parts
        self.alignment = programs[Role.FORWARD].build.variant.alignment
        self.sizes = Sizes(p.batches, p.heads, p.group, p.queries, p.keys, int(p.options.causal == "bottom_right"))
        self.dropout = (dropout.threshold(p.options.dropout), dropout.gain(p.options.dropout))
        self.output_strides = operands.writable_strides(p.query, p.output_shape, self.alignment)
        self.gradient_strides = [operands.writable_strides(x, x.shape, self.alignment) for x in p[:3]]

    def _scoring(self, inputs: Inputs) -> Scoring:
        p = self.problem
        mask, bias = operands.table(inputs.mask, p.mask), operands.table(inputs.bias, p.bias)
        return Scoring(p.options.scale, mask, bias, Dropout(0 if inputs.seed is None else inputs.seed, *self.dropout))

    def _query_programs(self, program: Program) -> int:
        return self.problem.batches * self.problem.heads * _tiles(self.problem.queries, program.build.tile.queries)

    def forward(self, inputs: Inputs, keep_statistics: bool) -> tuple[Tensor, Tensor]:
        program, sizes = self.programs[Role.FORWARD], self.sizes
        output = inputs.query.new_empty_strided(self.problem.output_shape, self.output_strides)
        statistics = output.new_empty((2, sizes.batches, sizes.heads, sizes.queries), dtype=torch.float32)
        views = [operands.readable(tensor, self.alignment) for tensor in inputs[:3]]
        with on_device_of(output):
            count = self._query_programs(program)
            program.launch(count, *views, operands.view(output), statistics, self._scoring(inputs), sizes)
        return output, statistics

    def backward(self, saved: Saved) -> Gradients:
        inputs = saved.inputs
        query, key, value, output, d_output = (
            operands.readable(tensor, self.alignment) for tensor in (*inputs[:3], saved.output, saved.d_output)
        )
        terms = saved.statistics.new_empty((*saved.statistics.shape[1:], WIDTH.value))
        d_lse = 0 if saved.d_lse is None else saved.d_lse.contiguous()
        arguments, scoring = Operands(query, key, value, d_output, terms), self._scoring(inputs)
        prepare = self.programs[Role.PREPARE]
        with on_device_of(terms):
            count, statistics = self._query_programs(prepare), saved.statistics.contiguous()
            prepare.launch(count, output, d_output, statistics, d_lse, terms, self.sizes)
            gradients = self._passes(inputs, arguments, scoring) if Role.BACKWARD in self.programs else (None,) * 3
            if inputs.bias is None or not self.problem.needs.bias:
                return Gradients(*gradients, None)
            return Gradients(*gradients, self._bias_pass(arguments, scoring, inputs.bias))

    def _passes(
        self, inputs: Inputs, arguments: Operands, scoring: Scoring
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        """dQ, dK and dV. A pass whose results are not needed gets no programs."""
        program, sizes, needs = self.programs[Role.BACKWARD], self.sizes, self.problem.needs
        key_pass = needs.key or needs.value
        d_query, d_key, d_value = (
            tensor.new_empty_strided(tensor.shape, strides) if needed else None
            for tensor, strides, needed in zip(
                inputs[:3], self.gradient_strides, (needs.query, key_pass, key_pass), strict=True
            )
        )
        tile, key_heads = program.build.tile.of_key_pass(), sizes.batches * self.problem.key_heads
        part_queries = _tiles(_tiles(sizes.queries, tile.queries), self.query_parts) * tile.queries
        parts = _tiles(sizes.queries, part_queries) if key_pass else 0
        results = KeyGradients(
            operands.view(d_key),
            operands.view(d_value),
            parts,
            part_queries,
            *[self._partial_sums(gradient, parts) for gradient in (d_key, d_value)],
        )
        key_programs = parts * key_heads * _tiles(sizes.keys, tile.keys)
        count = key_programs + (self._query_programs(program) if needs.query else 0)
        program.launch(count, arguments, operands.view(d_query), results, key_programs, scoring, sizes)
        if parts > 1:
            adder = self.programs[Role.SUM]
            adder.launch(2 * key_heads * _tiles(sizes.keys, adder.build.tile.keys), results, sizes)
        return d_query, d_key, d_value

    @staticmethod
    def _partial_sums(gradient: Tensor | None, parts: int) -> View:
        if gradient is None or parts == 1:
            return operands.view(None)
        return operands.view(gradient.new_empty((parts * len(gradient), *gradient.shape[1:]), dtype=torch.float32))

    def _bias_pass(self, arguments: Operands, scoring: Scoring, bias: Tensor) -> Tensor:
        program = self.programs[Role.D_BIAS]
        shape = d_bias_form(self.problem)[0]
        result = bias.new_empty(shape, dtype=program.build.variant.d_bias_dtype)
        tile = program.build.tile
        count = math.prod(shape[:2]) * _tiles(shape[2], tile.queries) * _tiles(shape[3], tile.keys)
        program.launch(count, arguments, BiasGradient(result, *shape), scoring, self.sizes)
        return result.sum_to_size(bias.shape).to(bias.dtype)
