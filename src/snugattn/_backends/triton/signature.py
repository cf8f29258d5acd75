"""The portable kernels' recipes."""

from typing import Any

import torch

from ..._hardware.devices import Device
from .kernels.backward import attention_backward
from .kernels.backward_bias import BiasGradient, attention_dbias
from .kernels.backward_keys import KeyGradients, attention_sum
from .kernels.decode import Split, attention_decode
from .kernels.dropout import Dropout
from .kernels.forward import attention_forward
from .kernels.lists import Listing, Lists, list_key_tiles, list_query_tiles
from .kernels.merge import attention_merge
from .kernels.motion import Tangents
from .kernels.rows import Rows, softmax_gradient_rows, softmax_rows
from .kernels.scores import Scoring
from .kernels.second import attention_second
from .kernels.sequences import Band, Sizes
from .kernels.tables import Table
from .kernels.tangent import attention_tangent
from .kernels.terms import Operands, attention_prepare
from .recipe import COUNT, FLOAT, STRIDE, Recipe, Scalar, fix_keys, pointer, view
from .specs import Dialect, specs_of
from .variant import ROW_ALIGNMENT, Access, Build, Role, TableKind, Variant

_FUNCTIONS = {
    Role.KEY_LIST: list_key_tiles,
    Role.D_KEY_LIST: list_key_tiles,
    Role.D_QUERY_LIST: list_query_tiles,
    Role.FORWARD: attention_forward,
    Role.DECODE: attention_decode,
    Role.MERGE: attention_merge,
    Role.PREPARE: attention_prepare,
    Role.BACKWARD: attention_backward,
    Role.SUM: attention_sum,
    Role.D_BIAS: attention_dbias,
    Role.TANGENT: attention_tangent,
    Role.SECOND: attention_second,
    Role.SOFTMAX: softmax_rows,
    Role.D_SOFTMAX: softmax_gradient_rows,
}
fix_keys(*_FUNCTIONS.values())


def _table(kind: TableKind | None) -> Table:
    alignment = ROW_ALIGNMENT if kind and kind.access is Access.VECTORS else 1
    stride = Scalar("i64", alignment)
    return Table(pointer(kind.dtype if kind else torch.bool, alignment), stride, stride, stride, STRIDE)


def parameters(variant: Variant) -> dict[str, Any]:
    """Every kernel's run-time parameters, by name."""
    rows, sums = view(variant.dtype, variant.alignment), view(torch.float32, variant.alignment)
    terms = pointer(torch.float32, 4)
    keys = Scalar("i32", ROW_ALIGNMENT if variant.aligned_keys else 1)
    dropout = Dropout(pointer(torch.int32), COUNT, COUNT, FLOAT)
    masks = tuple(map(_table, variant.masks or (None,)))
    lists = Lists(pointer(torch.int32), STRIDE, STRIDE, STRIDE, COUNT, COUNT)
    per_head = _table(TableKind(Access.SCATTERED, torch.float32))
    return {
        **dict.fromkeys(("query", "key", "value", "output", "d_output", "d_query", "t_output"), rows),
        **dict.fromkeys(("statistics", "d_lse", "row_terms", "t_lse", "t_terms"), pointer(torch.float32)),
        "terms": terms,
        "sinks": per_head,
        "operands": Operands(rows, rows, rows, rows, terms),
        "tangents": Tangents(rows, rows, rows, _table(variant.bias_tangent)),
        "results": KeyGradients(rows, rows, COUNT, sums, sums),
        **dict.fromkeys(("key_programs", "keep_statistics"), COUNT),
        "d_bias": BiasGradient(pointer(variant.d_bias_dtype or torch.float32, 8), COUNT, COUNT, COUNT, COUNT),
        "split": Split(COUNT, COUNT, pointer(torch.float32, variant.alignment), pointer(torch.float32)),
        "lists": lists,
        "query_lists": lists,
        "listing": Listing(pointer(torch.int32), COUNT, COUNT, COUNT, COUNT),
        "masks": masks,
        "scoring": Scoring(FLOAT, FLOAT, FLOAT, masks, _table(variant.bias), per_head, dropout),
        "sizes": Sizes(COUNT, COUNT, COUNT, COUNT, keys, Band(*[COUNT] * 4), pointer(torch.int64), COUNT, COUNT),
        **dict.fromkeys(("scores", "d_weights"), pointer(torch.float32, ROW_ALIGNMENT)),
        **dict.fromkeys(("weights", "d_scores"), pointer(variant.dtype, ROW_ALIGNMENT)),
        "rows": Rows(COUNT, Scalar("i32", ROW_ALIGNMENT)),
    }


def _dialect(device: Device | None) -> Dialect:
    if device is None:
        return Dialect()
    host = device.host or device
    if device.is_amd or host.is_amd:
        # Its matrix units take float32 as it is, or not at all. Splitting a wide load crashes Triton 3.7 for RDNA.
        return Dialect(split_floats=False, wide_terms=False, lane_sums=False, transposes_floats=False)
    hopper = device.target == host.target == "sm_90"
    return Dialect(early_launch=hopper, rough_tanh=True, lane_sums=hopper, transposes_floats=hopper)


def recipe(build: Build, device: Device | None) -> Recipe:
    dialect = _dialect(device)
    options = {"num_warps": build.tile.warps, "num_stages": build.tile.stages}
    if dialect.early_launch:
        options["launch_pdl"] = True
    if build.tile.registers and device is not None and (device.host or device).is_nvidia:
        options["maxnreg"] = build.tile.registers
    return Recipe(_FUNCTIONS[build.role], parameters(build.variant), specs_of(build, dialect), options)
