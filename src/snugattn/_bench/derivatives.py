"""Cases whose inputs also move along a direction: forward mode, and second derivatives."""

from __future__ import annotations

import copy

import torch
from torch import Tensor

from .case import Attend, Case
from .workloads import Workload

_MOST_CHECKED = 1 << 26  # scores in a head. Beyond, a consumer card would need minutes in float64


class MovingCase(Case):
    """Its gradients are those of d_output . (the output's tangent), which either way is a second derivative."""

    def __init__(self, workload: Workload, device: torch.device) -> None:
        super().__init__(workload, device)
        self.operands = (self.query, self.key, self.value)
        self.tangents = tuple(x.detach().roll(1, 3) for x in self.operands)

    def _tangent(self, attend: Attend) -> Tensor:
        def function(*operands: Tensor) -> Tensor:
            case = copy.copy(self)
            case.query, case.key, case.value = operands
            return attend(case)

        tangent: Tensor = torch.func.jvp(function, self.operands, self.tangents)[1]
        return tangent

    def forward(self, attend: Attend) -> list[Tensor]:
        with torch.no_grad():
            return [self._tangent(attend)]

    def training(self, attend: Attend) -> list[Tensor]:
        if self.workload.derivative == "jvp":
            tangent = self._tangent(attend)
            return [tangent.detach(), *torch.autograd.grad(tangent, self.operands, self.d_output)]
        d_output = self.d_output.detach().requires_grad_()  # as it does in a network
        gradients = torch.autograd.grad(attend(self), self.operands, d_output, create_graph=True)
        return list(torch.autograd.grad(gradients, (d_output, *self.operands), self.tangents))

    def _follow(
        self, output: Tensor, d_output: Tensor, leaves: tuple[Tensor, ...], batch: int, key_head: int
    ) -> Tensor:
        places = self._heads(key_head)[1:]
        gradients = torch.autograd.grad(output, leaves, d_output.requires_grad_(), create_graph=True)
        torch.autograd.backward(
            gradients, [x[batch, place].double() for x, place in zip(self.tangents, places, strict=True)]
        )
        assert d_output.grad is not None
        return d_output.grad

    def error(self, results: list[Tensor], *, every_head: bool) -> float | None:
        too_long = self.workload.queries * self.workload.keys > _MOST_CHECKED
        return None if too_long else super().error(results, every_head=every_head)
