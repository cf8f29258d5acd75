"""The plan of an ordinary call: a forward pass, and a backward pass if it trains."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ...._core.problem import Gradients, Inputs
from ...._core.symbolic import Call
from ...base import Plan, Saved
from ...runtime.operands import Strides
from ...runtime.program import Sized


class Fused(Plan):
    is_fused = True

    def __init__(
        self, method: str, output_strides: Strides, forwards: tuple[Sized, Sized], backward: Sized | None
    ) -> None:
        """Of the two forward programs, the second keeps the statistics."""
        self.method, self.output_strides = method, output_strides
        self._forwards, self._backward = forwards, backward

    def remade(self) -> Call:
        return Call(Fused, (self.method, self.output_strides, self._forwards, self._backward))

    def forward(self, inputs: Inputs, keep_statistics: bool) -> tuple[Tensor, Tensor | None]:
        program, sizes = self._forwards[keep_statistics]
        return program.run(sizes, *inputs)  # type: ignore[no-any-return]

    def backward(self, saved: Saved) -> Gradients:
        assert self._backward is not None
        program, sizes = self._backward
        return program.run(sizes, *saved.inputs, *saved[1:5])  # type: ignore[no-any-return]

    def scripts(self) -> tuple[Any, Any, int] | None:
        found: list[Any] = [None, None]
        passes = (self._forwards[1], self._backward) if self._backward else self._forwards[:1]
        for index, (program, sizes) in enumerate(passes):
            if (script := program.script) is None:
                return None
            found[index], context = (script.code, script.registers, sizes), script.context
        return found[0], found[1], context
