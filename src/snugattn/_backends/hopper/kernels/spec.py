"""The compile-time constants of a kernel, and where its tiles start."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.experimental.gluon import language as gl

from ...triton.kernels.common.seqlen import Range
from ...triton.kernels.common.spec import Head
from ..heuristics import tile_shapes

ROWS = gl.constexpr(tile_shapes.ROWS)


class SequenceForm(NamedTuple):
    """The fields of the portable `Spec` that its seqlen.py reads."""

    lengths: gl.constexpr  # each batch has its own number of keys
    packed: gl.constexpr  # sequences are packed end to end (varlen)
    cached: gl.constexpr = gl.constexpr(False)
    aligned: gl.constexpr = gl.constexpr(False)


class HopperSpec(NamedTuple):
    """All that a Hopper kernel is specialised for."""

    dtype: gl.constexpr  # of Q, K and V: float16 or bfloat16
    qk: Head  # the head dimension of queries and keys
    v: Head  # the head dimension of values, as they are loaded
    output: Head  # the same, as forward accumulates it: a tail of 8 is too narrow for TMA, but not for wgmma
    sequences: SequenceForm
    warpgroups: gl.constexpr  # how many consumer warpgroups a CTA has
    block_q: gl.constexpr  # queries that a forward CTA owns, or in each step of backward
    block_k: gl.constexpr  # keys in each step of forward, or that a backward CTA owns
    stages: gl.constexpr  # the depth of the shared-memory pipeline
    registers: gl.constexpr  # for each thread of a consumer
    rows_in_registers: gl.constexpr  # a consumer keeps its own rows (Q, or K and V) in registers, not in shared memory
    splits_keys: gl.constexpr  # in forward's last wave, the consumers may share 64 queries and split the keys
    left: gl.constexpr  # the band has a left bound, as a sliding window has
    causal: gl.constexpr  # the band has a right bound
    listed: gl.constexpr  # forward follows the block lists of a block-sparse layout
    tabled: gl.constexpr  # the work tiles come from a table; see tile_table.py
    padding_masks: gl.constexpr  # how many bool masks there are, each with one row for all queries
    bias: gl.constexpr  # there is a bias, with one row for all queries
    key_rows: gl.constexpr  # there is such a mask or bias; see key_rows.py
    softcap: gl.constexpr  # scores are capped by tanh
    sinks: gl.constexpr  # each head has an attention sink in its softmax denominator
    int8: gl.constexpr  # Q @ K.T is in int8; see forward_int8.py
    folds_query_scale: gl.constexpr  # a query's int8 scale is folded into its row's gain
    shares_scales: gl.constexpr  # and so are the keys', of which each thread meets only two in a tile
    lse_gradient: gl.constexpr  # the log-sum-exp has a gradient too
    one_key_tile: gl.constexpr  # one backward CTA has all of a head's keys, so it writes dQ with no accumulator
    loads_base_early: gl.constexpr  # backward loads `MINUS_BASE` while its first matmul runs, in 16 more registers
    dq_by_consumers: gl.constexpr  # backward's consumers compute dQ, half of its features each, and not the producer
    dq_chunk: gl.constexpr  # features of dQ that backward computes at a time
    dq_by_tma: gl.constexpr  # dQ's first 64 features reach the accumulator by TMA, through shared memory


@triton.jit
def tile_start(rows: Range, first: tl.tensor, count: tl.constexpr) -> tl.tensor:
    """The row from which the tile of `count` rows at `first` is loaded.

    A ragged tile is moved back until it ends with the sequence, so that the rows beyond, which may hold NaN, are never
    read. Those before `first` are then masked, and TMA gives zeros for any before the sequence.
    """
    return tl.minimum(first, rows.stop - count)


@triton.jit
def query_tile_start(queries: Range, first: tl.tensor, spec: HopperSpec) -> tl.tensor:
    """`tile_start` for 64 queries. Unless they are packed they end with the tensor, beyond which TMA gives zeros."""
    return tile_start(queries, first, ROWS) if spec.sequences.packed else first
