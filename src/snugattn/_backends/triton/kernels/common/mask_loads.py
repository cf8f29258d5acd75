"""Loads from masks and biases, which are tables along the scores' axes."""

from typing import NamedTuple

import triton
import triton.language as tl

from ....._core import mask_bits
from .elementwise import as_flag
from .seqlen import Sizes
from .spec import Spec, TableForm

WORD = tl.constexpr(mask_bits.WORD)  # keys in one element of a mask that is stored as bits


class Table(NamedTuple):
    """A (batch, head, query, key) tensor, such as a mask or a bias. A broadcast axis has stride 0."""

    pointer: tl.tensor
    batch_stride: tl.tensor
    head_stride: tl.tensor
    query_stride: tl.tensor
    key_stride: tl.tensor


class HeadTable(NamedTuple):
    """One head of a `Table`. For packed GQA heads, `pointer` may be a column with each row's head."""

    pointer: tl.tensor
    query_stride: tl.tensor
    key_stride: tl.tensor


@triton.jit
def head_table(table: Table, batch: tl.tensor, head: tl.tensor) -> HeadTable:
    offset = tl.cast(batch, tl.int64) * table.batch_stride + tl.cast(head, tl.int64) * table.head_stride
    return HeadTable(table.pointer + offset, table.query_stride, table.key_stride)


@triton.jit
def element_pointers(table: HeadTable, form: TableForm, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    pointers = table.pointer + (columns if form.unit_stride else columns.to(tl.int64) * table.key_stride)
    if form.per_query:
        pointers = pointers + rows.to(tl.int64) * table.query_stride
    return pointers


@triton.jit
def load_elements(
    table: HeadTable, form: TableForm, sizes: Sizes, queries: tl.tensor, keys: tl.tensor, wanted: tl.tensor
) -> tl.tensor:
    """Loads the element for each query and key, or 0 outside the tensors and where it is not `wanted`."""
    wanted = (keys < sizes.keys) & as_flag(wanted)
    if form.per_query:
        wanted = wanted & (queries < sizes.queries)
    return tl.load(element_pointers(table, form, queries, keys), mask=wanted, other=0)


@triton.jit
def word_pointers(table: HeadTable, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Pointers into a mask that is stored as bits, in which the words of neighbouring queries are adjacent."""
    return table.pointer + tl.cast(columns, tl.int64) * table.key_stride + rows


@triton.jit
def load_bit_mask(
    mask: HeadTable, form: TableForm, sizes: Sizes, queries: tl.tensor, keys: tl.tensor, first_key: tl.tensor
) -> tl.tensor:
    """Whether each query sees each key, in a tile that begins at `first_key`. A query has one load for each word."""
    word = tl.cast(0, tl.int32)
    for index in tl.static_range(form.columns):
        column = first_key // WORD + index
        wanted = (queries < sizes.queries) & as_flag(column * WORD < sizes.keys)
        found = tl.load(word_pointers(mask, queries, column), mask=wanted, other=0)
        word = found if index == 0 else tl.where(keys - first_key >= index * WORD, found, word)
    return (word & (1 << (keys & (WORD - 1)))) != 0


@triton.jit
def load_block_mask(
    layout: HeadTable, form: TableForm, sizes: Sizes, queries: tl.tensor, keys: tl.tensor, start: tl.tensor, spec: Spec
) -> tl.tensor:
    """Whether each query and key is in a visible block of a block-sparse layout.

    The tile begins at `start` on the main loop's axis. Each owned row gathers its few blocks into the bits of a word,
    which spares the tile a load for every element.
    """
    first = start // form.block
    word = tl.cast(0, tl.int32)
    for bit in tl.static_range(form.rows if spec.loops_over_queries else form.columns):
        rows = first + bit if spec.loops_over_queries else queries // form.block
        columns = keys // form.block if spec.loops_over_queries else first + bit
        wanted = as_flag(rows < tl.cdiv(sizes.queries, form.block)) & as_flag(columns < tl.cdiv(sizes.keys, form.block))
        found = tl.load(element_pointers(layout, form, rows, columns), mask=wanted, other=0)
        word = word | ((found != 0).to(tl.int32) << bit)
    return (word & (1 << ((queries if spec.loops_over_queries else keys) // form.block - first))) != 0
