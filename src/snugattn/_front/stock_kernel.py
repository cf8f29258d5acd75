"""What a program can observe of the kernel that PyTorch would have chosen for a call.

That kernel decides the output's memory order, and so which `.view`s work. It also decides which tensors autograd
saves, and so which of them the program may change in place before backward.
"""

from __future__ import annotations

import enum
import operator
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from .._compat import torch_internals, tracing
from .._core import memory_order

_MATH, _FLASH = SDPBackend.MATH.value, SDPBackend.FLASH_ATTENTION.value
_EFFICIENT = SDPBackend.EFFICIENT_ATTENTION.value
_ALIGNMENT = 8  # elements. On a GPU PyTorch pads a head for its flash kernel, and a mask's rows, to a multiple of this
_PROBE_LENGTH = 64

_Outline = tuple[tuple[int, ...], torch.dtype, bool, bool]  # shape, dtype, requires_grad, has adjacent features


class StockKernel(enum.Enum):
    FOLLOWS_QUERY = enum.auto()  # flash and cuDNN: the output has the query's memory order
    TOKEN_MAJOR = enum.auto()  # the memory-efficient kernel: the output is (B, L, H, D) in memory
    COPYING = enum.auto()  # math, and flash on padded heads: a contiguous output, and only copies are saved


def _ask(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *settings: Any) -> int:
    """The number of the `SDPBackend` that PyTorch would choose for real tensors."""
    dropout, causal, enable_gqa = settings
    try:
        return torch_internals.choose_attention(query, key, value, mask, dropout, causal, enable_gqa=enable_gqa)
    except (RuntimeError, IndexError):  # this device has no fused kernel, or PyTorch would refuse the call
        return _MATH


def _kernel(choice: int, query: Tensor) -> StockKernel:
    if choice == _MATH or (choice == _FLASH and query.is_cuda and query.shape[-1] % _ALIGNMENT):
        return StockKernel.COPYING
    return StockKernel.TOKEN_MAJOR if choice == _EFFICIENT else StockKernel.FOLLOWS_QUERY


def chosen_eagerly(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *settings: Any) -> StockKernel:
    """The kernel that PyTorch would choose for real tensors. It takes the arguments of `chosen_for`."""
    return _kernel(_ask(query, key, value, mask, *settings), query)


def _outline(tensor: Tensor, query: Tensor, is_mask: bool) -> _Outline:
    """Describes a small tensor that PyTorch would treat as this one, without the lengths, which may be symbolic."""
    pairs = zip(tensor.shape[:-2], query.shape[:-2][-max(tensor.ndim - 2, 1) :], strict=False)
    leading = [4 if size == full else 1 if size == 1 else 2 for size, full in pairs]
    if is_mask:
        last = [1 if size == 1 else _PROBE_LENGTH for size in tensor.shape[-2:]]
    else:
        last = [_PROBE_LENGTH, operator.index(tensor.shape[-1])]
    adjacent = True if tensor.ndim == 0 or tensor.stride(-1) == 1 else False  # noqa: SIM210 - else it stays symbolic
    return (*leading, *last), tensor.dtype, tensor.requires_grad, adjacent


@torch_internals.constant_when_compiled
def _ask_about_outlines(device: torch.device, outlines: tuple[_Outline, ...], *settings: Any) -> int:
    """`_ask`, for tensors with these outlines."""
    if not getattr(getattr(torch, device.type, None), "is_available", lambda: True)():  # the tensors are fake
        return SDPBackend.CUDNN_ATTENTION.value if device.type == "cuda" else _MATH
    with torch_internals.without_dispatch_modes(), torch_internals.without_functorch():
        probes = [
            torch.empty((*shape, 1 if adjacent else 2), dtype=dtype, device=device, requires_grad=needed)[..., 0]
            for shape, dtype, needed, adjacent in outlines
        ]
        query, key, value, mask, *_ = *probes, None
        return _ask(query, key, value, mask, *settings)  # type: ignore[arg-type]


def _choice(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float, causal: bool, enable_gqa: bool
) -> int:
    """`_ask`, for operands that may be traced. Autocast has cast them already."""
    if not query.ndim == key.ndim == value.ndim == 4:
        return _MATH
    if not tracing.hides_values(query, key, value, mask):
        return _ask(query, key, value, mask, dropout, causal, enable_gqa)
    outlines = [_outline(x, query, is_mask=False) for x in (query, key, value)]
    outlines += [] if mask is None else [_outline(mask, query, is_mask=True)]
    return _ask_about_outlines(query.device, tuple(outlines), 0.5 if dropout > 0 else 0.0, causal, enable_gqa)


def chosen_for(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *settings: Any) -> StockKernel:
    """The kernel that PyTorch would choose. `settings` are its `dropout_p`, `is_causal` and `enable_gqa`."""
    return _kernel(_choice(query, key, value, mask, *settings), query)


def is_fused(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *settings: Any) -> bool:
    """Whether PyTorch would choose a kernel that stores no scores. It takes the arguments of `chosen_for`."""
    return _choice(query, key, value, mask, *settings) != _MATH


def pads(bias: Tensor) -> bool:
    """Whether PyTorch's fused kernels would pad this float mask, and so leave the program free to change it."""
    if not bias.is_cuda or torch.compiler.is_compiling():
        return False
    return any(stride % _ALIGNMENT for stride in bias.stride()[:-1]) or bias.stride()[-1:] != (1,)


def returns_these_strides(kernel: StockKernel, shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    """Whether `as_it_returns` leaves an output with this shape and these strides as it is."""
    if kernel is not StockKernel.TOKEN_MAJOR:
        return kernel is StockKernel.FOLLOWS_QUERY
    step = 1
    for axis in (3, 1, 2, 0):
        if shape[axis] != 1 and strides[axis] != step:
            return False
        step *= shape[axis]
    return True


def as_it_returns(kernel: StockKernel, output: Tensor) -> Tensor:
    """Gives our output, which has the query's memory order, the strides and aliasing of that kernel's output."""
    if kernel is StockKernel.COPYING:
        if output.requires_grad:  # we saved it, and PyTorch would not have
            return output.clone(memory_format=torch.contiguous_format)
        return output.contiguous()
    if kernel is StockKernel.TOKEN_MAJOR and not output.transpose(1, 2).is_contiguous():
        return output.new_empty_strided(output.shape, memory_order.token_major_strides(output.shape)).copy_(output)
    return output
