"""Makes the block lists, of the tiles that the masks leave: once for constant masks, and else at each call.

With a mask function they are made again only when a tensor has changed; see kept_lists.py.

A call that is too small to repay their launch goes without them, and masks every tile.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ...._core import mask_cache
from ...._core.functions import recording
from ...runtime.arguments import NOTHING, Slot, Value
from ...runtime.instructions import Buffer, Derive, Instruction, Let, Repeat, Step
from ...runtime.operands import dense_strides
from ..heuristics.sizes import cdiv
from ..kernels.build_block_lists import BlockListBuilder
from ..kernels.common.block_lists import BlockLists
from ..variant import Role
from . import kept_lists
from .context import Kernels, LaunchContext, PortableKernel

NO_LISTS = BlockLists(NOTHING, 0, 0, 0, 1, 0)
_MOST_LISTS = 128  # per head, except for a layout. Beyond it, neighbouring tiles share a list, to keep memory linear
_MOST_KEPT_LISTS = 1024  # the same for a mask function's, which are seldom built


def _sort_by_length(lists: Tensor, tiles: int) -> None:
    lists[..., -1] = lists[..., tiles].argsort(dim=2, descending=True, stable=True)


def _kept(
    context: LaunchContext, watcher: PortableKernel | None, building: Step, buffer: Buffer, key: tuple[int, ...]
) -> tuple[Instruction, ...]:
    """The instructions that find a mask function's kept lists, and bring them up to date."""
    p, rule = context.problem, context.problem.options.rule
    tensors = [Slot(f"captured[{kind.place}]") for kind in recording.tensor_kinds(rule)]
    tensors += [Slot(f"mask_{index}") for index in range(len(p.masks))]
    numbers = recording.of_rule(rule, recording.Captured((), p.options.integers, p.options.floats))
    what, cta_bytes = (numbers, p.queries, p.keys, p.options.blocks, key), watcher.build.tile.keys if watcher else 1
    given = what, buffer.shape, p.tokens, tuple(tensors), Value("query.device"), cta_bytes
    found: list[Instruction] = [Let(f"{buffer.name}, version, comparisons, builds", kept_lists.lists_for, given)]
    if watcher is not None:
        comparing = Step(watcher, Value("ctas"), (Slot("now"), Slot("before"), Value("byte_count"), Slot("version")))
        found.append(Repeat("now, before, byte_count, ctas", iter, (Value("comparisons"),), (comparing,)))
    return *found, Repeat("_", iter, (Value("builds"),), (building,))


class BlockListPass:
    """The `instructions` that make one kernel's block lists, and the argument, `lists`, by which it reads them."""

    def __init__(self, context: LaunchContext, kernels: Kernels, role: Role) -> None:
        problem, kernel, rule = context.problem, kernels[role], context.problem.options.rule
        tile, is_unlisted = kernel.build.tile, role in context.splits.unlisted
        varies = [
            any(mask.strides[axis] for mask in problem.masks) or recording.reads(rule, recording.BATCH + axis)
            for axis in range(4)
        ]
        counted = [cdiv(problem.queries, tile.queries), cdiv(problem.keys, tile.keys)]
        owned_axis = 1 if role is Role.D_QUERY_LIST else 0
        owners, tiles = counted[owned_axis], counted[1 - owned_axis]
        layouts, most = max(problem.options.blocks, default=1) > 1, _MOST_KEPT_LISTS if rule else _MOST_LISTS
        sharing = 1 if layouts or not varies[2 + owned_axis] else cdiv(owners, most)
        # Where every mask is broadcast, one list serves the whole axis. But each list of a layout also names a tile.
        counts = (problem.batches, problem.heads, cdiv(owners, sharing))
        extents = zip(counts, (*varies[:2], layouts or varies[2 + owned_axis]), strict=True)
        shape = (*(size if differs else 1 for size, differs in extents), 2 * tiles + 2)
        strides = [math.prod(shape[axis + 1 :]) if shape[axis] > 1 else 0 for axis in range(3)]
        slot, key = Slot(role.name.lower()), (owned_axis, tile.queries, tile.keys, *shape)
        self.lists = BlockLists._make((slot, *strides, sharing, tiles))
        builder = BlockListBuilder(slot, shape[1], shape[2], sharing, tiles, Slot("version") if rule else 0)
        arguments = builder, context.scoring.masks, context.scoring.for_rule, context.sizes
        building = Step(kernel, math.prod(shape[:3]), arguments)
        buffer = Buffer(slot.name, shape, dense_strides(shape), torch.int32)
        self.instructions: tuple[Instruction, ...] = ()
        if not rule:
            self._derive(len(problem.masks), building._replace(makes=(buffer,)), key, is_unlisted)
        elif is_unlisted and Role.NOTE_CHANGES in kernels:
            self.lists = NO_LISTS
        else:
            self.instructions = _kept(context, kernels.get(Role.NOTE_CHANGES), building, buffer, key)

    def _derive(self, mask_count: int, building: Step, key: tuple[int, ...], is_unlisted: bool) -> None:
        """Has the lists of masks without a function built, and kept if the masks are constant."""
        slot, tiles = self.lists.pointer, self.lists.tiles
        self.instructions = (building,)
        if building.kernel.build.variant.by_length:  # even under a band, since the same lists may serve without it
            self.instructions += (Let("_", _sort_by_length, (slot, tiles)),)
        masks = tuple(Value(f"masks[{index}]") for index in range(mask_count))
        derive = Derive(slot.name, masks, key, self.instructions)
        self.instructions = (derive,)
        if is_unlisted:
            listed = Value(f"{slot.name}_tiles")
            counting = Let(listed.expression, mask_cache.if_constant, (Value("masks"), tiles))
            self.instructions = counting, derive._replace(wanted=listed)
            self.lists = self.lists._replace(tiles=listed)
