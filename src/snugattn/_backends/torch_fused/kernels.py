"""One call of a fused kernel of PyTorch's, forward or backward, on tensors of any layout.

Each class pads, casts or copies the tensors that its kernel would mishandle. A call takes:

- a query (B, H, Lq, D), and a key and a value whose heads divide H. None may be empty.
- a mask, or None. It is added to the scores, is in the kernel's `dtype`, and has four axes that broadcast to them.
- `causal`, which is aligned top-left and may come with a mask, and a positive scale.

A row with no visible key gives zeros, and the log-sum-exp that it is given back in backward must be finite.
"""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._compat import torch_internals, tracing
from ..._core import memory_order
from ..._hardware.devices import Device
from ..tiled.products import FEW_ROWS

INDEX_LIMIT = 1 << 31
ALIGNMENT = 8  # elements, of a head and of every stride on a GPU

Operands = tuple[Tensor, Tensor, Tensor, Tensor | None]  # the query, key, value and mask, as a kernel takes them


@dataclass
class Dropout:
    """A kernel's own dropout. Forward leaves in it the generator's state, from which backward draws the same."""

    probability: float
    state: Sequence[Tensor] = ()


class Settings(NamedTuple):
    """An operator's arguments other than its tensors."""

    causal: bool
    scale: float
    dropout: Dropout
    extra: bool  # forward also returns the log-sum-exp, and backward the scores' gradient


NO_DROPOUT = Dropout(0.0)


def kernel_for(device: Device, dtype: torch.dtype) -> FusedKernel:
    """The kernel that takes any mask on this device."""
    if device.target == "cpu":
        # In float16 the scores' gradient overflows under loss scaling.
        return CpuFlash(torch.float32 if dtype == torch.float16 else dtype)
    return Efficient(torch.float32 if dtype == torch.bfloat16 and device.capability < 80 else dtype)


def _widened(tensor: Tensor, width: int) -> Tensor:
    return tensor if tensor.shape[3] == width else pad(tensor, (0, width - tensor.shape[3]))


def _narrowed(tensor: Tensor, width: int) -> Tensor:
    return tensor if tensor.shape[3] == width else tensor[..., :width]


def _regrouped(tensor: Tensor, heads: int) -> Tensor:
    """Moves a group's heads into the rows, or back."""
    return tensor.reshape(len(tensor), heads, -1, *tensor.shape[3:])


class FusedKernel(ABC):
    method: str  # in words
    takes_groups = False  # it reads a key head in place for each query head of its group
    _STATE = slice(2, 4)  # where the generator's state is among the forward operator's results

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype  # in which it computes, and returns its results

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        causal: bool,
        scale: float,
        dropout: Dropout | None = None,
        with_lse: bool = True,
    ) -> tuple[Tensor, Tensor]:
        """Returns the output and, if it is asked for, the (B, H, Lq) log-sum-exp, which is 0 for a row with no key."""
        heads, rows = query.shape[1:3]
        if self.folds(query, key, mask, causal) and dropout is None:
            mask = mask if mask is None or mask.shape[1] == 1 else _regrouped(mask, key.shape[1])
            output, lse = self.forward(_regrouped(query, key.shape[1]), key, value, mask, False, scale, None, with_lse)
            return _regrouped(output, heads), _regrouped(lse, heads) if with_lse else lse
        if with_lse:
            query, key, scale = self._prescaled(query, key, scale)
        operands = self.operands(query, key, value, mask)
        found = self.run(*operands, Settings(causal, scale, dropout or NO_DROPOUT, with_lse))
        output, lse = self.mended(found, operands)
        if dropout is not None:
            dropout.state = found[self._STATE]
        if output.shape[3] != value.shape[3]:
            output = output[..., : value.shape[3]].clone()
        return output, self.rows_of(lse, rows) if with_lse else lse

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
        dropout: Dropout | None = None,
        for_mask: bool = False,
    ) -> tuple[Tensor, ...]:
        """The gradients of the query, key and value. The output and log-sum-exp may be over more keys than these.

        With `for_mask`, which only `Efficient` takes and only without `causal`, the gradient of every score follows.
        """
        scaled_query, scaled_key, rest_of_scale = self._prescaled(query, key, scale)
        operands = self.operands(scaled_query, scaled_key, value, mask)
        d_output, output = (self.conformed(_widened(x, operands[2].shape[3])) for x in (d_output, output))
        settings = Settings(causal, rest_of_scale, dropout or NO_DROPOUT, for_mask)
        d_query, d_key, d_value, *rest = self._backward(d_output, operands, output, lse, settings)
        if d_key.shape[1] != key.shape[1]:
            d_key, d_value = (x.unflatten(1, (key.shape[1], -1)).sum(2) for x in (d_key, d_value))
        if rest_of_scale != scale:
            (d_key if scaled_query is query else d_query).mul_(scale / rest_of_scale)
        size, value_size = query.shape[3], value.shape[3]
        return _narrowed(d_query, size), _narrowed(d_key, size), _narrowed(d_value, value_size), *rest[:for_mask]

    def operands_factor(self, dtype: torch.dtype, scale: float) -> float:
        """The part of the scale that must go into the query or the key if backward may follow."""
        return 1.0

    def _prescaled(self, query: Tensor, key: Tensor, scale: float) -> tuple[Tensor, Tensor, float]:
        if (factor := self.operands_factor(query.dtype, scale)) == 1:
            return query, key, scale
        if query.numel() <= key.numel():
            return query * factor, key, scale / factor
        return query, key * factor, scale / factor

    def folds(self, query: Tensor, key: Tensor, mask: Tensor | None, causal: bool) -> bool:
        """Whether forward takes a group's heads as more rows of one head, which copies queries in place of keys."""
        (_, heads, rows, _), (_, key_heads, keys, _) = query.shape, key.shape
        if self.takes_groups or heads == key_heads or causal or rows > keys:
            return False
        return mask is None or rows == 1 or mask.shape[1] == mask.shape[2] == 1

    def takes_as_they_are(self, query: Tensor, key: Tensor, value: Tensor) -> bool:
        sizes = query.shape[3], value.shape[3]
        fits = query.dtype is self.dtype and sizes == self._widths(*sizes)
        fits = fits and (self.takes_groups or query.shape[1] == key.shape[1])
        return fits and all(self.conformed(x) is x for x in (query, key, value))

    def operands(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Operands:
        width, value_width = self._widths(query.shape[3], value.shape[3])
        query, key = self.conformed(_widened(query, width)), self.conformed(_widened(key, width))
        value = self.conformed(_widened(value, value_width))
        if (group := query.shape[1] // key.shape[1]) > 1 and not self.takes_groups:
            key, value = (self.conformed(x.repeat_interleave(group, 1)) for x in (key, value))
        return query, key, value, None if mask is None else self.conformed_mask(mask, key.shape[2])

    def mended(self, found: Sequence[Tensor], operands: Operands) -> tuple[Tensor, Tensor]:
        """The output and log-sum-exp among the operator's results, with any fault put right."""
        return found[0], found[1]

    def needs_mending(self, keys: int) -> bool:
        return False

    def conformed_gradient(self, d_output: Tensor, strides: tuple[int, ...]) -> Tensor:
        """dO as the operator's own autograd node needs it, if the output has these strides."""
        return d_output if tracing.is_traced(d_output) else self.conformed(d_output)

    @staticmethod
    def rows_of(lse: Tensor, rows: int) -> Tensor:
        """The (B, H, Lq) part of an operator's log-sum-exp."""
        lse = lse if lse.ndim == 3 else lse.squeeze(3)
        return lse if lse.shape[2] == rows else lse[..., :rows]

    @abstractmethod
    def run(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, settings: Settings) -> Any:
        """Calls the forward operator on `operands`. Its results start with the output and the log-sum-exp."""

    @abstractmethod
    def conformed(self, tensor: Tensor) -> Tensor:
        """The tensor, copied or cast if the kernel would mishandle it as it is."""

    @abstractmethod
    def conformed_mask(self, mask: Tensor, keys: int) -> Tensor:
        """The same for a mask. A bool one becomes 0 where it is True, and -inf elsewhere."""

    @abstractmethod
    def _widths(self, head_size: int, value_size: int) -> tuple[int, int]:
        """The sizes to which the two must be padded."""

    @abstractmethod
    def _backward(self, d_output: Tensor, operands: Operands, output: Tensor, lse: Tensor, settings: Settings) -> Any:
        """Calls the backward operator."""


class CpuFlash(FusedKernel):
    method = "PyTorch's flash kernel for CPUs"
    takes_groups = torch_internals.CPU_FLASH_TAKES_GROUPS
    _VECTOR = 16  # float32 lanes of the widest CPU vector

    def folds(self, query: Tensor, key: Tensor, mask: Tensor | None, causal: bool) -> bool:
        """BLAS sums a few rows twice as accurately as more, which in float32 a folded group would lose."""
        loses_accuracy = query.dtype.itemsize > 2 and query.shape[2] < FEW_ROWS
        return not loses_accuracy and super().folds(query, key, mask, causal)

    def _widths(self, head_size: int, value_size: int) -> tuple[int, int]:
        return max(head_size, value_size), max(head_size, value_size)

    def conformed(self, tensor: Tensor) -> Tensor:
        tensor = tensor if tensor.dtype is self.dtype else tensor.to(self.dtype)
        overlapping = tensor.stride(2) < tensor.shape[3]
        return tensor.clone(memory_format=torch.contiguous_format) if tensor.stride(3) != 1 or overlapping else tensor

    def conformed_mask(self, mask: Tensor, keys: int) -> Tensor:
        """It takes float32 beside bfloat16 operands too. Older releases ignore the stride between keys."""
        if mask.dtype is torch.bool:
            mask = torch.where(mask, 0.0, -torch.inf)
        if mask.dtype is not self.dtype and (mask.dtype, self.dtype) != (torch.float32, torch.bfloat16):
            mask = mask.to(torch.promote_types(self.dtype, torch.float32))
        return mask if mask.stride(3) == 1 else mask.clone(memory_format=torch.contiguous_format)

    def run(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, settings: Settings) -> Any:
        return torch_internals.cpu_flash(query, key, value, 0.0, settings.causal, attn_mask=mask, scale=settings.scale)

    def operands_factor(self, dtype: torch.dtype, scale: float) -> float:
        """It scales after the matmul in forward, and before it in backward, which agree only for a power of two."""
        mantissa = math.frexp(scale)[0]
        return mantissa if dtype.itemsize > 2 and mantissa != 0.5 else 1.0

    def needs_mending(self, keys: int) -> bool:
        return keys < self._VECTOR

    def mended(self, found: Sequence[Tensor], operands: Operands) -> tuple[Tensor, Tensor]:
        """With less than a vector of keys, it takes a row of NaN scores for an empty one and returns zeros."""
        (output, lse), (query, key, _, mask) = found, operands
        if self.needs_mending(key.shape[2]) and not lse.all():
            first = key[:, :, :1].repeat_interleave(query.shape[1] // key.shape[1], 1)
            lost = (query * first).sum(3).isnan()
            if mask is not None:
                lost &= (mask != -torch.inf).any(3)
            output.masked_fill_(lost.unsqueeze(3), torch.nan)
            lse.masked_fill_(lost, torch.nan)
        return output, lse

    def _backward(self, d_output: Tensor, operands: Operands, output: Tensor, lse: Tensor, settings: Settings) -> Any:
        *tensors, mask = operands
        run = torch_internals.cpu_flash_backward
        return run(d_output, *tensors, output, lse, 0.0, settings.causal, attn_mask=mask, scale=settings.scale)


def _token_major(tensor: Tensor) -> Tensor:
    return tensor.transpose(1, 2).clone(memory_format=torch.contiguous_format).transpose(1, 2)


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


@functools.lru_cache(1024)
def suits_a_gpu(shape: tuple[int, ...], strides: tuple[int, ...], may_repeat: bool) -> bool:
    """Whether the rows are dense, aligned and within reach of a 32-bit index."""
    *outer, last = strides
    span = sum(size * stride for size, stride in zip(shape, outer, strict=False))
    aligned = last == 1 and all(stride % ALIGNMENT == 0 for stride in outer)
    return aligned and span < INDEX_LIMIT and (may_repeat or 0 not in outer)


class GpuKernel(FusedKernel):
    operator: Callable[..., Any]  # of forward

    @abstractmethod
    def arguments(self, query: Tensor, mask: Tensor | None, settings: Settings) -> tuple[object, ...]:
        """The operator's positional arguments after the value."""

    def run(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, settings: Settings) -> Any:
        return self.operator(query, key, value, *self.arguments(query, mask, settings), scale=settings.scale)

    def _widths(self, head_size: int, value_size: int) -> tuple[int, int]:
        return _aligned(head_size), _aligned(value_size)

    def conformed(self, tensor: Tensor) -> Tensor:
        tensor = tensor if tensor.dtype is self.dtype else tensor.to(self.dtype)
        suits = suits_a_gpu(tensor.shape, tensor.stride(), False) and not tensor.data_ptr() % 16
        return tensor if suits else _token_major(tensor)

    def conformed_mask(self, mask: Tensor, keys: int) -> Tensor:
        shape = mask.shape
        whole = mask.dtype is self.dtype and shape[3] == keys
        if whole and suits_a_gpu(shape, mask.stride(), True) and not mask.data_ptr() % 16:
            return mask
        rows = mask.new_empty((*shape[:3], _aligned(keys)), dtype=self.dtype)
        rows = rows[..., :keys] if keys % ALIGNMENT else rows
        if mask.dtype is not torch.bool:
            return rows.copy_(mask)
        return torch.log(mask if shape[3] == keys else mask.expand_as(rows), out=rows)


class Efficient(GpuKernel):
    method = "PyTorch's memory-efficient kernel"
    operator = staticmethod(torch_internals.efficient)
    _LSE_ALIGNMENT = 32

    def arguments(self, query: Tensor, mask: Tensor | None, settings: Settings) -> tuple[object, ...]:
        causal, _, dropout, with_lse = settings
        return None if mask is None else mask.expand(*query.shape[:3], -1), with_lse, dropout.probability, causal

    def _backward(self, d_output: Tensor, operands: Operands, output: Tensor, lse: Tensor, settings: Settings) -> Any:
        (query, key, value, mask), (causal, scale, dropout, for_mask) = operands, settings
        # It assumes the layouts that its own forward makes.
        output = output if output.transpose(1, 2).is_contiguous() else _token_major(output)
        if spare := -query.shape[2] % self._LSE_ALIGNMENT:
            lse = pad(lse, (0, spare), value=torch.inf)
        mask = None if mask is None else mask.expand(*query.shape[:3], -1)
        state = dropout.state or [torch.empty((), dtype=torch.int64, device="cpu")] * 2
        numbers = *state, dropout.probability, (True, True, True, for_mask), causal
        tensors = d_output, query, key, value, mask, output, lse.contiguous()
        return torch_internals.efficient_backward(*tensors, *numbers, scale=scale)


class Flash(GpuKernel):
    """It takes no mask, one head size, and `causal` only with as many queries as keys."""

    method = "PyTorch's flash kernel"
    takes_groups = True
    operator = staticmethod(torch_internals.flash)
    _STATE = slice(6, 8)

    def arguments(self, query: Tensor, mask: Tensor | None, settings: Settings) -> tuple[object, ...]:
        return settings.dropout.probability, settings.causal

    def _backward(self, d_output: Tensor, operands: Operands, output: Tensor, lse: Tensor, settings: Settings) -> Any:
        (query, key, value, _), (causal, scale, dropout, _) = operands, settings
        state = dropout.state or [query.new_empty(2, dtype=torch.uint64)] * 2
        numbers = None, None, query.shape[2], key.shape[2], dropout.probability, causal, *state
        tensors = d_output, query, key, value, output, lse.contiguous()
        return torch_internals.flash_backward(*tensors, *numbers, scale=scale)


class Cudnn(GpuKernel):
    """PyTorch caches its graphs by the operands' strides, and backward is wrong if dO's are not the first call's.

    So dO always gets the output's strides. The cache compares bytes, so a dropout of -0.0 keeps our graphs apart from
    those of the program's own calls. It is given no other dropout.
    """

    method = "cuDNN's attention kernel"
    takes_groups = True
    operator = staticmethod(torch_internals.cudnn)
    _NO_DROPOUT = -0.0

    def mended(self, found: Sequence[Tensor], operands: Operands) -> tuple[Tensor, Tensor]:
        """Gives a row with no key the log-sum-exp that the other kernels give it."""
        output, lse = found[:2]
        return output, lse if lse is None or operands[3] is None else lse.nan_to_num(torch.nan, torch.inf, 0.0)

    def conformed_gradient(self, d_output: Tensor, strides: tuple[int, ...]) -> Tensor:
        suits = d_output.stride() == strides and (tracing.is_traced(d_output) or not d_output.data_ptr() % 16)
        return d_output if suits else d_output.new_empty_strided(d_output.shape, strides).copy_(d_output)

    def arguments(self, query: Tensor, mask: Tensor | None, settings: Settings) -> tuple[object, ...]:
        return mask, settings.extra, self._NO_DROPOUT, settings.causal

    def _backward(self, d_output: Tensor, operands: Operands, output: Tensor, lse: Tensor, settings: Settings) -> Any:
        query, key, value, mask = operands
        strides = memory_order.strides_like(output.shape, query.shape, query.stride())
        d_output, output = (memory_order.with_strides(x, strides) for x in (d_output, output))
        state = [query.new_empty((), dtype=torch.int64)] * 2
        tensors = d_output, query, key, value, output, lse.contiguous().unsqueeze(3), *state, mask, None, None
        return torch_internals.cudnn_backward(
            *tensors, query.shape[2], key.shape[2], self._NO_DROPOUT, settings.causal, scale=settings.scale
        )
