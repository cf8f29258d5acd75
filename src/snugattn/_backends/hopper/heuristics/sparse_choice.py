"""Whether the Gluon kernels are faster for a call with a window, packed sequences or padding (H200).

Such a call's main loops are shorter than its tensors suggest. A Gluon work tile takes longer to start than a portable
one, and its wider tiles follow an edge less closely, which counts for more the smaller the head is.
"""

from ...._core.problem import Problem
from ...triton.heuristics import costs
from ...triton.heuristics.sizes import cdiv, key_tiles, keys_per_query, query_tiles, sequence_queries
from .tile_choice import forward_has_table
from .tile_shapes import ROWS, SCANNED_KEYS

# The fewest keys for each query, by the least head size + value size that they hold for.
_FORWARD_KEYS = {256: 24, 160: 512, 0: 1025}
_WINDOW_BACKWARD_KEYS = {160: 64, 0: 512}
_BACKWARD_KEYS = {336: 64, 160: 320, 0: 512}
_LEAST_FORWARD_WAVES, _LEAST_BACKWARD_WAVES = 0.9, 2
_FORWARD_SAVES = 0.25  # as a share of the portable forward's time
_BACKWARD_SAVES = 0.5  # as a share of the same
_STEP = 0.5 / (2 * ROWS)  # microseconds, for each feature, in which the portable forward takes 64 x 64 scores
_SCAN_STEP = 0.7  # microseconds for a step of a mask's scan, which is a load's latency


def is_sparse(problem: Problem) -> bool:
    return problem.options.band.has_left or problem.packed > 0 or problem.options.has_bool_mask


def _has_enough_keys(problem: Problem, fewest: dict[int, int]) -> bool:
    features = problem.head_size + problem.value_size
    least = next(keys for least_features, keys in fewest.items() if features >= least_features)
    return keys_per_query(problem) >= least and sequence_queries(problem) >= min(least, 2 * ROWS)


def _portable_microseconds(problem: Problem, sm_count: int) -> float:
    """The portable forward's time, if every tile of queries takes one more step than the band gives it."""
    band, features = problem.options.band, max(problem.head_size, ROWS) + max(problem.value_size, ROWS)
    keys = keys_per_query(problem) // (2 if band.has_right and not band.has_left else 1)
    return cdiv(query_tiles(problem, ROWS), sm_count) * (cdiv(keys, ROWS) + 1) * features * _STEP


def _scan_microseconds(problem: Problem) -> float:
    """The further time that the table's kernel takes to scan the masks, if each head has its own."""
    by_head = any(mask.strides[1] for mask in problem.masks)
    return problem.heads * cdiv(problem.keys, SCANNED_KEYS) * _SCAN_STEP if by_head else 0


def takes_forward(problem: Problem, sm_count: int) -> bool:
    if not _has_enough_keys(problem, _FORWARD_KEYS) or query_tiles(problem, 2 * ROWS) < _LEAST_FORWARD_WAVES * sm_count:
        return False
    tables = int(forward_has_table(problem))
    saved = _FORWARD_SAVES * _portable_microseconds(problem, sm_count) - _scan_microseconds(problem)
    return costs.repays(saved, launches=tables, tensor_maps=3)


def takes_backward(problem: Problem, sm_count: int) -> bool:
    only_window = not (problem.packed or problem.masks)
    if not _has_enough_keys(problem, _WINDOW_BACKWARD_KEYS if only_window else _BACKWARD_KEYS):
        return False
    saved, launches = _BACKWARD_SAVES * _portable_microseconds(problem, sm_count), 2 if problem.packed else 1
    return key_tiles(problem, 2 * ROWS) >= _LEAST_BACKWARD_WAVES * sm_count and costs.repays(saved, launches, 6)
