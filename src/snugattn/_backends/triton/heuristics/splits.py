"""Chooses how work is split among CTAs, and in what order they start. None of it causes a compile."""

from collections.abc import Container, Mapping
from typing import NamedTuple

from ...._core.problem import Problem
from ...._hardware.devices import Device
from ...runtime.kernel_set import KernelRole
from ..variant import BACKWARDS, Build, Role
from . import costs, decode, int8, score_blocks
from .score_blocks import BlockShape
from .sizes import cdiv, key_tiles, keys_per_query, largest_divisor

_QUERIES_WORTH_A_SPLIT = 512  # fewer do not repay the kernel that combines the splits (H200)
_QUERIES_WORTH_A_SPLIT_BY_HEAD = 64
_TILE_ROWS = 128  # a tile sees this many keys, however narrow the band
# How long a step of each list's reader takes, in steps of forward.
_LISTED_STEPS = {Role.KEY_LIST: 1, Role.D_KEY_LIST: 1.5, Role.D_QUERY_LIST: 2}
_SPARED_BY_LISTS = 0.5  # of a main loop's time, under a mask that is causal or has much padding (H100)


class Splits(NamedTuple):
    """How a problem's work is shared out, where its tiles alone would not fill the card."""

    packed_heads: int = 1  # the query heads of a group that share a decode tile
    keys: int = 1  # the splits of decoding's keys (split-KV)
    queries: int = 1  # the splits of the dK/dV pass's queries, or of a group's heads
    whole_heads: int = 0  # of all batches' key heads, the first ones, which Hopper's backward does not split
    swizzle: int = 1  # the key heads whose CTAs alternate in the grid (L2 swizzle)
    sm_count: int = 3  # for a persistent kernel. The default gives each CTA several tiles in the first-use check
    unlisted: tuple[Role, ...] = ()  # the block lists that are made only for constant masks, which share them
    block: BlockShape = BlockShape(2, 2, 2)  # of a large head's backward. The default gives its check several
    quantising: int = 3  # the splits of a sequence's keys, in the kernels that prepare for int8


def _swizzle(problem: Problem, device: Device) -> int:
    """The number of key heads to interleave.

    Tiles of unequal length end best if the short ones of all heads come last, but only so many heads' keys stay in L2.
    """
    keys = max(keys_per_query(problem), _TILE_ROWS)
    head_bytes = problem.group * keys * (problem.head_size + problem.value_size) * problem.dtype.itemsize
    return largest_divisor(problem.batches * problem.key_heads, device.cache_bytes // 3 // head_bytes)


def room_for_splits(problem: Problem, device: Device, ctas: int) -> int:
    """The splits with which a dK/dV pass fills the card. Under a causal mask half of its CTAs end early (H100)."""
    return round(1.5 * device.sm_count / ctas) if problem.options.band.has_right else device.sm_count // ctas


def _unlisted(problem: Problem, device: Device, roles: Container[KernelRole]) -> tuple[Role, ...]:
    """The block lists that one call cannot repay. A layout must have them, since kernels may not read it."""
    lists = [role for role in _LISTED_STEPS if role in roles]
    if not lists or max(problem.options.blocks, default=1) > 1 or problem.tangents:
        return ()
    spared = _SPARED_BY_LISTS * costs.forward_microseconds(problem, device)
    return tuple(role for role in lists if not costs.repays(_LISTED_STEPS[role] * spared, launches=1))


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
        query_splits = max(_query_splits(problem, room_for_splits(problem, device, ctas)), 1)
    swizzle, unlisted = _swizzle(problem, device), _unlisted(problem, device, builds)
    splits = Splits(packed_heads, key_splits, query_splits, 0, swizzle, device.sm_count, unlisted)
    if Role.QUANTISE in builds:
        return splits._replace(quantising=int8.quantising_splits(problem, device))
    if Role.D_PRODUCTS in builds:
        return splits._replace(block=score_blocks.block_shape(problem, builds[Role.D_PRODUCTS].tile, device.sm_count))
    return splits
