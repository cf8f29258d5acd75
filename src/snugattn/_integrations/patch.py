"""The process-wide replacement of PyTorch's attention.

It imports the rest of snugattn only at the first call, since `snugattn run` applies it in the middle of whatever
import brought in torch, which may be one of ours.
"""

from contextlib import AbstractContextManager

import torch
from torch.nn import functional

import snugattn

_original = functional.scaled_dot_product_attention


def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """What stands in PyTorch's place."""
    serve = _original if getattr(query, "is_nested", False) else snugattn.scaled_dot_product_attention
    return serve(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)


class _Patch(AbstractContextManager[None]):
    def __init__(self) -> None:
        self._previous = functional.scaled_dot_product_attention
        functional.scaled_dot_product_attention = attend  # type: ignore[assignment]

    def __enter__(self) -> None:
        return None

    def __exit__(self, *_: object) -> None:
        functional.scaled_dot_product_attention = self._previous


def patch_torch() -> AbstractContextManager[None]:
    """Makes `torch.nn.functional.scaled_dot_product_attention` ours, at once and in every thread.

    As a context manager it puts back what was there on exit. Keep `backward()` inside the block if the model uses
    checkpointing, which calls attention again. Nested tensors still go to PyTorch.
    """
    return _Patch()
