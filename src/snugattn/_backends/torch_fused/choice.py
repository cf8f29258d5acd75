"""Chooses among the kernels that PyTorch has on a card from Ampere on, as PyTorch would."""

from __future__ import annotations

import functools

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.nn.attention import SDPBackend

from ..._compat import torch_internals
from ..._core.problem import Problem
from ..._hardware.devices import Device
from .kernels import Cudnn, Flash, FusedKernel

_FLASH, _CUDNN = SDPBackend.FLASH_ATTENTION.value, SDPBackend.CUDNN_ATTENTION.value
_WIDEST_WITH_DROPOUT = 192  # on some cards flash has no backward for a wider head
_HAS_FLASH = torch.backends.cuda.is_flash_attention_available()  # builds for Windows have none
_OLDEST_CUDNN = 91900  # the oldest that has been held to our tests
_MOST_DECODED = 16  # queries


def has_a_choice(usual: FusedKernel, device: Device) -> bool:
    return device.capability >= 80 and usual.dtype in (torch.float16, torch.bfloat16)


def with_dropout(usual: FusedKernel, p: Problem, has_table: bool, causal: bool) -> FusedKernel:
    """Each kernel has its own pattern, so this depends on nothing that could change before a call is repeated."""
    fits = p.head_size == p.value_size <= _WIDEST_WITH_DROPOUT and (p.queries == p.keys or not causal)
    return Flash(usual.dtype) if _HAS_FLASH and fits and not has_table else usual


@functools.cache
def _trusts_cudnn() -> bool:
    return (torch.backends.cudnn.version() or 0) >= _OLDEST_CUDNN  # type: ignore[no-untyped-call]


def _splits_keys(query: Tensor, keys: int, device: Device) -> bool:
    """Whether flash would split the keys to fill the card, other than in decoding, which cannot do without that.

    It joins the splits by their log-sum-exps, which are too coarse under huge scores.
    """
    batches, heads, queries, size = query.shape
    tile = 256 if size <= 64 else 128 if size <= 128 else 64
    return queries > _MOST_DECODED and keys > tile and batches * heads * -(-queries // 64) < 1.6 * device.sm_count


def as_pytorch_would(
    usual: FusedKernel, device: Device, operands: list[Tensor], table: Tensor | None, causal: bool, training: bool
) -> FusedKernel:
    """The kernel that PyTorch would choose under the program's `sdpa_kernel`, or else the usual one."""
    query, key, value = operands
    query, grouped = query.detach().requires_grad_() if training else query, query.shape[1] != key.shape[1]
    # Every table is conformed for the kernel, so its layout must not count.
    mask = None if table is None else query.new_empty(key.shape[2]).expand(*table.shape[:3], -1)
    with torch.set_grad_enabled(training):
        try:
            choice = torch_internals.choose_attention(query, key, value, mask, 0.0, causal, enable_gqa=grouped)
        except RuntimeError:  # the program has switched off every kernel that could serve
            return usual
        if choice == _CUDNN and device.native_target and _trusts_cudnn():
            return Cudnn(usual.dtype)
        if table is not None or _splits_keys(query, key.shape[2], device):
            return usual
        if choice == _CUDNN and can_use_flash_attention(SDPAParams(query, key, value, None, 0.0, causal, grouped)):
            choice = _FLASH
    return Flash(usual.dtype) if choice == _FLASH else usual
