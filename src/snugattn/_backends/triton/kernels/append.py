"""Writes new keys and values into a KV cache, after those that each sequence holds."""

import triton
import triton.language as tl

from .common import paging
from .common.mask_loads import Table
from .common.pdl import wait_for_inputs
from .common.seqlen import QUERIES, Sizes, find_sequence, held_keys, inside, sequence_at
from .common.spec import Head, Spec


@triton.jit
def _element_pointers(
    tensor: Table, outer: tl.tensor, heads: tl.tensor, row: tl.tensor, features: tl.tensor
) -> tl.tensor:
    offset = tl.cast(outer, tl.int64) * tensor.batch_stride + tl.cast(row, tl.int64) * tensor.query_stride
    return tensor.pointer + offset + heads.to(tl.int64) * tensor.head_stride + features.to(tl.int64) * tensor.key_stride


@triton.jit
def _copy(
    source: Table, target: Table, token: tl.tuple, slot: tl.tuple, heads: tl.tensor, wanted: tl.tensor, head: Head
) -> None:
    features = tl.arange(0, 2 * head.main if head.tail > 0 else head.main)[None, :]
    wanted = wanted & (features < head.size)
    rows = tl.load(_element_pointers(source, token[0], heads, token[1], features), mask=wanted)
    tl.store(_element_pointers(target, slot[0], heads, slot[1], features), rows, mask=wanted)


@triton.jit
def attention_append(
    new_key: Table, new_value: Table, key_cache: Table, value_cache: Table, sizes: Sizes, spec: Spec
) -> None:
    """A CTA owns `block_q` key heads of one token. The tensors are `Table`s, since they may have any four strides."""
    wait_for_inputs(spec)
    key_heads = sizes.heads // sizes.group
    groups = tl.cdiv(key_heads, spec.block_q)
    heads = tl.program_id(0) % groups * spec.block_q + tl.arange(0, spec.block_q)[:, None]
    batch = tl.program_id(0) // groups // sizes.queries
    row = tl.program_id(0) // groups % sizes.queries
    index = find_sequence(sizes, batch, QUERIES, row, 1, 0, spec) if spec.packed else 0
    sequence = sequence_at(sizes, batch, index, spec)
    position = held_keys(sizes, sequence.index) + row - sequence.queries.first
    has_slot = inside(sequence.queries, row) & inside(sequence.keys, position)
    if spec.paged:
        page = paging.load_pages(sizes.table, sequence, position, spec)
        has_slot = has_slot & paging.exists(sizes.table, page)
        slot = (page, paging.page_and_slot(sizes.table, position, spec)[1])
    else:
        slot = (sequence.index, position)
    if has_slot:
        _copy(new_key, key_cache, (batch, row), slot, heads, heads < key_heads, spec.qk)
        _copy(new_value, value_cache, (batch, row), slot, heads, heads < key_heads, spec.v)
