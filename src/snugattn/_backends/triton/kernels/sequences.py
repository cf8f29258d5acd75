"""Which sequence a program works on. Kernels take every length from a `Sequence`, never from the tensors' sizes."""

from typing import NamedTuple

import triton
import triton.language as tl

from .spec import Spec


class Sizes(NamedTuple):
    batches: tl.tensor
    heads: tl.tensor
    group: tl.tensor  # query heads per key head
    queries: tl.tensor
    keys: tl.tensor
    bottom_right: tl.tensor  # 1 when the last query lines up with the last key, 0 when the first ones do


class Sequence(NamedTuple):
    batch: tl.tensor
    queries: tl.tensor
    keys: tl.tensor
    diagonal: tl.tensor  # query i lines up with key i + diagonal


@triton.jit
def sequence_at(sizes: Sizes, batch: tl.tensor) -> Sequence:
    return Sequence(batch, sizes.queries, sizes.keys, (sizes.keys - sizes.queries) * sizes.bottom_right)


@triton.jit
def query_program(program: tl.tensor, sizes: Sizes, spec: Spec) -> tl.tuple:
    """(sequence, head, key head, first query) of a program that owns one tile of queries.

    Grids have one axis, because the other two stop at 65535. The tiles of a head are neighbours in it, so that they
    find its keys in the cache.
    """
    tiles = tl.cdiv(sizes.queries, spec.block_q)
    slot = program // tiles
    tile = program % tiles
    if spec.causal:
        tile = tiles - 1 - tile  # the longest rows start first
    head = slot % sizes.heads
    key_head = head // sizes.group if spec.grouped else head
    return sequence_at(sizes, slot // sizes.heads), head, key_head, tile * spec.block_q


@triton.jit
def key_program(program: tl.tensor, sizes: Sizes, spec: Spec) -> tl.tuple:
    """(part, sequence, key head, first key) of a program that owns one tile of keys, for one part of the queries."""
    tiles = tl.cdiv(sizes.keys, spec.block_k)
    key_heads = sizes.heads // sizes.group
    slot = program // tiles // key_heads
    sequence = sequence_at(sizes, slot % sizes.batches)
    return slot // sizes.batches, sequence, program // tiles % key_heads, program % tiles * spec.block_k


@triton.jit
def head_number(sizes: Sizes, sequence: Sequence, head: tl.tensor) -> tl.tensor:
    """The head's place in a dense (batch, head, ...) buffer."""
    return tl.cast(sequence.batch, tl.int64) * sizes.heads + head
