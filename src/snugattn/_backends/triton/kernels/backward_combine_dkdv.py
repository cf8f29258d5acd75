"""Adds up the partial dK and dV that the splits of a dK/dV pass leave, in a fixed order.

The first `whole_heads` of all batches' key heads were not split. The partial sums have a head for each split of each of
the others, split by split.
"""

import triton
import triton.language as tl

from .backward_dkdv import KeyGradients
from .common.pdl import wait_for_inputs
from .common.seqlen import Sizes, up_to
from .common.spec import Head, Spec
from .common.tile_ops import View, added, head_matrix, load_tile, store_tile, zeros


@triton.jit
def _sum_into(
    target: View, partial: View, splits: tl.tensor, whole_heads: tl.tensor, sizes: Sizes, head: Head, spec: Spec
) -> None:
    tiles, key_heads, keys = tl.cdiv(sizes.keys, spec.block_k), sizes.heads // sizes.group, up_to(sizes.keys)
    split_head, first_key = tl.program_id(0) // 2 // tiles, tl.program_id(0) // 2 % tiles * spec.block_k
    acc = zeros(spec.block_k, head)
    for split in tl.range(splits, loop_unroll_factor=4):
        rows = head_matrix(partial, 0, split * (sizes.batches * key_heads - whole_heads) + split_head, keys)
        acc = added(acc, load_tile(rows, first_key, spec.block_k, head, True))
    flat_head = whole_heads + split_head
    store_tile(head_matrix(target, flat_head // key_heads, flat_head % key_heads, keys), first_key, acc, head)


@triton.jit
def attention_combine_dkdv(results: KeyGradients, whole_heads: tl.tensor, sizes: Sizes, spec: Spec) -> None:
    """Even CTAs add up a tile of dK, odd ones a tile of dV."""
    wait_for_inputs(spec)
    if tl.program_id(0) % 2 == 0:
        _sum_into(results.d_key, results.partial_d_key, results.splits, whole_heads, sizes, spec.qk, spec)
    else:
        _sum_into(results.d_value, results.partial_d_value, results.splits, whole_heads, sizes, spec.v, spec)
