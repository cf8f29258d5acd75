from __future__ import annotations

import copy

import torch
from torch import Tensor

from ...._core import mask_cache, validate
from ...._masks.base import Mask
from ...._masks.block_sparse import BlockSparse
from ...ops.fmha._sequences import Device

__all__ = ["SparseCS"]

_BLOCK_SIZES = (128, 64, 32, 16)


class SparseCS:
    """A batch of sparse matrices with one pattern, stored row by row. As a mask, its stored entries attend."""

    is_sparse = True
    ndim = 2

    def __init__(self, matrix: Tensor, device: Device = None) -> None:
        if validate.tensor("matrix", matrix).ndim not in (2, 3):
            raise ValueError(f"matrix must have 2 or 3 axes, got {tuple(matrix.shape)}")
        batch = (matrix if matrix.ndim == 3 else matrix[None]).to("cpu" if device is None else device)
        stored = batch != 0
        if not len(stored) or not bool((stored == stored[:1]).all()):
            raise ValueError("matrix must have its non-zeros in the same places in every batch entry")
        rows, columns = stored[0].nonzero(as_tuple=True)
        self._store(batch.shape[1:], batch[:, rows, columns], rows, columns)

    def _store(self, shape: tuple[int, ...], values: Tensor, rows: Tensor, columns: Tensor) -> SparseCS:
        self.shape, self.values, self._rows, self._columns = torch.Size(shape), values, rows, columns
        self._masks: dict[torch.device, Mask | Tensor] = {}
        return self

    def _like(self, shape: tuple[int, ...], values: Tensor, rows: Tensor, columns: Tensor) -> SparseCS:
        return copy.copy(self)._store(shape, values, rows, columns)

    def _with(self, values: Tensor) -> SparseCS:
        return self._like(self.shape, values, self._rows, self._columns)

    def _as_mask(self, device: torch.device) -> Mask | Tensor:
        """The pattern as `BlockSparse` if it is made of whole blocks, and else as a bool tensor."""
        if device not in self._masks:
            found: Mask | Tensor | None = None
            for size in (size for size in _BLOCK_SIZES if self.shape[0] % size == self.shape[1] % size == 0):
                layout = self._pattern(size)
                if int(layout.sum()) * size * size == len(self._rows):
                    found = BlockSparse(layout.to(device), size)
                    break
            if found is None:
                found = mask_cache.constant(lambda: self._pattern(1).to(device)[None, None])
            self._masks[device] = found
        return self._masks[device]

    def _pattern(self, size: int) -> Tensor:
        pattern = self._rows.new_zeros((self.shape[0] // size, self.shape[1] // size), dtype=torch.bool)
        pattern[self._rows // size, self._columns // size] = True
        return pattern

    @classmethod
    def wrap(
        cls,
        shape: tuple[int, ...],
        values: Tensor,
        row_indices: Tensor,
        row_offsets: Tensor,
        column_indices: Tensor,
        _transp_info: object = None,
    ) -> SparseCS:
        """Builds a matrix from its CSR members. `row_indices` follows from the offsets, and is not read."""
        rows = torch.repeat_interleave(row_offsets.diff().long())
        return cls.__new__(cls)._store(shape, values, rows, column_indices.long())

    @property
    def device(self) -> torch.device:
        return self.values.device

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype

    @property
    def row_offsets(self) -> Tensor:
        return torch.searchsorted(self._rows.contiguous(), torch.arange(self.shape[0] + 1, device=self.device)).int()

    @property
    def row_indices(self) -> Tensor:
        """The rows, fullest first."""
        return self.row_offsets.diff().argsort(descending=True, stable=True).int()

    @property
    def column_indices(self) -> Tensor:
        return self._columns.int()

    def to(self, device: Device) -> SparseCS:
        values = self.values.to(device)
        if values is self.values:
            return self
        return self._like(self.shape, values, self._rows.to(device), self._columns.to(device))

    def to_dense(self) -> Tensor:
        dense = self.values.new_zeros(len(self.values), *self.shape)
        dense[:, self._rows, self._columns] = self.values
        return dense

    def transpose(self) -> SparseCS:
        order = self._columns.argsort(stable=True)
        return self._like(self.shape[::-1], self.values[:, order], self._columns[order], self._rows[order])

    def softmax(self) -> SparseCS:
        """The softmax over each row's stored entries."""
        rows, zeros = self._rows.expand_as(self.values), self.values.new_zeros(len(self.values), self.shape[0])
        row_max = zeros.scatter_reduce(1, rows, self.values.detach(), "amax", include_self=False)
        weights = (self.values - row_max[:, self._rows]).exp()
        return self._with(weights / zeros.scatter_add(1, rows, weights)[:, self._rows])

    def spmm(self, b: Tensor) -> Tensor:
        """self @ b, for a dense (batch, columns, features) tensor."""
        summands = self.values.unsqueeze(2) * b[:, self._columns]
        return summands.new_zeros(len(summands), self.shape[0], b.shape[2]).index_add(1, self._rows, summands)

    def matmul_with_mask(self, a: Tensor, b: Tensor) -> SparseCS:
        """a @ b, at the stored entries alone."""
        return self._with((a[:, self._rows] * b.mT[:, self._columns]).sum(2))

    def logical_and(self, other: Tensor) -> SparseCS:
        if validate.tensor("other", other).shape[-2:] != self.shape or other.numel() != self.shape.numel():
            raise ValueError(f"other must be one matrix of the shape {tuple(self.shape)}, got {tuple(other.shape)}")
        kept = other.reshape(self.shape).to(self.device)[self._rows, self._columns] != 0
        return self._like(self.shape, self.values[:, kept], self._rows[kept], self._columns[kept])

    __and__ = logical_and

    def __add__(self, other: SparseCS) -> SparseCS:
        if not isinstance(other, SparseCS):
            return NotImplemented
        if not (self.shape == other.shape and self._rows.equal(other._rows) and self._columns.equal(other._columns)):
            raise ValueError("only SparseCS matrices with the same pattern can be added")
        return self._with(self.values + other.values)

    def __mul__(self, other: float) -> SparseCS:
        return self._with(self.values * other) if isinstance(other, (int, float)) else NotImplemented

    __rmul__ = __mul__
