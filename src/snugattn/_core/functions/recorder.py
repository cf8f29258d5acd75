"""Records a score or mask function. That takes a few microseconds for each operation, so it is done at every call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._compat import torch_internals
from . import aten_graph
from .recording import ARGUMENTS, BATCH, SCORE, Captured, Recording
from .tape import CHANGES_GRADIENT, MASK_FUNCTION, SCORE_FUNCTION, Element, Row, Tape, as_tuple, name_of

_NOTHING = Captured()


class _Twins(torch.overrides.TorchFunctionMode):
    """Records under Dynamo, which can trace neither `table[i, j]` nor `~i` on anything but tensors.

    The function gets a tensor as each element's twin, and this mode turns its calls on twins into steps. It computes
    nothing, so the graph keeps only the text.

    Dynamo may apply an operator behind the mode's back, as torch 2.13 does `abs`. So each twin has an empty shape of
    its own, by which such a result is known. The tape refuses an empty tensor that is not recognised.
    """

    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self.tape, self.autograd_functions = tape, torch_internals.autograd_functions_being_traced()
        self.pairs: list[tuple[Tensor, Element]] = []

    def twin_of(self, found: Element | Row) -> Any:
        if isinstance(found, Row):
            return _TwinRow(self, found)
        twin = torch.empty((0, len(self.pairs)), dtype=found.dtype, device=found.device)
        self.pairs.append((twin, found))
        return twin

    def element_of(self, operand: Any) -> Any:
        if isinstance(operand, (tuple, list)):
            return tuple([self.element_of(x) for x in operand])
        if isinstance(operand, Tensor):
            for twin, element in self.pairs:
                if twin is operand:
                    return element
            is_from_twin = operand.ndim == 2 and operand.shape[0] == 0 and torch.compiler.is_dynamo_compiling()
            if is_from_twin and (name := torch_internals.unary_operator_behind(operand)):
                return self.tape.call(f"Tensor.__{name}__", (self.pairs[operand.shape[1]][1],))
        return operand

    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        given, named = self.element_of(tuple(args)), {name: self.element_of(x) for name, x in (kwargs or {}).items()}
        flat = [x for operand in (*given, *named.values()) for x in as_tuple(operand)]
        if True not in [isinstance(x, Element) for x in flat] or name_of(function) == "Tensor.__get__":
            return function(*args, **(kwargs or {}))
        if self.tape.with_gradients and torch_internals.autograd_functions_being_traced() > self.autograd_functions:
            self.tape.refuse(CHANGES_GRADIENT)
        return self.twin_of(Element.__torch_function__(function, (), given, named))


class _TwinRow(Row):
    def __init__(self, twins: _Twins, row: Row) -> None:
        super().__init__(row.tape, row.tensor, row.indices)
        self.twins, self.row = twins, row

    def __getitem__(self, index: Any) -> Any:
        return self.twins.twin_of(self.row[self.twins.element_of(index)])

    def __iter__(self) -> Any:
        return iter([self.twins.twin_of(found) for found in self.row])


def _record(tape: Tape, function: Callable[..., Any], first_argument: int) -> Recording:
    arguments = [Element(tape, value) for value in range(first_argument, ARGUMENTS)]
    if torch.compiler.is_dynamo_compiling():
        twins = _Twins(tape)
        tensors = [twins.twin_of(element) for element in arguments]
        result = twins.element_of(torch_internals.call_in_mode(twins, function, *tensors))
    else:
        result = function(*arguments)
    if result is None or isinstance(result, (tuple, list)):
        tape.refuse(f"must return one value, got {type(result).__name__}")
    tape.add(f"return {tape.value_of(result)}")
    text = ";".join(tape.steps)
    if fault := aten_graph.fault_in(text, tape.dtype, first_argument == BATCH):
        tape.refuse(fault)
    return Recording(text, Captured(tuple(tape.tensors), tuple(tape.integers), tuple(tape.floats)))


def record_rule(rule: Callable[..., Any], device: torch.device | None) -> Recording:
    """Records rule(batch, head, query, key)."""
    return _record(Tape(MASK_FUNCTION, _NOTHING, torch.float32, device), rule, BATCH)


def record_score(score: Callable[..., Any], earlier: Captured, dtype: torch.dtype, device: torch.device) -> Recording:
    """Records score(score, batch, head, query, key). What it captures is added to what the call's mask function has."""
    return _record(Tape(SCORE_FUNCTION, earlier, dtype, device), score, SCORE)
