"""xformers' causal and local masks over one sequence, and `AttentionBias`, the base of all its masks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ...._core import validate
from ...._masks.bands import Causal, Window
from ...._masks.base import Mask
from ._sequences import Device

TOP_LEFT, BOTTOM_RIGHT = Causal(), Causal("bottom_right")


def last_keys(window_size: int, align: str) -> Window:
    """The causal window of xformers' size, which counts the query's own position, as `Window` does not."""
    if validate.count("window_size", window_size) == 0:
        raise ValueError("window_size must be at least 1, since it counts the query's own position, got 0")
    return Window(window_size - 1, 0, align)


def both_sides(left: int, right: int) -> Window:
    return Window(validate.count("window_left", left), validate.count("window_right", right), "bottom_right")


class Translation(NamedTuple):
    """An `attn_bias` as `snugattn.attention` takes it."""

    mask: Mask | None = None
    bias: Tensor | None = None
    key_order: Tensor | None = None  # the mask is over these keys, which may repeat


class AttentionBias:
    def _translate(self, queries: int, keys: int, device: torch.device) -> Translation:
        raise TypeError(f"attn_bias must be a tensor or one of the masks in attn_bias, got {type(self).__name__}")

    def _for_call(self, queries: int, keys: int, device: torch.device) -> Translation:
        """The translation, which may be the one that an earlier layer got."""
        return self._translate(queries, keys, device)

    def to(self, device: Device) -> AttentionBias:
        return self

    def materialize(self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Device = "cpu") -> Tensor:
        """The dense mask to add to scores of this shape. It has memory of its own, so it may be changed in place."""
        return self._dense(shape, dtype, device).contiguous()

    def _dense(self, shape: Sequence[int], dtype: torch.dtype, device: Device) -> Tensor:
        """One matrix of 0 and -inf, expanded to the shape."""
        if len(shape) < 2:
            raise ValueError(f"shape must end with (queries, keys), got {tuple(shape)}")
        queries, keys = shape[-2:]
        scores = torch.zeros(queries, keys, dtype=dtype, device=device)
        mask, _, order = self._translate(queries, keys, scores.device)
        assert mask is not None
        visible = mask.to_dense(queries, keys if order is None else len(order))[0, 0].to(scores.device)
        if order is not None:
            visible = torch.zeros_like(scores, dtype=torch.int32).index_add_(1, order, visible.int()) > 0
        return scores.masked_fill_(~visible, -torch.inf).expand(*shape)


class LowerTriangularMask(AttentionBias):
    """Query i sees key j when j <= i. A shape, dtype and device serve only `to_tensor`, as they did in 2022."""

    def __init__(self, *shape: object, dtype: torch.dtype | None = None, device: Device = None) -> None:
        self._form = shape, dtype, device

    def _translate(self, queries: int, keys: int, device: torch.device) -> Translation:
        return Translation(TOP_LEFT)

    def add_bias(self, bias: Tensor) -> LowerTriangularMaskWithTensorBias:
        """The causal mask with this bias. As in xformers, it replaces any bias that the mask has."""
        return LowerTriangularMaskWithTensorBias(bias)

    def to_tensor(self) -> Tensor:
        shape, dtype, device = self._form
        if not shape:
            raise ValueError("to_tensor() needs the shape as LowerTriangularMask's argument; or use materialize(shape)")
        model = torch.empty(*shape, dtype=dtype, device="meta")  # type: ignore[call-overload]
        return self.materialize(model.shape, model.dtype, device)


class LowerTriangularMaskWithTensorBias(LowerTriangularMask):
    def __init__(self, bias: Tensor) -> None:
        super().__init__()
        self._bias = validate.floats("bias", bias)

    def _translate(self, queries: int, keys: int, device: torch.device) -> Translation:
        return Translation(TOP_LEFT, self._bias)

    def materialize(self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Device = "cpu") -> Tensor:
        """The causal mask plus the bias, with the shape and the dtype of that sum."""
        causal = super().materialize(shape, dtype, device)
        return causal + self._bias.to(causal.device)

    def to(self, device: Device) -> LowerTriangularMaskWithTensorBias:
        return LowerTriangularMaskWithTensorBias(self._bias.to(device))


class LowerTriangularFromBottomRightMask(AttentionBias):
    """Query i sees key j when j <= i + keys - queries."""

    def _translate(self, queries: int, keys: int, device: torch.device) -> Translation:
        return Translation(BOTTOM_RIGHT)

    def make_local_attention(self, window_size: int) -> LowerTriangularFromBottomRightLocalAttentionMask:
        return LowerTriangularFromBottomRightLocalAttentionMask(window_size)


@dataclass
class LowerTriangularFromBottomRightLocalAttentionMask(LowerTriangularFromBottomRightMask):
    """Query i sees the last `_window_size` keys up to i + keys - queries."""

    _window_size: int

    def __post_init__(self) -> None:
        last_keys(self._window_size, "bottom_right")

    def _translate(self, queries: int, keys: int, device: torch.device) -> Translation:
        return Translation(last_keys(self._window_size, "bottom_right"))


@dataclass
class LocalAttentionFromBottomRightMask(AttentionBias):
    """Query i sees key j when -window_left <= j - (i + keys - queries) <= window_right."""

    window_left: int
    window_right: int

    def __post_init__(self) -> None:
        both_sides(self.window_left, self.window_right)

    def _translate(self, queries: int, keys: int, device: torch.device) -> Translation:
        return Translation(both_sides(self.window_left, self.window_right))
