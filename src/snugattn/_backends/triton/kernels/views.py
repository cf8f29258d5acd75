"""Loads, stores and products of row tiles.

A row tile is a tuple of one or two tensors, (rows, head.main) and (rows, head.tail), so that a head of 80 costs
80 columns and not 128. Only this module looks inside one.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .spec import Head, Spec


class View(NamedTuple):
    """A (batch, head, row, feature) tensor whose features are adjacent. Strides are in elements."""

    pointer: tl.tensor
    batch_stride: tl.tensor
    head_stride: tl.tensor
    row_stride: tl.tensor


class Matrix(NamedTuple):
    """One head of one sequence."""

    pointer: tl.tensor
    row_stride: tl.tensor
    rows: tl.tensor


@triton.jit
def matrix(view: View, batch: tl.tensor, head: tl.tensor, rows: tl.tensor) -> Matrix:
    offset = tl.cast(batch, tl.int64) * view.batch_stride + tl.cast(head, tl.int64) * view.head_stride
    return Matrix(view.pointer + offset, view.row_stride, rows)


@triton.jit
def _row_pointers(source: Matrix, start: tl.tensor, count: tl.constexpr) -> tl.tensor:
    # The tile's origin takes 64 bits. Steps from it take 32, which saves registers: see operands.MAX_ROW_STRIDE.
    step = tl.cast(source.row_stride, tl.int32)
    return source.pointer + tl.cast(start, tl.int64) * source.row_stride + tl.arange(0, count)[:, None] * step


@triton.jit
def _load_piece(
    pointers: tl.tensor, inside: tl.tensor, first: tl.constexpr, width: tl.constexpr, head: Head, edge: tl.constexpr
) -> tl.tensor:
    features = first + tl.arange(0, width)[None, :]
    if first + width > head.size:
        wanted = features < head.size
        if edge:
            wanted = wanted & inside
        piece = tl.load(pointers + features, mask=wanted, other=0.0)
    elif edge:
        piece = tl.load(pointers + features, mask=inside, other=0.0)
    else:
        piece = tl.load(pointers + features)
    return piece


@triton.jit
def load(source: Matrix, start: tl.tensor, count: tl.constexpr, head: Head, edge: tl.constexpr) -> tl.tuple:
    """`count` rows from `start`. In an `edge` tile, rows past the end read as zero; elsewhere there are none."""
    pointers = _row_pointers(source, start, count)
    inside = start + tl.arange(0, count)[:, None] < source.rows
    tile = (_load_piece(pointers, inside, 0, head.main, head, edge),)
    if head.tail > 0:
        tile = (tile[0], _load_piece(pointers, inside, head.main, head.tail, head, edge))
    return tile


@triton.jit
def store(target: Matrix, start: tl.tensor, tile: tl.tuple, head: Head) -> None:
    count: tl.constexpr = tile[0].shape[0]
    pointers = _row_pointers(target, start, count)
    inside = start + tl.arange(0, count)[:, None] < target.rows
    for piece in tl.static_range(len(tile)):
        features = piece * head.main + tl.arange(0, tile[piece].shape[1])[None, :]
        values = tile[piece].to(target.pointer.dtype.element_ty)
        tl.store(pointers + features, values, mask=inside & (features < head.size))


@triton.jit
def zeros(count: tl.constexpr, head: Head) -> tl.tuple:
    tile = (tl.full((count, head.main), 0.0, tl.float32),)
    if head.tail > 0:
        tile = (tile[0], tl.full((count, head.tail), 0.0, tl.float32))
    return tile


@triton.jit
def scaled(tile: tl.tuple, factor: tl.tensor) -> tl.tuple:
    result = (tile[0] * factor,)
    if len(tile) > 1:
        result = (result[0], tile[1] * factor)
    return result


@triton.jit
def added(left: tl.tuple, right: tl.tuple) -> tl.tuple:
    result = (left[0] + right[0],)
    if len(left) > 1:
        result = (result[0], left[1] + right[1])
    return result


@triton.jit
def _tf32_parts(values: tl.tensor) -> tl.tuple:
    """(the values rounded to TF32's 11 bits, what is left)."""
    high = ((values.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
    return high, values - high


@triton.jit
def _add_product(total: tl.tensor, left: tl.tensor, right: tl.tensor, spec: Spec) -> tl.tensor:
    """total + left @ right. A "split" product gets float32's accuracy from three TF32 ones.

    It is Triton's "tf32x3" less the tests that keep an infinity from turning into NaN, which softmax does anyway.
    """
    if spec.precision == "split":
        left_high, left_low = _tf32_parts(left)
        right_high, right_low = _tf32_parts(right)
        product = tl.dot(left_low, right_high, input_precision="tf32")
        product = tl.dot(left_high, right_low, product, input_precision="tf32")
        # Tensor cores round their sums towards zero, which would add up over a long row, so the total stays outside.
        total += tl.dot(left_high, right_high, product, input_precision="tf32")
    else:
        total = tl.dot(left, right, total, input_precision=spec.precision)
    return total


@triton.jit
def pair_products(left: tl.tuple, right: tl.tuple, spec: Spec) -> tl.tensor:
    """left @ right.T: (left rows, right rows), in float32."""
    products = tl.full((left[0].shape[0], right[0].shape[0]), 0.0, tl.float32)
    for piece in tl.static_range(len(left)):
        products = _add_product(products, left[piece], tl.trans(right[piece]), spec)
    return products


@triton.jit
def row_products(left: tl.tuple, right: tl.tuple) -> tl.tensor:
    """sum(left * right) over the features: (rows,), in float32."""
    products = tl.sum(left[0].to(tl.float32) * right[0].to(tl.float32), 1)
    if len(left) > 1:
        products += tl.sum(left[1].to(tl.float32) * right[1].to(tl.float32), 1)
    return products


@triton.jit
def _add_weighted(total: tl.tensor, weights: tl.tensor, rows: tl.tensor, spec: Spec) -> tl.tensor:
    if spec.precision == "split":
        # A thread holds columns 2t and 2t + 1 of a product, but t and t + 4 of a TF32 operand. Reordering the summed
        # axis on both sides changes no result, and leaves every weight in the register where it is.
        groups: tl.constexpr = rows.shape[0] // 8
        weights = tl.reshape(
            tl.permute(tl.reshape(weights, (weights.shape[0], groups, 4, 2)), (0, 1, 3, 2)), weights.shape
        )
        rows = tl.reshape(tl.permute(tl.reshape(rows, (groups, 4, 2, rows.shape[1])), (0, 2, 1, 3)), rows.shape)
    return _add_product(total, weights.to(rows.dtype), rows, spec)


@triton.jit
def add_weighted(total: tl.tuple, weights: tl.tensor, tile: tl.tuple, spec: Spec) -> tl.tuple:
    """total + weights @ tile, with the weights rounded to the tile's dtype."""
    result = (_add_weighted(total[0], weights, tile[0], spec),)
    if len(tile) > 1:
        result = (result[0], _add_weighted(total[1], weights, tile[1], spec))
    return result
