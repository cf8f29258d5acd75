"""The rows that a tile's main loop must cover, given its sequence and the band."""

import triton
import triton.language as tl

from ...triton.kernels.common.seqlen import Range, SeqlenInfo
from .spec import HopperSpec


@triton.jit
def _rows_met(
    own: Range, looped: Range, low: tl.tensor, high: tl.tensor, has_low: tl.constexpr, has_high: tl.constexpr
) -> Range:
    """The `looped` rows that any of the `own` rows meets, where own row i meets rows i + low to i + high."""
    first = tl.maximum(own.first + low, looped.first) if has_low else looped.first
    stop = tl.minimum(own.stop + high, looped.stop) if has_high else looped.stop
    return Range(first, tl.where(own.first < own.stop, tl.maximum(stop, first), first))


@triton.jit
def keys_seen(sequence: SeqlenInfo, queries: Range, spec: HopperSpec) -> Range:
    return _rows_met(queries, sequence.keys, sequence.low, sequence.high, spec.left, spec.causal)


@triton.jit
def queries_seeing(sequence: SeqlenInfo, keys: Range, spec: HopperSpec) -> Range:
    return _rows_met(keys, sequence.queries, -sequence.high, -sequence.low, spec.causal, spec.left)
