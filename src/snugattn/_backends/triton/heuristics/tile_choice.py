"""Chooses each kernel's tile: a first choice from tile_tables.py, then smaller ones in case that does not fit.

Lengths only select a table, such as `short` or `large`, so that new lengths cause few compiles.
"""

from collections.abc import Iterator, Mapping, Sequence

import torch

from ...._core.functions import recording
from ...._core.problem import Problem
from ...._hardware import cards
from ...._hardware.devices import Device
from ...base import LARGEST_FUSED_HEAD
from ...runtime.kernel_set import KernelRole
from ...tiled.passes import operand_dtype
from ..variant import BACKWARDS, FORWARDS, LISTS, QUANTISING, SOFTMAXES, Build, Role, Tile, Variant, variant_of
from . import decode, int8, large_head_tiles, tile_tables
from .sizes import FEW_KEYS, query_tiles

_TALLEST = 128
_USUAL_ROWS = 64
_SMALLEST = 16  # rows that an MMA needs
_LARGE_BLOCK = 64  # a layout with smaller blocks gets tiles of its own
_APPENDED_HEADS = 8  # of one token, that a CTA writes to a cache
_COMPARED_BYTES = 2048  # of a mask function's tensor, by one CTA
_LONG_FUNCTIONS = 48  # steps of their recordings
_TINY = 32  # queries
_LARGEST_OVERHANGING_HEAD = 64  # for which Turing gives tiny tiles to sequences just longer than a usual one
_SHORT = 224  # the longest sequence that gets the `short` tiles. The next two replace it on a well-filled H100
_SHORT_BACKWARD = 384
_SHORT_CAUSAL = 640
_TABLED = (Role.FORWARD, Role.BACKWARD, Role.JVP, Role.DOUBLE_BACKWARD)  # in a family's order


def _is_tiny(problem: Problem, device: Device) -> bool:
    is_few = problem.queries <= _TINY
    if device.target == cards.TURING and problem.widest_head <= _LARGEST_OVERHANGING_HEAD:
        # A second usual tile would be nearly empty, as for CLIP's 77 tokens, yet cost all its matmuls.
        is_few = is_few or _USUAL_ROWS < problem.queries <= _USUAL_ROWS + _SMALLEST
    return is_few and problem.keys <= FEW_KEYS and query_tiles(problem, _TINY) > device.sm_count


def _is_short(role: KernelRole, problem: Problem, variant: Variant, device: Device) -> bool:
    length = problem.keys if role is Role.FORWARD else max(problem.queries, problem.keys)
    no_edges = length % _USUAL_ROWS == 0 and not (variant.right or variant.bias)
    if no_edges and (role is Role.FORWARD or length > _SHORT):
        return False
    waves, longest = query_tiles(problem, _USUAL_ROWS) / device.sm_count, _SHORT
    if device.target == "sm_90" and waves >= 3 and not (variant.bias or variant.dropout):
        longest = _SHORT_CAUSAL if variant.right else _SHORT if role is Role.FORWARD else _SHORT_BACKWARD
    return waves >= 2 and length <= longest and not variant.sparse


def _table(
    choices: tile_tables.Choices, role: KernelRole, problem: Problem, variant: Variant, device: Device
) -> tile_tables.Table:
    """The rows of the kernel's tables that suit the problem, best first."""
    if variant.rule or variant.score:  # whatever the lengths are, since a function's kernels are never in a cache
        return (choices.learning if variant.learns else ()) + choices.functions
    short = choices.tiny if _is_tiny(problem, device) else ()
    short += choices.short if _is_short(role, problem, variant, device) else ()
    if variant.bias or variant.dropout:
        return short + choices.busy
    if variant.dense_masks:
        return short + choices.masked + choices.busy
    if problem.keys <= FEW_KEYS < problem.queries:
        return choices.few_keys
    fills_the_card = problem.queries > 4 * _TALLEST and query_tiles(problem, _TALLEST) >= device.sm_count
    return short + (choices.sparse if variant.sparse and choices.sparse else choices.large if fills_the_card else ())


def _without_cap(tile: Tile, variant: Variant) -> Tile:
    """The tile with no cap on registers where that would spill: with two extras, long functions or backward's bias."""
    steps = sum(len(recording.steps_of(function.text)) for function in (variant.rule, variant.score) if function)
    crowded = variant.score_extras > 1 or steps > _LONG_FUNCTIONS or (variant.bias and tile.dkdv)
    return tile._replace(registers=None) if crowded else tile


def _side_for(block: int) -> int:
    """The longest side of a tile that wastes little of a layout with these blocks."""
    exact = block & -block
    if exact >= _LARGE_BLOCK or block >= 2 * _LARGE_BLOCK:
        return max(exact, _LARGE_BLOCK)
    return exact if exact >= _SMALLEST else _LARGE_BLOCK if block > _LARGE_BLOCK else _SMALLEST


def _for_layouts(tile: Tile, problem: Problem) -> Tile:
    side = min((_side_for(block) for block in problem.options.blocks if block > 1), default=_TALLEST)
    if side >= _LARGE_BLOCK:
        return _shrunk(tile, side, side, tile.stages)
    # One warp to a CTA is fastest for as long as its registers hold the tile (H200). A float32 operand is two.
    size = side * problem.widest_head * (4 if problem.dtype == torch.float32 else 1)
    warps = 1 if size <= 2048 else 2 if size <= 4096 else 4
    stages = min(tile.stages, 3 if warps == 1 and not tile.dkdv else 2)
    return _shrunk(tile, side, side, stages)._replace(
        warps=warps, registers=None, one_loop=bool(tile.dkdv), dkdv_one_loop=False
    )


def _whole_tiles(problem: Problem, variant: Variant, tile: Tile) -> bool:
    """Whether loads need no guards. That is worth a second kernel only where a loop would guard every tile."""
    if (
        problem.ragged
        or problem.options.has_functions
        or not (variant.left or any(kind.block > 1 for kind in variant.masks))
    ):
        return False
    side = max(*tile[:2], *(tile.dkdv or ()))
    return problem.queries % side == 0 and problem.keys % side == 0


def _first_tile(role: KernelRole, problem: Problem, variant: Variant, device: Device) -> Tile:
    float32 = problem.dtype == torch.float32
    if role in QUANTISING:
        return int8.quantising_tile(problem)
    if variant.int8:
        return _for_layouts(int8.forward_tile(problem, variant), problem)
    if role in _TABLED:
        if device.target == "sm_90":
            family = tile_tables.HOPPER_FLOAT32 if float32 else tile_tables.HOPPER_HALF
        elif device.target == cards.TURING:
            family = tile_tables.TURING_HALF
        else:
            family = tile_tables.PORTABLE_FLOAT32 if float32 else tile_tables.PORTABLE_HALF
        choices = family[_TABLED.index(role)]
        rows = (*_table(choices, role, problem, variant, device), *choices.usual)
        tile = next(tile for largest, tile in rows if problem.widest_head <= largest)
        return _for_layouts(_without_cap(tile, variant), problem)
    if role is Role.DECODE:
        return decode.tile(problem, device)
    if role is Role.NOTE_CHANGES:
        return Tile(1, _COMPARED_BYTES, 4, 1)
    if role is Role.APPEND:
        return Tile(_APPENDED_HEADS, _SMALLEST, 4, 1)
    if role is Role.COMBINE:
        return decode.combine_tile(problem, device)
    if role is Role.PREPROCESS and problem.value_size > LARGEST_FUSED_HEAD:
        return Tile(_SMALLEST, _SMALLEST, 8, 1)
    if role is Role.PREPROCESS and _is_tiny(problem, device) and not problem.options.has_functions:
        return Tile(_SMALLEST, _SMALLEST, 1, 1)
    if role is Role.PREPROCESS:
        return Tile(64 if problem.value_size <= 64 else 32, _SMALLEST, 4, 1)
    if role is Role.COMBINE_DKDV:
        return Tile(_SMALLEST, _SMALLEST, 4, 1)
    if role is Role.D_BIAS:
        return Tile(64, 32, 4, 1) if float32 or problem.widest_head > 128 else Tile(64, 64, 4, 2)
    return Tile(1, 8192, 16, 1) if role is Role.SOFTMAX and problem.keys > 4096 else Tile(1, 1024, 4, 1)


def _shrunk(tile: Tile, own: int, step: int, stages: int) -> Tile:
    """The tile within these limits on the rows that a CTA owns, and on those that each step of its loop takes."""
    dkdv = tile.dkdv and (min(tile.dkdv[0], step), min(tile.dkdv[1], own))
    return tile._replace(
        queries=min(tile.queries, own),
        keys=min(tile.keys, step),
        warps=tile.warps if tile.queries <= own else min(tile.warps, 4),
        stages=min(tile.stages, stages),
        dkdv=dkdv,
    )


def candidates(role: KernelRole, problem: Problem, device: Device) -> Iterator[Build]:
    """The first choice, then ever smaller ones, down to the least that an MMA takes."""
    variant = decode.variant(problem) if role is Role.DECODE else variant_of(problem)
    if role in (Role.D_SCORES, Role.D_PRODUCTS):
        yield from (Build(role, variant.for_role(role), tile) for tile in large_head_tiles.tiles(role, device))
        return
    first = _first_tile(role, problem, variant, device)
    if device.target == cards.TURING:  # no copy is asynchronous there, so a third stage would only take memory
        first = first._replace(stages=min(first.stages, 2))
    if role in SOFTMAXES:
        variant = variant._replace(dtype=operand_dtype(problem, device))
    variant = variant.for_role(role)
    if role in (Role.FORWARD, Role.BACKWARD):
        variant = variant._replace(whole_tiles=_whole_tiles(problem, variant, first))
    yield Build(role, variant, first)
    limits = ((128, 64, 2), (128, 32, 2), (64, 32, 2), (64, 32, 1), (64, 16, 1), (32, 16, 1), (16, 16, 1))
    for tile in dict.fromkeys(_shrunk(first, *limit) for limit in limits):
        if tile != first:
            yield Build(role, variant, tile)


def list_builds(roles: Sequence[KernelRole], builds: Mapping[KernelRole, Build]) -> list[Build]:
    """The builds of the kernels that make block lists, which follow from the tiles of those that read the lists."""
    found = []
    for role in (role for role in roles if role in LISTS):
        (reader,) = builds.keys() & (FORWARDS if role is Role.KEY_LIST else BACKWARDS)
        _, variant, tile = builds[reader]
        tile = tile.of_dkdv() if role is Role.D_QUERY_LIST else tile
        warps = 16 if variant.dense_masks else 8 if variant.rule else 4
        found.append(Build(role, variant.for_role(role), Tile(tile.queries, tile.keys, warps, 1)))
    return found
