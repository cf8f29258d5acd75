"""The names that differ between Gluon's releases, or are private in it. `GLUON_TRITONS` lists those releases."""

from typing import Any

from triton._C.libtriton import ir
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonASTSource
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.hopper import tma


@builtin
def _reduce_add_before_3_8(descriptor: Any, coords: Any, source: Any, _semantic: Any = None) -> None:
    coords = _semantic._convert_to_ir_values(coords, require_i64=False)
    _semantic.builder.create_async_tma_reduce(ir.DESCRIPTOR_REDUCE_KIND.ADD, descriptor.handle, coords, source.handle)


@builtin
def reinterpret(smem: Any, dtype: Any, shape: Any, layout: Any, _semantic: Any = None) -> Any:
    method = getattr(smem, "reinterpret", None) or smem._reinterpret  # public from 3.9
    return method(dtype, shape, layout, _semantic=_semantic)


GluonSource = GluonASTSource
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared  # renamed in 3.8
tma_reduce_add = getattr(tma, "async_atomic_add", _reduce_add_before_3_8)
warpgroup_sync = getattr(gl, "barrier", None) or gl.thread_barrier  # renamed in 3.7
