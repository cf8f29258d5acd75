"""Tensors as the kernels take them.

Kernels are compiled for rows whose features are adjacent and aligned, in any order and at any distance: transposed,
sliced, fused and expanded tensors are all read in place. The rare tensor that is not so is copied, which costs linear
memory. That keeps strides out of the compiled code, and lets backward be settled before its gradient is known.
"""

import torch
from torch import Tensor

from ..._problem import Layout, TableLayout
from .kernels.tables import Table
from .kernels.views import MAX_ROW_STRIDE, View

_MAX_ROW_STRIDE = MAX_ROW_STRIDE.value
_NO_VIEW = View(0, 0, 0, 0)
NO_TABLE = Table(0, 0, 0, 0, 0)


def _usable(strides: tuple[int, ...], alignment: int) -> bool:
    batch, head, row, feature = strides
    return feature == 1 and (batch | head | row) % alignment == 0 and row < _MAX_ROW_STRIDE


def view(tensor: Tensor | None) -> View:
    return _NO_VIEW if tensor is None else View(tensor, *tensor.stride()[:3])


def readable(tensor: Tensor, alignment: int) -> View:
    if not _usable(tensor.stride(), alignment) or tensor.data_ptr() % (alignment * tensor.itemsize):
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    return view(tensor)


def writable_strides(model: Layout, shape: tuple[int, ...], alignment: int) -> tuple[int, ...]:
    """For a result: the model's memory order if the kernels can write it, else the contiguous one."""
    strides = model.dense_strides(shape)
    _, heads, rows, features = shape
    return strides if _usable(strides, alignment) else (heads * rows * features, rows * features, features, 1)


def table(tensor: Tensor | None, layout: TableLayout) -> Table:
    return Table(tensor, *layout.strides)
