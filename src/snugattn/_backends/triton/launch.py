"""Runs a problem's kernels: buffers, arguments and grids."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _prepared
from ..._problem import Inputs, Problem
from .. import dropout, sinks
from ..base import Gradients, Plan, Saved
from . import operands
from .kernels.backward_bias import BiasGradient
from .kernels.backward_keys import KeyGradients
from .kernels.decode import Split
from .kernels.dropout import Dropout
from .kernels.lists import Lists
from .kernels.scores import Scoring
from .kernels.sequences import Band, Sizes
from .kernels.tables import Table
from .kernels.terms import DRIFT_STEP, WIDTH, Operands
from .kernels.views import View
from .listing import NO_LISTS, Lister
from .parts import Parts
from .program import Program, on_device_of
from .variant import LISTS, Role, d_bias_form

_WIDEST_BAND = 1 << 29  # above any length, and safe to add two of them to in int32


def _tiles(length: int, size: int) -> int:
    return -(-length // size)


class _Call(NamedTuple):
    """What most kernels of a call take."""

    inputs: Inputs
    scoring: Scoring
    sizes: Sizes


class Launcher(Plan):
    method = "our fused Triton kernels"

    def __init__(self, problem: Problem, programs: Mapping[Role, Program], parts: Parts) -> None:
        p = self.problem = problem
        self.programs = programs
        self.parts = parts
        self.listers = {role: Lister(p, programs[role]) for role in LISTS if role in programs}
        self.forward_program = programs.get(Role.FORWARD) or programs[Role.DECODE]
        self.alignment = self.forward_program.build.variant.alignment
        band = Band(*(min(side, _WIDEST_BAND) for side in p.options.band))
        self.sizes = Sizes(p.batches, p.heads, p.group, p.queries, p.keys, band, 0, p.packed, parts.abreast)
        scale, cap = p.options.scale, p.options.softcap
        scales = (scale, scale, 0.0) if cap is None else (scale, cap, scale / cap)
        settings = Dropout(0, dropout.threshold(p.options.dropout), dropout.gain(p.options.dropout))
        self.scoring = Scoring(*scales, (operands.NO_TABLE,), operands.NO_TABLE, operands.NO_TABLE, settings)
        self.output_strides = operands.writable_strides(p.query, p.output_shape, self.alignment)
        self.gradient_strides = [operands.writable_strides(x, x.shape, self.alignment) for x in p[:3]]

    def _call(self, inputs: Inputs) -> _Call:
        """The plan's arguments, with whichever tensors this call has put in."""
        p, device, scoring, sizes = self.problem, inputs.query.device, self.scoring, self.sizes
        if inputs.masks:
            masks = [_prepared.placed(mask, device) for mask in inputs.masks]
            scoring = scoring._replace(masks=tuple(map(operands.table, masks, p.masks)))
        if p.bias is not None:
            scoring = scoring._replace(bias=operands.table(inputs.bias, p.bias))
        if inputs.alibi is not None:
            slopes = inputs.alibi.float().expand(p.batches, -1)
            scoring = scoring._replace(alibi=Table(slopes, slopes.stride(0), slopes.stride(1), 0, 0))
        if inputs.seed is not None:
            scoring = scoring._replace(dropout=scoring.dropout._replace(seed=inputs.seed))
        table = inputs.lengths if inputs.packing is None else inputs.packing
        if table is not None:
            sizes = sizes._replace(table=_prepared.placed(table, device).contiguous())
        return _Call(inputs, scoring, sizes)

    def _lists(self, role: Role, call: _Call) -> Lists:
        lister = self.listers.get(role)
        return NO_LISTS if lister is None else lister.lists(call.inputs.masks, call.scoring.masks, call.sizes)

    def _slots(self, length: int, size: int) -> int:
        """As kernels/sequences.py counts them."""
        return length // size + self.problem.packed if self.problem.packed else _tiles(length, size)

    def _query_programs(self, program: Program) -> int:
        p = self.problem
        return p.batches * p.heads * self._slots(p.queries, program.build.tile.queries)

    def forward(self, inputs: Inputs, keep_statistics: bool) -> tuple[Tensor, Tensor]:
        program, call = self.forward_program, self._call(inputs)
        output = inputs.query.new_empty_strided(self.problem.output_shape, self.output_strides)
        statistics = output.new_empty((2, *output.shape[:3]), dtype=torch.float32)
        buffers = (*[operands.readable(x, self.alignment) for x in inputs[:3]], operands.view(output), statistics)
        logits = 0 if inputs.sinks is None else inputs.sinks.float().contiguous()
        with on_device_of(output):
            rest = (logits, self._lists(Role.KEY_LIST, call), call.scoring, call.sizes)
            if program.build.role is Role.FORWARD:
                program.launch(self._query_programs(program), *buffers, *rest)
            else:
                self._decode(buffers, rest)
        return output, statistics

    def _decode(self, buffers: tuple[Any, ...], rest: tuple[Any, ...]) -> None:
        p, (members, parts), program = self.problem, self.parts[:2], self.forward_program
        *_, output, statistics = buffers
        rows = p.batches * p.heads * p.queries
        split = Split(members, parts, 0, 0)
        if parts > 1:
            split = Split(members, parts, *(statistics.new_empty(rows * parts * size) for size in (p.value_size, 2)))
        tiles = p.batches * (p.heads // members) * self._slots(p.queries, program.build.tile.queries // members)
        program.launch(tiles * parts, *buffers, split, *rest)
        if parts > 1:
            self.programs[Role.MERGE].launch(rows, output, statistics, split, self.sizes)

    def backward(self, saved: Saved) -> Gradients:
        p, inputs, call = self.problem, saved.inputs, self._call(saved.inputs)
        query, key, value, output, d_output = (
            operands.readable(tensor, self.alignment) for tensor in (*inputs[:3], saved.output, saved.d_output)
        )
        rows = p.queries + _tiles(p.queries, DRIFT_STEP.value * WIDTH.value)
        terms = saved.statistics.new_empty((p.batches, p.heads, rows, WIDTH.value))
        d_lse = 0 if saved.d_lse is None else saved.d_lse.contiguous()
        arguments, prepare = Operands(query, key, value, d_output, terms), self.programs[Role.PREPARE]
        d_bias = d_sinks = None
        with on_device_of(terms):
            count = p.batches * p.heads * _tiles(p.queries, prepare.build.tile.queries)
            prepare.launch(count, output, d_output, saved.statistics.contiguous(), d_lse, terms, self.sizes)
            gradients = self._passes(call, arguments) if Role.BACKWARD in self.programs else (None,) * 3
            if inputs.bias is not None and p.needs.bias:
                d_bias = self._bias_pass(call, arguments, inputs.bias)
        if inputs.sinks is not None and p.needs.sinks:
            d_sinks = sinks.gradient(inputs.sinks, saved.statistics, terms[:, :, : p.queries, 1])
        return Gradients(*gradients, d_bias, d_sinks)

    def _passes(self, call: _Call, arguments: Operands) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        """dQ, dK and dV. A pass whose results are not needed gets no programs."""
        program, sizes, needs = self.programs[Role.BACKWARD], call.sizes, self.problem.needs
        key_pass = needs.key or needs.value
        d_query, d_key, d_value = (
            tensor.new_empty_strided(tensor.shape, strides) if needed else None
            for tensor, strides, needed in zip(
                call.inputs[:3], self.gradient_strides, (needs.query, key_pass, key_pass), strict=True
            )
        )
        parts, key_heads = self.parts.queries if key_pass else 0, sizes.batches * self.problem.key_heads
        partial_sums = [self._partial_sums(gradient, parts) for gradient in (d_key, d_value)]
        results = KeyGradients(operands.view(d_key), operands.view(d_value), parts, *partial_sums)
        key_programs = parts * key_heads * self._slots(sizes.keys, program.build.tile.of_key_pass().keys)
        count = key_programs + (self._query_programs(program) if needs.query else 0)
        lists = (
            self._lists(Role.D_KEY_LIST, call) if needs.query else NO_LISTS,
            self._lists(Role.D_QUERY_LIST, call) if key_pass else NO_LISTS,
        )
        program.launch(count, arguments, operands.view(d_query), results, key_programs, *lists, call.scoring, sizes)
        if parts > 1:
            adder = self.programs[Role.SUM]
            adder.launch(2 * key_heads * _tiles(sizes.keys, adder.build.tile.keys), results, sizes)
        return d_query, d_key, d_value

    @staticmethod
    def _partial_sums(gradient: Tensor | None, parts: int) -> View:
        if gradient is None or parts == 1:
            return operands.view(None)
        return operands.view(gradient.new_empty((parts * len(gradient), *gradient.shape[1:]), dtype=torch.float32))

    def _bias_pass(self, call: _Call, arguments: Operands, bias: Tensor) -> Tensor:
        program = self.programs[Role.D_BIAS]
        shape = d_bias_form(self.problem)[0]
        result = bias.new_empty(shape, dtype=program.build.variant.d_bias_dtype)
        tile = program.build.tile
        count = math.prod(shape[:2]) * _tiles(shape[2], tile.queries) * _tiles(shape[3], tile.keys)
        program.launch(count, arguments, BiasGradient(result, *shape), call.scoring, call.sizes)
        return result.sum_to_size(bias.shape).to(bias.dtype)
