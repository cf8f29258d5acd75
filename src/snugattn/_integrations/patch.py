"""The process-wide replacement of PyTorch's attention.

It imports the rest of snugattn only at the first call, since `snugattn run` applies it in the middle of whatever
import brought in torch, which may be one of ours.
"""

import functools
import sys
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.nn import functional

import snugattn

from .._compat.import_hook import when_imported

_original = functional.scaled_dot_product_attention
_is_tracing = getattr(torch.jit, "is_tracing", bool)  # TorchScript is on its way out
_CAUSAL_BIAS = "torch.nn.attention.bias"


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
    """What stands in PyTorch's place. TorchScript gets PyTorch's own, since it may run without Python."""
    serve = _original if _is_tracing() else snugattn.scaled_dot_product_attention
    return serve(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)


def _scripted(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    return _original(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)


attend.__prepare_scriptable__ = lambda: _scripted  # type: ignore[attr-defined]


def _mend_causal_bias() -> None:
    """It knows attention as whatever stands in PyTorch's place, so the original would take it for a plain mask."""
    kind = sys.modules[_CAUSAL_BIAS].CausalBias
    own = kind.__torch_function__.__func__

    def hook(cls: type, function: object, *arguments: Any, **keywords: Any) -> Any:
        return own(
            cls, functional.scaled_dot_product_attention if function is _original else function, *arguments, **keywords
        )

    kind.__torch_function__ = classmethod(hook)


@functools.cache
def _prepare() -> None:
    when_imported(_CAUSAL_BIAS, _mend_causal_bias)


class _Patch(AbstractContextManager[None]):
    def __init__(self) -> None:
        _prepare()
        self._previous = functional.scaled_dot_product_attention
        functional.scaled_dot_product_attention = attend  # type: ignore[assignment]

    def __enter__(self) -> None:
        return None

    def __exit__(self, *_: object) -> None:
        functional.scaled_dot_product_attention = self._previous


def patch_torch() -> AbstractContextManager[None]:
    """Makes `torch.nn.functional.scaled_dot_product_attention` ours, at once and in every thread.

    As a context manager it puts back what was there on exit. Keep `backward()` inside the block if the model uses
    checkpointing, which calls attention again.
    """
    return _Patch()
