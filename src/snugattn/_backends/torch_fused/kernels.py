"""One call of a fused kernel of PyTorch's, forward or backward, on tensors of any layout.

Each class pads, casts or copies the tensors that its kernel would mishandle. A call takes:

- a query (B, H, Lq, D), and a key and a value whose heads divide H. None may be empty.
- a mask, or None. It is added to the scores, is in the kernel's `dtype`, and has four axes that broadcast to them.
- `causal`, which is aligned top-left and may come with a mask, and a positive scale.

A row with no visible key gives zeros, and the log-sum-exp that it is given back in backward must be finite.
"""

from __future__ import annotations

from abc import ABC, abstractmethod

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._compat import torch_internals
from ..._hardware.devices import Device

INDEX_LIMIT = 1 << 31


def kernel_for(device: Device, dtype: torch.dtype) -> FusedKernel:
    """The kernel that takes any mask on this device."""
    if device.target == "cpu":
        # In float16 the scores' gradient overflows under loss scaling.
        return CpuFlash(torch.float32 if dtype == torch.float16 else dtype)
    return Efficient(torch.float32 if dtype == torch.bfloat16 and device.capability < 80 else dtype)


def _widened(tensor: Tensor, width: int) -> Tensor:
    return tensor if tensor.shape[3] == width else pad(tensor, (0, width - tensor.shape[3]))


class FusedKernel(ABC):
    method: str  # in words

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype  # in which it computes, and returns its results

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: float
    ) -> tuple[Tensor, Tensor]:
        """Returns the output and the (B, H, Lq) log-sum-exp, which is 0 for a row with no visible key."""
        output, lse = self._forward(*self._operands(query, key, value), mask, causal, scale)
        if output.shape[3] != value.shape[3]:
            output = output[..., : value.shape[3]].clone()
        return output, lse[..., : query.shape[2]]

    def backward(
        self,
        d_output: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        causal: bool,
        scale: float,
        output: Tensor,
        lse: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The gradients of the query, key and value. The output and log-sum-exp may be over more keys than these."""
        operands = self._operands(query, key, value)
        d_output, output = (self._conform(_widened(x, operands[2].shape[3])) for x in (d_output, output))
        d_query, d_key, d_value = self._backward(d_output, *operands, mask, causal, scale, output, lse)[:3]
        if d_key.shape[1] != key.shape[1]:
            d_key, d_value = (x.unflatten(1, (key.shape[1], -1)).sum(2) for x in (d_key, d_value))
        return d_query[..., : query.shape[3]], d_key[..., : key.shape[3]], d_value[..., : value.shape[3]]

    def _operands(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if (group := query.shape[1] // key.shape[1]) > 1:
            key, value = (x.repeat_interleave(group, 1) for x in (key, value))
        width, value_width = self._widths(query.shape[3], value.shape[3])
        query, key, value = _widened(query, width), _widened(key, width), _widened(value, value_width)
        return self._conform(query), self._conform(key), self._conform(value)

    @abstractmethod
    def _widths(self, head_size: int, value_size: int) -> tuple[int, int]:
        """The sizes to which the two must be padded."""

    @abstractmethod
    def _conform(self, tensor: Tensor) -> Tensor:
        """The tensor, copied or cast if the kernel would mishandle it as it is."""

    @abstractmethod
    def _forward(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: float
    ) -> tuple[Tensor, Tensor]: ...

    @abstractmethod
    def _backward(
        self,
        d_output: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        causal: bool,
        scale: float,
        output: Tensor,
        lse: Tensor,
    ) -> tuple[Tensor, ...]: ...


class CpuFlash(FusedKernel):
    method = "PyTorch's flash kernel for CPUs"
    _VECTOR = 16  # float32 lanes of the widest CPU vector

    def _widths(self, head_size: int, value_size: int) -> tuple[int, int]:
        return max(head_size, value_size), max(head_size, value_size)

    def _conform(self, tensor: Tensor) -> Tensor:
        tensor = tensor.to(self.dtype)
        overlapping = tensor.stride(2) < tensor.shape[3]
        return tensor.clone(memory_format=torch.contiguous_format) if tensor.stride(3) != 1 or overlapping else tensor

    def _forward(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: float
    ) -> tuple[Tensor, Tensor]:
        output, lse = torch_internals.CPU_FLASH[0](query, key, value, 0.0, causal, attn_mask=mask, scale=scale)
        if key.shape[2] < self._VECTOR:
            # With less than a vector of keys, it takes a row of NaN scores for an empty one and returns zeros.
            lost = (query * key[:, :, :1]).sum(3).isnan()
            output.masked_fill_(lost.unsqueeze(3), torch.nan)
            lse.masked_fill_(lost, torch.nan)
        return output, lse

    def _backward(
        self,
        d_output: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        causal: bool,
        scale: float,
        output: Tensor,
        lse: Tensor,
    ) -> tuple[Tensor, ...]:
        run = torch_internals.CPU_FLASH[1]
        return tuple(run(d_output, query, key, value, output, lse, 0.0, causal, attn_mask=mask, scale=scale))


def _token_major(tensor: Tensor) -> Tensor:
    return tensor.transpose(1, 2).clone(memory_format=torch.contiguous_format).transpose(1, 2)


class Efficient(FusedKernel):
    method = "PyTorch's memory-efficient kernel"
    _LSE_ALIGNMENT = 32

    def _widths(self, head_size: int, value_size: int) -> tuple[int, int]:
        return -(-head_size // 8) * 8, -(-value_size // 8) * 8

    def _conform(self, tensor: Tensor) -> Tensor:
        tensor = tensor.to(self.dtype)
        *outer, feature = tensor.stride()
        span = sum(size * stride for size, stride in zip(tensor.shape, outer, strict=False))
        aligned = feature == 1 and tensor.data_ptr() % 16 == 0 and all(stride % 8 == 0 for stride in outer)
        return tensor if aligned and 0 not in outer and span < INDEX_LIMIT else _token_major(tensor)

    def _table(self, mask: Tensor | None, query: Tensor, key: Tensor) -> Tensor | None:
        if mask is None:
            return None
        keys = key.shape[2]
        rows = mask.new_empty((*mask.shape[:3], -(-keys // 8) * 8))[..., :keys].copy_(mask)
        return rows.expand(*query.shape[:3], keys)

    def _forward(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: float
    ) -> tuple[Tensor, Tensor]:
        run = torch_internals.CUDA_EFFICIENT[0]
        output, lse, _, _ = run(query, key, value, self._table(mask, query, key), True, 0.0, causal, scale=scale)
        return output, lse

    def _backward(
        self,
        d_output: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        causal: bool,
        scale: float,
        output: Tensor,
        lse: Tensor,
    ) -> tuple[Tensor, ...]:
        # It assumes the layouts that its own forward makes.
        output = output if output.transpose(1, 2).is_contiguous() else _token_major(output)
        lse = pad(lse, (0, -query.shape[2] % self._LSE_ALIGNMENT), value=torch.inf).contiguous()
        no_seed = torch.zeros((), dtype=torch.int64, device="cpu")
        settings = (no_seed, no_seed, 0.0, (True, True, True, False), causal)
        tensors = d_output, query, key, value, self._table(mask, query, key), output, lse
        return tuple(torch_internals.CUDA_EFFICIENT[1](*tensors, *settings, scale=scale))
