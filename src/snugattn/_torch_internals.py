"""Every private name of torch that we use. Each has a safe answer for when a release lacks it."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.autograd import forward_ad

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter, type(None))
_dispatch_modes = getattr(torch._C, "_len_torch_dispatch_stack", lambda: 1)
_functorch_active = getattr(torch._C, "_are_functorch_transforms_active", lambda: True)
_PRECISION_BY_BACKEND = hasattr(torch.backends.cuda.matmul, "fp32_precision")
must_repeat = torch.are_deterministic_algorithms_enabled
may_autocast = getattr(torch._C, "_is_any_autocast_enabled", lambda: True)
# A GPU's current stream, as the driver knows it.
current_stream = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)


# For a tensor subclass that has no memory of its own. The first is None if a release lacks any of them.
wrapper_tensor: Any = getattr(torch.Tensor, "_make_wrapper_subclass", None)
no_torch_function: Any = getattr(torch._C, "_disabled_torch_function_impl", None)
map_leaves: Any = getattr(getattr(torch.utils, "_pytree", None), "tree_map_only", None)
if no_torch_function is None or map_leaves is None:
    wrapper_tensor = None


def is_watched() -> bool:
    """Whether something watches the operators."""
    return bool(_dispatch_modes() or torch.jit.is_tracing())  # type: ignore[attr-defined, no-untyped-call]


def is_traced(tensors: Iterable[torch.Tensor | None]) -> bool:
    """Whether they are watched, or the tensors may have no memory for a kernel to read."""
    if is_watched():
        return True
    for tensor in tensors:  # noqa: SIM110 - a generator would cost every call a microsecond
        if type(tensor) not in _PLAIN_TYPES or (tensor is not None and tensor.is_meta):
            return True
    return False


def is_transformed() -> bool:
    """Whether a tensor may carry a tangent or a batch axis that `requires_grad` does not show."""
    return getattr(forward_ad, "_current_level", 0) >= 0 or _functorch_active()


def allows_tf32() -> bool:
    """From torch 2.9 there are two ways to set it, and asking the older one raises if the newer was used."""
    matmul = torch.backends.cuda.matmul
    return bool(matmul.fp32_precision == "tf32" if _PRECISION_BY_BACKEND else matmul.allow_tf32)


def _aten(*names: str) -> tuple[Any, ...] | None:
    found = tuple(getattr(torch.ops.aten, name, None) for name in names)
    return None if None in found else found


# (forward, backward), or None.
CPU_FLASH = _aten("_scaled_dot_product_flash_attention_for_cpu", "_scaled_dot_product_flash_attention_for_cpu_backward")
CUDA_EFFICIENT = _aten("_scaled_dot_product_efficient_attention", "_scaled_dot_product_efficient_attention_backward")

# Whether a product of half-precision operands can return float32, on a GPU.
WIDE_PRODUCTS = {"dtype", "dtype_out"} <= set(torch.ops.aten.baddbmm.overloads())
