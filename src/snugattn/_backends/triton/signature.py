"""A build as Triton's compiler takes it: the kernel, and each argument's type and divisor.

Stating these ourselves, where Triton would infer them from one call's values, is what allows compiling for a card
that is not here, and keeps a length that happens to be 1 or a multiple of 16 from causing another compile.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton.language as tl
from triton.compiler import ASTSource

from .kernels.backward import attention_backward
from .kernels.backward_bias import BiasGradient, attention_dbias
from .kernels.backward_keys import KeyGradients, attention_sum
from .kernels.dropout import Dropout
from .kernels.forward import attention_forward
from .kernels.rows import Rows, softmax_gradient_rows, softmax_rows
from .kernels.scores import Scoring, Table
from .kernels.sequences import Sizes
from .kernels.spec import Head, Spec, TableForm
from .kernels.terms import Operands, attention_prepare
from .kernels.views import View
from .variant import ROW_ALIGNMENT, Access, Build, Role, TableKind, Tile, Variant, pieces

FUNCTIONS = {
    Role.FORWARD: attention_forward,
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
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.float32: "*fp32",
}


class Dialect(NamedTuple):
    """What the kernels do differently from one maker's cards to another's. The defaults are NVIDIA's."""

    split_floats: bool = True
    wide_terms: bool = True
    early_launch: bool = False


@dataclass(frozen=True)
class _Scalar:
    type: str
    divisor: int = 1


_COUNT = _Scalar("i32")
_FLOAT = _Scalar("fp32")


def _pointer(dtype: torch.dtype, alignment: int = 1) -> _Scalar:
    return _Scalar(_POINTERS[dtype], min(alignment * dtype.itemsize, 16))


def _view(dtype: torch.dtype, alignment: int) -> View:
    return View(_pointer(dtype, alignment), *[_Scalar("i64", alignment)] * 3)


def _table(kind: TableKind | None) -> Table:
    alignment = ROW_ALIGNMENT if kind and kind.access is Access.VECTORS else 1
    stride = _Scalar("i64", alignment)
    return Table(_pointer(kind.dtype if kind else torch.bool, alignment), stride, stride, stride, _Scalar("i64"))


def _table_form(kind: TableKind | None) -> TableForm:
    access = kind.access if kind else None
    return TableForm(
        *map(tl.constexpr, (kind is not None, access is not Access.ONE_ROW, access is not Access.SCATTERED))
    )


def _spec(variant: Variant, tile: Tile, dialect: Dialect) -> Spec:
    qk, v = (Head(*map(tl.constexpr, (size, *pieces(size)))) for size in (variant.head_size, variant.value_size))
    return Spec(
        block_q=tl.constexpr(tile.queries),
        block_k=tl.constexpr(tile.keys),
        one_loop=tl.constexpr(tile.one_loop),
        edge_stages=tl.constexpr(tile.stages if tile.one_loop else 1),
        wide_terms=tl.constexpr(dialect.wide_terms),
        early_launch=tl.constexpr(dialect.early_launch),
        qk=qk,
        v=v,
        mask=_table_form(variant.mask),
        bias=_table_form(variant.bias),
        # Never Triton's default, which for float32 is TF32 whatever PyTorch's setting.
        precision=tl.constexpr("split" if dialect.split_floats and variant.dtype == torch.float32 else "ieee"),
        folded=tl.constexpr(variant.folded),
        causal=tl.constexpr(variant.causal),
        grouped=tl.constexpr(variant.grouped),
        dropout=tl.constexpr(variant.dropout),
        lse_gradient=tl.constexpr(variant.lse_gradient),
    )


def specs_of(build: Build, dialect: Dialect) -> tuple[Spec, ...]:
    """The kernel's last arguments."""
    tiles = (build.tile, build.tile.of_key_pass()) if build.tile.key_pass else (build.tile,)
    return tuple(_spec(build.variant, tile, dialect) for tile in tiles)


def _parameters(variant: Variant) -> dict[str, Any]:
    """Every kernel's run-time parameters, by name."""
    view, sums = _view(variant.dtype, variant.alignment), _view(torch.float32, variant.alignment)
    terms = _pointer(torch.float32, 4)
    keys = _Scalar("i32", ROW_ALIGNMENT if variant.aligned_keys else 1)
    dropout = Dropout(_pointer(torch.int32), _COUNT, _FLOAT)
    return {
        **dict.fromkeys(("query", "key", "value", "output", "d_output", "d_query"), view),
        **dict.fromkeys(("statistics", "d_lse", "row_terms"), _pointer(torch.float32)),
        "terms": terms,
        "operands": Operands(view, view, view, view, terms),
        "results": KeyGradients(view, view, _COUNT, _Scalar("i32", 16), sums, sums),
        "key_programs": _COUNT,
        "d_bias": BiasGradient(_pointer(variant.d_bias_dtype or torch.float32, 8), _COUNT, _COUNT, _COUNT, _COUNT),
        "scoring": Scoring(_FLOAT, _table(variant.mask), _table(variant.bias), dropout),
        "sizes": Sizes(_COUNT, _COUNT, _COUNT, _COUNT, keys, _COUNT),
        **dict.fromkeys(("scores", "d_weights"), _pointer(torch.float32, ROW_ALIGNMENT)),
        **dict.fromkeys(("weights", "d_scores"), _pointer(variant.dtype, ROW_ALIGNMENT)),
        "rows": Rows(_COUNT, _Scalar("i32", ROW_ALIGNMENT)),
    }


def _types(parameter: Any) -> Any:
    if isinstance(parameter, tuple):
        return type(parameter)(*map(_types, parameter))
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
