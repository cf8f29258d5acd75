"""Loads, stores and matmuls of row tiles: tiles of Q, K, V, O and their gradients.

A row tile is a tuple of one or two tensors, (rows, head.main) and (rows, head.tail), so that a head of 80 costs
80 columns and not 128. Other modules pass one on whole, or read only its dtype and shape.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ....runtime.operands import MAX_ROW_STRIDE
from .precision import add_correction_terms, add_main_term
from .seqlen import Range, inside
from .spec import Head, Spec

_MAX_ROW_STRIDE = tl.constexpr(MAX_ROW_STRIDE)


class View(NamedTuple):
    """A (batch, head, row, feature) tensor whose features are adjacent. Strides are in elements."""

    pointer: tl.tensor
    batch_stride: tl.tensor
    head_stride: tl.tensor
    row_stride: tl.tensor


class Matrix(NamedTuple):
    """The (row, feature) matrix of one head, and the rows of it that belong to the sequence."""

    pointer: tl.tensor
    row_stride: tl.tensor
    rows: Range


class RowPointers(NamedTuple):
    """The addresses of a tile's rows: origin + steps, each of which is a column or a scalar."""

    origin: tl.tensor
    steps: tl.tensor  # int32
    exists: tl.tensor  # whether each row is inside the sequence


@triton.jit
def head_matrix(view: View, batch: tl.tensor, head: tl.tensor, rows: Range) -> Matrix:
    offset = tl.cast(batch, tl.int64) * view.batch_stride + tl.cast(head, tl.int64) * view.head_stride
    return Matrix(view.pointer + offset, view.row_stride, rows)


@triton.jit
def row_step(row_stride: tl.tensor) -> tl.tensor:
    """The stride within a tile. Steps by it take 32 bits, and half the registers once the compiler knows so."""
    step = tl.cast(row_stride, tl.int32)
    tl.assume(tl.cast(step, tl.uint32) < _MAX_ROW_STRIDE)
    return step


@triton.jit
def _row_pointers_of(source: Matrix, start: tl.tensor, rows: tl.tensor) -> RowPointers:
    step = row_step(source.row_stride)
    origin = source.pointer + tl.cast(start, tl.int64) * source.row_stride
    return RowPointers(origin, rows * step, inside(source.rows, start + rows))


@triton.jit
def _row_pointers(source: Matrix, start: tl.tensor, count: tl.constexpr) -> RowPointers:
    return _row_pointers_of(source, start, tl.arange(0, count)[:, None])


@triton.jit
def packed_row_pointers(
    view: View, batch: tl.tensor, heads: tl.tensor, rows: tl.tensor, exists: tl.tensor
) -> RowPointers:
    """The addresses of rows that each name their own head, as in a tile of packed GQA heads."""
    offsets = tl.cast(batch, tl.int64) * view.batch_stride + tl.cast(heads, tl.int64) * view.head_stride
    return row_pointers_at(view.pointer, offsets + tl.cast(rows, tl.int64) * view.row_stride, exists)


@triton.jit
def row_pointers_at(pointer: tl.tensor, offsets: tl.tensor, exists: tl.tensor) -> RowPointers:
    return RowPointers(pointer + offsets[:, None], tl.cast(0, tl.int32), exists[:, None])


@triton.jit
def load_checked(pointers: tl.tensor, exists: tl.tensor, check_bounds: tl.constexpr) -> tl.tensor:
    """With `check_bounds`, what does not exist reads as zero. Without it, the load has no predicate."""
    if check_bounds:
        values = tl.load(pointers, mask=exists, other=0.0)
    else:
        values = tl.load(pointers)
    return values


@triton.jit
def _load_features(
    addresses: RowPointers, features: tl.tensor, stop: tl.constexpr, head: Head, check_bounds: tl.constexpr
) -> tl.tensor:
    """Loads these features of each row. They are all below `stop`, and any beyond the head's size read as zero."""
    pointers = addresses.origin + (addresses.steps + features)
    if stop > head.size:
        wanted = features < head.size
        if check_bounds:
            wanted = wanted & addresses.exists
        piece = tl.load(pointers, mask=wanted, other=0.0)
    else:
        piece = load_checked(pointers, addresses.exists, check_bounds)
    return piece


@triton.jit
def _load_piece(
    addresses: RowPointers, first: tl.constexpr, width: tl.constexpr, head: Head, check_bounds: tl.constexpr
) -> tl.tensor:
    return _load_features(addresses, first + tl.arange(0, width)[None, :], first + width, head, check_bounds)


@triton.jit
def load_rows(addresses: RowPointers, head: Head, check_bounds: tl.constexpr) -> tl.tuple:
    tile = (_load_piece(addresses, 0, head.main, head, check_bounds),)
    if head.tail > 0:
        tile = (tile[0], _load_piece(addresses, head.main, head.tail, head, check_bounds))
    return tile


@triton.jit
def load_tile(
    source: Matrix, start: tl.tensor, count: tl.constexpr, head: Head, check_bounds: tl.constexpr
) -> tl.tuple:
    """Loads `count` rows from `start`. Rows outside the sequence need `check_bounds`, and then read as zero."""
    return load_rows(_row_pointers(source, start, count), head, check_bounds)


@triton.jit
def load_dense_tile(
    source: Matrix, start: tl.tensor, count: tl.constexpr, head: Head, check_bounds: tl.constexpr
) -> tl.tuple:
    """Loads the same values as `load_tile`, from a matrix whose row stride is a constant.

    Given whole 64-bit offsets, the compiler keeps one address for each thread, and puts the distances between its rows
    into the instructions. With `load_tile`'s steps it may keep each of those distances in registers.
    """
    rows = start + tl.arange(0, count)
    offsets = rows.to(tl.int64) * source.row_stride
    return load_rows(row_pointers_at(source.pointer, offsets, inside(source.rows, rows)), head, check_bounds)


@triton.jit
def load_tile_to_transpose(
    source: Matrix, start: tl.tensor, count: tl.constexpr, head: Head, check_bounds: tl.constexpr
) -> tl.tuple:
    """Loads the same values as `load_tile`, spread over the threads to suit a TF32 `add_matmul` on Hopper.

    That matmul takes its tile from shared memory with the rows innermost. After `load_tile`, threads would write single
    values there, eight to a bank. Here the main piece is read in runs of 8 features, in an order that leaves each
    thread four rows which will be adjacent, and its neighbours other banks.
    """
    runs: tl.constexpr = head.main // 8
    index = tl.arange(0, count * runs)[:, None]
    sixteens, quarter = index // (4 * runs) % (count // 16), index // (count * runs // 4)
    addresses = _row_pointers_of(source, start, 16 * sixteens + 8 * (index // 2 % 2) + 2 * quarter + index % 2)
    main = _load_features(addresses, index // 4 % runs * 8 + tl.arange(0, 8)[None, :], head.main, head, check_bounds)
    main = tl.permute(tl.reshape(main, (4, count // 16, runs, 2, 2, 8)), (1, 3, 0, 4, 2, 5))
    tile = (tl.reshape(main, (count, head.main)),)
    if head.tail > 0:
        tile = (tile[0], _load_piece(_row_pointers(source, start, count), head.main, head.tail, head, check_bounds))
    return tile


@triton.jit
def store_rows(addresses: RowPointers, tile: tl.tuple, head: Head) -> None:
    for piece in tl.static_range(len(tile)):
        features = piece * head.main + tl.arange(0, tile[piece].shape[1])[None, :]
        values = tile[piece].to(addresses.origin.dtype.element_ty)
        tl.store(
            addresses.origin + (addresses.steps + features), values, mask=addresses.exists & (features < head.size)
        )


@triton.jit
def store_tile(target: Matrix, start: tl.tensor, tile: tl.tuple, head: Head) -> None:
    store_rows(_row_pointers(target, start, tile[0].shape[0]), tile, head)


@triton.jit
def _slice_pointers(
    matrix: Matrix, start: tl.tensor, count: tl.constexpr, first_feature: tl.tensor, width: tl.constexpr, head: Head
) -> tl.tuple:
    """Returns (the addresses of a slice's elements, whether each exists)."""
    addresses, features = _row_pointers(matrix, start, count), tl.arange(0, width)[None, :]
    exists = addresses.exists
    if head.size % width != 0:
        exists = exists & (features + first_feature < head.size)
    return addresses.origin + first_feature + (addresses.steps + features), exists


@triton.jit
def load_slice(
    source: Matrix, start: tl.tensor, count: tl.constexpr, first_feature: tl.tensor, width: tl.constexpr, head: Head
) -> tl.tensor:
    """Loads `width` features of `count` rows, as one tensor. What is outside the sequence or the head reads as zero."""
    pointers, exists = _slice_pointers(source, start, count, first_feature, width, head)
    return tl.load(pointers, mask=exists, other=0.0)


@triton.jit
def store_slice(target: Matrix, start: tl.tensor, first_feature: tl.tensor, values: tl.tensor, head: Head) -> None:
    pointers, exists = _slice_pointers(target, start, values.shape[0], first_feature, values.shape[1], head)
    tl.store(pointers, values.to(target.pointer.dtype.element_ty), mask=exists)


@triton.jit
def add_to_slice(target: Matrix, start: tl.tensor, first_feature: tl.tensor, values: tl.tensor, head: Head) -> None:
    pointers, exists = _slice_pointers(target, start, values.shape[0], first_feature, values.shape[1], head)
    tl.atomic_add(pointers, values, mask=exists, sem="relaxed")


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
def zero_unless(tile: tl.tuple, wanted: tl.tensor) -> tl.tuple:
    """Zeroes the elements that are not wanted, even if they are NaN."""
    result = (tl.where(wanted, tile[0], 0.0),)
    if len(tile) > 1:
        result = (result[0], tl.where(wanted, tile[1], 0.0))
    return result


@triton.jit
def _add_pieces_nt(acc: tl.tensor, left: tl.tuple, right: tl.tuple, spec: Spec) -> tl.tensor:
    if spec.precision == "tf32x3":
        for piece in tl.static_range(len(left)):
            acc = add_correction_terms(acc, left[piece], tl.trans(right[piece]), spec.transposed)
    for piece in tl.static_range(len(left)):
        acc = add_main_term(acc, left[piece], tl.trans(right[piece]), spec)
    return acc


@triton.jit
def add_matmul_nt(acc: tl.tensor, left: tl.tuple, right: tl.tuple, spec: Spec) -> tl.tensor:
    """acc + left @ right.T, for two row tiles."""
    if spec.precision == "tf32x3" and len(left) > 1 and left[len(left) - 1].shape[1] >= 32:
        # Tensor cores round their sums towards zero, which would show beyond 80 features, so each piece has its own.
        tail = _add_pieces_nt(tl.full(acc.shape, 0.0, tl.float32), (left[1],), (right[1],), spec)
        acc = _add_pieces_nt(acc, (left[0],), (right[0],), spec) + tail
    else:
        acc = _add_pieces_nt(acc, left, right, spec)
    return acc


@triton.jit
def matmul_nt(left: tl.tuple, right: tl.tuple, spec: Spec) -> tl.tensor:
    """left @ right.T for two row tiles, such as Q @ K.T, in float32."""
    return add_matmul_nt(tl.full((left[0].shape[0], right[0].shape[0]), 0.0, tl.float32), left, right, spec)


@triton.jit
def rowwise_dot(left: tl.tuple, right: tl.tuple) -> tl.tensor:
    """rowsum(left * right), in float32."""
    sums = tl.sum(left[0].to(tl.float32) * right[0].to(tl.float32), 1)
    if len(left) > 1:
        sums += tl.sum(left[1].to(tl.float32) * right[1].to(tl.float32), 1)
    return sums


@triton.jit
def _add_matmul_piece(acc: tl.tensor, weights: tl.tensor, rows: tl.tensor, spec: Spec) -> tl.tensor:
    if spec.precision == "tf32" or spec.precision == "tf32x3":
        # A thread holds columns 2t and 2t + 1 of an accumulator, but t and t + 4 of a TF32 operand. Reordering the
        # summed axis on both sides changes no result, and leaves every weight in the register where it is.
        octets: tl.constexpr = rows.shape[0] // 8
        weights = tl.reshape(
            tl.permute(tl.reshape(weights, (weights.shape[0], octets, 4, 2)), (0, 1, 3, 2)), weights.shape
        )
        rows = tl.reshape(tl.permute(tl.reshape(rows, (octets, 4, 2, rows.shape[1])), (0, 2, 1, 3)), rows.shape)
    if spec.precision == "tf32x3":
        # Tensor cores round their sums towards zero, which would add up over a long row, so acc is added outside.
        corrections = add_correction_terms(tl.full(acc.shape, 0.0, tl.float32), weights, rows, False)
        acc += add_main_term(corrections, weights, rows, spec)
    else:
        acc = add_main_term(acc, weights.to(rows.dtype), rows, spec)
    return acc


@triton.jit
def add_matmul(acc: tl.tuple, weights: tl.tensor, tile: tl.tuple, spec: Spec) -> tl.tuple:
    """acc + weights @ tile, such as O + P @ V, with the weights rounded to the tile's dtype."""
    result = (_add_matmul_piece(acc[0], weights, tile[0], spec),)
    if len(tile) > 1:
        result = (result[0], _add_matmul_piece(acc[1], weights, tile[1], spec))
    return result
