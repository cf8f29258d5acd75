"""Runs a problem's forward kernels: buffers, arguments and grids."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ..._problem import Inputs
from . import operands
from .arguments import Slot
from .call import Call
from .kernels.decode import Split
from .kernels.tables import Table
from .listing import NO_LISTS, Lister
from .operands import Strides
from .program import Program
from .steps import Buffer, Step, floats
from .variant import Role

_OPERANDS = ("query", "key", "value")


class Forward:
    def __init__(self, call: Call, program: Program, lister: Program | None = None) -> None:
        p = self.problem = call.problem
        self.call, self.program = call, program
        self.lister = None if lister is None else Lister(call, lister)
        self.lists = NO_LISTS if self.lister is None else self.lister.lists
        self.strides = operands.writable_strides(p.query, p.output_shape, call.alignment)
        self.output = operands.view("output", self.strides)
        self.results = (
            Buffer("output", p.output_shape, self.strides, p.dtype),
            floats("statistics", 2, *p.output_shape[:3]),
        )
        self.steps = self._steps(False), self._steps(True)  # by whether they keep the statistics

    def _steps(self, keep_statistics: bool) -> list[Step]:
        arrange = functools.partial(self._arrange, keep_statistics)
        return [Step(self.program, arrange, *_OPERANDS, makes=self.results[: 1 + keep_statistics])]

    def _last_arguments(self) -> tuple[Any, ...]:
        p = self.problem
        sinks = Table(Slot("sinks"), p.heads if p.sinks > 1 else 0, 1, 0, 0) if p.sinks else operands.NO_TABLE
        return sinks, self.lists, self.call.scoring, self.call.sizes

    def _arrange(self, keep_statistics: bool, *strides: Strides) -> tuple[Any, ...]:
        count = self.call.query_programs(self.program.build.tile.queries)
        statistics = (Slot("statistics"), 1) if keep_statistics else (0, 0)
        return count, *map(operands.view, _OPERANDS, strides), self.output, *statistics, *self._last_arguments()

    def __call__(self, inputs: Inputs, keep_statistics: bool) -> tuple[Tensor, Tensor | None]:
        tensors = self.call.tensors(inputs)
        if inputs.sinks is not None:
            tensors["sinks"] = inputs.sinks.float().contiguous()
        if self.lister is not None:
            self.lister.add_to(tensors, inputs)
        for step in self.steps[keep_statistics]:
            step(tensors)
        return tensors["output"], tensors.get("statistics")


class Decode(Forward):
    def __init__(self, call: Call, programs: Mapping[Role, Program]) -> None:
        members, parts = call.parts[:2]
        self.split = Split(members, parts, *((Slot("outputs"), Slot("sums")) if parts > 1 else (0, 0)))
        self.merger = programs[Role.MERGE]
        super().__init__(call, programs[Role.DECODE], programs.get(Role.KEY_LIST))

    def _steps(self, keep_statistics: bool) -> list[Step]:
        p, parts, arrange = self.problem, self.split.parts, functools.partial(self._arrange, True)
        if parts == 1:
            return [Step(self.program, arrange, *_OPERANDS, makes=self.results)]
        rows = p.batches * p.heads * p.queries
        partial = floats("outputs", rows * parts * p.value_size), floats("sums", rows * parts * 2)
        slices = -(-p.value_size // self.merger.build.tile.queries)
        merging = rows * slices, self.output, Slot("statistics"), self.split, self.call.sizes
        return [
            Step(self.program, arrange, *_OPERANDS, makes=self.results + partial),
            Step(self.merger, lambda: merging),
        ]

    def _arrange(self, keep_statistics: bool, *strides: Strides) -> tuple[Any, ...]:
        p, (members, parts, *_) = self.problem, self.split
        tiles = (
            p.batches * (p.heads // members) * self.call.slots(p.queries, self.program.build.tile.queries // members)
        )
        views = map(operands.view, _OPERANDS, strides)
        return tiles * parts, *views, self.output, Slot("statistics"), self.split, *self._last_arguments()
