"""Leaves calls to PyTorch's own attention on the devices where only `tiled` could serve them.

There we have no kernel, and have not held PyTorch's to our tests. `tiled` would be slower than what the program had, so
whatever stands in for another attention uses it only where it saves much memory. `attention` itself always does.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from .. import _counts, _dispatch
from .._backends import torch_fused, triton
from .._backends.base import Reason
from .._compat import torch_internals, tracing
from .._core.problem import Inputs, Layout, Needs, Options, Problem
from .._hardware import devices
from .._hardware.cards import MOST_STOCK_GIB
from .._hardware.devices import Device
from .._masks.bands import Causal
from . import stock_kernel
from .arguments import autocast, autocast_dtype

# The math back end's peak is four float32 tensors of the scores' size, in training with dropout. Inference takes less,
# but gets no other limit: checkpointing may repeat it with gradients, and then needs the same dropout pattern.
_BYTES_PER_SCORE = 16
_MOST_BYTES = MOST_STOCK_GIB << 30
_REFUSALS = (AttributeError, IndexError, RuntimeError, TypeError, ValueError)

in_use = False  # whether such a device has been met. Until then, the drop-in's repeated calls ask nothing here
_verdicts: dict[Hashable, bool] = {}


def _refusals(device: Device) -> list[Reason]:
    """Why our kernels decline the plainest call on a device where only `tiled` takes it. Empty on any other."""
    x = Layout((1, 1, 64, 64), (4096, 4096, 64, 1), torch.float16)
    plain = Problem(x, x, x, None, (), 0, False, False, 0, False, Options(1.0), Needs(), False, False)
    return torch_fused.reasons(plain, device, True) and triton.reasons(plain, device, False)


def covers(device: Device) -> bool:
    """Whether calls on this device are left to PyTorch, as far as `leaves` allows. A forced back end serves all."""
    return not _dispatch.forced_name(None) and bool(_refusals(device))


def described(where: torch.device) -> Device:
    """The device that tensors are on. A tracer's may be on a GPU that this machine lacks."""
    is_fake = where.type == "cuda" and (where.index or 0) >= torch.cuda.device_count()
    return devices.describe(torch.device("meta") if is_fake else where)


@torch_internals.constant_when_compiled
def applies(where: torch.device) -> bool:
    """`covers`, for the device that tensors are on. The first time, it warns if Triton is all that is lacking."""
    global in_use
    key = where, _dispatch.environment()
    if (found := _verdicts.get(key)) is None:
        found = covers(device := described(where))
        if found and (reason := _refusals(device)[0]).remedy:
            _dispatch.warn_once(f"leaving attention to PyTorch, because triton declined: {reason}.", reason.remedy)
        in_use |= found
        _verdicts[key] = found
    return found


def _fits(query: Tensor, key: Tensor) -> bool:
    """Whether the math back end would hold the call's scores in `_MOST_BYTES`."""
    q, k = query.shape, key.shape
    if len(q) == len(k) == 4 and q[0] == k[0] and q[1] >= k[1]:
        heads = q[0] * q[1]
    else:
        heads = math.prod([max(pair) for pair in itertools.zip_longest(q[-3::-1], k[-3::-1], fillvalue=1)])
    most = _MOST_BYTES // _BYTES_PER_SCORE // (2 if query.dtype is torch.float64 else 1)
    return tracing.at_most(heads * q[-2] * k[-2], most)


def _is_fused(query: Tensor, key: Tensor, value: Tensor, dense: Tensor | None, *settings: Any) -> bool:
    return stock_kernel.is_fused(autocast(query), autocast(key), autocast(value), dense, *settings)


def leaves(
    query: Tensor, key: Tensor, value: Tensor, dense: Tensor | None, dropout: float, is_causal: bool, enable_gqa: bool
) -> bool:
    """Whether a call is left to PyTorch: its scores fit, or PyTorch has a fused kernel, which stores none."""
    return applies(query.device) and (
        _fits(query, key) or _is_fused(query, key, value, dense, dropout, is_causal, enable_gqa)
    )


@torch_internals.constant_when_compiled  # so a compiled call counts as it is traced, and its graph gains nothing
def _count() -> bool:
    _counts.count(_counts.STOCK)
    return True


@torch_internals.constant_when_compiled
def _has_varlen_kernels(where: torch.device) -> bool:
    return applies(where) and ((device := described(where)).is_nvidia or device.is_amd)


def takes_packed(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> bool:
    """Whether packed sequences, (heads, tokens, head size), are left to a fused kernel. If so, the call is counted."""
    if not _has_varlen_kernels(query.device):
        return False
    return _is_fused(query[None], key[None], value[None], None, 0.0, False, enable_gqa) and _count()


def _as_flag(mask: Causal, query: Tensor, key: Tensor) -> bool | None:
    """The `is_causal` that says all that a mask does, if there is one."""
    if mask.align == "top_left" or tracing.is_certain(query.shape[-2] == key.shape[-2]):
        return True
    return False if tracing.is_certain(query.shape[-2] == 1) else None


def _spelt_out(mask: Causal, dense: Tensor | None, query: Tensor, key: Tensor) -> Tensor:
    queries, keys = query.shape[-2], key.shape[-2]
    last = torch.arange(queries, device=query.device) + (keys - queries if mask.align == "bottom_right" else 0)
    visible = torch.arange(keys, device=query.device) <= last[:, None]
    if dense is None:
        return visible
    return dense & visible if dense.dtype == torch.bool else dense.where(visible, -math.inf)


def _arguments(
    query: Tensor, key: Tensor, value: Tensor, mask: Any, dense: Any, dropout: float, enable_gqa: bool
) -> tuple[Tensor | None, float, bool] | None:
    """PyTorch's `attn_mask`, `dropout_p` and `is_causal` for a call that is left to it. None for any other."""
    if dense is not None:
        dtypes = torch.bool, torch.float32, query.dtype
        if dense.ndim < 2 or (dense.dtype not in dtypes and autocast_dtype(query) is None):
            return None
    is_causal = mask is not None and _as_flag(mask, query, key)
    if is_causal is False or (is_causal and dense is None):
        is_left = _fits(query, key) or _is_fused(query, key, value, dense, dropout, is_causal, enable_gqa)
        return (dense, dropout, is_causal) if is_left else None
    # Aligned bottom right, more queries than keys leave rows that see none, for which a kernel may give NaN.
    if _fits(query, key) and (is_causal or tracing.at_most(query.shape[-2] - key.shape[-2], 0)):
        return _spelt_out(mask, dense, query, key), dropout, False
    return None


def attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Any, dense: Any, scale: Any, dropout: Any, enable_gqa: bool
) -> Tensor | None:
    """PyTorch's result, for a device on which this module `applies`. `mask` is one of ours, and `dense` is a tensor.

    It returns None if the call is ours to serve, as is one that PyTorch refuses. The caller then validates it.
    """
    if mask is not None and type(mask) is not Causal:
        return None
    try:
        enable_gqa = True if enable_gqa else False  # noqa: SIM210 - else it stays symbolic
        if not (0 <= dropout <= 1 and (scale is None or scale > 0)):
            return None
        if (arguments := _arguments(query, key, value, mask, dense, dropout, enable_gqa)) is None:
            return None
        output = torch_internals.unseen_stock_attention(query, key, value, *arguments, scale, enable_gqa)
    except _REFUSALS as refusal:
        # Checkpointing would repeat the call with more memory or less, and must find the same tensors saved.
        if "out of memory" in str(refusal) and (dropout or torch.is_grad_enabled()):
            raise
        return None
    _count()
    return output


def explained(device: Device, inputs: Inputs, options: Options, is_here: bool) -> tuple[bool, str]:
    """Whether the drop-in function would leave such a call to PyTorch, and that in words. Tensors may be `is_here`."""
    is_beyond_stock = options.softcap or options.return_lse or options.has_functions
    if not covers(device) or is_beyond_stock or not inputs.alibi is inputs.sinks is None:
        return False, ""
    query, key, value = inputs[:3]
    dense = next((x for x in (inputs.bias, *inputs.masks) if x is not None), None)
    limit = f"{MOST_STOCK_GIB} GiB"
    if _fits(query, key):
        return True, f"leaves this call to PyTorch, which holds its scores in {limit} or less"
    if is_here and _is_fused(query, key, value, dense, options.dropout, False, True):
        return True, "leaves this call to PyTorch, which has a fused kernel for it"
    unless = "" if is_here else ", unless it has a fused kernel"
    return False, f"serves this call, since PyTorch could need over {limit} for the scores{unless}"
