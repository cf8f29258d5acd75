"""Turns a build into the constexprs of `Spec`, in kernels/common/spec.py."""

import math
from typing import Any, NamedTuple

import torch
import triton.language as tl

from ..._core import mask_bits
from ..._core.functions.recording import KEY, QUERY
from ..runtime.kernel_set import KernelRole
from .functions import source
from .functions.expressions import Target
from .jit import jitted
from .kernels.build_block_lists import RULE_ROWS
from .kernels.common.spec import Head, Spec, TableForm
from .variant import (
    BACKWARDS,
    FORWARDS,
    INT8_FEATURES,
    LISTS,
    SCANNED_TILES,
    Access,
    Build,
    Role,
    TableKind,
    Tile,
    Variant,
    pieces,
)

# The flags that a `Variant` hands on under the same name.
_FLAGS = [name for name in Spec._fields if isinstance(Variant._field_defaults.get(name), bool)]
_SMALLEST_SCALAR_PAGE = 16  # smaller pages are so many to a tile that each key looks up its own
_LARGEST_CHAINED_HEAD = 64  # at 128 whole rows spill, and are up to 3% slower (an H200 running sm_86's code)
_HALVED = 128  # the width of a piece that may be held as two


class Dialect(NamedTuple):
    """What the kernels do differently from one maker's cards to another's. The defaults are the interpreter's."""

    split_floats: bool = True  # a float32 matmul is made of three TF32 ones
    multiplies_bfloat16: bool = False  # so that it may be made of six bfloat16 ones instead
    vector_lse_delta: bool = True  # one load reads a query's whole record
    pdl: bool = False  # programmatic dependent launch
    approximate_tanh: bool = False
    lane_sums: bool = True
    transposes_floats: bool = True
    vector_atomics: bool = False
    halves_heads: bool = False  # see `_heads`
    takes_ptx: bool = False  # inline PTX can be compiled
    warp_mma: bool = False  # each warp makes its own matmuls, as on Ampere


def _cells(size: int, block: int) -> int:
    """A power of two that covers the blocks under any tile of this size."""
    latest_start = block - math.gcd(size, block)  # within a block
    most = (latest_start + size - 1) // block + 1
    return 1 << (most - 1).bit_length()


def _table_form(kind: TableKind | None, tile: Tile, listed: bool = False) -> TableForm:
    access, block = (kind.access, kind.block) if kind else (None, 1)
    per_query = access is not Access.ONE_ROW
    rows, columns = _cells(tile.queries, block) if per_query else 1, _cells(tile.keys, block)
    if access is Access.BITS:
        columns = -(-tile.keys // mask_bits.WORD)
    # A listed tile that lies within one of a layout's blocks is visible, so the layout need not be read again.
    present = kind is not None and not (listed and rows == columns == 1)
    unit_stride, bits = access is not Access.SCATTERED, access is Access.BITS
    return TableForm(*map(tl.constexpr, (present, per_query, unit_stride, bits, block, rows, columns)))


def _tiles_at_once(variant: Variant, tile: Tile) -> int:
    """The tiles that a block-list kernel reads at once: as many as keep a thread's share of them in its registers."""
    forms = [(_table_form(kind, tile), kind.access is Access.VECTORS) for kind in variant.masks]
    loads = [form.rows.value * form.columns.value // (4 if vectors else 1) for form, vectors in forms]
    loads += [RULE_ROWS.value * max(tile.queries, tile.keys)] * (variant.rule is not None)
    return min(max(tile.warps * 32 * 16 // max(loads), 1), 256)


def _masks_read(role: KernelRole, variant: Variant) -> str:
    """When a kernel reads its dense masks; kernels/common/scores.py says what each answer means."""
    if not any(kind.block == 1 and kind.access not in (Access.ONE_ROW, Access.BITS) for kind in variant.masks):
        return "never"
    if role not in (Role.FORWARD, Role.DECODE):
        return "when applied"
    return "ahead" if any(kind.access is Access.VECTORS for kind in variant.masks) else "early"


def _lse_delta_load(variant: Variant, tile: Tile) -> int:
    """The floats of a query's record that one load reads.

    A load with fewer elements than threads is repeated by several threads, so then even the unused ones are read.
    """
    return 4 if 2 * tile.queries < 32 * tile.warps and variant.head_size <= 128 else 2


def _precision(role: KernelRole, variant: Variant, tile: Tile, dialect: Dialect) -> str:
    """The precision of matmuls. It is never Triton's default, which is TF32 whatever PyTorch's setting.

    A single token has too few scores for their errors to average out, so decoding takes the more exact bf16x6, which is
    no slower there (H100). It does so only on a cache, since a backward would need scores with forward's very bits.
    """
    if variant.dtype != torch.float32 or not dialect.split_floats:
        return "ieee"
    if variant.allow_tf32:
        return "tf32"
    decodes_on_a_cache = role is Role.DECODE and tile.queries == 16 and variant.cache is not None
    return "bf16x6" if decodes_on_a_cache and dialect.multiplies_bfloat16 else "tf32x3"


def _transposes_values(variant: Variant, tile: Tile) -> bool:
    """Whether float32 values are loaded transposed. It pays once each thread reads 16: by 16% at head 80 (H200)."""
    return variant.dtype == torch.float32 and tile.keys * pieces(variant.value_size)[0] >= 16 * 32 * tile.warps


def _narrowest_values(role: KernelRole, variant: Variant, tile: Tile) -> int:
    """The least width of a piece of the values.

    Warps split a 16-row matmul by its columns, but with a 16 x 16 piece each warp would compute all of it.
    """
    return 32 if role is Role.DECODE and tile.queries == 16 and variant.dtype != torch.float32 else 16


def _head(size: int, narrowest: int = 16) -> Head:
    return Head(*map(tl.constexpr, (size, *pieces(size, narrowest))))


def _halved(head: Head, width: int = _HALVED) -> Head:
    is_one_piece = (head.main.value, head.tail.value) == (width, 0)
    return Head(head.size, *[tl.constexpr(width // 2)] * 2) if is_one_piece else head


def _heads(role: KernelRole, variant: Variant, tile: Tile, dialect: Dialect, loops_over_queries: bool) -> list[Head]:
    """The pieces of the queries and keys, and of the values."""
    qk = _head(variant.head_size, INT8_FEATURES if variant.int8 else 16)
    v = _head(variant.value_size, _narrowest_values(role, variant, tile))
    # Where an accumulator is wider than it is tall, Triton splits it among the warps by columns, and so sends the
    # weights through shared memory. The dK/dV pass has too few registers to do otherwise.
    if dialect.halves_heads and tile.queries == _HALVED // 2 and not loops_over_queries:
        return [_halved(qk), _halved(v)]
    if variant.int8 and role is Role.FORWARD:  # whose accumulator is wider than it is tall at head size 256
        return [qk, _halved(v, 2 * tile.queries)]
    sums_apart = _precision(role, variant, tile, dialect) in ("tf32x3", "bf16x6")  # as `add_matmul_nt` does the pieces
    return [_halved(qk) if sums_apart else qk, v]


def _gains_by_chaining(role: KernelRole, variant: Variant, tile: Tile, loops_over_queries: bool) -> bool:
    """Whether Triton, once it sees that the matmuls are chained, gives each warp whole rows that it has room for."""
    rows, head = tile.keys if loops_over_queries else tile.queries, max(variant.head_size, variant.value_size)
    has_room = rows >= max(16 * tile.warps, head) and head <= _LARGEST_CHAINED_HEAD
    return has_room and role in (Role.FORWARD, Role.BACKWARD) and variant.dtype != torch.float32


def _functions(role: KernelRole, variant: Variant, tile: Tile, dialect: Dialect, over_queries: bool) -> dict[str, Any]:
    """The fields of `Spec` for the mask function and the score function."""
    over_queries = over_queries or role is Role.D_QUERY_LIST
    looped, step = (QUERY, tile.queries) if over_queries else (KEY, tile.keys)
    target = Target(looped, step, variant.dtype != torch.float32, dialect.takes_ptx)
    rule, score, learns = variant.rule, variant.score, variant.learns and not over_queries
    return {
        "has_rule": rule is not None,
        "has_score": score is not None,
        "learns": learns,
        "rule": rule is not None and jitted(source.of_rule(rule, target)),
        "score": score is not None and jitted(source.of_score(score, target)),
        "score_gradient": score is not None
        and role is Role.BACKWARD
        and jitted(source.of_gradient(score, target, tile.queries * learns)),
    }


def _spec(role: KernelRole, variant: Variant, tile: Tile, dialect: Dialect, loops_over_queries: bool) -> Spec:
    qk, v = _heads(role, variant, tile, dialect, loops_over_queries)
    listed = role in (*FORWARDS, *BACKWARDS) and (
        variant.masked_per_query if loops_over_queries else bool(variant.masks or variant.rule)
    )
    listed = listed and not variant.trims
    masks = tuple(_table_form(kind, tile, listed) for kind in variant.masks or (None,))
    tested = variant.rule is not None or any(form.present.value for form in masks)
    all_inner = listed and variant.whole_tiles and not (tested or variant.left or variant.right)
    all_inner = all_inner and (tile.one_loop or not loops_over_queries)  # else the edge's loop serves shifted rows
    page_size = variant.cache.page_size if variant.cache else 0
    paged = variant.cache is not None and variant.cache.pages is not None
    one_loop, branches = tile.one_loop or tested or paged, variant.sparse or variant.right or variant.int8
    may_chain = dialect.warp_mma and _gains_by_chaining(role, variant, tile, loops_over_queries)
    constants = {
        "cached": variant.cache is not None,
        "paged": paged,
        "page_size": page_size,
        "tile_pages": -(-tile.keys // page_size) if page_size >= _SMALLEST_SCALAR_PAGE else 0,
        "block_q": tile.queries,
        "block_k": tile.keys,
        "block_d": tile.features,
        "mask_count": len(variant.masks),
        "loops_over_queries": loops_over_queries,
        "transposed": loops_over_queries and role is not Role.D_BIAS,
        "one_loop": one_loop,
        "all_inner": all_inner,
        "branches": branches,
        "chains_matmuls": variant.int8 or (may_chain and one_loop and branches),
        "listed": listed,
        "by_length": listed and variant.by_length,
        "scanned_keys": SCANNED_TILES * tile.keys if variant.trims else 0,
        "prefetches_bias": role is Role.DECODE and variant.one_bias_row and not listed,
        "masks_read": _masks_read(role, variant),
        "tiles_at_once": _tiles_at_once(variant, tile) if role in LISTS else 0,
        "lane_sums": (dialect.lane_sums or variant.int8) and tile.queries >= 16 * tile.warps,
        "lse_delta_load": _lse_delta_load(variant, tile) if dialect.vector_lse_delta else 1,
        "pdl": dialect.pdl,
        "vector_atomics": dialect.vector_atomics,
        "precision": _precision(role, variant, tile, dialect),
        "folds_query_scale": variant.folds_query_scale,
        "scale_doublings": max(16 * tile.warps // tile.keys, 1).bit_length() - 1 if variant.int8 else 0,
        "takes_ptx": dialect.takes_ptx,
        "transposes_values": dialect.transposes_floats and not paged and _transposes_values(variant, tile),
        "approximate_tanh": dialect.approximate_tanh and variant.dtype != torch.float32,
        "aligned": bool(variant.masks or variant.bias or variant.rule or variant.score),
        **{name: getattr(variant, name) for name in _FLAGS},
        **_functions(role, variant, tile, dialect, loops_over_queries),
    }
    return Spec(
        qk=qk,
        v=v,
        int8_keys=Head(qk.main + qk.tail, qk.main, qk.tail),
        masks=(*masks, tl.constexpr(0)),
        bias=_table_form(variant.bias, tile),
        bias_tangent=_table_form(variant.bias_tangent, tile),
        **{name: tl.constexpr(value) for name, value in constants.items()},
    )


def specs_of(build: Build, dialect: Dialect) -> tuple[Spec, ...]:
    """The kernel's last arguments: its `Spec`, and a second one for a dK/dV pass or for int8's second main loop."""
    role, variant, tile = build
    first = _spec(role, variant, tile, dialect, role is Role.D_BIAS)
    if variant.int8 and role is Role.FORWARD:  # that loop is rare, so it is kept small
        changes = {"half_values": False, "one_loop": True, "branches": False}
        return first, first._replace(**{name: tl.constexpr(value) for name, value in changes.items()})
    return (first, _spec(role, variant, tile.of_dkdv(), dialect, True)) if tile.dkdv else (first,)
