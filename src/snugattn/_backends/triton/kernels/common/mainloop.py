"""The main loop of every pass but dBias, over a block range or a block list.

For each tile that is not skipped: state = step(state, params, start, check_bounds, apply_mask, spec). With
`check_bounds` the tile may reach outside its sequence, so its loads are predicated. With `apply_mask` it may have
hidden scores.

Two loops, one for inner tiles and one for edge tiles, spare the inner ones both costs, but pipeline only those.
`spec.one_loop` pipelines every tile, which suits short loops, and masks, whose partly hidden tiles may be anywhere. It
branches round the masking (`spec.branches`), unless that is as cheap as one comparison with the length. A mask function
always has one loop: with a branch in the first of two, ptxas often makes each of Hopper's wgmmas wait for the last.
"""

import triton
import triton.language as tl

from .block_lists import TileIterator, load_entry
from .block_range import BlockRange, all_edge_if, is_edge
from .spec import Spec


@triton.jit
def _edge_at(bounds: BlockRange, position: tl.tensor) -> tl.tensor:
    """Maps a position in the edge loop to its tile. That loop takes both edges, and jumps over the inner tiles."""
    return position + tl.where(position >= bounds.inner_first, bounds.inner_stop - bounds.inner_first, 0)


@triton.jit
def _loop_over_range(
    step: tl.constexpr, state: tl.tuple, params: tl.tuple, bounds: BlockRange, block: tl.constexpr, spec: Spec
) -> tl.tuple:
    if spec.one_loop:
        for start in tl.range(bounds.first, bounds.stop, block):
            state = step(
                state, params, start, not spec.whole_tiles, is_edge(bounds, start) if spec.branches else True, spec
            )
    else:
        for start in tl.range(bounds.inner_first, bounds.inner_stop, block):
            state = step(state, params, start, False, False, spec)
        edges = bounds.stop - (bounds.inner_stop - bounds.inner_first)
        for position in tl.range(bounds.first, edges, block, num_stages=1):
            state = step(state, params, _edge_at(bounds, position), True, True, spec)
    return state


@triton.jit
def _loop_over_list(
    step: tl.constexpr, state: tl.tuple, params: tl.tuple, tiles: TileIterator, block: tl.constexpr, spec: Spec
) -> tl.tuple:
    """Each entry is loaded one step early, or the pipeline would spend half of its stages on waiting for it."""
    bounds, block_list, entries, next_entry = tiles
    if spec.one_loop and not spec.all_inner:
        for index in tl.range(entries.first, entries.stop):
            start = (next_entry >> 1) * block
            apply_mask = ((next_entry & 1) != 0) | is_edge(bounds, start)
            next_entry = load_entry(block_list, index + 1, entries.stop)
            state = step(state, params, start, not spec.whole_tiles, apply_mask, spec)
    else:  # the masks hide no part of a listed tile
        for index in tl.range(entries.inner_first, entries.inner_stop):
            start = (next_entry >> 1) * block
            next_entry = load_entry(block_list, index + 1, entries.inner_stop)
            state = step(state, params, start, False, False, spec)
        if not spec.all_inner:
            edges = entries.stop - (entries.inner_stop - entries.inner_first)
            for position in tl.range(entries.first, edges, num_stages=1):
                entry = load_entry(block_list, _edge_at(entries, position), entries.stop)
                state = step(state, params, (entry >> 1) * block, True, True, spec)
    return state


@triton.jit
def to_edge_loop_if(bounds: BlockRange, condition: tl.tensor, spec: Spec) -> BlockRange:
    """Hands every tile to the edge loop if `condition` holds, so that the inner loop needs no code for that case."""
    if not spec.one_loop and not spec.all_inner:
        bounds = all_edge_if(bounds, condition)
    return bounds


@triton.jit
def mainloop(
    step: tl.constexpr, state: tl.tuple, params: tl.tuple, tiles: TileIterator, block: tl.constexpr, spec: Spec
) -> tl.tuple:
    if spec.listed:
        state = _loop_over_list(step, state, params, tiles, block, spec)
    else:
        state = _loop_over_range(step, state, params, tiles.bounds, block, spec)
    return state
