"""The plan of an ordinary call: a forward pass, and a backward pass if it trains."""

from __future__ import annotations

from torch import Tensor

from ...._core.problem import Gradients, Inputs
from ...._core.symbolic import Call
from ...base import Plan, Saved
from ...runtime.program import Sized


class Fused(Plan):
    takes_host_seed = True

    def __init__(self, method: str, forwards: tuple[Sized, Sized], backward: Sized | None) -> None:
        """Of the two forward programs, the second keeps the statistics."""
        self.method, self._forwards, self._backward = method, forwards, backward

    def remade(self) -> Call:
        return Call(Fused, (self.method, self._forwards, self._backward))

    def forward(self, inputs: Inputs, keep_statistics: bool) -> tuple[Tensor, Tensor | None]:
        program, sizes = self._forwards[keep_statistics]
        return program.run(sizes, *inputs)  # type: ignore[no-any-return]

    def backward(self, saved: Saved) -> Gradients:
        assert self._backward is not None
        program, sizes = self._backward
        return program.run(sizes, *saved.inputs, *saved[1:5])  # type: ignore[no-any-return]
