"""The two kernels that prepare the keys and values for an int8 forward. A CTA owns a split of one sequence and head.

The first sums each split's rows, and finds their `Summary`. The second combines those, and writes the smoothed keys in
int8, with their scales.

Any centre gives the same weights, and the mean gives the least error. But keys that a mask hides may hold anything. So
if any key is far larger than most, each counts by the inverse square of its magnitude, and cannot drag the centre away
from the others. The values' centre is always weighted that way, since a query may attend to none but small values.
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

# A row above this magnitude has no weight, and rows below its inverse all have the same, so no weighted sum overflows.
_LARGEST_WEIGHED = tl.constexpr(2.0**45)
_OUTLIER = tl.constexpr(8.0)  # a key is an outlier at this many times the typical magnitude


class WeightedSum(NamedTuple):
    """A sum of weighted rows. Each row of a tile has a partial sum of its own, so no step adds across threads."""

    rows: tl.tuple
    weights: tl.tensor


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
    records = int8.record_at(quantised, sizes, batch, index, key_head, 0)
    return KeySplit(sequence, key_head, split, Range(first, tl.minimum(first + length, keys.stop)), records)


@triton.jit
def _no_rows(head: Head, spec: Spec) -> WeightedSum:
    return WeightedSum(zeros(spec.block_k, head), tl.full((spec.block_k,), 0.0, tl.float32))


@triton.jit
def _with_rows(total: WeightedSum, tile: tl.tuple, weights: tl.tensor) -> WeightedSum:
    weighted = zero_unless(scaled(tile, weights[:, None]), weights[:, None] > 0.0)
    return WeightedSum(added(total.rows, weighted), total.weights + weights)


@triton.jit
def _inverse_squares(magnitudes: tl.tensor) -> tl.tensor:
    inverse = 1.0 / tl.maximum(magnitudes, 1.0 / _LARGEST_WEIGHED)
    return tl.where((magnitudes > 0.0) & (magnitudes < _LARGEST_WEIGHED), inverse * inverse, 0.0)


@triton.jit
def _store_row(place: tl.tensor, row: tl.tuple) -> None:
    for piece in tl.static_range(len(row)):
        tl.store(place + piece * row[0].shape[0] + tl.arange(0, row[piece].shape[0]), row[piece])


@triton.jit
def _column_sums(tile: tl.tuple) -> tl.tuple:
    sums = (tl.sum(tile[0], 0),)
    if len(tile) > 1:
        sums = (sums[0], tl.sum(tile[1], 0))
    return sums


@triton.jit
def _store_sum(place: tl.tensor, total: WeightedSum) -> None:
    _store_row(place, _column_sums(total.rows))
    tl.store(place + int8.WEIGHT, tl.sum(total.weights, 0))


@triton.jit
def _store_summary(record: tl.tensor, summary: Summary) -> None:
    for field in tl.static_range(len(summary)):
        tl.store(record + field, summary[field])


@triton.jit
def _overall(each: Summary) -> Summary:
    return Summary(tl.max(each.largest_key, 0), tl.max(each.largest_value, 0), tl.min(each.least_value, 0))


@triton.jit
def summarise_keys(key: View, value: View, quantised: Quantised, sizes: Sizes, spec: Spec) -> None:
    """Writes the split's record, which has weighted sums in place of centres."""
    wait_for_inputs(spec)
    own = _own_split(quantised, sizes, spec)
    kv = key_value_of(key, value, own.sequence, own.key_head)
    plain_keys, weighted_keys, weighted_values = (
        _no_rows(spec.qk, spec),
        _no_rows(spec.qk, spec),
        _no_rows(spec.v, spec),
    )
    largest_key, largest_value, least_value = plain_keys.weights, plain_keys.weights, plain_keys.weights + float("inf")
    for start in tl.range(own.keys.first, own.keys.stop, spec.block_k, num_stages=3):
        k = load_tile(kv.key, start, spec.block_k, spec.qk, True)
        v = load_tile(kv.value, start, spec.block_k, spec.v, True)
        of_keys, of_values = int8.row_magnitudes(k), int8.row_magnitudes(v)
        weights = _inverse_squares(of_keys)
        plain_keys = _with_rows(plain_keys, k, tl.where(weights > 0.0, 1.0, 0.0))
        weighted_keys = _with_rows(weighted_keys, k, weights)
        if spec.half_values:
            weighted_values = _with_rows(weighted_values, v, _inverse_squares(of_values))
        largest_key = tl.maximum(largest_key, tl.where(of_keys < float("inf"), of_keys, 0.0))
        largest_value = tl.maximum(largest_value, of_values)
        least_value = tl.minimum(least_value, tl.where(of_values > 0.0, of_values, float("inf")))
    record = own.records + own.split * int8.RECORD_SIZE
    _store_summary(record, _overall(Summary(largest_key, largest_value, least_value)))
    _store_sum(record + int8.KEY_MEAN, plain_keys)
    _store_sum(record + int8.KEY_CENTRE, weighted_keys)
    if spec.half_values:
        _store_sum(record + int8.VALUE_CENTRE, weighted_values)


@triton.jit
def _total_weight(places: tl.tensor, exists: tl.tensor) -> tl.tensor:
    return tl.sum(tl.load(places + int8.WEIGHT, exists, 0.0), 0)


@triton.jit
def _centre(places: tl.tensor, exists: tl.tensor, head: Head) -> tl.tuple:
    """Returns the weighted mean of a sequence's rows, from the sums of its splits."""
    sums = (tl.load(places[:, None] + tl.arange(0, head.main), exists[:, None], 0.0),)
    if head.tail > 0:
        sums = (sums[0], tl.load(places[:, None] + head.main + tl.arange(0, head.tail), exists[:, None], 0.0))
    weight = _total_weight(places, exists)
    return scaled(_column_sums(sums), 1.0 / tl.where(weight > 0.0, weight, 1.0))


@triton.jit
def _on_half_grid(centre: tl.tuple, summary: Summary) -> tl.tuple:
    """Rounds the values' centre to the coarsest step of their copies, which would otherwise all be rounded one way."""
    steps_per_unit = int8.half_scale(summary) * 64.0  # float16's step below 32 is 1 / 64
    result = ()
    for piece in tl.static_range(len(centre)):
        result = result + (tl.floor(centre[piece] * steps_per_unit + 0.5) / steps_per_unit,)
    return result


@triton.jit
def _combined(own: KeySplit, splits: tl.tensor, spec: Spec) -> tl.tuple:
    """Returns the whole sequence's (`Summary`, keys' centre, values' centre). There are at most `block_q` splits."""
    records, exists = own.records + tl.arange(0, spec.block_q) * int8.RECORD_SIZE, tl.arange(0, spec.block_q) < splits
    largest_keys, largest_values = tl.load(records, exists, 0.0), tl.load(records + 1, exists, 0.0)
    summary = _overall(Summary(largest_keys, largest_values, tl.load(records + 2, exists, float("inf"))))
    typical = tl.sqrt(_total_weight(records + int8.KEY_MEAN, exists) / _total_weight(records + int8.KEY_CENTRE, exists))
    place = tl.where(summary.largest_key <= typical * _OUTLIER, int8.KEY_MEAN, int8.KEY_CENTRE)
    of_values = _on_half_grid(_centre(records + int8.VALUE_CENTRE, exists, spec.v), summary) if spec.half_values else ()
    return summary, _centre(records + place, exists, spec.qk), of_values


@triton.jit
def _smoothed(tile: tl.tuple, centre: tl.tuple) -> tl.tuple:
    result = ()
    for piece in tl.static_range(len(tile)):
        result = result + (tile[piece] - centre[piece][None, :],)
    return result


@triton.jit
def _shared_magnitudes(magnitudes: tl.tensor) -> tl.tensor:
    """Gives each of a tile's keys the largest magnitude among those that are a multiple of `SCALE_PERIOD` from it."""
    groups = tl.reshape(magnitudes, (magnitudes.shape[0] // int8.SCALE_PERIOD, int8.SCALE_PERIOD))
    return tl.reshape(tl.broadcast_to(tl.max(groups, 0)[None, :], groups.shape), magnitudes.shape)


@triton.jit
def quantise_keys(key: View, value: View, quantised: Quantised, sizes: Sizes, spec: Spec) -> None:
    """With `spec.half_values` it copies the values to float16 too."""
    wait_for_inputs(spec)
    own = _own_split(quantised, sizes, spec)
    summary, key_centre, value_centre = _combined(own, quantised.splits, spec)
    if own.split == 0:
        record = own.records + quantised.splits * int8.RECORD_SIZE
        _store_summary(record, summary)
        _store_row(record + int8.KEY_CENTRE, key_centre)
        if spec.half_values:
            _store_row(record + int8.VALUE_CENTRE, value_centre)
    kv = key_value_of(key, value, own.sequence, own.key_head)
    int8_keys = int8.rows_of(quantised.key, spec.int8_keys.size, sizes, own.sequence, own.key_head, spec)
    scales = int8.rows_of(quantised.key_scales, 2, sizes, own.sequence, own.key_head, spec)
    values = int8.rows_of(quantised.value, spec.v.size, sizes, own.sequence, own.key_head, spec)
    for start in tl.range(own.keys.first, own.keys.stop, spec.block_k, num_stages=3):
        k = load_tile(kv.key, start, spec.block_k, spec.qk, True)
        if spec.half_values:
            v = load_tile(kv.value, start, spec.block_k, spec.v, True)
            store_tile(values, start, scaled(_smoothed(v, value_centre), int8.half_scale(summary)), spec.v)
        smoothed = _smoothed(k, key_centre)
        magnitudes = int8.row_magnitudes(smoothed)
        if spec.shares_scales:
            magnitudes = _shared_magnitudes(
                tl.where(start + tl.arange(0, spec.block_k) < own.sequence.keys.stop, magnitudes, 0.0)
            )
        steps = int8.rounded_tile(int8.in_steps(smoothed, magnitudes))
        store_tile(int8_keys, start, steps, spec.int8_keys)
        positions = start + tl.arange(0, spec.block_k)[:, None]
        pairs = int8.scale_pairs(int8.scale_of(magnitudes))
        tl.store(scales.pointer + (2 * positions + tl.arange(0, 2)), pairs, mask=inside(scales.rows, positions))
