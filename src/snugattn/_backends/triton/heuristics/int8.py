"""Chooses which calls take int8 query-key products, and the tiles of their portable kernels.

No GeForce card was timed. Their limits come from the rates of their tensor cores and memory, with a margin of two. The
limits of other cards, and the tiles, come from an H200 that ran sm_86's code.
"""

import torch

from ...._core.problem import Problem
from ...._hardware import cards
from ...._hardware.devices import Device
from ...base import LARGEST_FUSED_HEAD
from ..variant import Tile, Variant, pieces, variant_of
from . import costs
from .sizes import cdiv, keys_per_query, sequence_keys, sequence_queries

_GEFORCE_REUSE, _OTHER_REUSE = 1024, 4096  # the least `reuse` that pays
_OTHER_HEAD = 96  # the smallest head that pays where float32 sums are as fast as float16 ones
_GEFORCE_SAVES, _OTHER_SAVES = 0.4, 0.1  # as a share of the exact forward's time
_LAYOUT_SHOWS = 4  # a block-sparse layout is taken to show one score in this many

_MOST_SPLITS = 32
_SPLIT_KEYS = 128  # the fewest that are worth a CTA of the quantising kernels
_CTAS_PER_SM = 4  # with which those keep the memory busy
_TILE_ELEMENTS = 4096  # of their tiles

_ALL_REGISTERS = 255  # left to itself, ptxas may spill to fit a third CTA

# By the largest head that each is for. A warp with 32 queries reads half as much shared memory as two with 16.
_TILES = ((64, Tile(128, 64, 4, 3)), (128, Tile(128, 64, 4, 2)), (256, Tile(128, 64, 8, 2)))
_BUSY_TILES = ((64, Tile(128, 32, 4, 3)), (128, Tile(128, 32, 4, 2)), (256, Tile(128, 32, 8, 2)))


def why_none(problem: Problem) -> dict[str, bool]:
    """The reasons for which no back end has an int8 kernel, and whether each applies."""
    return {
        "a call that needs a derivative is exact": problem.training or bool(problem.tangents),
        "a call with dropout is exact": problem.options.dropout > 0,
        "a call with a score or mask function is exact": problem.options.has_functions,
        "a call on a KV cache is exact": problem.cache is not None,
        "int8 is for float16 and bfloat16": problem.dtype not in (torch.float16, torch.bfloat16),
        f"int8 is for heads up to {LARGEST_FUSED_HEAD}": problem.widest_head > LARGEST_FUSED_HEAD,
    }


def reuse(problem: Problem) -> int:
    """The number of scores over which the quantising of a query or a key is spread, whichever is less."""
    band = problem.options.band
    found = min(keys_per_query(problem), sequence_queries(problem) * problem.group)
    found //= 2 if band.has_right and not band.has_left else 1
    return found // _LAYOUT_SHOWS if max(problem.options.blocks, default=1) > 1 else found


def _pays(problem: Problem, device: Device) -> bool:
    if cards.is_geforce(device.name):
        is_large, saves = reuse(problem) >= _GEFORCE_REUSE, _GEFORCE_SAVES
    else:
        is_plain = not variant_of(problem).score_extras and device.target != "sm_90"
        is_large, saves = is_plain and problem.head_size >= _OTHER_HEAD and reuse(problem) >= _OTHER_REUSE, _OTHER_SAVES
    return is_large and costs.repays(saves * costs.forward_microseconds(problem, device), launches=2)


def refusals(problem: Problem, device: Device, forced: bool) -> dict[str, bool]:
    """The reasons for which the portable kernels leave a problem exact, and whether each applies."""
    found = why_none(problem)
    found[f"it has no int8 kernel for {device.target}"] = device.target not in (*cards.INT8_TARGETS, "cpu")
    return found | {"int8 would be no faster here": not (forced or any(found.values()) or _pays(problem, device))}


def summaries(problem: Problem) -> int:
    """The number of sequences, over all batches and key heads, each of which has a summary of its keys."""
    return problem.batches * max(problem.packed, 1) * problem.key_heads


def quantising_splits(problem: Problem, device: Device) -> int:
    """The CTAs that share a sequence's keys in each head. Packed ones may be far longer than their average."""
    wanted = _MOST_SPLITS if problem.packed else cdiv(_CTAS_PER_SM * device.sm_count, summaries(problem))
    return max(min(wanted, sequence_keys(problem) // _SPLIT_KEYS, _MOST_SPLITS), 1)


def quantising_tile(problem: Problem) -> Tile:
    """Its `queries` are the most splits."""
    return Tile(_MOST_SPLITS, min(_TILE_ELEMENTS // pieces(problem.widest_head)[0], 64), 4, 1)


def forward_tile(problem: Problem, variant: Variant) -> Tile:
    rows = _BUSY_TILES if variant.score_extras else _TILES
    tile = next(tile for largest, tile in rows if problem.widest_head <= largest)
    return tile._replace(one_loop=True, registers=_ALL_REGISTERS)
