"""The mask with one flag for each square block of the scores."""

import torch
from torch import Tensor

from .._core import mask_cache, validate
from .._core.visibility import Visibility, changed
from .base import Extent, Mask, describe

SMALLEST_BLOCK = 16  # rows that a matrix instruction needs


class BlockSparse(Mask):
    """Query i sees key j when `layout[..., i // block_size, j // block_size]` is True.

    `layout` is a bool tensor, (query blocks, key blocks), with an axis for the heads and one for the batch in front
    if they differ. The last block of either axis may be short. The layout is copied, and what the kernels need of it
    is prepared once, so make the mask once and reuse it.
    """

    def __init__(self, layout: Tensor, block_size: int) -> None:
        if validate.tensor("layout", layout).dtype != torch.bool:
            raise TypeError(f"layout must be a bool tensor, got {layout.dtype}; convert it with .bool()")
        if not 2 <= layout.ndim <= 4:
            raise ValueError(
                f"layout must have 2 to 4 axes ([batch, [heads,]] query blocks, key blocks), got {tuple(layout.shape)}"
            )
        self._block_size = validate.count("block_size", block_size)
        if self._block_size < SMALLEST_BLOCK:
            raise ValueError(
                f"block_size must be at least {SMALLEST_BLOCK}, got {block_size}; for a finer one pass a bool tensor"
            )
        layout = layout[(None,) * (4 - layout.ndim)]
        self._layout = mask_cache.constant(lambda: layout.clone(memory_format=torch.contiguous_format))

    def _narrow(self, visibility: Visibility, queries: int, keys: int) -> Visibility:
        size = self._block_size
        needed = (queries + size - 1) // size, (keys + size - 1) // size
        if self._layout.shape[2] != needed[0] or self._layout.shape[3] != needed[1]:
            raise ValueError(
                f"layout must have {needed[0]} x {needed[1]} blocks of {size} for {queries} queries and {keys} keys, "
                f"got {self._layout.shape[2]} x {self._layout.shape[3]}"
            )
        return changed(visibility, masks=(*visibility.masks, self._layout), blocks=(*visibility.blocks, size))

    def _extent(self) -> Extent:
        return self._layout.shape[2] * self._block_size, self._layout.shape[3] * self._block_size

    def __reduce__(self) -> tuple[object, ...]:
        return BlockSparse, (self._layout, self._block_size)  # so that a copy's layout is prepared only once too

    def __repr__(self) -> str:
        return f"BlockSparse({describe(self._layout)}, block_size={self._block_size})"
