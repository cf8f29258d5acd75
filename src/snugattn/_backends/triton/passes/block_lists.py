"""Makes the block lists, of the tiles that the masks leave: once for constant masks, and else at each call.

A call that is too small to repay their launch goes without them, and masks every tile.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ...._core import mask_cache
from ...runtime.arguments import NOTHING, Slot, Value
from ...runtime.instructions import Buffer, Derive, Instruction, Let, Step
from ...runtime.operands import dense_strides
from ..heuristics.sizes import cdiv
from ..kernels.build_block_lists import BlockListBuilder
from ..kernels.common.block_lists import BlockLists
from ..variant import Role
from .context import LaunchContext, PortableKernel

NO_LISTS = BlockLists(NOTHING, 0, 0, 0, 1, 0)
_MOST_LISTS = 128  # per head, except for a layout. Beyond it, neighbouring tiles share a list, to keep memory linear


def _sort_by_length(lists: Tensor, tiles: int) -> None:
    lists[..., -1] = lists[..., tiles].argsort(dim=2, descending=True, stable=True)


class BlockListPass:
    """The `instructions` that make one kernel's block lists, and the argument, `lists`, by which it reads them."""

    def __init__(self, context: LaunchContext, kernel: PortableKernel) -> None:
        problem = context.problem
        role, variant, tile = kernel.build
        varies = [any(mask.strides[axis] for mask in problem.masks) for axis in range(4)]
        counted = [cdiv(problem.queries, tile.queries), cdiv(problem.keys, tile.keys)]
        owned_axis = 1 if role is Role.D_QUERY_LIST else 0
        owners, tiles = counted[owned_axis], counted[1 - owned_axis]
        layouts = max(problem.options.blocks) > 1
        sharing = 1 if layouts or not varies[2 + owned_axis] else cdiv(owners, _MOST_LISTS)
        # Where every mask is broadcast, one list serves the whole axis. But each list of a layout also names a tile.
        counts = (problem.batches, problem.heads, cdiv(owners, sharing))
        extents = zip(counts, (*varies[:2], layouts or varies[2 + owned_axis]), strict=True)
        shape = (*(size if differs else 1 for size, differs in extents), 2 * tiles + 2)
        strides = [math.prod(shape[axis + 1 :]) if shape[axis] > 1 else 0 for axis in range(3)]
        slot = Slot(role.name.lower())
        self.lists = BlockLists._make((slot, *strides, sharing, tiles))
        arguments = BlockListBuilder(slot, shape[1], shape[2], sharing, tiles), context.scoring.masks, context.sizes
        buffer = Buffer(slot.name, shape, dense_strides(shape), torch.int32)
        self.instructions: tuple[Instruction, ...] = (Step(kernel, math.prod(shape[:3]), arguments, (buffer,)),)
        if variant.by_length:  # even under a band, since the same lists may serve without it
            self.instructions += (Let("_", _sort_by_length, (slot, tiles)),)
        masks = tuple(Value(f"masks[{index}]") for index in range(len(problem.masks)))
        key = owned_axis, tile.queries, tile.keys, *shape
        derive = Derive(slot.name, masks, key, self.instructions)
        self.instructions = (derive,)
        if role in context.splits.unlisted:
            listed = Value(f"{slot.name}_tiles")
            counting = Let(listed.expression, mask_cache.if_constant, (Value("masks"), tiles))
            self.instructions = counting, derive._replace(wanted=listed)
            self.lists = self.lists._replace(tiles=listed)
