"""A call, split into its tensors and a hashable description that holds none."""

from __future__ import annotations

from typing import NamedTuple

import torch

from ._layout import strides_like


class Inputs(NamedTuple):
    """Validated tensors. The mask and the bias have four axes, each of size 1 or the scores' own."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    bias: torch.Tensor | None = None
    mask: torch.Tensor | None = None
    seed: torch.Tensor | None = None  # of dropout


class Options(NamedTuple):
    scale: float
    causal: str | None = None  # "top_left" or "bottom_right"
    dropout: float = 0.0
    return_lse: bool = False


class Needs(NamedTuple):
    """Which inputs need a gradient."""

    query: bool = False
    key: bool = False
    value: bool = False
    bias: bool = False


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    def dense_strides(self, shape: tuple[int, ...] | None = None) -> tuple[int, ...]:
        """Of a new tensor in this one's memory order."""
        return strides_like(shape or self.shape, self.shape, self.strides)


class TableLayout(NamedTuple):
    """Of a mask or bias. They may be as large as the scores, so they are read in place and their alignment matters."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]  # 0 on an axis of size 1
    dtype: torch.dtype
    aligned: bool  # starts on a 16-byte boundary


def _layout(tensor: torch.Tensor) -> Layout:
    return Layout(tensor.shape, tensor.stride(), tensor.dtype)


def _table_layout(table: torch.Tensor | None) -> TableLayout | None:
    if table is None:
        return None
    strides = tuple(0 if size == 1 else stride for size, stride in zip(table.shape, table.stride(), strict=True))
    return TableLayout(table.shape, strides, table.dtype, table.data_ptr() % 16 == 0)


class Problem(NamedTuple):
    query: Layout
    key: Layout
    value: Layout
    bias: TableLayout | None
    mask: TableLayout | None
    options: Options
    needs: Needs

    @classmethod
    def of(cls, inputs: Inputs, options: Options, needs: Needs) -> Problem:
        query, key, value, bias, mask, _ = inputs
        return cls(
            _layout(query), _layout(key), _layout(value), _table_layout(bias), _table_layout(mask), options, needs
        )

    @property
    def dtype(self) -> torch.dtype:
        return self.query.dtype

    @property
    def batches(self) -> int:
        return self.query.shape[0]

    @property
    def heads(self) -> int:
        return self.query.shape[1]

    @property
    def key_heads(self) -> int:
        return self.key.shape[1]

    @property
    def group(self) -> int:
        """Query heads per key head."""
        return self.heads // max(self.key_heads, 1)

    @property
    def queries(self) -> int:
        return self.query.shape[2]

    @property
    def keys(self) -> int:
        return self.key.shape[2]

    @property
    def head_size(self) -> int:
        return self.query.shape[3]

    @property
    def value_size(self) -> int:
        return self.value.shape[3]

    @property
    def widest_head(self) -> int:
        return max(self.head_size, self.value_size)

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (*self.query.shape[:3], self.value_size)

    @property
    def output_strides(self) -> tuple[int, ...]:
        return self.query.dense_strides(self.output_shape)

    @property
    def diagonal(self) -> int:
        """Under a causal mask, query i sees the keys up to i + diagonal."""
        return self.keys - self.queries if self.options.causal == "bottom_right" else 0

    @property
    def training(self) -> bool:
        return any(self.needs)

    @property
    def empty(self) -> bool:
        return 0 in (self.batches, self.heads, self.queries, self.keys)


def statistics_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32
