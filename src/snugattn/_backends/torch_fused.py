"""PyTorch's fused kernels: flash on CPU, memory-efficient on NVIDIA cards.

They are held to the same tests as our own. Where they would fail one, this module pads, copies or declines.
"""

from __future__ import annotations

from abc import abstractmethod

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._compat import torch_internals
from .._core import features
from .._core.problem import Gradients, Inputs, Problem
from .._core.symbolic import Call
from .._hardware import cards
from .._hardware.devices import Device
from . import tiled
from .base import LARGEST_FUSED_HEAD, Plan, Reason, Saved

FEATURES = frozenset((features.CAUSAL, features.WINDOW, "return_lse", "deterministic"))  # within the limits below
WHY_NOT = {
    **dict.fromkeys(
        features.MASKS - FEATURES,
        "its kernels would need the mask as a full-size float tensor, and mishandle rows that see no key",
    ),
    "bias": "its kernels give wrong gradients for rows with a huge finite bias",
    "dropout": "its kernels have a dropout pattern of their own",
}

_GRID_LIMIT = 65535
_INDEX_LIMIT = 1 << 31


def reasons(problem: Problem, device: Device, forced: bool) -> list[Reason]:
    options, (low, high) = problem.options, problem.limits
    refusals: dict[str, object] = {
        "its kernels take no gradient for the log-sum-exp": options.return_lse and problem.training,
        f"its only structured mask is top-left causal, which over {problem.queries} x {problem.keys} this is not": (
            low > 1 - problem.queries or (high != 0 and high < problem.keys - 1)
        ),
        f"its kernels need a positive scale, not {options.scale}": options.scale <= 0,
    }
    if device.is_nvidia and device.target in cards.ARCHITECTURES:
        refusals |= _cuda_refusals(problem, device, forced)
    elif device.target != "cpu":
        refusals[f"its kernels have not been held to our tests on {device.target}"] = True
    return [Reason(cause) for cause, applies in refusals.items() if applies]


def _cuda_refusals(problem: Problem, device: Device, forced: bool) -> dict[str, object]:
    count = max(problem.batches, problem.heads)
    width = problem.widest_head
    elements = problem.batches * problem.heads * max(problem.queries, problem.keys) * (width + 7)
    return {
        "its kernel has no float64": problem.dtype == torch.float64,
        f"its kernel has no bfloat16 on {device.target}": problem.dtype == torch.bfloat16 and device.capability < 80,
        f"its kernel takes at most {_GRID_LIMIT:,} batches or heads, not {count:,}": count > _GRID_LIMIT,
        f"its kernel indexes in 32 bits, and a tensor may have {elements:,} elements": elements >= _INDEX_LIMIT,
        f"tiled is faster at head size {width}, above {LARGEST_FUSED_HEAD}": width > LARGEST_FUSED_HEAD and not forced,
    }


def plan(problem: Problem, device: Device, forced: bool, to_run: bool) -> Plan:
    return _Flash(problem, device) if device.target == "cpu" else _Efficient(problem, device)


def _widened(tensor: Tensor, width: int) -> Tensor:
    return tensor if tensor.shape[3] == width else pad(tensor, (0, width - tensor.shape[3]))


class _Borrowed(Plan):
    """Brings tensors into the form that a kernel is right for, and its results back."""

    problem: Problem
    device: Device
    widths: tuple[int, int]  # of the query and key, and of the value

    def remade(self) -> Call:
        return Call(type(self), (self.problem, self.device))

    @abstractmethod
    def _conform(self, tensor: Tensor) -> Tensor:
        """The tensor, copied or cast if the kernel would mishandle it as it is."""

    @abstractmethod
    def _forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Returns (output, log-sum-exp)."""

    @abstractmethod
    def _backward(
        self, d_output: Tensor, operands: list[Tensor], output: Tensor, lse: Tensor
    ) -> tuple[Tensor, ...]: ...

    def _operands(self, inputs: Inputs) -> list[Tensor]:
        query, key, value = inputs[:3]
        if self.problem.group > 1:
            key, value = (x.repeat_interleave(self.problem.group, 1) for x in (key, value))
        width, value_width = self.widths
        return [self._conform(_widened(*pair)) for pair in ((query, width), (key, width), (value, value_width))]

    def forward(self, inputs: Inputs, keep_statistics: bool) -> tuple[Tensor, Tensor | None]:
        output, lse = self._forward(*self._operands(inputs))
        if output.shape[3] != self.problem.value_size:
            output = output[..., : self.problem.value_size].clone()
        statistics = None
        if keep_statistics:
            statistics = lse.new_ones((2, *output.shape[:3]))
            statistics[0] = lse[..., : self.problem.queries]
        return output.to(self.problem.dtype), statistics

    def backward(self, saved: Saved) -> Gradients:
        p = self.problem
        d_output, output = (self._conform(_widened(x, self.widths[1])) for x in (saved.d_output, saved.output))
        lse = saved.statistics[1].log().add_(saved.statistics[0])
        d_query, d_key, d_value = self._backward(d_output, self._operands(saved.inputs), output, lse)[:3]
        if p.group > 1:
            d_key, d_value = (x.unflatten(1, (p.key_heads, p.group)).sum(2) for x in (d_key, d_value))
        sizes = ((d_query, p.head_size), (d_key, p.head_size), (d_value, p.value_size))
        d_query, d_key, d_value = (x[..., :size].to(p.dtype) for x, size in sizes)
        return Gradients(d_query, d_key, d_value)


class _Flash(_Borrowed):
    method = "PyTorch's flash kernel for CPUs"
    _VECTOR = 16  # float32 lanes of the widest CPU vector
    _LARGEST_LSE = 32  # above this, in float32 and float64, rounding the log-sum-exp costs more than rounding a score

    def __init__(self, problem: Problem, device: Device) -> None:
        self.problem, self.device = problem, device
        self.widths = (problem.widest_head, problem.widest_head)
        self.forward_operator, self.backward_operator = torch_internals.CPU_FLASH
        self.settings = (0.0, problem.limits[1] == 0)

    def _conform(self, tensor: Tensor) -> Tensor:
        if tensor.dtype == torch.float16:
            tensor = tensor.float()  # in float16 the scores' gradient overflows under loss scaling
        overlapping = tensor.stride(2) < tensor.shape[3]
        return tensor.clone(memory_format=torch.contiguous_format) if tensor.stride(3) != 1 or overlapping else tensor

    def _forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        output, lse = self.forward_operator(query, key, value, *self.settings, scale=self.problem.options.scale)
        if self.problem.keys < self._VECTOR:
            # With less than a vector of keys, it takes a row of NaN scores for an empty one and returns zeros.
            lost = (query * key[:, :, :1]).sum(3).isnan()
            output.masked_fill_(lost.unsqueeze(3), torch.nan)
            lse.masked_fill_(lost, torch.nan)
        return output, lse

    def backward(self, saved: Saved) -> Gradients:
        """Leaves large scores to `tiled`: the kernel rebuilds weights from one log-sum-exp, which is too coarse."""
        spare_precision = torch.finfo(self.problem.dtype).eps / torch.finfo(saved.statistics.dtype).eps
        if saved.statistics[0].abs().max() > max(self._LARGEST_LSE, spare_precision / 4):
            return tiled.plan(self.problem, self.device, True, True).backward(saved)
        return super().backward(saved)

    def _backward(self, d_output: Tensor, operands: list[Tensor], output: Tensor, lse: Tensor) -> tuple[Tensor, ...]:
        scale = self.problem.options.scale
        return tuple(self.backward_operator(d_output, *operands, output, lse, *self.settings, scale=scale))


def _token_major(tensor: Tensor) -> Tensor:
    return tensor.transpose(1, 2).clone(memory_format=torch.contiguous_format).transpose(1, 2)


class _Efficient(_Borrowed):
    method = "PyTorch's memory-efficient kernel"
    _LSE_ALIGNMENT = 32

    def __init__(self, problem: Problem, device: Device) -> None:
        self.problem, self.device = problem, device
        self.widths = (-(-problem.head_size // 8) * 8, -(-problem.value_size // 8) * 8)
        self.forward_operator, self.backward_operator = torch_internals.CUDA_EFFICIENT
        self.causal = problem.limits[1] == 0

    def _conform(self, tensor: Tensor) -> Tensor:
        *outer, feature = tensor.stride()
        span = sum(size * stride for size, stride in zip(tensor.shape, outer, strict=False))
        aligned = feature == 1 and tensor.data_ptr() % 16 == 0 and all(stride % 8 == 0 for stride in outer)
        return tensor if aligned and 0 not in outer and span < _INDEX_LIMIT else _token_major(tensor)

    def _forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        scale = self.problem.options.scale
        output, lse, _, _ = self.forward_operator(query, key, value, None, True, 0.0, self.causal, scale=scale)
        return output, lse

    def _backward(self, d_output: Tensor, operands: list[Tensor], output: Tensor, lse: Tensor) -> tuple[Tensor, ...]:
        # It assumes the layouts that its own forward makes.
        output = output if output.transpose(1, 2).is_contiguous() else _token_major(output)
        lse = pad(lse, (0, -self.problem.queries % self._LSE_ALIGNMENT), value=torch.inf)
        no_seed = torch.zeros((), dtype=torch.int64, device="cpu")
        settings = (no_seed, no_seed, 0.0, (True, True, True, False), self.causal)
        scale = self.problem.options.scale
        return tuple(self.backward_operator(d_output, *operands, None, output, lse, *settings, scale=scale))
