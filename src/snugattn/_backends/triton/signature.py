"""The portable kernels' signatures: each role's function, its parameters' types, and its compiler options."""

from typing import Any

import torch

from ..._core.problem import CacheKind
from ..._hardware import cards
from ..._hardware.devices import Device
from ..compiler.recipe import COUNT, FLOAT, STRIDE, Recipe, Scalar, fix_keys, pointer
from ..runtime.kernel_set import KernelRole
from .constexprs import Dialect, specs_of
from .functions.kernel_function import KernelFunction, parameters_of
from .kernels.append import attention_append
from .kernels.backward import attention_backward
from .kernels.backward_combine_dkdv import attention_combine_dkdv
from .kernels.backward_dbias import BiasGradient, attention_dbias
from .kernels.backward_dkdv import KeyGradients
from .kernels.backward_dq import LearntGradient
from .kernels.backward_preprocess import attention_backward_preprocess
from .kernels.build_block_lists import BlockListBuilder, list_key_tiles, list_query_tiles
from .kernels.combine import attention_combine
from .kernels.common.backward_operands import Operands
from .kernels.common.block_lists import BlockLists
from .kernels.common.dropout import Dropout
from .kernels.common.int8 import Quantised
from .kernels.common.mask_loads import Table
from .kernels.common.score_block import ScoreBlock
from .kernels.common.scores import Scoring
from .kernels.common.seqlen import Band, KVCache, Sizes
from .kernels.common.tangents import Tangents
from .kernels.common.tile_ops import View
from .kernels.decode import SplitKV, attention_decode
from .kernels.double_backward import attention_double_backward
from .kernels.forward import attention_forward
from .kernels.forward_int8 import attention_forward_int8
from .kernels.jvp import attention_jvp
from .kernels.large_head_products import Total, Totals, large_head_products
from .kernels.large_head_scores import large_head_scores
from .kernels.large_head_softmax import RowLengths, softmax_gradient_rows, softmax_rows
from .kernels.note_changes import note_changes
from .kernels.quantise import quantise_keys, summarise_keys
from .variant import ROW_ALIGNMENT, Access, Build, Role, TableKind, Variant

_FUNCTIONS: dict[KernelRole, Any] = {
    Role.KEY_LIST: list_key_tiles,
    Role.D_KEY_LIST: list_key_tiles,
    Role.D_QUERY_LIST: list_query_tiles,
    Role.FORWARD: attention_forward,
    Role.DECODE: attention_decode,
    Role.COMBINE: attention_combine,
    Role.PREPROCESS: attention_backward_preprocess,
    Role.BACKWARD: attention_backward,
    Role.COMBINE_DKDV: attention_combine_dkdv,
    Role.D_BIAS: attention_dbias,
    Role.JVP: attention_jvp,
    Role.DOUBLE_BACKWARD: attention_double_backward,
    Role.SOFTMAX: softmax_rows,
    Role.D_SOFTMAX: softmax_gradient_rows,
    Role.APPEND: attention_append,
    Role.D_SCORES: large_head_scores,
    Role.D_PRODUCTS: large_head_products,
    Role.SUMMARISE: summarise_keys,
    Role.QUANTISE: quantise_keys,
    Role.NOTE_CHANGES: note_changes,
}
fix_keys(*_FUNCTIONS.values(), attention_forward_int8)


def view(dtype: torch.dtype, alignment: int) -> View:
    return View(pointer(dtype, alignment), *[Scalar("i64", alignment)] * 3)


def _table(kind: TableKind | None) -> Table:
    alignment = ROW_ALIGNMENT if kind and kind.access is Access.VECTORS else 1
    stride = Scalar("i64", alignment)
    return Table(pointer(kind.dtype if kind else torch.bool, alignment), stride, stride, stride, STRIDE)


def _kv_cache(kind: CacheKind) -> KVCache:
    lengths, offsets, pages = (pointer(dtype or torch.int32) for dtype in (kind.lengths, kind.offsets, kind.pages))
    return KVCache(lengths, STRIDE, offsets, STRIDE, pages, STRIDE, STRIDE, COUNT, COUNT, COUNT)


def _for_function(function: KernelFunction | None) -> tuple[Scalar, ...]:
    numbers = {"size": STRIDE, "stride": STRIDE, "integer": COUNT, "float": FLOAT}
    given = parameters_of(function) if function else ()
    return tuple(pointer(one.dtype) if one.dtype else numbers[one.what] for one in given) or (COUNT,)


def parameters(variant: Variant) -> dict[str, Any]:
    """Every kernel's run-time parameters, by name."""
    rows, sums = view(variant.dtype, variant.alignment), view(torch.float32, variant.alignment)
    lse_delta = pointer(torch.float32, 4)
    keys = Scalar("i32", ROW_ALIGNMENT if variant.aligned_keys else 1)
    dropout = Dropout(pointer(torch.int32), COUNT, COUNT, COUNT, COUNT, FLOAT)
    masks = tuple(map(_table, variant.masks or (None,)))
    lists = BlockLists(pointer(torch.int32), STRIDE, STRIDE, STRIDE, COUNT, COUNT)
    per_head = _table(TableKind(Access.SCATTERED, torch.float32))
    table = _kv_cache(variant.cache) if variant.cache else pointer(torch.int64)
    for_rule, for_score = map(_for_function, (variant.rule, variant.score))
    appended = _table(TableKind(Access.SCATTERED, variant.dtype))
    return {
        **dict.fromkeys(("new_key", "new_value", "key_cache", "value_cache"), appended),
        **dict.fromkeys(("query", "key", "value", "output", "d_output", "d_query", "t_output"), rows),
        **dict.fromkeys(("statistics", "d_lse", "max_sum_delta", "t_lse", "t_lse_delta"), pointer(torch.float32)),
        "lse_delta": lse_delta,
        "sinks": per_head,
        "operands": Operands(rows, rows, rows, rows, lse_delta),
        "tangents": Tangents(rows, rows, rows, _table(variant.bias_tangent)),
        "results": KeyGradients(rows, rows, COUNT, sums, sums),
        **dict.fromkeys(("dkdv_ctas", "whole_heads", "keep_statistics", "writes_weights", "writes_d_scores"), COUNT),
        "d_bias": BiasGradient(pointer(variant.d_bias_dtype or torch.float32, 8), COUNT, COUNT, COUNT, COUNT),
        "split_kv": SplitKV(COUNT, COUNT, pointer(torch.float32, variant.alignment), pointer(torch.float32)),
        "lists": lists,
        "query_lists": lists,
        "builder": BlockListBuilder(pointer(torch.int32), COUNT, COUNT, COUNT, COUNT, pointer(torch.int32)),
        **dict.fromkeys(("now", "before"), pointer(torch.uint8)),
        "byte_count": COUNT,
        "version": pointer(torch.int32),
        "for_rule": for_rule,
        "d_learnt": LearntGradient(pointer(torch.float32), COUNT, STRIDE),
        "masks": masks,
        "scoring": Scoring(FLOAT, FLOAT, FLOAT, masks, _table(variant.bias), per_head, dropout, for_rule, for_score),
        "sizes": Sizes(COUNT, COUNT, COUNT, COUNT, keys, Band(*[COUNT] * 4), table, COUNT, COUNT),
        **dict.fromkeys(("scores", "d_weights"), pointer(torch.float32, ROW_ALIGNMENT)),
        **dict.fromkeys(("weights", "d_scores"), pointer(variant.dtype, ROW_ALIGNMENT)),
        "rows": RowLengths(COUNT, Scalar("i32", ROW_ALIGNMENT)),
        "block": ScoreBlock(*[pointer(variant.dtype, ROW_ALIGNMENT)] * 2, *[COUNT] * 6),
        "totals": Totals(*[Total(rows, pointer(torch.float32, 4), COUNT, COUNT)] * 3),
        "scale": FLOAT,
        "quantised": Quantised(
            pointer(torch.int8, 16),
            pointer(torch.float32, 2),
            pointer(torch.float16, 8),
            pointer(torch.float32, 4),
            COUNT,
        ),
    }


def _dialect(device: Device | None) -> Dialect:
    if device is None:
        return Dialect()
    host = device.host or device
    if device.is_amd or host.is_amd:
        # Its matrix units take float32 as it is, or not at all. Splitting a wide load crashes Triton 3.7 for RDNA.
        return Dialect(split_floats=False, vector_lse_delta=False, lane_sums=False, transposes_floats=False)
    hopper, turing = device.native_target == "sm_90", device.target == cards.TURING
    return Dialect(
        multiplies_bfloat16=not turing,
        pdl=hopper,
        approximate_tanh=True,
        lane_sums=hopper,
        transposes_floats=hopper,
        vector_atomics=hopper,
        halves_heads=turing,
        takes_ptx=True,
        warp_mma=device.target.startswith(("sm_8", "sm_12")),
    )


def recipe(build: Build, device: Device | None) -> Recipe:
    dialect = _dialect(device)
    options = {"num_warps": build.tile.warps, "num_stages": build.tile.stages}
    if dialect.pdl:
        options["launch_pdl"] = True
    if build.tile.registers and device is not None and (device.host or device).is_nvidia:
        options["maxnreg"] = build.tile.registers
    is_int8 = build.variant.int8 and build.role is Role.FORWARD
    function = attention_forward_int8 if is_int8 else _FUNCTIONS[build.role]
    return Recipe(function, parameters(build.variant), specs_of(build, dialect), options)
