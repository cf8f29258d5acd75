"""Every private name of torch that we use. Each has a safe answer for when a release lacks it."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.autograd import forward_ad

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter, type(None))
_dispatch_modes = getattr(torch._C, "_len_torch_dispatch_stack", lambda: 1)
_functorch_active = getattr(torch._C, "_are_functorch_transforms_active", lambda: True)


def is_traced(tensors: Iterable[torch.Tensor | None]) -> bool:
    """Whether something watches the operators, or the tensors may have no memory for a kernel to read."""
    if _dispatch_modes() or torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        return True
    return any(type(tensor) not in _PLAIN_TYPES or (tensor is not None and tensor.is_meta) for tensor in tensors)


def is_transformed() -> bool:
    """Whether a tensor may carry a tangent or a batch axis that `requires_grad` does not show."""
    return getattr(forward_ad, "_current_level", 0) >= 0 or _functorch_active()


def _aten(*names: str) -> tuple[Any, ...] | None:
    found = tuple(getattr(torch.ops.aten, name, None) for name in names)
    return None if None in found else found


# (forward, backward), or None.
CPU_FLASH = _aten("_scaled_dot_product_flash_attention_for_cpu", "_scaled_dot_product_flash_attention_for_cpu_backward")
CUDA_EFFICIENT = _aten("_scaled_dot_product_efficient_attention", "_scaled_dot_product_efficient_attention_backward")

# Whether a product of half-precision operands can return float32, on a GPU.
WIDE_PRODUCTS = {"dtype", "dtype_out"} <= set(torch.ops.aten.baddbmm.overloads())
