"""output = dropout(softmax(scores)) @ value. A CTA owns a tile of queries and loops over the keys."""

from typing import NamedTuple

import triton
import triton.language as tl

from .common.block_lists import BlockLists, TileIterator
from .common.cta_tile import KeyValue, key_value_of, load_query_rows, query_prologue, store_query_rows
from .common.dropout import keep_mask
from .common.mainloop import mainloop
from .common.mask_loads import Table, head_table
from .common.paging import load_paged_tile, load_tile_pages, paged_head, tile_keys
from .common.pdl import wait_for_inputs
from .common.scores import (
    Scorer,
    Scoring,
    TileInputs,
    compute_scores,
    load_bias,
    load_tile_inputs,
    logits_of,
    scorer_at,
)
from .common.seqlen import SeqlenInfo, Sizes, inside
from .common.softmax import softmax_finalize, softmax_init, softmax_step, statistics_at, store_statistics
from .common.spec import Spec
from .common.tile_ops import View, add_matmul, load_tile, load_tile_to_transpose, matmul_nt, scaled, zeros


class ForwardParams(NamedTuple):
    """What every step of forward's main loop reads."""

    q: tl.tuple
    queries: tl.tensor
    kv: KeyValue  # of `PagedHead`s, if the cache is paged
    scorer: Scorer


@triton.jit
def keys_to_attend(
    key: View, value: View, sizes: Sizes, sequence: SeqlenInfo, key_head: tl.tensor, spec: Spec
) -> KeyValue:
    if spec.paged:
        found = KeyValue(
            paged_head(key, sizes.table, sequence, key_head), paged_head(value, sizes.table, sequence, key_head)
        )
    else:
        found = key_value_of(key, value, sequence, key_head)
    return found


@triton.jit
def _prefetch_pages(start: tl.tensor, params: ForwardParams, spec: Spec) -> tl.tuple:
    """Loads a tile's pages one step early, or the pipeline would spend half of its stages on waiting for them."""
    return load_tile_pages(params.scorer.sizes.table, params.scorer.sequence, start, spec)


@triton.jit
def _prefetch_bias(start: tl.tensor, params: ForwardParams, spec: Spec) -> tl.tensor:
    """Loads the bias one step early. Loads finish in order, so it would otherwise wait for the next tile's keys."""
    keys = start + tl.arange(0, spec.block_k)[None, :]
    return load_bias(params.scorer.scoring.bias, spec.bias, params.scorer, params.queries[:, None], keys)


@triton.jit
def _step(
    state: tl.tuple,
    params: ForwardParams,
    start: tl.tensor,
    check_bounds: tl.constexpr,
    apply_mask: tl.tensor,
    spec: Spec,
) -> tl.tuple:
    softmax, acc, bias, pages = state
    queries = params.queries[:, None]
    keys = tile_keys(start, spec)
    if spec.paged:
        # Loads finish in order, so after those of the keys and values, this one would hold up the next step's.
        next_pages = _prefetch_pages(start + spec.block_k, params, spec)
        k = load_paged_tile(params.kv.key, pages, start, spec.qk, spec)
    else:
        k = load_tile(params.kv.key, start, spec.block_k, spec.qk, check_bounds)
    inputs = load_tile_inputs(params.scorer, queries, keys, start, start, apply_mask, spec)
    if spec.prefetches_bias:
        inputs = TileInputs(queries, keys, start, start, bias, inputs.masks)
    logits = logits_of(matmul_nt(params.q, k, spec), params.scorer, spec)
    scores = compute_scores(logits, params.scorer, inputs, apply_mask, spec)
    softmax, weights, rescale = softmax_step(softmax, scores, params.scorer, spec)
    if spec.prefetches_bias:
        bias = _prefetch_bias(start + spec.block_k, params, spec)
    if spec.dropout:
        weights = tl.where(keep_mask(params.scorer.dropout, queries, keys), weights, 0.0)
    if spec.paged:
        v = load_paged_tile(params.kv.value, pages, start, spec.v, spec)
        pages = next_pages
    elif spec.transposes_values:
        v = load_tile_to_transpose(params.kv.value, start, spec.block_k, spec.v, check_bounds)
    else:
        v = load_tile(params.kv.value, start, spec.block_k, spec.v, check_bounds)
    return softmax, add_matmul(scaled(acc, rescale[:, None]), weights, v, spec), bias, pages


@triton.jit
def attend(params: ForwardParams, key_tiles: TileIterator, sink: tl.tensor, spec: Spec) -> tl.tuple:
    """Runs the main loop and normalises. Returns (the output rows, their row max, their row sum)."""
    bias = _prefetch_bias(key_tiles.bounds.first, params, spec) if spec.prefetches_bias else tl.cast(0.0, tl.float32)
    pages = _prefetch_pages(key_tiles.bounds.first, params, spec) if spec.paged else tl.cast(0, tl.int32)
    state = (softmax_init(spec), zeros(spec.block_q, spec.v), bias, pages)
    softmax, acc, _, _ = mainloop(_step, state, params, key_tiles, spec.block_k, spec)
    row_max, row_sum, output_scale = softmax_finalize(softmax, sink, params.scorer, params.q[0].dtype, spec)
    if spec.dropout:
        output_scale = output_scale * params.scorer.dropout.gain
    return scaled(acc, output_scale[:, None]), row_max, row_sum


@triton.jit
def attention_forward(
    query: View,
    key: View,
    value: View,
    output: View,
    statistics: tl.tensor,
    keep_statistics: tl.tensor,
    sinks: Table,
    lists: BlockLists,
    scoring: Scoring,
    sizes: Sizes,
    spec: Spec,
) -> None:
    wait_for_inputs(spec)
    tile, key_tiles = query_prologue(tl.program_id(0), sizes, lists, spec)
    sequence, head = tile.sequence, tile.head
    params = ForwardParams(
        load_query_rows(query, tile, spec.qk, spec),
        tile.first_query + tl.arange(0, spec.block_q),
        keys_to_attend(key, value, sizes, sequence, tile.key_head, spec),
        scorer_at(scoring, sizes, sequence, head, spec),
    )
    sink = tl.load(head_table(sinks, sequence.batch, head).pointer) if spec.sinks else 0.0
    out, row_max, row_sum = attend(params, key_tiles, sink, spec)
    store_query_rows(output, tile, out, spec.v)
    if keep_statistics != 0:
        saved = statistics_at(statistics, sizes, sequence, head)
        store_statistics(saved, params.queries, inside(sequence.queries, params.queries), row_max, row_sum)
