"""Row tiles in shared memory and in registers: TMA loads, wgmmas and stores.

A tile is a tuple with one item for each of its head's pieces, as in the portable kernels.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from ...triton.kernels.common.seqlen import Range
from ...triton.kernels.common.spec import Head
from ...triton.kernels.common.tile_ops import View
from .gluon_compat import tma_load
from .spec import ROWS, HopperSpec


@gluon.constexpr_function
def shared_layout(width: int, rank: int, bits: int = 16) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(min(width * bits // 8, 128), bits, rank)


@gluon.constexpr_function
def mma_layout(width: int) -> gl.NVMMADistributedLayout:
    """The register layout of a wgmma accumulator that is `width` wide."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 16])


@gluon.constexpr_function
def vector_layout() -> gl.BlockedLayout:
    """The layout in which each of a warpgroup's threads has one element."""
    return gl.BlockedLayout([1], [32], [4], [0])


@gluon.constexpr_function
def operand_layout(width: int) -> gl.DotOperandLayout:
    """The register layout of the A operand of a wgmma whose result is `width` wide."""
    return gl.DotOperandLayout(0, mma_layout(width), 2)


@gluon.constexpr_function
def _store_layout(width: int, run: int) -> gl.DistributedLinearLayout:
    """`mma_layout` after neighbouring threads swap columns, so that each stores a `run` of 4 or 8 at once."""
    if width == 8:
        return mma_layout(width)
    if run == 8 and width > 16:
        near, lanes = [[0, 1], [0, 2], [0, 4]], [[0, 8], [0, 16]]
    else:
        near, lanes = [[0, 1], [0, 2]], [[0, 8], [0, 4]]
    far = [[0, 1 << bit] for bit in range(len(near + lanes), width.bit_length() - 1)]
    lanes += [[1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout([*near, [8, 0], *far], lanes, [[16, 0], [32, 0]], [], [64, width])


@gluon.constexpr_function
def _k_slices(size: int, main: int) -> list[tuple[int, int, int]]:
    """Slices of the features, as (piece, start, power-of-two width), that let a matmul skip most of the padding."""
    slices = []
    for piece, used in enumerate((min(size, main), max(size - main, 0))):
        start, stop = 0, -(-used // 16) * 16
        while start < stop:
            width = 1 << (stop - start).bit_length() - 1
            slices.append((piece, start, width))
            start += width
    return slices


@gluon.constexpr_function
def tma_box(count: int, width: int, packed: bool) -> list[int]:
    """The shape of a piece of a tile, with the axes of a TMA descriptor; see `tma_coords`."""
    return [1, 1, *[1] * packed, count, width]


@gluon.constexpr_function
def _staged(stages: int, box: list[int]) -> list[int]:
    return [stages, *box]


@gluon.jit
def allocate_piece(
    stages: gl.constexpr, count: gl.constexpr, width: gl.constexpr, spec: HopperSpec, int8: gl.constexpr = False
) -> gl.shared_memory_descriptor:
    box: gl.constexpr = tma_box(count, width, spec.sequences.packed)
    layout: gl.constexpr = shared_layout(width, len(box), 8 if int8 else 16)
    return gl.allocate_shared_memory(gl.int8 if int8 else spec.dtype, _staged(stages, box), layout)


@gluon.jit
def allocate(
    stages: gl.constexpr, count: gl.constexpr, head: Head, spec: HopperSpec, int8: gl.constexpr = False
) -> gl.tuple:
    """Shared memory for `stages` tiles of `count` rows."""
    smem = (allocate_piece(stages, count, head.main, spec, int8),)
    if head.tail > 0:
        smem = (smem[0], allocate_piece(stages, count, head.tail, spec, int8))
    return smem


@gluon.jit
def allocate_vectors(dtype: gl.constexpr, count: gl.constexpr, length: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(dtype, [count, length], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def load_scalar(vector: gl.shared_memory_descriptor) -> gl.tensor:
    """Loads a vector of one element, as a scalar."""
    return gl.max(vector.load(vector_layout()), 0)


@gluon.jit
def tile_at(smem: gl.tuple, stage: gl.tensor) -> gl.tuple:
    tile = ()
    for piece in gl.static_range(len(smem)):
        tile = tile + (smem[piece].index(stage).reshape([smem[piece].shape[-2], smem[piece].shape[-1]]),)
    return tile


@gluon.jit
def tma_coords(batch: gl.tensor, head: gl.tensor, rows: Range, start: gl.tensor, spec: HopperSpec) -> gl.tuple:
    """The TMA coordinates of the tile at `start`, in a sequence with these rows.

    For packed sequences a descriptor has the axis of rows twice: once for the sequence's first row, and once for the
    row within it. A row before the sequence then has a negative coordinate, and arrives as zeros.
    """
    return (batch, head, rows.first, start - rows.first) if spec.sequences.packed else (batch, head, start)


@gluon.jit
def tma_load_tile(
    source: gl.tuple, coords: gl.tuple, smem: gl.tuple, stage: gl.tensor, barrier: gl.tensor, column: gl.constexpr = 0
) -> None:
    """Starts to load the tile at `tma_coords`, from `column` on. Whatever is outside the tensor arrives as zeros."""
    for piece in gl.static_range(len(smem)):
        tma_load(source[piece], coords + (column + piece * smem[0].shape[-1],), barrier, smem[piece].index(stage))


@gluon.jit
def columns_of(tile: gl.tuple, piece: gl.constexpr, start: gl.constexpr, width: gl.constexpr) -> gl.tensor:
    columns = tile[piece]
    if width < columns.shape[1]:
        columns = columns.slice(start, width, 1)
    return columns


@gluon.jit
def _k_slice_of(tile: gl.tuple, head: Head, index: gl.constexpr) -> gl.tensor:
    k_slice: gl.constexpr = _k_slices(head.size, head.main)[index]
    return columns_of(tile, k_slice[0], k_slice[1], k_slice[2])


@gluon.jit
def _k_slices_of(tile: gl.tuple, head: Head) -> gl.tuple:
    slices = ()
    for index in gl.static_range(len(_k_slices(head.size, head.main))):
        slices = slices + (_k_slice_of(tile, head, index),)
    return slices


@gluon.jit
def a_operand(tile: gl.tuple, head: Head, width: gl.constexpr, spec: HopperSpec) -> gl.tuple:
    """Prepares the left side of `start_matmul_nt`, for a result `width` wide. It may be loaded into registers."""
    slices = _k_slices_of(tile, head)
    if spec.rows_in_registers:
        rows_in_registers = ()
        for index in gl.static_range(len(slices)):
            rows_in_registers = rows_in_registers + (slices[index].load(operand_layout(width)),)
        slices = rows_in_registers
    return slices


@gluon.jit
def start_matmul_nt(left: gl.tuple, right: gl.tuple, head: Head) -> gl.tensor:
    """Starts left @ right.T, which puts len(left) wgmmas in flight."""
    slices = _k_slices_of(right, head)
    width: gl.constexpr = right[0].shape[0]
    acc = zero_piece(width)
    for index in gl.static_range(len(slices)):
        acc = warpgroup_mma(left[index], slices[index].permute((1, 0)), acc, use_acc=index > 0, is_async=True)
    return acc


@gluon.jit
def pack_pairs(weights: gl.tensor, spec: HopperSpec) -> gl.tensor:
    """Rounds the weights to `spec.dtype`, two to an int32.

    As plain halves the compiler would separate them between a loop's steps, and spend time on joining them again.
    """
    even, odd = gl.split(gl.reshape(weights, [ROWS, weights.shape[1] // 2, 2]))
    kind: gl.constexpr = "f16x2" if spec.dtype == gl.float16 else "bf16x2"
    code: gl.constexpr = f"cvt.rn.{kind}.f32 $0, $2, $1;"
    return gl.inline_asm_elementwise(code, "=r,f,f", [even, odd], gl.int32, is_pure=True, pack=1)


@gluon.jit
def unpack_pairs(pairs: gl.tensor, spec: HopperSpec) -> gl.tensor:
    even = pairs.to(gl.int16).to(spec.dtype, bitcast=True)
    odd = (pairs >> 16).to(gl.int16).to(spec.dtype, bitcast=True)
    return gl.reshape(gl.join(even, odd), [ROWS, 2 * pairs.shape[1]])


@gluon.jit
def start_matmul(acc: gl.tuple, weights: gl.tensor, tile: gl.tuple) -> gl.tuple:
    """Starts acc + weights @ tile, for as many columns as `acc` has. That puts len(acc) wgmmas in flight."""
    result = ()
    for piece in gl.static_range(len(acc)):
        right = columns_of(tile, piece, 0, acc[piece].shape[1])
        left = gl.convert_layout(weights, operand_layout(right.shape[1]), assert_trivial=True)
        result = result + (warpgroup_mma(left, right, acc[piece], is_async=True),)
    return result


@gluon.jit
def wait_matmul(acc: gl.tuple, pending: gl.constexpr) -> gl.tuple:
    """Waits until at most `pending` wgmmas are in flight, and returns the accumulator of `start_matmul`."""
    if len(acc) > 1:
        main, tail = warpgroup_mma_wait(pending, deps=[acc[0], acc[1]])
        result = (main, tail)
    else:
        result = (warpgroup_mma_wait(pending, deps=[acc[0]]),)
    return result


@gluon.jit
def wait_for_matmuls(pending: gl.constexpr) -> None:
    """Waits until at most `pending` wgmmas are in flight, when only the shared memory that they read is wanted."""
    code: gl.constexpr = f"wgmma.wait_group.sync.aligned {pending}; // $0"
    gl.inline_asm_elementwise(code, "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def _column_parts(tile: gl.tensor) -> gl.tuple:
    """The columns of a wgmma's result, as a constant for each register plus an offset for each thread.

    Were they compared whole, the compiler would keep every one in a register for the length of the main loop.
    """
    columns = gl.arange(0, tile.shape[1], gl.SliceLayout(0, tile.type.layout))[None, :]
    return columns & ~6, columns & 6


@gluon.jit
def masked_before(scores: gl.tensor, first_column: gl.tensor) -> gl.tensor:
    """Sets the scores before a column to -inf. The column is a scalar, or has a value for each row."""
    constant, own = _column_parts(scores)
    return gl.where(constant >= first_column - own, scores, -float("inf"))


@gluon.jit
def masked_after(scores: gl.tensor, last_column: gl.tensor) -> gl.tensor:
    constant, own = _column_parts(scores)
    return gl.where(constant <= last_column - own, scores, -float("inf"))


@gluon.jit
def zero_piece(width: gl.constexpr) -> gl.tensor:
    return gl.full([ROWS, width], 0.0, gl.float32, mma_layout(width))


@gluon.jit
def zeros(head: Head) -> gl.tuple:
    return (zero_piece(head.main), zero_piece(head.tail)) if head.tail > 0 else (zero_piece(head.main),)


@gluon.jit
def scale_rows(tile: gl.tuple, factors: gl.tensor) -> gl.tuple:
    result = ()
    for piece in gl.static_range(len(tile)):
        column = gl.convert_layout(factors, gl.SliceLayout(1, tile[piece].type.layout), assert_trivial=True)
        result = result + (tile[piece] * column[:, None],)
    return result


@gluon.jit
def store_columns(
    target: View,
    coords: gl.tuple,
    values: gl.tensor,
    column: gl.constexpr,
    row_range: gl.tuple,
    head: Head,
    run: gl.constexpr = 4,
) -> None:
    """Stores the values from (batch, head, row) and `column` on, but only the rows in `row_range`: (first, stop)."""
    layout: gl.constexpr = _store_layout(values.shape[1], run)
    values = gl.convert_layout(values.to(target.pointer.dtype.element_ty), layout)
    rows = coords[2] + gl.arange(0, ROWS, gl.SliceLayout(1, layout))[:, None]
    features = column + gl.arange(0, values.shape[1], gl.SliceLayout(0, layout))[None, :]
    origin = target.pointer + coords[0].to(gl.int64) * target.batch_stride + coords[1].to(gl.int64) * target.head_stride
    inside = (rows >= row_range[0]) & (rows < row_range[1])
    gl.store(origin + rows.to(gl.int64) * target.row_stride + features, values, mask=inside & (features < head.size))


@gluon.jit
def store_tile(target: View, coords: gl.tuple, tile: gl.tuple, row_range: gl.tuple, head: Head) -> None:
    for piece in gl.static_range(len(tile)):
        store_columns(target, coords, tile[piece], piece * head.main, row_range, head)
