"""The bands that the memory-efficient kernel applies itself: a causal mask from either corner, with any window."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._compat import torch_internals
from ..._core.problem import Gradients, Inputs, Problem
from ..._core.symbolic import Call
from ..._core.visibility import FAR, OPEN, Band
from ..._hardware.devices import Device
from ..base import Plan, Saved
from .kernels import Efficient, Operands, Settings, kernel_for

NO_MASK, TOP_LEFT, BOTTOM_RIGHT = range(3)  # the kernel's mask types
LSE_ALIGNMENT = 32
NO_SEED = torch.zeros((), dtype=torch.int64, device="cpu")


class KernelBand(NamedTuple):
    mask_type: int
    window: int | None  # how many keys a query sees at most


def has_only_a_band(p: Problem) -> bool:
    """Whether the problem has nothing but sequences and a band that holds its diagonals."""
    return p.bias is None and not p.masks and not p.options.dropout and min(p.options.band) >= 0


def kernel_band(p: Problem) -> KernelBand | None:
    band = p.options.band
    left = min(band.left, band.end_left)
    window = left + 1 if left < max(p.queries, p.keys) else None
    if band == OPEN:
        return KernelBand(NO_MASK, None)
    if band._replace(left=FAR) == Band(right=0):
        return KernelBand(TOP_LEFT, window)
    return KernelBand(BOTTOM_RIGHT, window) if band._replace(end_left=FAR) == Band(end_right=0) else None


def takes(p: Problem) -> bool:
    """Whether one launch is right: every row must see a key, and backward takes any window for top-left."""
    band = kernel_band(p)
    if band is None or p.ragged or not has_only_a_band(p):
        return False
    is_shifted = band.mask_type == BOTTOM_RIGHT and p.queries < p.keys
    return p.queries == p.keys or (is_shifted and band.window is None)


def statistics(lse: Tensor) -> Tensor:
    return torch.stack([lse, torch.ones_like(lse)])


class _Kernel(Efficient):
    def __init__(self, dtype: torch.dtype, band: KernelBand) -> None:
        super().__init__(dtype)
        self.band = band

    def run(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, settings: Settings) -> Any:
        tensors, numbers = (x.transpose(1, 2) for x in (query, key, value)), (0.0, self.band.mask_type, settings.extra)
        found = torch_internals.varlen(
            *tensors, *[None] * 5, *numbers, scale=settings.scale, window_size=self.band.window
        )
        return found[0].transpose(1, 2).detach(), found[1]  # autograd would not let a view be changed in place

    def _backward(self, d_output: Tensor, operands: Operands, output: Tensor, lse: Tensor, settings: Settings) -> Any:
        tensors, (queries, keys) = (
            [x.transpose(1, 2) for x in (d_output, *operands[:3])],
            (x.shape[2] for x in operands[:2]),
        )
        lse = pad(lse, (0, -queries % LSE_ALIGNMENT), value=torch.inf).contiguous()
        rest = None, output.transpose(1, 2).contiguous(), None, None, queries, keys, lse, 0.0, NO_SEED, NO_SEED
        found = torch_internals.varlen_backward(
            *tensors, *rest, self.band.mask_type, False, scale=settings.scale, window_size=self.band.window
        )
        return [x.transpose(1, 2) for x in found[:3]]


class Banded(Plan):
    method = "PyTorch's memory-efficient kernel, which applies the band itself"

    def __init__(self, problem: Problem, device: Device) -> None:
        self.problem, self.device, band = problem, device, kernel_band(problem)
        assert band is not None
        self.kernel = _Kernel(kernel_for(device, problem.dtype).dtype, band)

    def remade(self) -> Call:
        return Call(Banded, (self.problem, self.device))

    def forward(self, inputs: Inputs, keep_statistics: bool) -> tuple[Tensor, Tensor | None]:
        p = self.problem
        output, lse = self.kernel.forward(*inputs[:3], None, True, p.options.scale, None, keep_statistics)
        return output.to(p.dtype), statistics(lse) if keep_statistics else None

    def backward(self, saved: Saved) -> Gradients:
        p, lse = self.problem, saved.statistics[1].log().add_(saved.statistics[0])
        found = self.kernel.backward(saved.d_output, *saved.inputs[:3], None, True, p.options.scale, saved.output, lse)
        return Gradients(*(x.to(p.dtype) for x in found))
