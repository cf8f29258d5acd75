"""The dropout mask: a hash of each position, bit for bit the one that snugattn._backends.dropout defines."""

from typing import NamedTuple

import triton
import triton.language as tl

from .... import dropout

_FIRST = tl.constexpr(dropout.FIRST_MULTIPLIER)
_SECOND = tl.constexpr(dropout.SECOND_MULTIPLIER)
_QUERY_STEP = tl.constexpr(dropout.QUERY_STEP)
_KEY_STEP = tl.constexpr(dropout.KEY_STEP)


class Dropout(NamedTuple):
    """A call's dropout settings."""

    seed: tl.tensor  # points to two int32 words
    low: tl.tensor  # these are added to those words, so that a seed on the host can be passed by value
    high: tl.tensor
    head_stride: tl.tensor  # between seeds; 0 unless each head has its own
    threshold: tl.tensor  # a weight is kept if its hash is at least this
    gain: tl.tensor  # 1 / (1 - p)


class HeadDropout(NamedTuple):
    """The dropout settings, with the two hash keys that the seed gives for one head."""

    origin: tl.tensor
    salt: tl.tensor
    threshold: tl.tensor
    gain: tl.tensor


@triton.jit
def _xor_shift(word: tl.tensor, bits: tl.constexpr) -> tl.tensor:
    return word ^ (word.to(tl.uint32, bitcast=True) >> bits).to(tl.int32, bitcast=True)


@triton.jit
def _mix(word: tl.tensor, salt: tl.tensor) -> tl.tensor:
    return (_xor_shift(_xor_shift(word, 16) * _FIRST, 13) ^ salt) * _SECOND


@triton.jit
def head_dropout(settings: Dropout, flat_head: tl.tensor, enabled: tl.constexpr) -> HeadDropout:
    origin = flat_head.to(tl.int32)
    salt = origin
    if enabled:
        seed = settings.seed + flat_head * settings.head_stride
        low, high = origin * _QUERY_STEP + tl.load(seed) + settings.low, tl.load(seed + 1) + settings.high
        origin = _mix(low, high)
        salt = _mix(origin + high, low)
    return HeadDropout(origin, salt, settings.threshold, settings.gain)


@triton.jit
def keep_mask(state: HeadDropout, queries: tl.tensor, keys: tl.tensor) -> tl.tensor:
    return _mix(state.origin + queries * _QUERY_STEP + keys * _KEY_STEP, state.salt) >= state.threshold
