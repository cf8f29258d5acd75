"""Runs a problem's forward kernels: buffers, arguments and grids."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..._problem import Inputs
from . import operands
from .arguments import Slot, Step
from .call import Call
from .kernels.decode import Split
from .kernels.tables import Table
from .listing import NO_LISTS, Lister
from .operands import Strides
from .program import Program
from .variant import Role

_OPERANDS = ("query", "key", "value")


class Forward:
    def __init__(self, call: Call, program: Program, lister: Program | None = None) -> None:
        p = self.problem = call.problem
        self.call, self.program = call, program
        self.lister = None if lister is None else Lister(call, lister)
        self.shape, self.statistics_shape = p.output_shape, (2, *p.output_shape[:3])
        self.strides = operands.writable_strides(p.query, self.shape, call.alignment)
        self.output = operands.view("output", self.strides)
        self.steps = [Step(program, functools.partial(self._arrange, keep), *_OPERANDS) for keep in (False, True)]

    def _last_arguments(self) -> tuple[Any, ...]:
        lists = NO_LISTS if self.lister is None else self.lister.lists
        p = self.problem
        sinks = Table(Slot("sinks"), p.heads if p.sinks > 1 else 0, 1, 0, 0) if p.sinks else operands.NO_TABLE
        return sinks, lists, self.call.scoring, self.call.sizes

    def _arrange(self, keep_statistics: bool, *strides: Strides) -> tuple[Any, ...]:
        count = self.call.query_programs(self.program.build.tile.queries)
        statistics = (Slot("statistics"), 1) if keep_statistics else (0, 0)
        return count, *map(operands.view, _OPERANDS, strides), self.output, *statistics, *self._last_arguments()

    def _tensors(self, inputs: Inputs, keep_statistics: bool) -> dict[str, Tensor]:
        tensors = self.call.tensors(inputs)
        output = tensors["output"] = inputs.query.new_empty_strided(self.shape, self.strides)
        if keep_statistics:
            tensors["statistics"] = output.new_empty(self.statistics_shape, dtype=torch.float32)
        if inputs.sinks is not None:
            tensors["sinks"] = inputs.sinks.float().contiguous()
        if self.lister is not None:
            self.lister.add_to(tensors, inputs)
        return tensors

    def __call__(self, inputs: Inputs, keep_statistics: bool) -> tuple[Tensor, Tensor | None]:
        tensors = self._tensors(inputs, keep_statistics)
        self.steps[keep_statistics](tensors)
        return tensors["output"], tensors.get("statistics")


class Decode(Forward):
    def __init__(self, call: Call, programs: Mapping[Role, Program]) -> None:
        super().__init__(call, programs[Role.DECODE], programs.get(Role.KEY_LIST))
        p, (members, parts) = self.problem, call.parts[:2]
        self.rows = p.batches * p.heads * p.queries
        self.split = Split(members, parts, *((Slot("outputs"), Slot("sums")) if parts > 1 else (0, 0)))
        self.merge = Step(
            programs[Role.MERGE], lambda: (self.rows, self.output, Slot("statistics"), self.split, call.sizes)
        )

    def _arrange(self, keep_statistics: bool, *strides: Strides) -> tuple[Any, ...]:
        p, (members, parts, *_) = self.problem, self.split
        tiles = (
            p.batches * (p.heads // members) * self.call.slots(p.queries, self.program.build.tile.queries // members)
        )
        views = map(operands.view, _OPERANDS, strides)
        return tiles * parts, *views, self.output, Slot("statistics"), self.split, *self._last_arguments()

    def __call__(self, inputs: Inputs, keep_statistics: bool) -> tuple[Tensor, Tensor | None]:
        tensors, parts = self._tensors(inputs, True), self.split.parts
        statistics = tensors["statistics"]
        if parts > 1:
            tensors["outputs"] = statistics.new_empty(self.rows * parts * self.problem.value_size)
            tensors["sums"] = statistics.new_empty(self.rows * parts * 2)
        self.steps[True](tensors)
        if parts > 1:
            self.merge(tensors)
        return tensors["output"], statistics
