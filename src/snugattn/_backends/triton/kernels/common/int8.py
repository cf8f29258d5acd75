"""Query-key products in int8: what the kernels that quantise and those that attend must agree on.

Each query and each key has its own scale. The keys are smoothed first: their sequence's `centre` is subtracted, which
takes the same `offset` off all of a query's scores, and so changes no weight. Queries are quantised by the CTA that
owns them, and keys by quantise.py, which also leaves a record for each sequence and key head: its `Summary`, and its
centres. The portable kernel's float16 copy of the values has a centre taken off too, which the output gets back.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ....base import LARGEST_FUSED_HEAD
from ...variant import INT8_KEY_PADDING
from .scores import Scoring
from .seqlen import QUERIES, Range, SeqlenInfo, Sizes, find_sequence, up_to
from .spec import Spec
from .tile_ops import Matrix, scaled

# Adding this to a float32 below 2^22 rounds it to an integer, which is then in its low bits. The other way round, an
# int32 sum that starts from its bits is a float32 as it stands. Products of up to 256 features stay below 2^22.
MAGIC = tl.constexpr(1.5 * 2.0**23)
MAGIC_BITS = tl.constexpr(0x4B400000)
SCALE_PERIOD = tl.constexpr(8)  # where a tile's keys share scales, it has this many: two for each thread of an MMA

# The places in a record, after its `Summary`. Each has room for a row of features, and then a weight.
_ROOM = LARGEST_FUSED_HEAD + 4
KEY_CENTRE, VALUE_CENTRE, KEY_MEAN, RECORD_SIZE = (tl.constexpr(4 + place * _ROOM) for place in range(4))
WEIGHT = tl.constexpr(LARGEST_FUSED_HEAD)

_KEY_PADDING = tl.constexpr(INT8_KEY_PADDING)
_LEAST = tl.constexpr(2.0**-100)  # of a scale or a gain, which is then a normal number
_MOST = tl.constexpr(2.0**100)  # of the product of two scales, which keeps every score finite
_MOST_OF_KEY = tl.constexpr(2.0**64)  # so that a huge key, which may be hidden, leaves room for the queries' scales
_HUGE_VALUE = tl.constexpr(2.0**80)  # from which a sum of weighted values could overflow float32
_SHRINK = tl.constexpr(2.0**-48)
_INFINITY = tl.constexpr(float("inf"))


class Quantised(NamedTuple):
    """The buffers that the quantising kernels fill. The first three are dense, with a row for each key of each head."""

    key: tl.tensor  # int8, with the head padded to its pieces
    key_scales: tl.tensor  # two for each key; see `scale_pairs`
    value: tl.tensor  # the portable kernel's copy: in float16, less its centre and times `half_scale`
    summaries: tl.tensor  # for each batch, sequence and key head: a record for each split, and then one for all
    splits: tl.tensor  # the CTAs that share a sequence's keys in each head


class Summary(NamedTuple):
    """The magnitudes of one sequence's keys and values in one head. A row's magnitude is its largest feature's."""

    largest_key: tl.tensor  # of the finite ones
    largest_value: tl.tensor  # infinite if any is not finite
    least_value: tl.tensor  # of those that are not zero


class QueryScales(NamedTuple):
    """For each query: its products with the keys are (`scaled_products` + offset) * scale."""

    scale: tl.tensor
    offset: tl.tensor


@triton.jit
def record_at(
    quantised: Quantised, sizes: Sizes, batch: tl.tensor, index: tl.tensor, key_head: tl.tensor, split: tl.tensor
) -> tl.tensor:
    sequence = tl.cast(batch, tl.int64) * tl.maximum(sizes.sequences, 1) + index
    record = (sequence * (sizes.heads // sizes.group) + key_head) * (quantised.splits + 1) + split
    return quantised.summaries + record * RECORD_SIZE


@triton.jit
def record_of(quantised: Quantised, sizes: Sizes, sequence: SeqlenInfo, key_head: tl.tensor, spec: Spec) -> tl.tensor:
    """The record of a whole sequence that has queries."""
    index = find_sequence(sizes, sequence.batch, QUERIES, sequence.queries.first, 1, 0, spec) if spec.packed else 0
    return record_at(quantised, sizes, sequence.batch, index, key_head, quantised.splits)


@triton.jit
def load_summary(record: tl.tensor) -> Summary:
    return Summary(tl.load(record), tl.load(record + 1), tl.load(record + 2))


@triton.jit
def _padded(keys: tl.tensor) -> tl.tensor:
    return tl.cdiv(keys, _KEY_PADDING) * _KEY_PADDING


@triton.jit
def stored_keys(sequence: SeqlenInfo, spec: Spec) -> Range:
    """A sequence's rows in the buffers. Unless it is packed it fills its last tile, so that no load needs a guard."""
    return sequence.keys if spec.packed else up_to(_padded(sequence.keys.stop))


@triton.jit
def rows_of(
    pointer: tl.tensor, width: tl.constexpr, sizes: Sizes, sequence: SeqlenInfo, key_head: tl.tensor, spec: Spec
) -> Matrix:
    """One head of a dense buffer. With a constant stride, a main loop needs only one address for all of a tile."""
    flat_head = tl.cast(sequence.batch, tl.int64) * (sizes.heads // sizes.group) + key_head
    return Matrix(
        pointer + flat_head * _padded(sizes.keys) * width, tl.cast(width, tl.int64), stored_keys(sequence, spec)
    )


@triton.jit
def magnitude_bits(values: tl.tensor) -> tl.tensor:
    """The bits of each absolute value. As integers they keep their order, with NaN above infinity."""
    return values.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def magnitude_from(bits: tl.tensor) -> tl.tensor:
    """The float32 with these `magnitude_bits`, but infinity for NaN."""
    return tl.minimum(bits, 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def row_magnitudes(tile: tl.tuple) -> tl.tensor:
    bits = tl.max(magnitude_bits(tile[0]), 1)
    if len(tile) > 1:
        bits = tl.maximum(bits, tl.max(magnitude_bits(tile[1]), 1))
    return magnitude_from(bits)


@triton.jit
def in_steps(tile: tl.tuple, magnitudes: tl.tensor) -> tl.tuple:
    """Brings each row to int8's range, and leaves it in float32."""
    return scaled(tile, (127.0 / tl.maximum(magnitudes, _LEAST))[:, None])


@triton.jit
def scale_of(magnitude: tl.tensor, most: tl.tensor = _MOST_OF_KEY) -> tl.tensor:
    """What undoes `in_steps`. It is NaN for a row that is not finite, so that its scores are too."""
    return tl.where(
        magnitude < _INFINITY, tl.minimum(tl.maximum(magnitude, _LEAST) * (1.0 / 127.0), most), float("nan")
    )


@triton.jit
def rounded_tile(steps: tl.tuple) -> tl.tuple:
    result = ()
    for piece in tl.static_range(len(steps)):
        result = result + ((steps[piece] + MAGIC).to(tl.int32, bitcast=True).to(tl.int8),)
    return result


@triton.jit
def query_scales(
    magnitudes: tl.tensor, offsets: tl.tensor, sequence: SeqlenInfo, summary: Summary, scoring: Scoring
) -> QueryScales:
    """A scale falls short only where a score could otherwise exceed 2^122. Queries without keys may hold anything."""
    room = _MOST / tl.clamp(summary.largest_key * (2.0 / 127.0), 1.0, _MOST_OF_KEY)  # smoothing may double a key
    scales = scale_of(magnitudes, room / tl.maximum(tl.abs(scoring.scale), 1.0))
    has_keys = sequence.keys.stop > sequence.keys.first
    return QueryScales(tl.where(has_keys, scales, 0.0), tl.where(has_keys, offsets, 0.0))


@triton.jit
def row_gains(scales: QueryScales, scoring: Scoring) -> tl.tensor:
    """The gain of each row of a folded kernel, with the query's scale in it."""
    gains = scales.scale * scoring.gain
    return tl.where(gains < _LEAST, _LEAST, gains)


@triton.jit
def scale_pairs(scales: tl.tensor) -> tl.tensor:
    """Each key's scale, and the addend with which `scaled_products` takes `MAGIC` off again."""
    return tl.join(scales, scales * -MAGIC)


@triton.jit
def scaled_products(sums: tl.tensor, scales: tl.tensor, addends: tl.tensor) -> tl.tensor:
    """The int32 products, whose sums started from `MAGIC_BITS`, as floats and times their keys' scales."""
    return tl.fma(sums.to(tl.float32, bitcast=True), scales[None, :], addends[None, :])


@triton.jit
def whole_products(products: tl.tensor, scales: QueryScales) -> tl.tensor:
    """Q @ K.T, from `scaled_products`."""
    return tl.fma(products, scales.scale[:, None], (scales.offset * scales.scale)[:, None])


@triton.jit
def half_scale(summary: Summary) -> tl.tensor:
    """The power of two that brings the values below 16, and smoothed ones below 32, so no float16 sum overflows."""
    exponent = tl.maximum(summary.largest_value, _LEAST).to(tl.int32, bitcast=True) >> 23
    return ((257 - exponent) << 23).to(tl.float32, bitcast=True)


@triton.jit
def fits_half(summary: Summary) -> tl.tensor:
    """Whether float16 holds the smallest values beside the largest. Masks may hide the largest, so both matter."""
    return (summary.least_value * half_scale(summary) >= 2.0**-13) & (summary.largest_value < _INFINITY)


@triton.jit
def weight_shrink(summary: Summary) -> tl.tensor:
    """The factor of the weights that keeps their sums with the values within float32. It is 1 for all usual values."""
    return tl.where((summary.largest_value > _HUGE_VALUE) & (summary.largest_value < _INFINITY), _SHRINK, 1.0)


@triton.jit
def within_values(output: tl.tuple, summary: Summary) -> tl.tuple:
    """Cuts back any output that rounding has taken beyond the largest value, and so perhaps beyond the dtype."""
    largest = summary.largest_value
    result = ()
    for piece in tl.static_range(len(output)):
        result = result + (tl.clamp(output[piece], -largest, largest, tl.PropagateNan.ALL),)
    return result
