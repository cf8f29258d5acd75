"""Chooses among the kernels that PyTorch has on a card from Ampere on, as PyTorch would."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from ..._compat import torch_internals
from ..._core.problem import Problem
from ..._hardware.devices import Device
from .kernels import Cudnn, Flash, FusedKernel

_FLASH, _CUDNN = SDPBackend.FLASH_ATTENTION.value, SDPBackend.CUDNN_ATTENTION.value
_WIDEST_WITH_DROPOUT = 192  # on some cards flash has no backward for a wider head
_HAS_FLASH = torch.backends.cuda.is_flash_attention_available()  # builds for Windows have none
_OLDEST_FOR_CUDNN = (2, 11)  # the oldest torch with which cuDNN's kernels have been held to our tests


def has_a_choice(usual: FusedKernel, device: Device) -> bool:
    return device.capability >= 80 and usual.dtype in (torch.float16, torch.bfloat16)


def with_dropout(usual: FusedKernel, p: Problem, has_table: bool, causal: bool) -> FusedKernel:
    """Each kernel has its own pattern, so this depends on nothing that could change before a call is repeated."""
    fits = p.head_size == p.value_size <= _WIDEST_WITH_DROPOUT and (p.queries == p.keys or not causal)
    return Flash(usual.dtype) if _HAS_FLASH and fits and not has_table else usual


def as_pytorch_would(
    usual: FusedKernel, device: Device, operands: list[Tensor], table: Tensor | None, causal: bool, training: bool
) -> FusedKernel:
    """The kernel that PyTorch would choose under the program's `sdpa_kernel`, or else the usual one."""
    query, key, value = operands
    if table is not None and table.shape[3] != key.shape[2]:
        return usual
    if training:
        query = query.detach().requires_grad_()
    try:
        with torch.set_grad_enabled(training):
            mask = None if table is None else table.detach()
            grouped = query.shape[1] != key.shape[1]
            choice = torch_internals.choose_attention(query, key, value, mask, 0.0, causal, enable_gqa=grouped)
    except RuntimeError:  # the program has switched off every kernel that could serve
        return usual
    if choice == _CUDNN and device.native_target and torch.__version__ >= _OLDEST_FOR_CUDNN:  # type: ignore[operator]
        return Cudnn(usual.dtype)
    return Flash(usual.dtype) if choice == _FLASH and table is None else usual
