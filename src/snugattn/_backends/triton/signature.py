"""A build as Triton's compiler takes it: the kernel, and each argument's type and divisor.

Stating these ourselves, where Triton would infer them from one call's values, is what allows compiling for a card
that is not here, and keeps a length that happens to be 1 or a multiple of 16 from causing another compile.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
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
from .kernels.spec import Spec
from .kernels.tables import Table
from .kernels.terms import Operands, attention_prepare
from .kernels.views import View
from .variant import ROW_ALIGNMENT, Access, Build, Role, TableKind, Variant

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

_POINTERS = {
    torch.bool: "*u8",
    torch.int32: "*i32",
    torch.int64: "*i64",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.float32: "*fp32",
}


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


def _parameters(variant: Variant) -> dict[str, Any]:
    """Every kernel's run-time parameters, by name."""
    view, sums = _view(variant.dtype, variant.alignment), _view(torch.float32, variant.alignment)
    terms = _pointer(torch.float32, 4)
    keys = _Scalar("i32", ROW_ALIGNMENT if variant.aligned_keys else 1)
    dropout = Dropout(_pointer(torch.int32), _COUNT, _FLOAT)
    masks = tuple(map(_table, variant.masks or (None,)))
    lists = Lists(_pointer(torch.int32), _STRIDE, _STRIDE, _STRIDE, _COUNT, _COUNT)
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
        "lists": lists,
        "query_lists": lists,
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
