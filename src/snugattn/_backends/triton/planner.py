"""Which kernels a problem needs, and the tiles to try for each, best first. Pure: the compiler has the last word.

Lengths choose among three kinds of problem and no more, so that they cause few compiles.
"""

from collections.abc import Iterator

import torch

from ..._devices import Device
from ..._problem import Problem
from .. import tiled
from ..base import WIDEST_FUSED_HEAD
from . import tiles
from .variant import Access, Build, Role, Tile, Variant, variant_of

_WIDEST_FUSED_SINGLE = 96  # each float32 operand is held as two, and wider heads spill registers (H200)
_TALLEST = 128
_SMALLEST = 16  # rows that a matrix instruction needs
_FEW_KEYS = 128
_QUERIES_WORTH_A_PART = 512  # fewer do not repay the kernel that adds the parts (H200)


def roles(problem: Problem) -> list[Role]:
    """The kernels, in the order in which they run."""
    if problem.widest_head > (_WIDEST_FUSED_SINGLE if problem.dtype == torch.float32 else WIDEST_FUSED_HEAD):
        return [Role.SOFTMAX, Role.D_SOFTMAX] if problem.training else [Role.SOFTMAX]
    needs = problem.needs
    wanted = {
        Role.FORWARD: True,
        Role.PREPARE: problem.training,
        Role.BACKWARD: needs.query or needs.key or needs.value,
        Role.SUM: needs.query or needs.key or needs.value,
        Role.D_BIAS: needs.bias,
    }
    return [role for role, needed in wanted.items() if needed]


def _table(choices: tiles.Choices, problem: Problem, variant: Variant, device: Device) -> tiles.Table:
    dense_mask = variant.mask is not None and variant.mask.access is not Access.ONE_ROW
    if variant.bias or variant.dropout or dense_mask:
        return choices.busy
    if problem.keys <= _FEW_KEYS < problem.queries:
        return choices.few_keys
    tall_tiles = problem.batches * problem.heads * -(-problem.queries // _TALLEST)
    return choices.large if problem.queries > 4 * _TALLEST and tall_tiles >= device.processors else ()


def _first_tile(role: Role, problem: Problem, variant: Variant, device: Device) -> Tile:
    single = problem.dtype == torch.float32
    if role in (Role.FORWARD, Role.BACKWARD):
        if device.target == "sm_90":
            family = tiles.HOPPER_SINGLE if single else tiles.HOPPER_HALF
        else:
            family = tiles.PORTABLE_SINGLE if single else tiles.PORTABLE_HALF
        choices = family.forward if role is Role.FORWARD else family.backward
        rows = (*_table(choices, problem, variant, device), *choices.usual)
        return next(tile for widest, tile in rows if problem.widest_head <= widest)
    if role is Role.PREPARE:
        return Tile(64 if problem.value_size <= 64 else 32, _SMALLEST, 4, 1)
    if role is Role.SUM:
        return Tile(_SMALLEST, _SMALLEST, 4, 1)
    if role is Role.D_BIAS:
        return Tile(64, 32, 4, 1) if single or problem.widest_head > 128 else Tile(64, 64, 4, 2)
    return Tile(1, 8192, 16, 1) if role is Role.SOFTMAX and problem.keys > 4096 else Tile(1, 1024, 4, 1)


def _shrunk(tile: Tile, own: int, walked: int, stages: int) -> Tile:
    """Within these limits on the rows that a program owns, and on those that it takes at each step."""
    key_pass = tile.key_pass and (min(tile.key_pass[0], walked), min(tile.key_pass[1], own))
    return tile._replace(
        queries=min(tile.queries, own),
        keys=min(tile.keys, walked),
        warps=tile.warps if tile.queries <= own else min(tile.warps, 4),
        stages=min(tile.stages, stages),
        key_pass=key_pass,
    )


def candidates(role: Role, problem: Problem, device: Device) -> Iterator[Build]:
    """The first choice, then ever smaller ones, down to the least that a matrix instruction takes."""
    variant = variant_of(problem)
    first = _first_tile(role, problem, variant, device)
    if role in (Role.SOFTMAX, Role.D_SOFTMAX):
        variant = variant._replace(dtype=tiled.operand_dtype(problem, device))
    variant = variant.for_role(role)
    yield Build(role, variant, first)
    limits = ((128, 64, 2), (128, 32, 2), (64, 32, 2), (64, 32, 1), (64, 16, 1), (32, 16, 1), (16, 16, 1))
    for tile in dict.fromkeys(_shrunk(first, *limit) for limit in limits):
        if tile != first:
            yield Build(role, variant, tile)


def query_parts(problem: Problem, device: Device, tile: Tile) -> int:
    """Into how many parts the dK/dV pass cuts the queries, so that few keys still fill the card."""
    programs = problem.batches * problem.key_heads * -(-problem.keys // tile.of_key_pass().keys)
    return max(min(device.processors // programs, problem.queries * problem.group // _QUERIES_WORTH_A_PART), 1)
