"""Chooses how work is split among CTAs, and in what order they start. None of it causes a compile."""

from collections.abc import Mapping
from typing import NamedTuple

from ...._core.problem import Problem
from ...._hardware.devices import Device
from ...runtime.kernel_set import KernelRole
from ..variant import BACKWARDS, Build, Role
from . import decode
from .sizes import cdiv, key_tiles, largest_divisor, sequence_keys

_QUERIES_WORTH_A_SPLIT = 512  # fewer do not repay the kernel that combines the splits (H200)
_QUERIES_WORTH_A_SPLIT_BY_HEAD = 64
_TILE_ROWS = 128  # a tile sees this many keys, however narrow the band


class Splits(NamedTuple):
    """How a problem's work is shared out, where its tiles alone would not fill the card."""

    packed_heads: int = 1  # the query heads of a group that share a decode tile
    keys: int = 1  # the splits of decoding's keys (split-KV)
    queries: int = 1  # the splits of the dK/dV pass's queries, or of a group's heads
    swizzle: int = 1  # the key heads whose CTAs alternate in the grid (L2 swizzle)
    sm_count: int = 3  # for a persistent kernel. The default gives each CTA several tiles in the first-use check


def _swizzle(problem: Problem, device: Device) -> int:
    """The number of key heads to interleave.

    Tiles of unequal length end best if the short ones of all heads come last, but only so many heads' keys stay in L2.
    """
    keys = max(min(problem.keys_in_band, sequence_keys(problem)), _TILE_ROWS)
    head_bytes = problem.group * keys * (problem.head_size + problem.value_size) * problem.dtype.itemsize
    return largest_divisor(problem.batches * problem.key_heads, device.cache_bytes // 3 // head_bytes)


def room_for_splits(problem: Problem, device: Device, ctas: int) -> int:
    """The splits with which a dK/dV pass fills the card. Under a causal mask half of its CTAs end early (H100)."""
    return round(1.5 * device.sm_count / ctas) if problem.options.band.has_right else device.sm_count // ctas


def _query_splits(problem: Problem, room: int) -> int:
    """The dK/dV pass's splits. A group's heads are dealt out first, which spares a CTA the start of each one's loop."""
    group, rows = problem.group, problem.queries * problem.group
    most = max(min(3 * room // 2, rows // _QUERIES_WORTH_A_SPLIT_BY_HEAD), 1)
    if most < group:
        return cdiv(group, cdiv(group, most))  # the fewest with which no split has more heads
    return group * max(min(room, rows // _QUERIES_WORTH_A_SPLIT) // group, 1)


def splits_of(problem: Problem, device: Device, builds: Mapping[KernelRole, Build]) -> Splits:
    packed_heads = key_splits = query_splits = 1
    if Role.DECODE in builds:
        packed_heads = decode.packed_heads(problem, builds[Role.DECODE].tile.queries)
        key_splits = decode.key_splits(problem, device, builds[Role.DECODE])
    for role in builds.keys() & BACKWARDS:
        ctas = key_tiles(problem, builds[role].tile.of_dkdv().keys)
        query_splits = _query_splits(problem, room_for_splits(problem, device, ctas))
    return Splits(packed_heads, key_splits, max(query_splits, 1), _swizzle(problem, device), device.sm_count)
