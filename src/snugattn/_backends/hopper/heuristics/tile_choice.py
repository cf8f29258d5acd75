"""Chooses each Gluon kernel's tile, among those of tile_shapes.py.

Forward has two consumer warpgroups or three, by a model of their cost. Three get through a long row faster, but take
twice as long to start each tile, and fit some lengths worse. Many short main loops get two, and 64 keys at a step in
place of 128. Four warpgroups are no faster there, and nor is leaving out the ping-pong.
"""

import torch

from ...._core.problem import Problem
from ...triton.heuristics.sizes import cdiv, keys_per_query, query_tiles
from ...triton.variant import Build, Role, Tile, Variant, variant_of
from ..roles import FORWARDS, HopperRole
from .tile_shapes import (
    ROWS,
    backward_tile,
    can_split_keys,
    forward_tile,
    has_layout,
    padding_masks,
    short_forward_tile,
    wide_forward_tile,
)

_SHORT_KEYS = {False: 320, True: 512}  # the most for forward's short tile, by whether it is causal
_WIDE_WINDOW = 2048  # the fewest keys of a window for which a table repays its launch
_STEPS_TO_START = 3  # starting and finishing a work tile takes about as long as this many tiles of keys
_COSTS = {2: (1.0, 1.3), 3: (1.12, 3.0)}  # by warpgroups: of a tile of keys, and of starting and finishing (H100)
# The fields of `Variant` that bound a main loop, and all those that forward and backward are both compiled for.
_BOUNDS = ("left", "right", "lengths", "packed")
_SCORE_OPTIONS = (*_BOUNDS, "masks", "bias", "softcap")


def bare_variant(problem: Problem) -> Variant:
    """The problem's dtype and head sizes, with no option."""
    return Variant(problem.dtype, problem.head_size, problem.value_size)


def shares_scales(variant: Variant) -> bool:
    """Whether int8 keys may share scales: tiles must be counted from the sequence's start, and no mask may hide a key
    that would set the scale of others. Nothing may come between a product and its exponential either."""
    return variant.folds_query_scale and not (variant.left or padding_masks(variant))


def quantising_build(portable: Build, problem: Problem) -> Build:
    """A portable quantising kernel, as forward here needs it."""
    role, variant, tile = portable
    shares = role is Role.QUANTISE and shares_scales(variant_of(problem))
    if shares:  # its tile must be forward's largest
        tile = tile._replace(keys=2 * ROWS, warps=8 if problem.head_size <= 2 * ROWS else 16)
    return Build(role, variant._replace(half_values=False, shares_scales=shares), tile)


def has_one_key_tile(problem: Problem) -> bool:
    """Whether one of backward's tiles holds all the keys, so that its CTA can write dQ itself."""
    return not problem.packed and problem.keys <= backward_tile(bare_variant(problem)).keys


def forward_has_table(problem: Problem) -> bool:
    """Whether forward's work tiles come from a table; see kernels/tile_table.py.

    Under a wide window they could be dealt out in advance, but a long tile and a short one would not pair up evenly.
    """
    is_wide = problem.options.band.has_left and _WIDE_WINDOW <= problem.keys_in_band < problem.keys
    return problem.packed > 0 or problem.options.has_bool_mask or is_wide


def is_short(problem: Problem, sm_count: int) -> bool:
    """Whether forward's CTAs go from one short main loop to the next."""
    few_keys = keys_per_query(problem) <= _SHORT_KEYS[problem.options.band.has_right]
    return few_keys and query_tiles(problem, 2 * ROWS) > sm_count and max(problem.options.blocks, default=1) == 1


def _splitting_pays(problem: Problem, tile: Tile, sm_count: int) -> bool:
    """Whether the last wave is so thin that it would end sooner if the warpgroups split its keys."""
    warpgroups, steps = tile.queries // ROWS, cdiv(problem.keys, tile.keys)
    waves = cdiv(query_tiles(problem, tile.queries) % sm_count * warpgroups, sm_count)
    return 0 < waves * (cdiv(steps, warpgroups) + _STEPS_TO_START) < steps + _STEPS_TO_START


def _forward_cost(problem: Problem, build: Build, sm_count: int) -> float:
    """Forward's time, in units of what two warpgroups take for a tile of keys."""
    _, variant, tile = build
    keys = keys_per_query(problem)
    warpgroups, steps = tile.queries // ROWS, cdiv(keys + tile.queries * variant.left, tile.keys)
    step, start = _COSTS[warpgroups]
    waves, rest = divmod(query_tiles(problem, tile.queries), sm_count)
    if variant.splits_keys:
        last = cdiv(rest * warpgroups, sm_count) * (cdiv(steps, warpgroups) * step + start)
        return waves * (steps * step + start) + last
    triangular = variant.right and not variant.left
    hidden = min(problem.queries, keys) / tile.keys / 2 - warpgroups / 4 if triangular else 0
    return (waves + (rest > 0)) * ((steps - hidden) * step + start)


def _forward_build(problem: Problem, variant: Variant, sm_count: int) -> Build:
    if is_short(problem, sm_count):
        return Build(HopperRole.FORWARD, variant, short_forward_tile(variant))
    pair = Build(HopperRole.FORWARD, variant, forward_tile(variant, 2))
    if has_layout(variant) or variant.int8:
        return pair
    # Being able to split the keys costs up to 6% (H200), so the calls that would not do it get a plain kernel.
    thin = not problem.shares_card and _splitting_pays(problem, forward_tile(variant), sm_count)
    variant = variant._replace(splits_keys=thin and can_split_keys(variant))
    tallest = Build(HopperRole.FORWARD, variant, forward_tile(variant))
    return min(tallest, pair, key=lambda build: _forward_cost(problem, build, sm_count))


def build_of(role: HopperRole, problem: Problem, sm_count: int) -> Build:
    """The role's only candidate. If it does not fit or fails its check, the portable kernels serve."""
    whole, variant = variant_of(problem), bare_variant(problem)
    scored = variant._replace(**{name: getattr(whole, name) for name in _SCORE_OPTIONS})
    if role in FORWARDS:
        scored = scored._replace(sinks=whole.sinks, tabled=forward_has_table(problem))
        if whole.int8:
            scored = scored._replace(int8=True, folded=whole.folded, shares_scales=shares_scales(whole))
        is_wide = role is HopperRole.WIDE_FORWARD
        return Build(role, scored, wide_forward_tile(variant)) if is_wide else _forward_build(problem, scored, sm_count)
    if role is HopperRole.BACKWARD:
        scored = scored._replace(one_key_tile=has_one_key_tile(problem), tabled=whole.packed)
        return Build(role, scored, backward_tile(scored))
    variant = variant._replace(packed=whole.packed)
    if role is HopperRole.PREPROCESS:
        one_key_tile, sinks = has_one_key_tile(problem), problem.needs.sinks
        variant = variant._replace(one_key_tile=one_key_tile, lse_gradient=whole.lse_gradient, sinks=sinks)
    return Build(role, variant, Tile(ROWS, 16, 4, 1))


def table_build(role: HopperRole, reader: Build) -> Build:
    """The build of the kernel that makes a table of work tiles, which follows from that of the table's reader."""
    _, variant, tile = reader
    masks = variant.masks if role is HopperRole.QUERY_TABLE else ()
    hiding = {name: getattr(variant, name) for name in _BOUNDS}
    return Build(role, Variant(torch.float16, ROWS, ROWS, masks=masks, **hiding), Tile(tile.queries, tile.keys, 8, 1))
