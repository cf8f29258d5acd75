"""What all the launches of a problem share: its sizes, its score options, and the preparing of its tensors."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...._core.kv_cache import CacheInputs
from ...._core.problem import Inputs, Problem, TableLayout
from ...._hardware.devices import Device
from ... import dropout
from ...runtime.arguments import Slot, Value, strides_of
from ...runtime.instructions import Conform, Instruction, Let
from ...runtime.kernel_set import BuiltKernel, KernelRole
from ...runtime.operands import Strides, beside
from ...runtime.program import Program, Sized
from ..functions.kernel_function import kernel_function, parameters_of
from ..heuristics.sizes import slots
from ..heuristics.splits import Splits
from ..kernels.common.dropout import Dropout
from ..kernels.common.mask_loads import Table
from ..kernels.common.scores import Scoring
from ..kernels.common.seqlen import Band, Sizes
from ..kernels.common.tile_ops import View
from ..variant import Build, alignment_of
from . import kv_cache

PortableKernel = BuiltKernel[Build]
Kernels = Mapping[KernelRole, PortableKernel]

NO_VIEW = View(0, 0, 0, 0)
NO_TABLE = Table(0, 0, 0, 0, 0)
OPERANDS = ("query", "key", "value")
_LARGEST_FLOAT = torch.finfo(torch.float32).max
_WIDEST_BAND = 1 << 29  # above any length, and safe to add two of them to in int32


def view(name: str, strides: Strides | None = None) -> View:
    """A buffer with these strides, or else an operand with the strides that it has at each call."""
    return View(Slot(name), *(strides or strides_of(name))[:3])


def table(name: str, layout: TableLayout) -> Table:
    return Table(Slot(name), *layout.strides)


def _as_float32(value: float) -> float:
    """The value, or an infinity if float32 cannot hold it. A launch would refuse to round it so."""
    return value if -_LARGEST_FLOAT <= value <= _LARGEST_FLOAT else value * math.inf


def _for_function(text: str, p: Problem) -> tuple[Any, ...]:
    """A function's arguments. Its tensors' sizes and strides are read at each call."""
    function = kernel_function(text, p)
    found: list[Any] = []
    for what, place, axis, _ in parameters_of(function) if function else ():
        if what in ("integer", "float"):
            found.append(p.options.integers[place] if what == "integer" else _as_float32(p.options.floats[place]))
        else:
            tensor = f"captured[{place}]"
            found.append(Slot(tensor) if what == "pointer" else Value(f"{tensor}.{what}({axis})"))
    return tuple(found) or (0,)


def _scoring(p: Problem) -> Scoring:
    options, probability = p.options, p.options.dropout
    seed = (Slot("seed"), Value("seed_low"), Value("seed_high")) if probability else (0, 0, 0)
    return Scoring(
        _as_float32(options.scale),
        _as_float32(options.score_gain),
        _as_float32(options.scale_over_cap),
        tuple(table(f"mask_{index}", mask) for index, mask in enumerate(p.masks)) or (NO_TABLE,),
        NO_TABLE if p.bias is None else table("bias", p.bias),
        Table(Slot("alibi"), p.heads, 1, 0, 0) if p.alibi else NO_TABLE,
        Dropout._make((*seed, 2 * p.seed_per_head, dropout.threshold(probability), dropout.gain(probability))),
        _for_function(options.rule, p),
        _for_function(options.score, p),
    )


def _slopes(alibi: Tensor, batches: int) -> Tensor:
    return alibi.to(torch.float32).expand(batches, -1).contiguous()


class LaunchContext:
    def __init__(self, problem: Problem, device: Device, splits: Splits) -> None:
        p = self.problem = problem
        self.device, self.splits = device, splits
        self.alignment = alignment_of(p.dtype, p.head_size, p.value_size)
        self.scoring = _scoring(p)
        band = Band(*(min(side, _WIDEST_BAND) for side in p.options.band))
        sequences = Slot("sequences") if p.ragged and not p.cache else 0
        self.sizes = Sizes(p.batches, p.heads, p.group, p.queries, p.keys, band, sequences, p.packed, splits.swizzle)
        self.sizes_without_cache = self.sizes
        if p.cache:
            self.sizes = self.sizes._replace(table=kv_cache.tables(p.cache))
        self.sinks = Table(Slot("sinks"), p.heads if p.sinks > 1 else 0, 1, 0, 0) if p.sinks else NO_TABLE

    def preparation(self, *more_operands: str) -> list[Instruction]:
        """The instructions that turn the fields of `Inputs` into the tensors that the slots name."""
        p, query = self.problem, Slot("query")
        found: list[Instruction] = [Conform(name, p.dtype, self.alignment) for name in (*OPERANDS, *more_operands)]
        for index, block in enumerate(p.options.blocks):
            name = f"mask_{index}"
            found.append(Let(name, operator.getitem, (Value("masks"), index)))
            if block > 1:  # only a layout may be on the host
                found.append(Let(name, beside, (Slot(name), query)))
        if p.alibi:
            found.append(Let("alibi", _slopes, (Slot("alibi"), p.packed - 2 if p.cache and p.packed else p.batches)))
        if p.options.dropout:
            found.append(Let("seed, seed_low, seed_high", dropout.kernel_arguments, (Slot("seed"), query)))
        if p.ragged and not p.cache:
            found.append(Let("sequences", beside, (Slot("packing" if p.packed else "lengths"), query)))
        return found

    def program(self, more_parameters: Sequence[str], instructions: Sequence[Instruction], result: Any) -> Sized:
        """A program whose first parameters are the fields of `Inputs`, or of `CacheInputs`."""
        inputs = CacheInputs if self.problem.cache else Inputs
        return Program(self.device, (*inputs._fields, *more_parameters), instructions, result).sized()

    def slots(self, length: int, size: int) -> int:
        """The number of CTAs that a head has along an axis."""
        return slots(self.problem, length, size)
