"""Chooses which of a problem's passes the Gluon kernels take. The portable kernels keep those where they are faster."""

from ...._core.problem import Problem
from ...._hardware.devices import Device
from ...runtime.kernel_set import KernelRole
from ...triton.heuristics import costs, int8
from ...triton.heuristics import kernel_choice as portable
from ...triton.heuristics.sizes import cdiv, key_tiles, keys_per_query, query_tiles
from ...triton.variant import FORWARD_PASS, LARGE_HEAD_BACKWARD, QUANTISING, Role, variant_of
from ..roles import HopperRole
from . import sparse_choice
from .tile_choice import bare_variant, forward_has_table, has_one_key_tile, is_short, shares_scales
from .tile_shapes import ROWS, backward_tile, forward_tile, has_layout, short_forward_tile

# A tile takes about 2 microseconds longer to start than a portable one, which short main loops do not repay (H200).
_FEWEST_KEY_FEATURES = 96 * 1024  # forward pays from this many keys * (head size + value size), each at least 64
_LEAST_FILL = 0.55  # below that, the least share of forward's tiles that must be scores and not padding (H100)
_FEWEST_QUERIES = 384  # that backward loops over, unless there are many keys or the card is crowded
_MANY_KEYS = 512
_CROWDED_WAVES = 4  # of backward
_LEAST_KEY_FILL = 0.75  # of backward's tiles
_SHORTEST_CAUSAL = {False: 768, True: 512}  # by whether the card is crowded
_LARGEST_QUICK_PORTABLE_HEAD = 160  # above it the portable backward is slow, so this one pays sooner
# What each pass saves in a small call, as a share of the portable forward's time (H100).
_FORWARD_SAVES, _BACKWARD_SAVES = 0.12, 0.65
# Microseconds at head size 512 (H200): for a wave of 64 x 64 scores, fused and by blocks, and to start the latter.
_WIDE_STEP, _BLOCKS_STEP, _BLOCKS_START = 1.5, 3.2, 30
# Int8 pays for heads that fill its widest tiles, from this `reuse` times their size (H200).
_INT8_HEAD_STEP, _LEAST_INT8_WORK = 128, 12288 * 128


def takes_layout(problem: Problem) -> bool:
    """Whether forward takes the block-sparse layout: it alone must hide keys, and no tile may cross its blocks."""
    is_alone = variant_of(problem).by_length and not problem.lengths and problem.bias is None
    return is_alone and problem.options.blocks[0] % (2 * ROWS) == 0


def _backward_can(problem: Problem) -> bool:
    """Backward follows no layout and has no gradient for a bias. A CTA has one key row for a whole GQA group."""
    tables = (*problem.masks, *filter(None, [problem.bias]))
    shares_rows = problem.group == 1 or not any(table.strides[1] for table in tables)
    return shares_rows and not problem.needs.bias and max(problem.options.blocks, default=1) == 1


def _forward_pays(problem: Problem, sm_count: int) -> bool:
    features = max(problem.head_size, ROWS) + max(problem.value_size, ROWS)
    if problem.queries >= 2 * ROWS and problem.keys * features >= _FEWEST_KEY_FEATURES:
        return True
    if problem.options.band.has_right and features == 2 * ROWS:
        return False  # the portable tiles follow the diagonal more closely
    variant = bare_variant(problem)
    tile = short_forward_tile(variant) if is_short(problem, sm_count) else forward_tile(variant, 2)
    tiles, steps = query_tiles(problem, tile.queries), cdiv(problem.keys, tile.keys)
    fill = problem.batches * problem.heads * problem.queries / (tiles * tile.queries) * problem.keys / steps / tile.keys
    fewest_keys = ROWS if features >= 4 * ROWS else 2 * ROWS
    return problem.keys > fewest_keys and fill >= _LEAST_FILL and 2 * tiles >= 3 * sm_count


def _wide_forward_pays(problem: Problem, sm_count: int) -> bool:
    """Whether the fused kernel beats matmuls over blocks, which fill the card however few the queries are."""
    steps = cdiv(keys_per_query(problem), ROWS)
    fused = cdiv(query_tiles(problem, ROWS), sm_count) * steps * _WIDE_STEP
    rows = problem.batches * problem.heads * problem.queries
    return fused <= _BLOCKS_START + rows / (ROWS * sm_count) * steps * _BLOCKS_STEP


def _backward_pays(problem: Problem, sm_count: int) -> bool:
    step, rows = backward_tile(bare_variant(problem)).keys, problem.queries * problem.group
    waves, causal = key_tiles(problem, step) / sm_count, problem.options.band.has_right
    if has_one_key_tile(problem) and waves >= 1 and min(problem.queries, problem.keys) > ROWS:
        return True
    if problem.widest_head > _LARGEST_QUICK_PORTABLE_HEAD:
        return rows >= 2 * ROWS
    fill = problem.keys / (cdiv(problem.keys, step) * step)
    crowded = waves >= _CROWDED_WAVES and fill >= _LEAST_KEY_FILL and step > ROWS
    if causal and max(problem.queries, problem.keys) < _SHORTEST_CAUSAL[crowded]:
        return False
    if problem.keys >= _MANY_KEYS:
        return rows >= 2 * ROWS or (problem.queries >= ROWS // 2 and not causal and step > ROWS)
    return rows >= _FEWEST_QUERIES or (crowded and problem.queries > 3 * ROWS)


def int8_pays(problem: Problem, device: Device) -> bool:
    """Whether int8 is faster. The softmax takes as long as ever, so it saves little, and only with shared scales."""
    is_long = problem.head_size % _INT8_HEAD_STEP == 0 and int8.reuse(problem) * problem.head_size >= _LEAST_INT8_WORK
    return is_long and shares_scales(variant_of(problem)) and query_tiles(problem, 2 * ROWS) >= device.sm_count


def _takes_forward(problem: Problem, device: Device) -> bool:
    if sparse_choice.is_sparse(problem):
        return sparse_choice.takes_forward(problem, device.sm_count)
    saved = _FORWARD_SAVES * costs.forward_microseconds(problem, device)
    return _forward_pays(problem, device.sm_count) and costs.repays(saved, launches=0, tensor_maps=3)


def _takes_backward(problem: Problem, device: Device) -> bool:
    if sparse_choice.is_sparse(problem):
        return sparse_choice.takes_backward(problem, device.sm_count)
    if not _backward_pays(problem, device.sm_count):
        return False
    # With one tile of keys it makes no further launch, and beside the slow portable kernel it soon repays one.
    if has_one_key_tile(problem) or problem.widest_head > _LARGEST_QUICK_PORTABLE_HEAD:
        return True
    return costs.repays(_BACKWARD_SAVES * costs.forward_microseconds(problem, device), launches=1, tensor_maps=6)


def roles(problem: Problem, device: Device, forced: bool) -> list[KernelRole]:
    """The problem's kernels of both sets, in the order in which they run."""
    usual, needs = portable.roles(problem, device), problem.needs
    forward: list[KernelRole] = [role for role in usual if role in FORWARD_PASS]
    backward: list[KernelRole] = [role for role in usual if role not in FORWARD_PASS]
    variant = variant_of(problem)
    table: list[KernelRole] = [HopperRole.QUERY_TABLE] * forward_has_table(problem)
    if portable.has_large_head(problem):
        if not (forced or _wide_forward_pays(problem, device.sm_count)):
            return [*usual]
        return [*table, HopperRole.WIDE_FORWARD, *(LARGE_HEAD_BACKWARD if problem.training else ())]
    if forced or (Role.DECODE not in usual and _takes_forward(problem, device)):
        forward = [Role.KEY_LIST, HopperRole.FORWARD] if has_layout(variant) else [*table, HopperRole.FORWARD]
        forward = [*QUANTISING, *forward] if variant.int8 else forward
    # One pass saves nothing unless both kinds of gradient are needed, and it adds to dQ in no fixed order.
    one_pass = needs.query and (needs.key or needs.value) and (has_one_key_tile(problem) or not problem.deterministic)
    if one_pass and _backward_can(problem) and (forced or _takes_backward(problem, device)):
        backward = [HopperRole.KEY_TABLE] * variant.packed
        backward += [HopperRole.PREPROCESS, HopperRole.BACKWARD, Role.COMBINE_DKDV]
        backward += [] if has_one_key_tile(problem) else [HopperRole.POSTPROCESS]
    return forward + backward
