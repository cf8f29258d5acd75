"""Writes a program as a script, which the C++ module of `_front/native/` runs in place of the generated Python.

A script is int64 words of code, and the first values of its int64 registers. Each instruction is an opcode, a tensor's
place, and then the words that its case in script.h reads. Every parameter of a kernel is a register or a tensor map.
"""

from __future__ import annotations

import array
import enum
import operator
import struct
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core import mask_cache
from ..._core.symbolic import Symbol
from .. import dropout
from . import cuda_driver, operands
from .arguments import Address, Slot, Value
from .instructions import Conform, Derive, Instruction, Let, Step

# As in script.h.
_SHARED = ("output", "statistics", "query", "key", "value", "bias", "sequences", "seed", "mask_0", "d_output")
_RESULTS = ("d_query", "d_key", "d_value", "d_bias")
_OF_CACHE = ("lengths", "new_key", "new_value", "pages", "q_offsets")
_PLACES, _MOST_MAPS, _MOST_PARAMETERS = 28, 16, 256
_Opcode = enum.IntEnum(
    "_Opcode",
    "CONFORM CONTIGUOUS ALLOCATE DROP OFFSET TENSOR_MAP LAUNCH SUM_LIKE IF_CONSTANT RECALL KEEP STRIDES SIZE",
    start=0,
)
# As c10::ScalarType numbers them.
_SCALAR_TYPES = {torch.int8: 1, torch.int32: 3, torch.float16: 5, torch.float32: 6, torch.bfloat16: 15}


class Script(NamedTuple):
    code: bytes
    registers: bytes
    context: int  # in which its kernels are loaded


class _NeedsPython(Exception):
    """The program does something for which scripts have no instruction."""


class _Writer:
    def __init__(self, sizes: Sequence[Symbol], device: torch.device) -> None:
        self.device, self.places = device, [*_SHARED, *_RESULTS, *_OF_CACHE]
        self.code: list[int] = []
        self.context = 0
        names = "seed_low", "seed_high", *(size.name for size in sizes)
        self.indices: dict[Hashable, int] = {name: _PLACES + index for index, name in enumerate(names)}
        self.registers = [0] * (_PLACES + len(names))

    def place(self, name: str) -> int:
        if name not in self.places:
            self.places.append(name)
        assert len(self.places) <= _PLACES
        return self.places.index(name)

    def new_register(self, key: Hashable, value: int = 0) -> int:
        if key not in self.indices:
            self.indices[key] = len(self.registers)
            self.registers.append(value)
        return self.indices[key]

    def register(self, argument: Any, form: str = "q") -> int:
        """The register that holds an argument, whose `struct` format is `form`."""
        match argument:
            case Symbol(name=name) | Value(name):
                return self.indices[name]
            case Address(Slot(name, None)):
                return self.place(name)
            case Address(Slot(name, offset)):
                target = self.new_register(object())
                self.code += _Opcode.OFFSET, self.place(name), target, self.register(offset)
                return target
        (bits,) = struct.unpack("q", struct.pack(form, argument))
        return self.new_register(bits, bits)

    def launch(self, launch: cuda_driver.DirectLaunch) -> None:
        parameters: list[int] = []
        maps = 0
        for form, argument in launch.parameters:
            if form:
                parameters.append(self.register(argument, form))
                continue
            slot, box = argument.slot, argument.form["block_size"]
            axes = zip([*map(self.register, slot.shape)], [*map(self.register, slot.strides)], box, strict=True)
            manner = argument.dtype, argument.form["elem_size"], argument.form["swizzle"], cuda_driver.PROMOTE_128_BYTES
            self.code += _Opcode.TENSOR_MAP, self.place(slot.name), maps, *manner, len(box)
            self.code += [word for axis in reversed([*axes]) for word in axis]  # from the innermost
            parameters.append(~maps)
            maps += 1
        assert maps <= _MOST_MAPS
        assert len(parameters) <= _MOST_PARAMETERS
        kernel = launch.kernel
        ctas = self.register(launch.ctas)
        self.code += _Opcode.LAUNCH, ctas, kernel.threads, kernel.metadata.shared
        self.code += *reversed(kernel.attributes), kernel.handle.value or 0, len(parameters), *parameters
        self.context = kernel.context.value or 0

    def write(self, instruction: Instruction) -> None:
        match instruction:
            case Conform(name, dtype, alignment):
                first, *_ = [self.new_register(f"{name}_stride_{axis}") for axis in range(3)]
                limits = alignment, alignment * dtype.itemsize, operands.MAX_ROW_STRIDE
                self.code += _Opcode.CONFORM, self.place(name), *limits, first
            case Let(names, Tensor.stride, (Slot(name),)):
                first, *_ = [self.new_register(one) for one in names.rstrip(",").split(",")]
                self.code += _Opcode.STRIDES, self.place(name), first
            case Let(target, Tensor.size, (Slot(name), axis)):
                self.code += _Opcode.SIZE, self.place(name), axis, self.new_register(target)
            case Let("mask_0", operator.getitem):
                pass  # the caller has put it in its place
            case Let(name, Tensor.contiguous) | Let("sequences" as name, operands.beside):
                self.code += _Opcode.CONTIGUOUS, self.place(name)
            case Let(name, operands.summed_like, (_, Slot(model))):
                self.code += _Opcode.SUM_LIKE, self.place(name), self.place(model)
            case Let(_, dropout.kernel_arguments) if self.device.type == "cuda":
                self.registers[self.place("seed")] = dropout.zero_seed(self.device).data_ptr()
            case Let(name, mask_cache.if_constant, (_, number)):
                self.code += _Opcode.IF_CONSTANT, self.new_register(name), self.register(number)
            case Derive(name, _, key, instructions, wanted):
                self.code += _Opcode.RECALL, self.place(name), self.register(wanted)
                self.code += len(key), *map(self.register, key), 0
                start = len(self.code)
                for inner in instructions:
                    self.write(inner)
                self.code += _Opcode.KEEP, self.place(name)
                self.code[start - 1] = len(self.code) - start  # the words to skip if it is kept or unwanted
            case Step(kernel, ctas, arguments, makes, drops):
                launch = kernel.bind(ctas, *arguments)
                if not isinstance(launch, cuda_driver.DirectLaunch):
                    raise _NeedsPython
                for name in drops:
                    self.code += _Opcode.DROP, self.place(name)
                for name, shape, strides, dtype in makes:
                    numbers = [*map(self.register, (*shape, *strides))]
                    self.code += _Opcode.ALLOCATE, self.place(name), _SCALAR_TYPES[dtype], len(shape), *numbers
                self.launch(launch)
            case _:
                raise _NeedsPython


def script_of(instructions: Sequence[Instruction], sizes: Sequence[Symbol], device: torch.device) -> Script | None:
    """The script of a forward or backward program, or None if it needs Python."""
    writer = _Writer(sizes, device)
    try:
        for instruction in instructions:
            writer.write(instruction)
    except _NeedsPython:
        return None
    code, registers = (array.array("q", words).tobytes() for words in (writer.code, writer.registers))
    return Script(code, registers, writer.context)
