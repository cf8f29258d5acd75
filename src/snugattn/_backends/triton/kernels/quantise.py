"""The two kernels that prepare the keys and values for an int8 forward. A CTA owns a split of one sequence and head.

The first finds the keys' centre and the `Summary` of each split. The second combines those, and writes the smoothed
keys in int8, with their scales.

Any centre gives the same weights, and the mean gives the least error. But keys that a mask hides may hold anything, so
each key counts by the inverse square of its magnitude. A huge key then cannot drag the centre away from the others.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .common import int8
from .common.cta_tile import key_value_of
from .common.int8 import Quantised, Summary
from .common.pdl import wait_for_inputs
from .common.seqlen import Range, SeqlenInfo, Sizes, inside, sequence_at
from .common.spec import Head, Spec
from .common.tile_ops import View, added, load_tile, scaled, store_tile, zero_unless, zeros

_WEIGHED = tl.constexpr(2.0**45)  # larger keys have no weight, and the weights of smaller ones than 1 / this are equal


class KeySplit(NamedTuple):
    sequence: SeqlenInfo
    key_head: tl.tensor
    split: tl.tensor
    keys: Range
    records: tl.tensor  # of all the splits of its sequence and head


@triton.jit
def _own_split(quantised: Quantised, sizes: Sizes, spec: Spec) -> KeySplit:
    split, flat_head = tl.program_id(0) % quantised.splits, tl.program_id(0) // quantised.splits
    key_heads, sequences = sizes.heads // sizes.group, tl.maximum(sizes.sequences, 1)
    key_head, index, batch = (
        flat_head % key_heads,
        flat_head // key_heads % sequences,
        flat_head // key_heads // sequences,
    )
    sequence = sequence_at(sizes, batch, index, spec)
    keys = int8.stored_keys(sequence, spec)
    length = tl.cdiv(tl.cdiv(keys.stop - keys.first, spec.block_k), quantised.splits) * spec.block_k
    first = keys.first + split * length
    records = int8.record_at(quantised, sizes, batch, index, key_head, 0, spec.qk)
    return KeySplit(sequence, key_head, split, Range(first, tl.minimum(first + length, keys.stop)), records)


@triton.jit
def _column_sums(tile: tl.tuple) -> tl.tuple:
    sums = (tl.sum(tile[0], 0),)
    if len(tile) > 1:
        sums = (sums[0], tl.sum(tile[1], 0))
    return sums


@triton.jit
def _store_record(record: tl.tensor, centre: tl.tuple, weight: tl.tensor, summary: Summary, head: Head) -> None:
    for piece in tl.static_range(len(centre)):
        tl.store(record + piece * head.main + tl.arange(0, centre[piece].shape[0]), centre[piece])
    scalars = record + (head.main + head.tail)
    tl.store(scalars, weight)
    for field in tl.static_range(len(summary)):
        tl.store(scalars + 1 + field, summary[field])


@triton.jit
def summarise_keys(key: View, value: View, quantised: Quantised, sizes: Sizes, spec: Spec) -> None:
    """Writes the split's record, which has the weighted sum of its keys in place of a centre."""
    wait_for_inputs(spec)
    own = _own_split(quantised, sizes, spec)
    kv = key_value_of(key, value, own.sequence, own.key_head)
    sums = zeros(spec.block_k, spec.qk)
    weights = tl.full((spec.block_k,), 0.0, tl.float32)
    largest_key, largest_value, least_value = weights, weights, weights + float("inf")
    for start in tl.range(own.keys.first, own.keys.stop, spec.block_k, num_stages=3):
        k = load_tile(kv.key, start, spec.block_k, spec.qk, True)
        of_values = int8.row_magnitudes(load_tile(kv.value, start, spec.block_k, spec.v, True))
        of_keys = int8.row_magnitudes(k)
        counts = (of_keys > 0.0) & (of_keys < _WEIGHED)
        inverse = tl.where(counts, 1.0 / tl.maximum(of_keys, 1.0 / _WEIGHED), 0.0)
        sums = added(sums, zero_unless(scaled(k, (inverse * inverse)[:, None]), counts[:, None]))
        weights += inverse * inverse
        largest_key = tl.maximum(largest_key, tl.where(of_keys < float("inf"), of_keys, 0.0))
        largest_value = tl.maximum(largest_value, of_values)
        least_value = tl.minimum(least_value, tl.where(of_values > 0.0, of_values, float("inf")))
    summary = Summary(tl.max(largest_key, 0), tl.max(largest_value, 0), tl.min(least_value, 0))
    record = own.records + own.split * (spec.qk.main + spec.qk.tail + int8.SUMMARY_SCALARS)
    _store_record(record, _column_sums(sums), tl.sum(weights, 0), summary, spec.qk)


@triton.jit
def _combined(own: KeySplit, splits: tl.tensor, spec: Spec) -> tl.tuple:
    """Returns (the centre, its weight, the `Summary`) of the whole sequence. There are at most `block_q` splits."""
    width: tl.constexpr = spec.qk.main + spec.qk.tail
    records = own.records + tl.arange(0, spec.block_q) * (width + int8.SUMMARY_SCALARS)
    exists = tl.arange(0, spec.block_q) < splits
    sums = (tl.load(records[:, None] + tl.arange(0, spec.qk.main), exists[:, None], 0.0),)
    if spec.qk.tail > 0:
        sums = (sums[0], tl.load(records[:, None] + tl.arange(spec.qk.main, width), exists[:, None], 0.0))
    weight = tl.sum(tl.load(records + width, exists, 0.0), 0)
    summary = Summary(
        tl.max(tl.load(records + width + 1, exists, 0.0), 0),
        tl.max(tl.load(records + width + 2, exists, 0.0), 0),
        tl.min(tl.load(records + width + 3, exists, float("inf")), 0),
    )
    return scaled(_column_sums(sums), 1.0 / tl.where(weight > 0.0, weight, 1.0)), weight, summary


@triton.jit
def _shared(magnitudes: tl.tensor) -> tl.tensor:
    """Gives each of a tile's keys the largest magnitude among those that are a multiple of `SCALE_PERIOD` from it."""
    groups = tl.reshape(magnitudes, (magnitudes.shape[0] // int8.SCALE_PERIOD, int8.SCALE_PERIOD))
    return tl.reshape(tl.broadcast_to(tl.max(groups, 0)[None, :], groups.shape), magnitudes.shape)


@triton.jit
def quantise_keys(key: View, value: View, quantised: Quantised, sizes: Sizes, spec: Spec) -> None:
    """With `spec.half_values` it copies the values to float16 too."""
    wait_for_inputs(spec)
    own = _own_split(quantised, sizes, spec)
    centre, weight, summary = _combined(own, quantised.splits, spec)
    if own.split == 0:
        record = own.records + quantised.splits * (spec.qk.main + spec.qk.tail + int8.SUMMARY_SCALARS)
        _store_record(record, centre, weight, summary, spec.qk)
    kv = key_value_of(key, value, own.sequence, own.key_head)
    int8_keys = int8.rows_of(quantised.key, spec.int8_keys.size, sizes, own.sequence, own.key_head, spec)
    scales = int8.rows_of(quantised.key_scales, 2, sizes, own.sequence, own.key_head, spec)
    values = int8.rows_of(quantised.value, spec.v.size, sizes, own.sequence, own.key_head, spec)
    for start in tl.range(own.keys.first, own.keys.stop, spec.block_k, num_stages=3):
        k = load_tile(kv.key, start, spec.block_k, spec.qk, True)
        if spec.half_values:
            v = load_tile(kv.value, start, spec.block_k, spec.v, True)
            store_tile(values, start, scaled(v, int8.half_scale(summary)), spec.v)
        smoothed = (k[0] - centre[0][None, :],)
        if len(k) > 1:
            smoothed = (smoothed[0], k[1] - centre[1][None, :])
        magnitudes = int8.row_magnitudes(smoothed)
        if spec.shares_scales:
            magnitudes = _shared(tl.where(start + tl.arange(0, spec.block_k) < own.sequence.keys.stop, magnitudes, 0.0))
        steps = int8.rounded_tile(int8.in_steps(smoothed, magnitudes))
        store_tile(int8_keys, start, steps, spec.int8_keys)
        positions = start + tl.arange(0, spec.block_k)[:, None]
        pairs = int8.scale_pairs(int8.scale_of(magnitudes))
        tl.store(scales.pointer + (2 * positions + tl.arange(0, 2)), pairs, mask=inside(scales.rows, positions))
