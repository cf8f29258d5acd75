"""Which strides the kernels can read and write in place.

Kernels are compiled for rows whose features are adjacent and aligned, in any order and at any distance: transposed,
sliced, fused and expanded tensors are all read in place. The rare tensor that is not so is copied, which costs linear
memory. That keeps strides out of the compiled code, and lets backward be settled before its gradient is known.
Masks and biases may be quadratic, so they are never copied, and are read with any strides.
"""

import math

from torch import Tensor

from ..._core import mask_cache
from ..._core.problem import Layout

MAX_ROW_STRIDE = 1 << 23  # times the 255 steps of the tallest tile, it stays below 2^31

Strides = tuple[int, ...]


def is_readable(strides: Strides, alignment: int) -> bool:
    batch, head, row, feature = strides
    return feature == 1 and (batch | head | row) % alignment == 0 and row < MAX_ROW_STRIDE


def dense_strides(shape: tuple[int, ...]) -> Strides:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def beside(table: Tensor, query: Tensor) -> Tensor:
    """Lengths, a packing or a layout, which may be on the host, as kernels read them."""
    return mask_cache.placed(table, query.device).contiguous()


def summed_like(gradient: Tensor, table: Tensor) -> Tensor:
    """A bias's gradient, from the one that a kernel wrote, which may have a sum for each batch and head."""
    return gradient.sum_to_size(table.shape).to(table.dtype)


def writable_strides(model: Layout, shape: tuple[int, ...], alignment: int) -> Strides:
    """A result's strides: in the model's memory order if the kernels can write that, else contiguous."""
    strides = model.dense_strides(shape)
    return strides if is_readable(strides, alignment) else dense_strides(shape)
