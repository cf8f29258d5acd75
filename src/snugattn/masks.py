"""Descriptions of which keys each query may see. They combine with each other and with bool tensors through `&`."""

from __future__ import annotations

import dataclasses as _dataclasses
from typing import Any as _Any

import torch as _torch

__all__ = ["Causal"]

_CONJUNCTIONS = (_torch.Tensor.__and__, _torch.Tensor.__rand__, _torch.Tensor.bitwise_and, _torch.bitwise_and)


class _Mask:
    def _terms(self) -> tuple[_Mask | _torch.Tensor, ...]:
        """The plain masks and tensors that must all allow a key."""
        return (self,)

    def __and__(self, other: _Mask | _torch.Tensor) -> _Mask:
        if isinstance(other, _torch.Tensor):
            return _All((*self._terms(), other))
        if isinstance(other, _Mask):
            return _All((*self._terms(), *other._terms()))
        return NotImplemented

    __rand__ = __and__

    @classmethod
    def __torch_function__(cls, function: object, types: object, args: _Any = (), kwargs: object = None) -> _Any:
        """torch.compile hands any `&` with a tensor in it to torch, which asks here."""
        if function not in _CONJUNCTIONS:
            return NotImplemented
        first, second = args
        return first.__and__(second) if isinstance(first, _Mask) else second.__and__(first)


class _All(_Mask):
    def __init__(self, terms: tuple[_Mask | _torch.Tensor, ...]) -> None:
        self._all = terms

    def _terms(self) -> tuple[_Mask | _torch.Tensor, ...]:
        return self._all

    def __repr__(self) -> str:
        return " & ".join(
            f"<{term.dtype} tensor {tuple(term.shape)}>" if isinstance(term, _torch.Tensor) else repr(term)
            for term in self._all
        )


@_dataclasses.dataclass(frozen=True)
class Causal(_Mask):
    """Query i sees key j when j <= i ("top_left") or when j <= i + Lk - Lq ("bottom_right").

    The two differ only when the lengths do. PyTorch's `is_causal` is "top_left"; queries that follow a cache of
    earlier keys want "bottom_right".
    """

    align: str = "top_left"

    def __post_init__(self) -> None:
        if self.align not in ("top_left", "bottom_right"):
            raise ValueError(f"align must be 'top_left' or 'bottom_right', got {self.align!r}")
