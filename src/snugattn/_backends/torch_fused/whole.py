"""The plan that serves a whole problem with one call of a fused kernel."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._core.problem import Gradients, Inputs, Problem
from ..._core.symbolic import Call
from ..._hardware.devices import Device
from .. import tiled
from ..base import Plan, Saved
from .kernels import kernel_for

_LARGEST_LSE = 32  # above this, in float32 and float64, rounding the log-sum-exp costs more than rounding a score


class Whole(Plan):
    def __init__(self, problem: Problem, device: Device) -> None:
        self.problem, self.device = problem, device
        self.kernel = kernel_for(device, problem.dtype)
        self.method = self.kernel.method
        self.settings = None, problem.limits[1] == 0, problem.options.scale

    def remade(self) -> Call:
        return Call(type(self), (self.problem, self.device))

    def forward(self, inputs: Inputs, keep_statistics: bool) -> tuple[Tensor, Tensor | None]:
        output, lse = self.kernel.forward(*inputs[:3], *self.settings)
        statistics = None
        if keep_statistics:
            statistics = lse.new_ones((2, *output.shape[:3]))
            statistics[0] = lse
        return output.to(self.problem.dtype), statistics

    def backward(self, saved: Saved) -> Gradients:
        """On a CPU, leaves large scores to `tiled`: the kernel rebuilds weights from one, too coarse, log-sum-exp."""
        dtype, statistics = self.problem.dtype, saved.statistics
        spare_precision = torch.finfo(dtype).eps / torch.finfo(statistics.dtype).eps
        if statistics.is_cpu and statistics[0].abs().max() > max(_LARGEST_LSE, spare_precision / 4):
            return tiled.plan(self.problem, self.device, True, True).backward(saved)
        lse = statistics[1].log().add_(statistics[0])
        found = self.kernel.backward(saved.d_output, *saved.inputs[:3], *self.settings, saved.output, lse)
        return Gradients(*(x.to(dtype) for x in found))
