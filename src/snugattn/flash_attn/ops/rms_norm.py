"""RMSNorm, as flash-attn's optional CUDA extension has it."""

from __future__ import annotations

import torch
from torch import Tensor

from .triton import layer_norm


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return layer_norm.rms_norm_fn(x, weight, None, eps=epsilon)  # type: ignore[no-any-return]


class RMSNorm(layer_norm.RMSNorm):
    def __init__(
        self, hidden_size: int, eps: float = 1e-5, device: torch.device | None = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__(hidden_size, eps, device=device, dtype=dtype)
