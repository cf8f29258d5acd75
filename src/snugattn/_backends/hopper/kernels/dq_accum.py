"""dQ's float32 accumulator in global memory, to which every backward CTA adds its share.

A tile of 64 queries is kept in the order of the registers that hold it: (8 features, thread, 4 values). So a warp adds
to 512 adjacent bytes at once, and no feature is padded.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from .gluon_compat import reinterpret, tma_reduce_add, warpgroup_sync
from .spec import ROWS, HopperSpec

LINE = gl.constexpr(256)  # TMA sees a tile as lines of this many values, the most that it takes
STAGED_BOX = gl.constexpr((1, ROWS.value * ROWS.value // LINE.value, LINE.value))


class DqAccum(NamedTuple):
    pointer: gl.tensor
    descriptor: gl.tensor  # a TMA descriptor of (tile, line, value), used with `spec.dq_by_tma`


@gluon.constexpr_function
def plain_layout(rank: int) -> gl.NVMMASharedLayout:
    """A shared-memory layout of float32 without swizzling."""
    return gl.NVMMASharedLayout(0, 32, rank)


@gluon.jit
def flattened(smem: gl.shared_memory_descriptor, count: gl.constexpr) -> gl.shared_memory_descriptor:
    """Views shared memory that has a `plain_layout` as one axis."""
    return reinterpret(smem, gl.float32, [count], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.constexpr_function
def _red_add_ptx(count: int, features: int) -> str:
    """PTX that adds a thread's values atomically. Its operands: `count` each of unused results, values, addresses."""
    lines = []
    for block in range(features // 8):
        values = ", ".join(f"${count + 4 * block + index}" for index in range(4))
        lines.append(f"red.global.add.v4.f32 [${2 * count} + {block * 128 * 16}], {{{values}}};")
    return "\n".join(lines)


@gluon.constexpr_function
def _constraints(count: int) -> str:
    return ",".join(["=r"] * count + ["f"] * count + ["l"] * count)


@gluon.jit
def add(accumulator: DqAccum, tile: gl.tensor, d_q: gl.tensor, column: gl.constexpr, spec: HopperSpec) -> None:
    """Adds some columns of dQ from registers. Gluon's own atomic add would keep an address for every few values."""
    count: gl.constexpr = d_q.shape[1] // 2
    code: gl.constexpr = _red_add_ptx(count, min(d_q.shape[1], spec.qk.size - column))
    pointer = accumulator.pointer + (tile.to(gl.int64) * spec.qk.size + column) * ROWS
    # The thread's index comes from the layout. Reading %tid here would cost a consumer all its uniform registers.
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, d_q.type.layout))[:, None]
    columns = gl.arange(0, d_q.shape[1], gl.SliceLayout(0, d_q.type.layout))[None, :]
    thread = rows // 16 * 32 + rows % 8 * 4 + columns % 8 // 2
    address = (pointer + 4 * thread).to(gl.int64)
    gl.inline_asm_elementwise(code, _constraints(count), [d_q, address], gl.int32, is_pure=False, pack=count)


@gluon.jit
def allocate_staging(spec: HopperSpec) -> gl.tuple:
    smem = ()
    if spec.dq_by_tma:
        smem = (gl.allocate_shared_memory(gl.float32, [2, 1, ROWS * ROWS // LINE, LINE], plain_layout(3)),)
    return smem


@gluon.jit
def add_staged(accumulator: DqAccum, tile: gl.tensor, d_q: gl.tensor, smem: gl.shared_memory_descriptor) -> None:
    """Adds dQ's first 64 features through shared memory and a TMA reduction, which frees the registers sooner."""
    tma.store_wait(1)
    warpgroup_sync()
    ordered = gl.permute(gl.reshape(d_q, [4, 2, 8, ROWS // 8, 4, 2]), (3, 0, 2, 4, 1, 5))
    flattened(smem, ROWS * ROWS).store(gl.reshape(ordered, [ROWS * ROWS]))
    fence_async_shared()
    warpgroup_sync()
    tma_reduce_add(accumulator.descriptor, [tile, 0, 0], smem)


@gluon.jit
def wait_staged() -> None:
    tma.store_wait(0)


@triton.jit
def clear_tile(accumulator: tl.tensor, tile: tl.tensor, spec: HopperSpec) -> None:
    accumulator += tile.to(tl.int64) * (spec.qk.size * ROWS) + tl.arange(0, 8 * ROWS)
    for feature in tl.static_range(0, spec.qk.size, 8):
        tl.store(accumulator + feature * ROWS, 0.0)


@triton.jit
def load_accumulated(
    accumulator: tl.tensor, tile: tl.tensor, first: tl.constexpr, width: tl.constexpr, spec: HopperSpec
) -> tl.tensor:
    """Loads `width` features of a tile from `first` on, reordered to (queries, features)."""
    offsets = first * ROWS + tl.arange(0, width * ROWS)
    found = tl.load(
        accumulator + tile.to(tl.int64) * (spec.qk.size * ROWS) + offsets, mask=offsets < spec.qk.size * ROWS
    )
    return tl.reshape(tl.permute(tl.reshape(found, (width // 8, 4, 8, 4, 2, 2)), (1, 4, 2, 0, 3, 5)), (ROWS, width))
