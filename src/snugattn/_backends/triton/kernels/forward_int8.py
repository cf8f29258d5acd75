"""Forward with int8 query-key products; see common/int8.py. A CTA quantises its queries, and loops over the keys.

P @ V takes the values' scaled float16 copy, and is summed in float16 over a span of keys; see common/half_sums.py. Each
span is then added to the float32 accumulator. Above head size 64 the registers cannot hold both, and the compiler parks
the accumulator in local memory during a span. Adding after every tile would leave room for only 16 queries to a warp,
which is slower.

A CTA whose values or scores are too extreme for that takes a second main loop, over the values as they were given.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..variant import HALF_SUM_KEYS
from .common import int8
from .common.block_lists import BlockLists, TileIterator, some_tiles, tile_count
from .common.cta_tile import KeyValue, load_query_rows, query_prologue, store_query_rows
from .common.elementwise import LOG2_E
from .common.half_sums import add_half_matmul, fold_half_sums, zero_half_sums
from .common.int8 import Quantised, QueryScales, Summary
from .common.mainloop import mainloop
from .common.mask_loads import Table, head_table
from .common.pdl import wait_for_inputs
from .common.scores import Scorer, Scoring, compute_scores, load_tile_inputs, logits_of, scorer_at, with_gain
from .common.seqlen import Sizes, inside
from .common.softmax import (
    finite,
    reduce_lane_sums,
    rescale_between,
    softmax_finalize,
    softmax_init,
    softmax_step,
    statistics_at,
    store_statistics,
)
from .common.spec import Spec
from .common.tile_ops import View, add_matmul, head_matrix, load_checked, load_dense_tile, load_tile, scaled, zeros

_HALF_SUM_KEYS = tl.constexpr(HALF_SUM_KEYS)


class Int8Params(NamedTuple):
    """What every step of the main loop reads."""

    q: tl.tuple  # in int8
    scales: QueryScales
    queries: tl.tensor
    kv: KeyValue  # the keys in int8
    key_scales: tl.tensor
    shrink: tl.tensor  # of the weights, for the original values
    scorer: Scorer


@triton.jit
def _centre_at(place: tl.tensor, piece: tl.constexpr, tile: tl.tuple) -> tl.tensor:
    """The features of a centre that go with one piece of a row tile."""
    return tl.load(place + piece * tile[0].shape[1] + tl.arange(0, tile[piece].shape[1]))[None, :]


@triton.jit
def _quantise_queries(q: tl.tuple, centre: tl.tensor) -> tl.tuple:
    """Returns (the tile in int8, each row's magnitude, its product with the centre)."""
    magnitudes = int8.row_magnitudes(q)
    steps = int8.in_steps(q, magnitudes)
    offset = tl.sum(steps[0] * _centre_at(centre, 0, q), 1)
    if len(q) > 1:
        offset += tl.sum(steps[1] * _centre_at(centre, 1, q), 1)
    return int8.rounded_tile(steps), magnitudes, offset


@triton.jit
def _load_scale_pairs(params: Int8Params, start: tl.tensor, spec: Spec) -> tl.tensor:
    """A load with fewer elements than threads would be made by every thread that uses them, so rows may be repeated."""
    keys = start + tl.arange(0, spec.block_k << spec.scale_doublings)[:, None] % spec.block_k
    pairs = load_checked(
        params.key_scales + (2 * keys + tl.arange(0, 2)), inside(params.kv.key.rows, keys), spec.packed
    )
    for _doubling in tl.static_range(spec.scale_doublings):
        pairs = tl.split(tl.permute(tl.reshape(pairs, (2, pairs.shape[0] // 2, 2)), (1, 2, 0)))[0]
    return pairs


@triton.jit
def _products(params: Int8Params, start: tl.tensor, spec: Spec) -> tl.tensor:
    """Q @ K.T. With `spec.folds_query_scale` it is only `scaled_products`, and the rest is left to the softmax."""
    key_scales, addends = tl.split(_load_scale_pairs(params, start, spec))
    k = load_dense_tile(params.kv.key, start, spec.block_k, spec.int8_keys, spec.packed)
    sums = tl.full((spec.block_q, spec.block_k), int8.MAGIC_BITS, tl.int32)
    for piece in tl.static_range(len(k)):
        sums = tl.dot(params.q[piece], tl.trans(k[piece]), sums, out_dtype=tl.int32)
    products = int8.scaled_products(sums, key_scales, addends)
    if not spec.folds_query_scale:
        products = int8.whole_products(products, params.scales)
    return products


@triton.jit
def _step(
    state: tl.tuple, params: Int8Params, start: tl.tensor, check_bounds: tl.constexpr, apply_mask: tl.tensor, spec: Spec
) -> tl.tuple:
    softmax, acc = state
    keys = start + tl.arange(0, spec.block_k)[None, :]
    inputs = load_tile_inputs(params.scorer, params.queries[:, None], keys, start, start, apply_mask, spec)
    logits = logits_of(_products(params, start, spec), params.scorer, spec)
    scores = compute_scores(logits, params.scorer, inputs, apply_mask, spec)
    softmax, weights, rescale = softmax_step(softmax, scores, params.scorer, spec)
    if spec.half_values:
        v = load_dense_tile(params.kv.value, start, spec.block_k, spec.v, spec.packed)
        acc = add_half_matmul(acc, rescale, weights, v, spec)
    else:
        v = load_tile(params.kv.value, start, spec.block_k, spec.v, check_bounds)
        acc = add_matmul(scaled(acc, rescale[:, None]), weights * params.shrink, v, spec)
    return softmax, acc


@triton.jit
def _attend(params: Int8Params, key_tiles: TileIterator, spec: Spec) -> tl.tuple:
    """Returns (the softmax state, the accumulator)."""
    softmax, acc = softmax_init(spec), zeros(spec.block_q, spec.v)
    if spec.half_values:
        span: tl.constexpr = _HALF_SUM_KEYS // spec.block_k
        for done in tl.range(0, tile_count(key_tiles, spec.block_k, spec), span, num_stages=1):
            tiles, earlier_max = some_tiles(key_tiles, done, span, spec.block_k, spec), softmax.row_max
            softmax, sums = mainloop(_step, (softmax, zero_half_sums(spec)), params, tiles, spec.block_k, spec)
            acc = fold_half_sums(acc, rescale_between(earlier_max, finite(softmax.row_max), spec), sums)
    else:
        softmax, acc = mainloop(_step, (softmax, acc), params, key_tiles, spec.block_k, spec)
    return softmax, acc


@triton.jit
def _with_centre(output: tl.tuple, shares: tl.tensor, centre: tl.tensor) -> tl.tuple:
    """Gives each row its share of the values' centre, which is less than all if it has a sink or sees no key."""
    result = ()
    for piece in tl.static_range(len(output)):
        result = result + (tl.fma(shares[:, None], _centre_at(centre, piece, output), output[piece]),)
    return result


@triton.jit
def _has_modest_scores(scorer: Scorer, summary: Summary, spec: Spec) -> tl.tensor:
    """Whether no score can reach 2^23, so that the rounding of a folded row max leaves every weight below 1.5."""
    largest = tl.cast(0.0, tl.float32)
    if spec.folds_query_scale:  # a smoothed key is at most twice the largest, and a query is at most 127 steps
        largest = tl.max(scorer.scoring.gain, 0) * summary.largest_key * (2.0 * 127.0 * spec.qk.size)
    elif spec.folded:
        largest = scorer.scoring.gain  # the cap
    return largest * LOG2_E < 2.0**23


@triton.jit
def attention_forward_int8(
    query: View,
    value: View,
    quantised: Quantised,
    output: View,
    statistics: tl.tensor,
    keep_statistics: tl.tensor,
    sinks: Table,
    lists: BlockLists,
    scoring: Scoring,
    sizes: Sizes,
    spec: Spec,
    original_spec: Spec,
) -> None:
    wait_for_inputs(spec)
    tile, key_tiles = query_prologue(tl.program_id(0), sizes, lists, spec)
    sequence, head, key_head = tile.sequence, tile.head, tile.key_head
    record = int8.record_of(quantised, sizes, sequence, key_head, spec)
    summary = int8.load_summary(record)
    q, magnitudes, offsets = _quantise_queries(load_query_rows(query, tile, spec.qk, spec), record + int8.KEY_CENTRE)
    scales = int8.query_scales(magnitudes, offsets, sequence, summary, scoring)
    offset = 0.0  # that the scores lack
    if spec.folds_query_scale:
        gains = int8.row_gains(scales, scoring)
        scorer, offset = scorer_at(with_gain(scoring, gains), sizes, sequence, head, spec), scales.offset * gains
    else:
        scorer = scorer_at(scoring, sizes, sequence, head, spec)
    queries = tile.first_query + tl.arange(0, spec.block_q)
    keys = int8.rows_of(quantised.key, spec.int8_keys.size, sizes, sequence, key_head, spec)
    key_scales = int8.rows_of(quantised.key_scales, 2, sizes, sequence, key_head, spec).pointer
    takes_copies = int8.fits_half(summary) & _has_modest_scores(scorer, summary, spec)
    if takes_copies:
        factor = int8.half_scale(summary)
        copies = KeyValue(keys, int8.rows_of(quantised.value, spec.v.size, sizes, sequence, key_head, spec))
        softmax, acc = _attend(Int8Params(q, scales, queries, copies, key_scales, factor, scorer), key_tiles, spec)
    else:
        factor = int8.weight_shrink(summary)
        given = KeyValue(keys, head_matrix(value, sequence.batch, key_head, sequence.keys))
        softmax, acc = _attend(
            Int8Params(q, scales, queries, given, key_scales, factor, scorer), key_tiles, original_spec
        )
    sink = tl.load(head_table(sinks, sequence.batch, head).pointer) - offset if spec.sinks else 0.0
    row_max, row_sum, output_scale = softmax_finalize(softmax, sink, scorer, tl.float32, spec)
    shares = tl.where(takes_copies, reduce_lane_sums(softmax.row_sum, spec) * output_scale, 0.0)
    out = _with_centre(scaled(acc, (output_scale / factor)[:, None]), shares, record + int8.VALUE_CENTRE)
    store_query_rows(output, tile, int8.within_values(out, summary), spec.v)
    if keep_statistics != 0:
        saved = statistics_at(statistics, sizes, sequence, head)
        store_statistics(saved, queries, inside(sequence.queries, queries), row_max + offset, row_sum)
