"""The part of a problem that kernels are compiled for. Lengths, batch sizes and strides are not part of it."""

from __future__ import annotations

import enum
import math
from typing import NamedTuple

import torch

from ..._problem import Problem, TableLayout

ROW_ALIGNMENT = 16  # elements, for rows as long as the keys to move as vectors


class Role(enum.Enum):
    """What a kernel computes. The values are the names that users see."""

    FORWARD = "forward"
    PREPARE = "backward row terms"
    BACKWARD = "backward dQ dK dV"
    SUM = "backward sum"
    D_BIAS = "backward dBias"
    # Wide heads have these two in place of all the above.
    SOFTMAX = "forward softmax"
    D_SOFTMAX = "backward softmax"


class Access(enum.Enum):
    """How a mask or bias can be read."""

    ONE_ROW = "one row for all queries"
    VECTORS = "aligned rows"
    ROWS = "unaligned rows"
    SCATTERED = "any strides"


class TableKind(NamedTuple):
    access: Access
    dtype: torch.dtype


class Variant(NamedTuple):
    dtype: torch.dtype
    head_size: int
    value_size: int
    folded: bool = True  # see kernels/scores.py
    causal: bool = False
    grouped: bool = False
    dropout: bool = False
    mask: TableKind | None = None
    bias: TableKind | None = None
    lse_gradient: bool = False
    d_bias_dtype: torch.dtype | None = None

    @property
    def aligned_keys(self) -> bool:
        """Whether the kernels count on a number of keys that is a multiple of ROW_ALIGNMENT."""
        return any(kind is not None and kind.access is Access.VECTORS for kind in (self.mask, self.bias))

    @property
    def alignment(self) -> int:
        """In elements: what every row of the query, key and value starts on a multiple of."""
        return math.gcd(16 // self.dtype.itemsize, self.head_size, self.value_size)

    def for_role(self, role: Role) -> Variant:
        """Without what the role ignores, so that more calls share its kernel."""
        if role in (Role.SOFTMAX, Role.D_SOFTMAX):
            return Variant(self.dtype, 1, 1)
        bare = Variant(self.dtype, self.head_size, self.value_size)
        if role is Role.SUM:
            return bare
        if role is Role.PREPARE:
            return bare._replace(folded=self.folded, lse_gradient=self.lse_gradient)
        return self._replace(lse_gradient=False, d_bias_dtype=self.d_bias_dtype if role is Role.D_BIAS else None)


class Tile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    key_pass: tuple[int, int] | None = None  # (queries, keys) of backward's dK/dV pass
    one_loop: bool = False  # for the walk over the keys; see kernels/bounds.py

    def __str__(self) -> str:
        shapes = [(self.queries, self.keys), *([self.key_pass] if self.key_pass else [])]
        stages = "1 stage" if self.stages == 1 else f"{self.stages} stages"
        return f"{' and '.join(f'{q} x {k}' for q, k in shapes)} tiles, {self.warps} warps, {stages}"

    def of_key_pass(self) -> Tile:
        assert self.key_pass is not None
        return self._replace(queries=self.key_pass[0], keys=self.key_pass[1], key_pass=None, one_loop=False)


class Build(NamedTuple):
    """All that decides one kernel's code, the target apart."""

    role: Role
    variant: Variant
    tile: Tile


def _table_kind(table: TableLayout | None, keys: int) -> TableKind | None:
    if table is None:
        return None
    *outer, query_stride, key_stride = table.strides
    if key_stride != 1 and keys > 1:
        return TableKind(Access.SCATTERED, table.dtype)
    if query_stride == 0:
        return TableKind(Access.ONE_ROW, table.dtype)
    aligned = table.aligned and all(n % ROW_ALIGNMENT == 0 for n in (*outer, query_stride, keys))
    return TableKind(Access.VECTORS if aligned else Access.ROWS, table.dtype)


def d_bias_form(problem: Problem) -> tuple[tuple[int, ...], torch.dtype]:
    """The shape and dtype that the bias-gradient kernel writes.

    A bias without a query or key axis would leave too few programs if they summed over batches and heads as well.
    Its gradient per head is only linear in the length, so that is stored and summed afterwards.
    """
    assert problem.bias is not None
    rest = problem.bias.shape[2:]
    if rest == (problem.queries, problem.keys):
        return problem.bias.shape, problem.bias.dtype
    return (problem.batches, problem.heads, *rest), torch.float32


def variant_of(problem: Problem) -> Variant:
    options = problem.options
    return Variant(
        problem.dtype,
        problem.head_size,
        problem.value_size,
        # Folding rounds scale * log2(e) apart from the peak, which float32 results would show.
        folded=problem.bias is None and problem.dtype != torch.float32 and 2.0**-60 < options.scale < 2.0**60,
        causal=options.causal is not None,
        grouped=problem.group > 1,
        dropout=options.dropout > 0,
        mask=_table_kind(problem.mask, problem.keys),
        bias=_table_kind(problem.bias, problem.keys),
        lse_gradient=options.return_lse,
        d_bias_dtype=d_bias_form(problem)[1] if problem.needs.bias else None,
    )


def pieces(size: int) -> tuple[int, int]:
    """Two widths, each a power of two from 16 up or 0, that together cover a head."""
    whole = max(1 << (size - 1).bit_length(), 16)
    main = whole // 2
    tail = max(1 << (size - main - 1).bit_length(), 16)
    return (whole, 0) if main + tail >= whole else (main, tail)
