"""The Gluon kernels' signatures: each role's function, its constexprs, its parameters' types and its options."""

from collections.abc import Sequence
from typing import Any

import torch
from triton.experimental.gluon import language as gl

from ..compiler.recipe import COUNT, FLOAT, TYPE_NAMES, Recipe, Scalar, fix_keys, pointer
from ..runtime.kernel_set import KernelRole
from ..triton import signature as portable
from ..triton.kernels.common.spec import Head
from ..triton.variant import Build
from .heuristics.tile_shapes import ROWS, Widths, form_of, has_layout, padding_masks
from .kernels import backward, backward_pre_post, dq_accum, forward, forward_wide, tile_table
from .kernels.backward_params import BackwardDescriptors, QueryGradient
from .kernels.backward_scheduler import BackwardSchedule
from .kernels.forward_params import ForwardDescriptors, ForwardOutputs
from .kernels.gluon_compat import GluonSource
from .kernels.spec import HopperSpec, SequenceForm
from .kernels.tile_ops import shared_layout, tma_box
from .kernels.tile_scheduler import Schedule
from .roles import FORWARDS, HopperRole

_FUNCTIONS: dict[KernelRole, Any] = {
    HopperRole.FORWARD: forward.hopper_forward,
    HopperRole.WIDE_FORWARD: forward_wide.hopper_forward_wide,
    HopperRole.QUERY_TABLE: tile_table.hopper_list_query_tiles,
    HopperRole.KEY_TABLE: tile_table.hopper_list_key_tiles,
    HopperRole.PREPROCESS: backward_pre_post.hopper_backward_preprocess,
    HopperRole.BACKWARD: backward.hopper_backward,
    HopperRole.POSTPROCESS: backward_pre_post.hopper_backward_postprocess,
}
fix_keys(*_FUNCTIONS.values(), forward.hopper_forward_int8)
_IN_PLAIN_TRITON = (HopperRole.PREPROCESS, HopperRole.POSTPROCESS)

_REGISTERS = 1 << 16  # of an SM


def _spec(build: Build) -> HopperSpec:
    (_, variant, tile), form = build, form_of(build)
    constants = {
        "dtype": gl.float16 if variant.dtype == torch.float16 else gl.bfloat16,
        "warpgroups": form.warpgroups,
        "block_q": tile.queries,
        "block_k": tile.keys,
        "stages": tile.stages,
        "registers": tile.registers,
        "rows_in_registers": form.rows_in_registers,
        "splits_keys": variant.splits_keys,
        "causal": variant.right,
        "left": variant.left,
        "listed": has_layout(variant),
        "tabled": variant.tabled,
        "padding_masks": padding_masks(variant),
        "bias": variant.bias is not None,
        "key_rows": variant.bias is not None or padding_masks(variant) > 0,
        "softcap": variant.softcap,
        "sinks": variant.sinks,
        "int8": variant.int8,
        "folds_query_scale": variant.folds_query_scale,
        "shares_scales": variant.shares_scales,
        "lse_gradient": variant.lse_gradient,
        "one_key_tile": variant.one_key_tile,
        "loads_base_early": form.loads_base_early,
        "dq_by_consumers": form.dq_by_consumers,
        "dq_chunk": form.dq_chunk,
        "dq_by_tma": form.dq_by_tma,
    }
    return HopperSpec(
        qk=Head(*map(gl.constexpr, (variant.head_size, *form.qk))),
        v=Head(*map(gl.constexpr, (variant.value_size, *form.v))),
        output=Head(*map(gl.constexpr, (variant.value_size, *form.output))),
        sequences=SequenceForm(gl.constexpr(variant.lengths), gl.constexpr(variant.packed)),
        **{name: gl.constexpr(value) for name, value in constants.items()},
    )


def _tma_descriptor(dtype: torch.dtype, box: Sequence[int], layout: gl.NVMMASharedLayout) -> Scalar:
    return Scalar(f"tensordesc<{TYPE_NAMES[dtype]}{list(box)},{layout!r}>")


def _parameters(build: Build) -> dict[str, Any]:
    (role, variant, tile), form = build, form_of(build)

    def descriptors(rows: int, widths: Widths, dtype: torch.dtype = variant.dtype) -> tuple[Scalar, ...]:
        boxes = (tma_box(rows, width, variant.packed) for width in widths if width)
        return tuple(_tma_descriptor(dtype, box, shared_layout(box[-1], len(box), 8 * dtype.itemsize)) for box in boxes)

    rows, floats = portable.view(variant.dtype, variant.alignment), pointer(torch.float32, 4)
    shared: dict[str, Any] = portable.parameters(variant) | {
        "table": pointer(torch.int32, 4),
        "claimed": pointer(torch.int32),
        "deltas": floats,
        "accumulator": floats,
        "scale": FLOAT,
    }
    if role in FORWARDS:
        keys = descriptors(tile.keys, form.qk, torch.int8 if variant.int8 else variant.dtype)
        return shared | {
            "sources": ForwardDescriptors(descriptors(ROWS, form.qk), keys, descriptors(tile.keys, form.v)),
            "results": ForwardOutputs(rows, pointer(torch.float32), COUNT),
            "schedule": Schedule(COUNT, COUNT, COUNT, COUNT, shared["lists"], shared["table"]),
        }
    qk, v = descriptors(ROWS, form.qk), descriptors(ROWS, form.v)
    of_lse_delta = _tma_descriptor(
        torch.float32, (1, backward_pre_post.LSE_DELTA_ROWS.value * ROWS), dq_accum.plain_layout(2)
    )
    of_accumulator = _tma_descriptor(torch.float32, dq_accum.STAGED_BOX.value, dq_accum.plain_layout(3))
    return shared | {
        "sources": BackwardDescriptors(qk, qk, v, v, of_lse_delta),
        "schedule": BackwardSchedule(COUNT, COUNT, shared["claimed"], shared["table"]),
        "target": QueryGradient(rows, dq_accum.DqAccum(floats, of_accumulator)),
    }


def recipe(build: Build) -> Recipe:
    warps = build.tile.warps
    options = {"num_warps": warps, "launch_pdl": True}
    if build.tile.registers:  # it is warp-specialised, and Gluon counts only the producer's warps
        # Each thread starts with an even share. The producer warpgroup then gives up what the consumers are to have.
        options |= {"num_warps": 4, "maxnreg": _REGISTERS // (32 * warps) // 8 * 8}
    function = forward.hopper_forward_int8 if build.variant.int8 else _FUNCTIONS[build.role]
    found = Recipe(function, _parameters(build), (_spec(build),), options)
    return found if build.role in _IN_PLAIN_TRITON else found._replace(source_type=GluonSource)
