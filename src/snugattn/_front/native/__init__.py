"""An optional C++ module that repeats the commonest eager calls, with PyTorch's own kind of autograd node.

Inside a model the host runs from cold caches, and there even a short Python path costs more than PyTorch's attention
does. The module makes the very launches that Python would, so results never depend on whether it has been built yet.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import struct
import sysconfig
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _counts
from ..._backends.runtime import cuda_driver
from ..._compat import torch_internals
from ..._core import mask_cache, memory_order
from ..._core.problem import Inputs
from ..._hardware import cards, devices
from .. import autograd
from ..stock_kernel import StockKernel
from . import build

SWITCH_VARIABLE = "SNUGATTN_NATIVE"
_DRIVER = ("cuLaunchKernelEx", "cuTensorMapEncodeTiled", "cuCtxGetCurrent", "cuCtxSetCurrent", "cuStreamIsCapturing")

NO_CACHE = (None,) * 5  # for the lengths, new keys, new values, pages and offsets of a KV cache

module: Any = None  # once it is loaded
_started = threading.Lock()


class BorrowedCall(NamedTuple):
    """What the module's `borrow` needs to repeat a call of one of PyTorch's kernels."""

    operator: str
    arguments: tuple[object, ...]  # the positional ones, of one such call
    scale: float
    prepare_table: Callable[[Tensor], Tensor]  # from the given mask or bias to the kernel's
    before_backward: Callable[[tuple[Tensor]], tuple[Any, ...] | None] | None  # the node's hook, in training
    strides: tuple[int, ...]  # that the output must be copied to, if any
    saved_tensor_hooks: Callable[[bool], object] = torch_internals.saved_tensor_hooks


def driver_functions() -> list[Any]:
    """The functions of `Driver`, in script.h."""
    of_torch = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cuda.so"))
    return [*(getattr(devices.cuda_driver(), name) for name in _DRIVER), of_torch.aoti_torch_get_current_cuda_stream]


def _gradients(planned: autograd.PlannedCall, saved: list[Tensor | None], d_output: Tensor) -> tuple[Any, ...]:
    """Serves a backward that the module leaves to Python. `saved` is in the order of script.h's `Place`."""
    output, statistics, query, key, value, bias, sequences, seed, mask = saved
    lengths, packing = (sequences, None) if sequences is not None and sequences.ndim == 1 else (None, sequences)
    masks = () if mask is None else (mask,)
    inputs = Inputs(query, key, value, bias, lengths=lengths, packing=packing, seed=seed, masks=masks)  # type: ignore[arg-type]
    return autograd.replanned_gradients(planned, inputs, output, statistics, d_output, None)[:4]  # type: ignore[arg-type]


def load() -> None:
    """Builds the module if need be, and switches it on. Without it all works as well, so a failure says nothing."""
    global module
    with contextlib.suppress(OSError, ImportError, AttributeError):
        if not (target := build.path()).exists():
            build.build(target)
        loaded = build.load(target)
        addresses = [ctypes.cast(function, ctypes.c_void_p).value for function in driver_functions()]
        callbacks = _counts.count, torch_internals.allows_tf32, cuda_driver.after_failure, _gradients
        loaded.configure(struct.pack(f"{len(addresses)}P", *addresses), *callbacks)
        module = loaded


def start(device: torch.device) -> None:
    """Has the module loaded in the background, at the first call on an NVIDIA card whose architecture we know."""
    card = devices.describe(device)
    is_wanted = os.environ.get(SWITCH_VARIABLE) != "0" and card.is_nvidia and card.target in cards.ARCHITECTURES
    if is_wanted and _started.acquire(blocking=False):
        sysconfig.get_config_vars()  # before Python 3.12 its first use is not thread-safe, and Triton's import uses it
        threading.Thread(target=load, name="snugattn native module", daemon=True).start()


def learn(
    given: tuple[Any, ...],
    inputs: Inputs,
    planned: autograd.PlannedCall,
    kernel: StockKernel | None,
    of_cache: tuple[Any, ...] = NO_CACHE,
) -> Any:
    """Has the module serve a call now and from now on. It returns None if the call needs Python.

    `given` are the arguments of the module's `attend`, and `inputs` and `of_cache` are what Python has made of them.
    """
    (route, needs, _), (query, _, value, bias, *_) = planned, inputs
    mask, draws_seed = inputs.masks[0] if inputs.masks else None, route.options.dropout > 0
    if (
        not route.lasting
        or route.plan.output_strides != route.output_strides
        or route.options.return_lse
        or kernel is StockKernel.COPYING
        or (mask is not None and mask.dtype != torch.bool)  # it has been packed into bits
        or (draws_seed and mask_cache.capturing(query.device))
        or (scripts := route.plan.scripts()) is None
    ):
        return None
    forward, backward, context = scripts
    copies_mask = True in needs and mask is not given[3]
    copies_bias = bias is not None and bias.data_ptr() != given[4].data_ptr()
    stock_strides = () if kernel is None else memory_order.token_major_strides((*query.shape[:3], value.shape[3]))
    used = *inputs[:3], mask, bias, given[5], *of_cache
    copies = False, False, False, copies_mask, copies_bias, *[False] * (1 + len(of_cache))
    module.remember(*given, used, copies, forward, backward, stock_strides, context, draws_seed, planned, route.backend)
    return module.attend(*given)
