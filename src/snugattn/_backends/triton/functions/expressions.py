"""Writes a line of Triton for each value of a function's graph. kernels/common/elementwise.py has what they call.

An int64 whose range fits is held in 32 bits. A float is always held in float32. Every product is written as a
multiply-add, or the compiler could fuse it differently in each kernel, and backward would not find forward's scores.
"""

from __future__ import annotations

import ast
import ctypes
from typing import NamedTuple

import torch

from ...._core.functions.aten_graph import COMPARISONS, Node
from ...._core.functions.recording import BATCH, HEAD, KEY, QUERY, SCORE, TensorKind
from .conditions import Conditions
from .facts import Facts, Range, facts_of, is_whole_tiles, range_of
from .kernel_function import KernelFunction, Parameter, parameters_of
from .lowering import BITWISE, FLOAT_FUNCTIONS, SHIFTS, graph_of

_FLOAT, _BOOL, _INT32, _INT64 = "tl.float32", "tl.int1", "tl.int32", "tl.int64"
_SIGNS = dict(zip(COMPARISONS, ("==", "!=", "<", "<=", ">", ">="), strict=True))
_OF_BOOLS = {"add": "|", "maximum": "|", "mul": "&", "minimum": "&", **BITWISE}
_OF_TRITON = ("exp2", "log", "log2", "sin", "cos", "erf", "floor", "ceil")
_NAMES = {BATCH: "batch", HEAD: "head", QUERY: "queries", KEY: "keys"}


class Target(NamedTuple):
    """What of a kernel decides the source of its functions."""

    looped: int  # QUERY or KEY: the axis along which the tile is `step` long, and begins at `start`
    step: int
    approximates: bool  # the results are in half precision, so the card's quick tanh and division will do
    takes_ptx: bool


def _fits(values: Range, dtype: torch.dtype) -> bool:
    return range_of(dtype)[0] <= values[0] and values[1] <= range_of(dtype)[1]


def _triton_type(dtype: torch.dtype) -> str:
    return _BOOL if dtype == torch.bool else str(dtype).replace("torch.", "tl.")


def _constant(node: Node, wanted: str) -> str:
    number = float(node.detail) if node.dtype.is_floating_point else ast.literal_eval(node.detail)
    if wanted == _FLOAT:
        return f'tl.cast(float("{ctypes.c_float(number).value}"), {_FLOAT})'
    return f"tl.cast({bool(number) if wanted == _BOOL else int(number)}, {wanted})"


class Expressions:
    """The lines of one function. `value(node)` adds those that a node needs, and returns its variable."""

    def __init__(self, function: KernelFunction, target: Target, lines: list[str], queries: str = "queries") -> None:
        self.function, self.target, self.lines, self.names = function, target, lines, _NAMES | {QUERY: queries}
        self.graph = graph_of(function)
        self.nodes, self.facts = self.graph.nodes, facts_of(self.graph, target.looped, target.step)
        self._values: dict[int, str] = {}

    def let(self, expression: str) -> str:
        self.lines.append(f"v{len(self.lines)} = {expression}")
        return f"v{len(self.lines) - 1}"

    def given(self, what: str, place: int, axis: int = 0) -> str:
        places = [parameter[:3] for parameter in parameters_of(self.function)]
        return f"given[{places.index(Parameter(what, place, axis)[:3])}]"

    def type_of(self, index: int) -> str:
        dtype, values = self.nodes[index].dtype, self.facts[index].range
        if values is None:
            return _FLOAT
        return _INT32 if dtype == torch.int64 and _fits(values, torch.int32) else _triton_type(dtype)

    def value(self, index: int, wanted: str | None = None) -> str:
        """The node's value, in the wanted type if one is given."""
        node, own = self.nodes[index], self.type_of(index)
        if node.operator == "constant":
            return _constant(node, wanted or own)
        if index not in self._values:
            self._values[index] = self.let(self._expression(index))
        found = self._values[index]
        return (
            found if wanted in (None, own) else f"as_flag({found} != 0)" if wanted == _BOOL else f"{found}.to({wanted})"
        )

    def _expression(self, index: int) -> str:
        node = self.nodes[index]
        if node.operator == "argument":
            return (
                "tl.fma(logits, gain, 0.0)" if node.detail == SCORE else f"tl.cast({self.names[node.detail]}, {_INT32})"
            )
        if node.operator in ("integer", "float"):
            return f"tl.cast({self.given(node.operator, node.detail)}, {self.type_of(index)})"
        if node.operator == "gather":
            return self._gather(index)
        if node.operator in COMPARISONS:
            return self._comparison(node)
        if node.operator == "where":
            condition, *choices = node.operands
            found = ", ".join(self.value(choice, self.type_of(index)) for choice in choices)
            found = f"tl.where({Conditions(self).written(condition)}, {found})"
        elif node.operator == "convert":
            found = self.value(node.operands[0], self.type_of(index))
        elif node.dtype.is_floating_point:
            found = self._of_floats(index)
        else:
            found = self._of_bools(node) if node.dtype == torch.bool else self._of_integers(index)
        is_half = node.dtype.is_floating_point and node.dtype != torch.float32
        return f"({found}).to({_triton_type(node.dtype)}).to({_FLOAT})" if is_half else found

    # Floats.

    def _is_quick(self, index: int) -> bool:
        return self.target.approximates and not self.facts[index].is_sharp

    def _factors(self, index: int) -> tuple[str, str] | None:
        """A product as (a tile, a factor that is the same all over it), if it is such a one."""
        node = self.nodes[index]
        if node.operator == "argument" and node.detail == SCORE:
            return "logits", "gain"
        if node.operator not in ("mul", "div") or node.dtype != torch.float32 or not self._is_quick(index):
            return None
        tile, factor = (
            node.operands if node.operator == "div" or not self.facts[node.operands[1]].axes else node.operands[::-1]
        )
        if self.facts[factor].axes:
            return None
        own = self.value(factor, _FLOAT) if node.operator == "mul" else self.let(f"1.0 / {self.value(factor, _FLOAT)}")
        # Factors are joined only where one is the scale or a reciprocal, since two large ones might overflow.
        is_joined = node.operator == "div" or self.nodes[tile].operator == "argument"
        inner = self._factors(tile) if is_joined else None
        return (self.value(tile, _FLOAT), own) if inner is None else (inner[0], self.let(f"{inner[1]} * {own}"))

    def _product(self, index: int) -> tuple[str, str] | None:
        node = self.nodes[index]
        if (found := self._factors(index)) is None and node.operator == "mul" and node.dtype == torch.float32:
            return self.value(node.operands[0], _FLOAT), self.value(node.operands[1], _FLOAT)
        return found

    def _sum(self, index: int) -> str:
        node = self.nodes[index]
        sign, (first, second) = "" if node.operator == "add" else " * -1.0", node.operands
        if not self.facts[index].is_sharp:
            if (product := self._product(first)) is not None:
                return f"multiply_add({product[0]}, {product[1]}, {self.value(second, _FLOAT)}{sign})"
            if (product := self._product(second)) is not None:
                return f"multiply_add({product[0]}{sign}, {product[1]}, {self.value(first, _FLOAT)})"
        return f"{self.value(first, _FLOAT)} {'+' if node.operator == 'add' else '-'} {self.value(second, _FLOAT)}"

    def _of_floats(self, index: int) -> str:
        name, is_quick = self.nodes[index].operator, self._is_quick(index)
        if name in ("add", "sub"):
            return self._sum(index)
        if (product := self._product(index)) is not None:
            return f"multiply_add({product[0]}, {product[1]}, 0.0)"
        operands = ", ".join(self.value(operand, _FLOAT) for operand in self.nodes[index].operands)
        if name == "tanh" and is_quick and self.target.takes_ptx:
            return f"approximate_tanh({operands})"
        if name in ("div", "sqrt") and is_quick:
            return f"tl.{'fdiv' if name == 'div' else name}({operands})"
        if name in (*_OF_TRITON, "abs"):
            return f"tl.{name}({operands})"
        return f"float_{name}({operands})"

    # Integers and bools.

    def _of_bools(self, node: Node) -> str:
        operands = [self.value(operand, _BOOL) for operand in node.operands]
        if node.operator in ("bitwise_not", "abs"):
            return f"tl.where({operands[0]}, {node.operator == 'abs'}, {node.operator != 'abs'})"
        return f"{operands[0]} {_OF_BOOLS[node.operator]} {operands[1]}"

    def _working_type(self, dtype: torch.dtype, indices: tuple[int, ...]) -> str:
        """The type in which to work on these integers, if torch would work in `dtype`."""
        if dtype != torch.int64:
            return _INT32 if dtype == torch.bool else _triton_type(dtype)
        return _INT64 if _INT64 in map(self.type_of, indices) else _INT32

    def _of_integers(self, index: int) -> str:
        node = self.nodes[index]
        name, working = node.operator, self._working_type(node.dtype, (index, *node.operands))
        if name in ("floor_divide", "remainder") and (found := self._by_constant(index, working)):
            return f"({found}).to({self.type_of(index)})"
        x, *rest = (self.value(operand, working) for operand in node.operands)
        sign = {"add": "+", "sub": "-", "mul": "*", "fmod": "%", **BITWISE, **SHIFTS}.get(name)
        if name in FLOAT_FUNCTIONS:  # a rounding, which leaves an integer as it is
            found = x
        elif name in ("neg", "bitwise_not"):
            found = f"{'-' if name == 'neg' else '~'}{x}"
        elif sign:
            found = f"{x} {sign} {rest[0]}"
        elif name in ("abs", "minimum", "maximum"):
            found = f"tl.{name}({', '.join((x, *rest))})"
        else:
            found = f"integer_{name}({x}, {rest[0]})"
        return f"({found}).to({self.type_of(index)})"

    def _by_constant(self, index: int, working: str) -> str | None:
        """A quotient or remainder by a positive constant, in the cheapest way that its dividend's range allows."""
        node = self.nodes[index]
        (dividend, divisor), is_quotient = node.operands, node.operator == "floor_divide"
        values, (size, most) = self.facts[dividend].range, self.facts[divisor].range or (0, 0)
        if size != most or size <= 0 or values is None:
            return None
        if is_whole_tiles(self.graph, dividend, size, self.target.looped, self.target.step):
            quotient = f"(tl.cast(start, tl.uint32) // {size}).to({_INT32})"
            return quotient if is_quotient else f"{self.value(dividend, _INT32)} - {quotient} * {size}"
        x = self.value(dividend, working)
        if size.bit_count() == 1:
            return f"{x} >> {size.bit_length() - 1}" if is_quotient else f"{x} & {size - 1}"
        lift = max(-(values[0] // size), 0)  # so many divisors are added, to divide without signs
        if working != _INT32 or not _fits((lift * size, values[1] + lift * size), torch.int32):
            return None
        lifted = f"({x} + {lift * size}).to(tl.uint32)"
        return f"({lifted} // {size}).to({_INT32}) - {lift}" if is_quotient else f"{lifted} % {size}"

    def _comparison(self, node: Node) -> str:
        working = _FLOAT if node.detail.is_floating_point else self._working_type(node.detail, node.operands)
        left, right = (self.value(operand, working) for operand in node.operands)
        return f"as_flag({left} {_SIGNS[node.operator]} {right})"

    # Captured tensors.

    def position(self, gather: int, axis: int) -> str:
        """An index into one axis, unsigned. A negative one counts from the end, and one that is outside is the last."""
        kind, index = self.nodes[gather].detail, self.nodes[gather].operands[axis]
        bits = 64 if self.function.huge or self.type_of(index) == _INT64 else 32
        may_be_negative = (self.facts[index].range or (-1,))[0] < 0
        size = self.given("size", kind.place, axis)
        found = f"position_in({self.value(index, f'tl.int{bits}')}, {size}, tl.uint{bits}, {may_be_negative})"
        return self.let(f"{found}.to(tl.uint{64 if self.function.huge else 32})")

    def _gather(self, index: int) -> str:
        kind: TensorKind = self.nodes[index].detail
        address = f"as_bytes({self.given('pointer', kind.place)})"
        facts = [self.facts[x] for x in self.nodes[index].operands]
        for axis in sorted(range(kind.axes), key=lambda axis: self._cost(facts[axis])):
            stride = f"{self.given('stride', kind.place, axis)} * {kind.dtype.itemsize}"
            address = self.let(f"{address} + bytes_to({self.position(index, axis)}, {stride})")
        in_place = self.target.takes_ptx and self.target.looped in self.facts[index].axes
        stored = "tl.uint8" if kind.dtype == torch.bool else _triton_type(kind.dtype)
        found = f"load_element({address}, {stored}, {in_place})"
        return f"as_flag({found} != 0)" if kind.dtype == torch.bool else f"{found}.to({self.type_of(index)})"

    def _cost(self, facts: Facts) -> tuple[bool, int]:
        """Orders an address's terms, so that those which are the same at every step are added first."""
        return self.target.looped in facts.spans, len(facts.spans)
