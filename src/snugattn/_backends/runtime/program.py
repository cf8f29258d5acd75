"""Turns a pass, which is a list of instructions, into one straight-line Python function that allocates and launches.

A small call's time is the host's, and inside a model the host runs from cold caches, so each layer of Python shows.
A program's sizes may be symbols. They become its first argument, so one function serves a whole family of lengths.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._compat import torch_internals
from ..._core import mask_cache, symbolic
from ..._core.symbolic import Call
from ..._hardware.devices import Device
from . import cuda_driver, operands
from .arguments import NOTHING, QUEUE, Address, Slot, Value
from .instructions import Conform, Derive, Instruction, Let, Repeat, Step
from .script import Script, script_of


def _empty(device: torch.device, shape: tuple[int, ...], strides: operands.Strides, dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def _on_device(device: torch.device, function: Callable[..., Any], *arguments: Any) -> Any:
    with torch.cuda.device(device):
        return function(*arguments)


class _Writer(symbolic.Source):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device, self.needs_queue = device, False

    def _varies(self, leaf: object) -> bool:
        return isinstance(leaf, (Value, Slot, Address)) or super()._varies(leaf)

    def expression(self, tree: Any) -> str:
        match tree:
            case Value(text):
                self.needs_queue |= tree is QUEUE
                return text
            case Slot(name, offset):
                return name if offset is None else f"{name}[{self.expression(offset)}:]"
            case Address(Slot(name, offset)):
                return f"{name}.data_ptr()" + ("" if offset is None else f" + 4 * {self.expression(offset)}")
        return super().expression(tree)

    def statements(self, instruction: Instruction) -> Iterator[str]:
        text = self.expression
        match instruction:
            case Conform(name, dtype, alignment):
                batch, head, row = (f"{name}_stride_{axis}" for axis in range(3))
                read = f"{batch}, {head}, {row}, feature = {name}.stride()"
                yield read
                yield (  # as `operands.is_readable` has it
                    f"if feature != 1 or ({batch} | {head} | {row}) % {alignment} or {row} >= {operands.MAX_ROW_STRIDE}"
                    f" or {name}.data_ptr() % {alignment * dtype.itemsize}:"
                )
                yield f"    {name} = {name}.clone(memory_format={text(torch.contiguous_format)})"
                yield f"    {read}"
            case Let(names, function, arguments):
                yield f"{names} = {text(Call(function, arguments))}"
            case Step(kernel, ctas, arguments, makes, drops):
                yield from (f"del {name}" for name in drops)
                for name, shape, strides, dtype in makes:
                    yield f"{name} = empty({text(tuple(shape))}, {text(strides)}, {text(dtype)})"
                yield text(kernel.bind(ctas, *arguments))
            case Derive(name, (source, *others), key, instructions, wanted):
                yield "def make():"
                yield from (f"    {line}" for inner in instructions for line in self.statements(inner))
                yield f"    return {name}"
                derived = Call(mask_cache.derived, (source, key, self.device, Value("make"), *others))
                yield f"{name} = {text(derived)} if {text(wanted)} else {text(NOTHING)}"
            case Repeat(names, function, arguments, instructions):
                yield f"for {names} in {text(Call(function, arguments))}:"
                yield from (f"    {line}" for inner in instructions for line in self.statements(inner))

    def prologue(self, parameters: Sequence[str]) -> Iterator[str]:
        text, ordinal, plain = self.expression, self.device.index, functools.partial(_empty, self.device)
        if ordinal is None:
            yield f"empty = {text(plain)}"
        else:
            yield from self._on_a_gpu(parameters, plain)
        if self.needs_queue:
            yield f"{QUEUE.expression} = {text(cuda_driver.current_queue)}({ordinal})"

    def _on_a_gpu(self, parameters: Sequence[str], plain: Callable[..., Tensor]) -> Iterator[str]:
        text, ordinal = self.expression, self.device.index
        again = Call(_on_device, (self.device, Value("run"), *map(Value, parameters)))
        yield f"if {text(torch_internals.current_device)}() != {ordinal}: return {text(again)}"
        # In deterministic mode PyTorch promises to fill new memory, which its quick allocator does not.
        quick, fills = text(torch_internals.empty_on_current_gpu), text(torch_internals.fills_new_memory)
        yield f"empty = {text(plain)} if {fills}() else {quick}"


class Program:
    """A pass's instructions, and what it returns. Call `run(sizes, *parameters)` with the values of its `sizes`."""

    def __init__(
        self, device: Device, parameters: Sequence[str], instructions: Sequence[Instruction], result: Any
    ) -> None:
        self._device = torch.device("cpu") if device.ordinal is None else torch.device("cuda", device.ordinal)
        self._parameters, self._instructions, self._result = parameters, instructions, result
        self.sizes = tuple(symbolic.symbols_in((*instructions, result)).values())

    def sized(self) -> Sized:
        return self, self.sizes

    @functools.cached_property
    def run(self) -> Callable[..., Any]:
        """The function, which is written at its first use: by then the kernels are loaded."""
        writer, parameters = _Writer(self._device), ("sizes", *self._parameters)
        body = [line for instruction in self._instructions for line in writer.statements(instruction)]
        unpacking = [f"{writer.expression(self.sizes)} = sizes"] if self.sizes else []
        writer.lines = [*writer.prologue(parameters), *unpacking, *body, f"return {writer.expression(self._result)}"]
        return writer.function("run", parameters)

    @functools.cached_property
    def script(self) -> Script | None:
        """The same instructions for the C++ module, if it can run them."""
        return script_of(self._instructions, self.sizes, self._device)


Sized = tuple[Program, tuple[Any, ...]]  # with its sizes, for which a plan that is remade has numbers
