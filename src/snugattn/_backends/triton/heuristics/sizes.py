"""A problem's sizes, as the heuristics count them."""

from ...._core.problem import Problem
from ...._core.symbolic import opaque

FEW_KEYS = 128  # up to this many keys count as few, as in a diffusion model's cross-attention to its prompt


def cdiv(length: int, size: int) -> int:
    return -(-length // size)


def sequences(problem: Problem) -> int:
    """The number of sequences, without the two that a packing adds at its ends, which are usually empty."""
    return max(problem.packed - 2, problem.batches)


def sequence_queries(problem: Problem) -> int:
    """The average number of queries in a sequence."""
    return cdiv(problem.queries, max(problem.packed - 2, 1))


def sequence_keys(problem: Problem) -> int:
    """The average number of keys in a sequence, or the most that it can have in a cache."""
    return problem.keys if problem.cache else problem.keys // max(problem.packed - 2, 1)


def keys_per_query(problem: Problem) -> int:
    """The most keys that the band shows to a query of an average sequence."""
    return min(problem.keys_in_band, sequence_keys(problem))


def row_bytes(problem: Problem) -> int:
    """The size of one key or one value, whichever is larger."""
    return problem.widest_head * problem.dtype.itemsize


def slots(problem: Problem, length: int, rows: int) -> int:
    """The number of tiles that a head has room for along an axis, as kernels/common/seqlen.py counts them."""
    return length // rows + problem.packed if problem.packed else cdiv(length, rows)


def query_slots(problem: Problem, rows: int) -> int:
    """The `slots` along the queries, over all batches and heads."""
    return problem.batches * problem.heads * slots(problem, problem.queries, rows)


def query_tiles(problem: Problem, rows: int) -> int:
    """The number of query tiles with this many rows, over all batches and heads."""
    return problem.batches * problem.heads * cdiv(problem.queries, rows)


def key_tiles(problem: Problem, rows: int) -> int:
    """The number of key tiles with this many rows, over all batches and key heads."""
    return problem.batches * problem.key_heads * cdiv(problem.keys, rows)


@opaque
def largest_divisor(number: int, most: int) -> int:
    """The number's largest divisor that is not above `most`, or 1."""
    for count in range(min(most, number), 1, -1):
        if number % count == 0:
            return count
    return 1
