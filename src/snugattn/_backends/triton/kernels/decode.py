"""Forward for few queries over many keys, whose time is that of reading the keys and values.

A tile's rows are the same queries in several heads of a group, so those heads share one read. The keys are cut into
parts to fill the card. Each part leaves its own result in float32, and `attention_merge` weighs them in a fixed order.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .bounds import key_span, part_of
from .forward import Work, attend
from .lists import Lists, route_at
from .ordering import wait_for_inputs
from .scores import LOG2_E, Scoring, scorer_at
from .sequences import QUERIES, Range, Sizes, head_number, inside, slots, tile_in
from .softmax import finite, reciprocal, save, statistics_at
from .spec import Spec
from .tables import Table, head_of
from .views import View, added, load_at, matrix, places_at, scattered, store, store_at, weighted_sum, zeros

MOST_PARTS = tl.constexpr(128)


class Split(NamedTuple):
    members: tl.tensor  # heads in a tile; it divides the group
    parts: tl.tensor
    outputs: tl.tensor  # (batch, head, query, part, feature); unused when there is one part
    statistics: tl.tensor  # (batch, head, query, peak or sum, part)


@triton.jit
def attention_decode(
    query: View,
    key: View,
    value: View,
    output: View,
    statistics: tl.tensor,
    split: Split,
    sinks: Table,
    lists: Lists,
    scoring: Scoring,
    sizes: Sizes,
    spec: Spec,
) -> None:
    wait_for_inputs(spec)
    # Heads are neighbours in the grid, as their keys usually are in memory.
    bundles = sizes.heads // split.members
    first_head = tl.program_id(0) % bundles * split.members
    part = tl.program_id(0) // bundles % split.parts
    number = tl.program_id(0) // bundles // split.parts
    count = spec.block_q // split.members
    tiles = slots(sizes, QUERIES, count, spec)
    batch = number // tiles
    sequence, first_query = tile_in(sizes, batch, QUERIES, number % tiles, count, spec)

    row = tl.arange(0, spec.block_q)
    heads = first_head + row % split.members
    queries = first_query + row // split.members
    wanted = inside(sequence.queries, queries) & (row < count * split.members)
    work = Work(
        load_at(scattered(query, batch, heads, queries, wanted), spec.qk, True),
        queries,
        matrix(key, batch, first_head // sizes.group, sequence.keys),
        matrix(value, batch, first_head // sizes.group, sequence.keys),
        scorer_at(scoring, sizes, sequence, heads[:, None], spec),
    )
    span = part_of(key_span(sequence, first_query, count, spec), part, split.parts, spec.block_k)
    route = route_at(span, lists, batch, first_head, first_query // spec.block_q, spec.block_k, spec)
    sink = tl.where(part == 0, tl.load(head_of(sinks, batch, heads).pointer), -float("inf")) if spec.sinks else 0.0
    rows, peak, total = attend(work, route, sink, spec)

    if split.parts == 1:
        store_at(scattered(output, batch, heads, queries, wanted), rows, spec.v)
        save(statistics_at(statistics, sizes, sequence, heads), queries, wanted, peak, total)
    else:
        first_part = (head_number(sizes, sequence, heads) * sizes.queries + queries) * split.parts
        store_at(places_at(split.outputs, (first_part + part) * spec.v.size, wanted), rows, spec.v)
        tl.store(split.statistics + 2 * first_part + part, peak, mask=wanted)
        tl.store(split.statistics + 2 * first_part + split.parts + part, total, mask=wanted)


@triton.jit
def _part_statistics(split: Split, first_part: tl.tensor, parts: tl.tensor) -> tl.tuple:
    peaks = split.statistics + 2 * first_part + parts
    peak = tl.load(peaks, mask=parts < split.parts, other=-float("inf"))
    return peak, tl.load(peaks + split.parts, mask=parts < split.parts, other=0.0)


@triton.jit
def attention_merge(output: View, statistics: tl.tensor, split: Split, sizes: Sizes, spec: Spec) -> None:
    """A program owns one query of one head."""
    wait_for_inputs(spec)
    row = tl.program_id(0)
    first_part = row.to(tl.int64) * split.parts
    peaks, totals = _part_statistics(split, first_part, tl.arange(0, MOST_PARTS))
    peak = tl.max(peaks, 0)
    total = tl.sum(totals * tl.exp2((peaks - finite(peak)) * LOG2_E), 0)
    merged = zeros(1, spec.v)
    for first in tl.range(0, split.parts, spec.block_k):
        parts = first + tl.arange(0, spec.block_k)
        some_peaks, some_totals = _part_statistics(split, first_part, parts)
        shares = some_totals * tl.exp2((some_peaks - finite(peak)) * LOG2_E) * reciprocal(total)
        places = places_at(split.outputs, (first_part + parts) * spec.v.size, parts < split.parts)
        merged = added(merged, weighted_sum(shares, load_at(places, spec.v, True)))
    number = row // sizes.queries
    query = row % sizes.queries
    store(matrix(output, number // sizes.heads, number % sizes.heads, Range(query, query + 1)), query, merged, spec.v)
    tl.store(statistics + row, peak)
    tl.store(statistics + tl.num_programs(0) + row, total)
