"""Chooses the decode kernel's tile and its split-KV, so that enough reads are in flight to draw all the bandwidth.

`_microseconds` estimates the time of each choice, and the least wins. Its figures were fitted to times on an H100,
with a preference for choices that would also draw an H200's bandwidth.
"""

import functools
import math
from typing import NamedTuple

import torch

from ...._core.problem import Problem
from ...._core.symbolic import opaque
from ...._hardware import cards
from ...._hardware.devices import Device
from ..variant import SCANNED_TILES, Build, Tile, Variant, variant_of
from .sizes import FEW_KEYS, cdiv, largest_divisor, query_tiles, row_bytes, sequence_keys, sequence_queries, sequences

_FEW_ROWS = 16  # the least that an MMA takes
_MANY_ROWS = 64
_MANY_KEYS = 2048
_TYPICAL_KEYS = 2048  # every tile is chosen for this length, so that a growing cache compiles no other
_LARGE_ROW_BYTES = 256  # only Hopper has the shared memory for 64 larger keys
_KEYS_WORTH_A_SPLIT = 64
_MOST_SPLITS = 128
_MOST_TRIMMED_SCORES = 2**28  # trimming needs short splits, and each split takes memory

_BYTES_PER_MICROSECOND = 20_700  # an SM's share of the bandwidth
_UNEVEN_SHARE = 0.41  # of the keys, that count as read when lengths or masks hide an unknown number
_FIRST_STEPS = 1.5  # that fill a CTA's pipeline
_CROWDING = 0.21  # each further CTA on an SM makes a step this much longer
_SHARPNESS = 4.6  # of the turn from waiting for reads to sharing the bandwidth
_WAVE_MICROSECONDS = 0.75  # to start and end a wave
_CTA_MICROSECONDS = 0.32  # added to that by each CTA on an SM
_COMBINE_MICROSECONDS = 1.9
_COMBINE_ROW_MICROSECONDS = 0.036  # for each row of each CTA on an SM


class Option(NamedTuple):
    """A tile, apart from its rows, and how it runs on Hopper."""

    keys: int
    warps: int
    stages: int
    resident: int  # the CTAs that an SM holds at once, or fewer if more only slow each other
    step: float  # the microseconds in which a CTA that has an SM to itself takes one tile of keys


# The options for each kind of call, by the largest row in bytes. The first suits any card and any mask.
OPTIONS: dict[str, dict[float, tuple[Option, ...]]] = {
    "plain": {
        128: (Option(64, 4, 3, 4, 0.65), Option(128, 4, 3, 3, 0.89), Option(32, 2, 3, 6, 0.48)),
        192: (Option(64, 4, 3, 3, 0.75), Option(128, 4, 3, 1, 1.25), Option(64, 2, 2, 4, 1.2)),
        256: (Option(64, 4, 3, 3, 0.86), Option(128, 4, 3, 1, 1.38), Option(64, 2, 2, 4, 1.41)),
        384: (Option(64, 4, 3, 2, 1.22), Option(32, 2, 3, 4, 0.88)),
        math.inf: (Option(64, 4, 3, 1, 1.05), Option(64, 4, 2, 2, 1.72), Option(32, 2, 3, 3, 1.26)),
    },
    "shared bias": {
        128: (Option(64, 4, 3, 3, 0.92), Option(32, 2, 3, 6, 0.67)),
        192: (Option(64, 4, 3, 3, 0.96),),
        256: (Option(64, 4, 3, 3, 1.19), Option(32, 2, 3, 4, 1.11)),
        math.inf: (Option(64, 4, 3, 1, 1.38), Option(64, 4, 2, 2, 1.87)),
    },
    "bias by row": {
        128: (Option(64, 4, 3, 4, 1.6), Option(64, 2, 3, 6, 1.46)),
        192: (Option(64, 4, 3, 3, 1.37), Option(64, 2, 3, 4, 1.53)),
        256: (Option(64, 4, 3, 2, 1.48), Option(64, 2, 3, 3, 1.96), Option(32, 2, 3, 4, 1.16)),
        math.inf: (Option(64, 4, 3, 1, 2.26), Option(64, 4, 2, 2, 2.36)),
    },
    "many rows": {
        128: (Option(64, 4, 3, 3, 0.63),),
        256: (Option(64, 4, 3, 2, 0.85),),
        math.inf: (Option(64, 4, 3, 1, 1.18),),
    },
    "float32": {math.inf: (Option(32, 4, 2, 3, 1.49),)},
}


class Work(NamedTuple):
    """All that the choice depends on, apart from the number of keys."""

    options: tuple[Option, ...]
    ctas: int  # before the keys are split
    sm_count: int
    rows: int  # of a tile, that hold a query
    row_bytes: int
    uneven: bool  # lengths or masks may hide keys
    longest_split: int | None = None


def _microseconds(work: Work, option: Option, keys: int, splits: int) -> float:
    """The estimated time of the decode and combine kernels. The CTAs run in waves, each as many as the SMs hold."""
    steps = _FIRST_STEPS + cdiv(keys, option.keys * splits)
    reading = keys / splits * 2 * work.row_bytes / _BYTES_PER_MICROSECOND * (_UNEVEN_SHARE if work.uneven else 1)

    def wave(ctas: float) -> float:
        """A wave with this many CTAs on each SM runs for a smooth maximum of its steps' time and its reads'."""
        latency = steps * option.step * (1 + _CROWDING * (math.ceil(ctas) - 1))
        running = math.pow(latency**_SHARPNESS + (ctas * reading) ** _SHARPNESS, 1 / _SHARPNESS)
        return running + _WAVE_MICROSECONDS + _CTA_MICROSECONDS * ctas

    per_sm = work.ctas * splits / work.sm_count
    full_waves = math.ceil(per_sm / option.resident) - 1
    waves = full_waves * wave(option.resident) + wave(per_sm - full_waves * option.resident)
    combining = _COMBINE_MICROSECONDS + _COMBINE_ROW_MICROSECONDS * per_sm * work.rows
    return waves + (combining if splits > 1 else 0)


@functools.lru_cache(4096)
def _best_splits(work: Work, option: Option, keys: int) -> tuple[float, int]:
    """The option's least time and its splits, among a few splits and those that give each SM a round number of CTAs."""
    filling = (int(per_sm * work.sm_count) // work.ctas for per_sm in (0.5, 0.75, 1, 2, 3, 4, 6))
    fewest = cdiv(keys, work.longest_split) if work.longest_split else 1
    counts = {max(min(count, keys // _KEYS_WORTH_A_SPLIT, _MOST_SPLITS), fewest, 1) for count in (1, 2, 3, 4, *filling)}
    return min((_microseconds(work, option, keys, splits), splits) for splits in counts)


@functools.lru_cache(4096)
def _search(work: Work, keys: int) -> tuple[int, int]:
    best = min(work.options, key=lambda option: _best_splits(work, option, _TYPICAL_KEYS))
    return work.options.index(best), _best_splits(work, best, keys)[1]


@opaque
def cheapest(work: Work, keys: int) -> tuple[int, int]:
    """The best option's index, and its splits. Keys are rounded up to 8 lengths in a doubling, for few searches."""
    unit = 1 << max(keys.bit_length() - 4, 0)
    return _search(work, cdiv(keys, unit) * unit)


def _is_mixed(problem: Problem) -> bool:
    """Whether the call may have both prompts and single tokens, as a step of continuous batching has."""
    return problem.cache is not None and sequences(problem) > problem.batches


def packed_heads(problem: Problem, rows: int) -> int:
    """How many of a group's query heads share a tile (packed GQA): all that fit with their queries and share masks."""
    if any(mask.strides[1] for mask in problem.masks) or problem.rule_heads[1] > 1:
        return 1
    # Among prompts there may be many single tokens, each of which should read its keys only once.
    return largest_divisor(problem.group, rows if _is_mixed(problem) else rows // sequence_queries(problem))


def suits(problem: Problem, device: Device) -> bool:
    """Whether the decode kernel serves the problem in place of the forward kernel."""
    if problem.packed and (problem.masks or problem.bias or problem.options.has_functions):
        return False
    if _is_mixed(problem) and problem.group > 1:
        return True
    if problem.keys <= FEW_KEYS:  # they need no splitting, but a group's heads can still share a tile
        return packed_heads(problem, _FEW_ROWS) > 1
    idle = 2 * query_tiles(problem, _MANY_ROWS) <= device.sm_count
    long = problem.keys_in_band >= max(_MANY_KEYS, 4 * problem.queries)
    return sequence_queries(problem) <= _FEW_ROWS or (idle and long)


def _has_bias_by_row(problem: Problem) -> bool:
    return problem.bias is not None and bool(problem.bias.strides[1]) and packed_heads(problem, _MANY_ROWS) > 1


def variant(problem: Problem) -> Variant:
    found, scores = variant_of(problem), query_tiles(problem, 1) * problem.keys_in_band
    few = problem.queries <= _FEW_ROWS and scores <= _MOST_TRIMMED_SCORES
    trims = bool(found.masks) and not found.masked_per_query and few
    return found._replace(trims=trims, bias_by_row=_has_bias_by_row(problem))


def _tile_rows(problem: Problem) -> int:
    return _FEW_ROWS if sequence_queries(problem) * packed_heads(problem, _MANY_ROWS) <= _FEW_ROWS else _MANY_ROWS


def _options(problem: Problem, device: Device) -> tuple[Option, ...]:
    few_rows = _tile_rows(problem) == _FEW_ROWS
    if problem.dtype == torch.float32:
        kind = "float32"
    elif problem.bias is None:
        kind = "plain" if few_rows else "many rows"
    else:
        kind = "bias by row" if _has_bias_by_row(problem) else "shared bias"
    options = next(found for largest, found in OPTIONS[kind].items() if row_bytes(problem) <= largest)
    # Under a mask, Triton would compute the softmax twice in a tile with as many keys as threads.
    return (
        options
        if device.target == "sm_90" and few_rows and not (problem.masks or problem.options.has_functions)
        else options[:1]
    )


def _work(problem: Problem, device: Device, tile_rows: int) -> Work:
    heads = packed_heads(problem, tile_rows)
    rows = sequence_queries(problem) * heads
    ctas = sequences(problem) * problem.heads // heads * cdiv(rows, tile_rows)
    uneven = problem.ragged or bool(problem.masks or problem.options.rule)
    return Work(_options(problem, device), ctas, device.sm_count, min(rows, tile_rows), row_bytes(problem), uneven)


def tile(problem: Problem, device: Device) -> Tile:
    rows = _tile_rows(problem)
    work = _work(problem, device, rows)
    if problem.keys <= FEW_KEYS and rows == _FEW_ROWS and problem.batches * problem.key_heads > device.sm_count:
        return Tile(rows, 32, 2, work.options[0].stages, one_loop=True)
    option = work.options[cheapest(work, _TYPICAL_KEYS)[0]]
    largest_row = _LARGE_ROW_BYTES // 2 if device.target == cards.TURING else _LARGE_ROW_BYTES
    keys = option.keys if device.target == "sm_90" or work.row_bytes <= largest_row else 32
    return Tile(rows, keys, option.warps, option.stages, one_loop=True)


def combine_tile(problem: Problem, device: Device) -> Tile:
    """The combine kernel's tile, of features by splits.

    Its time is all latency, so one warp should read all of a row's splits at once, and little else.
    """
    many_splits = 8 * _work(problem, device, _tile_rows(problem)).ctas <= device.sm_count
    return Tile(32, 32, 1, 1) if many_splits else Tile(64, 8, 1, 1)


def key_splits(problem: Problem, device: Device, build: Build) -> int:
    """The number of splits for the build that was selected, whose tile may be smaller than the first choice."""
    work = _work(problem, device, build.tile.queries)
    if build.variant.trims:
        work = work._replace(longest_split=SCANNED_TILES * build.tile.keys)
    keys = min(problem.keys_in_band, sequence_keys(problem))
    return cheapest(work, keys)[1]
