"""A build as Triton's compiler takes it: the kernel, and each argument's type and divisor.

Stating these ourselves, where Triton would infer them from one call's values, is what allows compiling for a card
that is not here, and keeps a length that happens to be 1 or a multiple of 16 from causing another compile.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton.language as tl
from triton.compiler import ASTSource

from .kernels.backward import attention_backward
from .kernels.backward_bias import BiasGradient, attention_dbias
from .kernels.backward_keys import KeyGradients, attention_sum
from .kernels.decode import Split, attention_decode, attention_merge
from .kernels.dropout import Dropout
from .kernels.forward import attention_forward
from .kernels.lists import Listing, Lists, list_key_tiles, list_query_tiles
from .kernels.rows import Rows, softmax_gradient_rows, softmax_rows
from .kernels.scores import Scoring
from .kernels.sequences import Band, Sizes
from .kernels.spec import Head, Spec, TableForm
from .kernels.tables import Table
from .kernels.terms import Operands, attention_prepare
from .kernels.views import View
from .variant import LISTS, ROW_ALIGNMENT, Access, Build, Role, TableKind, Tile, Variant, pieces

FUNCTIONS = {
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
    Role.SOFTMAX: softmax_rows,
    Role.D_SOFTMAX: softmax_gradient_rows,
}
# A kernel's cache key depends on which of its helpers had been hashed before it. Without one fixed order, a process
# would miss the kernels that another had compiled.
_KEYS = [getattr(function, "cache_key", None) for function in FUNCTIONS.values()]

_FLAGS = (
    "folded",
    "softcap",
    "alibi",
    "sinks",
    "left",
    "right",
    "lengths",
    "packed",
    "whole_tiles",
    "grouped",
    "dropout",
    "lse_gradient",
)
_POINTERS = {
    torch.bool: "*u8",
    torch.int32: "*i32",
    torch.int64: "*i64",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.float32: "*fp32",
}


class Dialect(NamedTuple):
    """What the kernels do differently from one maker's cards to another's. The defaults are the interpreter's."""

    split_floats: bool = True
    wide_terms: bool = True
    early_launch: bool = False
    rough_tanh: bool = False
    lane_sums: bool = True


@dataclass(frozen=True)
class _Scalar:
    type: str
    divisor: int = 1


_COUNT = _Scalar("i32")
_STRIDE = _Scalar("i64")
_FLOAT = _Scalar("fp32")


def _pointer(dtype: torch.dtype, alignment: int = 1) -> _Scalar:
    return _Scalar(_POINTERS[dtype], min(alignment * dtype.itemsize, 16))


def _view(dtype: torch.dtype, alignment: int) -> View:
    return View(_pointer(dtype, alignment), *[_Scalar("i64", alignment)] * 3)


def _table(kind: TableKind | None) -> Table:
    alignment = ROW_ALIGNMENT if kind and kind.access is Access.VECTORS else 1
    stride = _Scalar("i64", alignment)
    return Table(_pointer(kind.dtype if kind else torch.bool, alignment), stride, stride, stride, _STRIDE)


def _cells(size: int, block: int) -> int:
    """A power of two that covers the blocks under any tile of this size."""
    latest_start = block - math.gcd(size, block)  # within a block
    most = (latest_start + size - 1) // block + 1
    return 1 << (most - 1).bit_length()


def _table_form(kind: TableKind | None, tile: Tile, listed: bool = False) -> TableForm:
    access, block = (kind.access, kind.block) if kind else (None, 1)
    per_query = access is not Access.ONE_ROW
    rows, columns = _cells(tile.queries, block) if per_query else 1, _cells(tile.keys, block)
    # A listed tile that lies within one of a layout's blocks is visible, so the layout need not be read again.
    present = kind is not None and not (listed and rows == columns == 1)
    return TableForm(*map(tl.constexpr, (present, per_query, access is not Access.SCATTERED, block, rows, columns)))


def _tiles_at_once(variant: Variant, tile: Tile) -> int:
    """As many as keep a thread's share of the masks' elements in its registers."""
    forms = [(_table_form(kind, tile), kind.access is Access.VECTORS) for kind in variant.masks]
    loads = max(form.rows.value * form.columns.value // (4 if vectors else 1) for form, vectors in forms)
    return min(max(tile.warps * 32 * 16 // loads, 1), 256)


def _masks_read(role: Role, variant: Variant) -> str:
    """See `fetch` in kernels/scores.py."""
    if not variant.dense_masks:
        return "never"
    if role not in (Role.FORWARD, Role.DECODE):
        return "in the test"
    return "ahead" if any(kind.access is Access.VECTORS for kind in variant.masks) else "early"


def _terms_read(variant: Variant, tile: Tile) -> int:
    """A load with fewer elements than threads is repeated by several threads, so then even unused terms are read."""
    return 4 if 2 * tile.queries < 32 * tile.warps and variant.head_size <= 128 else 2


def _spec(role: Role, variant: Variant, tile: Tile, dialect: Dialect, walks_queries: bool) -> Spec:
    qk, v = (Head(*map(tl.constexpr, (size, *pieces(size)))) for size in (variant.head_size, variant.value_size))
    listed = role in (Role.FORWARD, Role.DECODE, Role.BACKWARD) and (
        variant.masked_per_query if walks_queries else bool(variant.masks)
    )
    masks = tuple(_table_form(kind, tile, listed) for kind in variant.masks or (None,))
    tested = any(form.present.value for form in masks)
    all_inner = listed and variant.whole_tiles and not (tested or variant.left or variant.right)
    all_inner = all_inner and (tile.one_loop or not walks_queries)  # else the edge's loop serves drifted rows
    constants = {
        "block_q": tile.queries,
        "block_k": tile.keys,
        "walks_queries": walks_queries,
        "one_loop": tile.one_loop or tested,
        "all_inner": all_inner,
        "branches": variant.sparse or variant.right,
        "listed": listed,
        "by_length": listed and variant.by_length,
        "masks_read": _masks_read(role, variant),
        "tiles_at_once": _tiles_at_once(variant, tile) if role in LISTS else 0,
        "lane_sums": dialect.lane_sums and tile.queries >= 16 * tile.warps,
        "terms_read": _terms_read(variant, tile) if dialect.wide_terms else 1,
        "early_launch": dialect.early_launch,
        # Never Triton's default, which for float32 is TF32 whatever PyTorch's setting.
        "precision": "split" if dialect.split_floats and variant.dtype == torch.float32 else "ieee",
        "rough_tanh": dialect.rough_tanh and variant.dtype != torch.float32,
        "aligned": bool(variant.masks or variant.bias),
        **{name: getattr(variant, name) for name in _FLAGS},
    }
    return Spec(
        qk=qk,
        v=v,
        masks=masks,
        bias=_table_form(variant.bias, tile),
        **{name: tl.constexpr(value) for name, value in constants.items()},
    )


def specs_of(build: Build, dialect: Dialect) -> tuple[Spec, ...]:
    """The kernel's last arguments."""
    role, variant, tile = build
    first = _spec(role, variant, tile, dialect, role is Role.D_BIAS)
    return (first, _spec(role, variant, tile.of_key_pass(), dialect, True)) if tile.key_pass else (first,)


def _parameters(variant: Variant) -> dict[str, Any]:
    """Every kernel's run-time parameters, by name."""
    view, sums = _view(variant.dtype, variant.alignment), _view(torch.float32, variant.alignment)
    terms = _pointer(torch.float32, 4)
    keys = _Scalar("i32", ROW_ALIGNMENT if variant.aligned_keys else 1)
    dropout = Dropout(_pointer(torch.int32), _COUNT, _FLOAT)
    masks = tuple(map(_table, variant.masks or (None,)))
    alibi = _table(TableKind(Access.SCATTERED, torch.float32))
    return {
        **dict.fromkeys(("query", "key", "value", "output", "d_output", "d_query"), view),
        **dict.fromkeys(("statistics", "d_lse", "row_terms", "sinks"), _pointer(torch.float32)),
        "terms": terms,
        "operands": Operands(view, view, view, view, terms),
        "results": KeyGradients(view, view, _COUNT, sums, sums),
        "key_programs": _COUNT,
        "d_bias": BiasGradient(_pointer(variant.d_bias_dtype or torch.float32, 8), _COUNT, _COUNT, _COUNT, _COUNT),
        "split": Split(_COUNT, _COUNT, _pointer(torch.float32, variant.alignment), _pointer(torch.float32)),
        **dict.fromkeys(
            ("lists", "query_lists"), Lists(_pointer(torch.int32), _STRIDE, _STRIDE, _STRIDE, _COUNT, _COUNT)
        ),
        "listing": Listing(_pointer(torch.int32), _COUNT, _COUNT, _COUNT, _COUNT),
        "masks": masks,
        "scoring": Scoring(_FLOAT, _FLOAT, _FLOAT, masks, _table(variant.bias), alibi, dropout),
        "sizes": Sizes(
            _COUNT, _COUNT, _COUNT, _COUNT, keys, Band(*[_COUNT] * 4), _pointer(torch.int64), _COUNT, _COUNT
        ),
        **dict.fromkeys(("scores", "d_weights"), _pointer(torch.float32, ROW_ALIGNMENT)),
        **dict.fromkeys(("weights", "d_scores"), _pointer(variant.dtype, ROW_ALIGNMENT)),
        "rows": Rows(_COUNT, _Scalar("i32", ROW_ALIGNMENT)),
    }


def _types(parameter: Any) -> Any:
    if isinstance(parameter, tuple):
        return getattr(type(parameter), "_make", tuple)(map(_types, parameter))
    return parameter.type if isinstance(parameter, _Scalar) else "constexpr"


def _leaves(parameter: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Any]]:
    if isinstance(parameter, tuple):
        for index, field in enumerate(parameter):
            yield from _leaves(field, (*path, index))
    else:
        yield path, parameter


def source(build: Build, specs: tuple[Spec, ...]) -> ASTSource:
    function = FUNCTIONS[build.role]
    known = _parameters(build.variant) | dict(zip(("spec", "key_spec"), specs, strict=False))
    parameters = {name: known[name] for name in function.arg_names}
    leaves = dict(_leaves(tuple(parameters.values())))
    return ASTSource(
        function,
        {name: _types(parameter) for name, parameter in parameters.items()},
        {path: leaf.value for path, leaf in leaves.items() if not isinstance(leaf, _Scalar)},
        {
            path: [["tt.divisibility", leaf.divisor]]
            for path, leaf in leaves.items()
            if isinstance(leaf, _Scalar) and leaf.divisor > 1
        },
    )
