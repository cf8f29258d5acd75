"""Foresees a model's later calls from its first, so that their kernels can be compiled side by side.

Most models repeat one or two kinds of call. Stable Diffusion's UNets have up to eight, which would be compiled one
after another. A forecast only fills the cache, so a wrong one costs some time on spare cores and changes no result.
"""

from collections.abc import Iterator

from ..._core import features
from ..._core.problem import Layout, Problem

# Each level's (heads, head size). A level has a quarter of the tokens of the one before it, and attends to them and
# then to the prompt.
_UNETS = (
    ((8, 40), (8, 80), (8, 160), (8, 160)),  # Stable Diffusion 1
    ((5, 64), (10, 64), (20, 64), (20, 64)),  # Stable Diffusion 2
    ((10, 64), (20, 64)),  # SDXL
)
_PROMPT_TOKENS = 77  # a guess, until the first cross-attention shows the prompt's length
_FEWEST_TOKENS = 1024  # at the first level


def _resized(problem: Problem, heads: int, size: int, queries: int, keys: int) -> Problem:
    def layout(length: int) -> Layout:
        strides = (length * heads * size, size, heads * size, 1)
        return Layout((problem.batches, heads, length, size), strides, problem.dtype)

    return problem._replace(query=layout(queries), key=layout(keys), value=layout(keys))


def calls_after(problem: Problem) -> Iterator[Problem]:
    """The calls that are likely to follow this one, in their order. Only a call of a UNet's first level has any."""
    levels = next((unet for unet in _UNETS if unet[0] == (problem.heads, problem.head_size)), ())
    plain = problem.group == 1 and problem.value_size == problem.head_size
    if not plain or problem.queries < _FEWEST_TOKENS or features.of_problem(problem) - {"deterministic"}:
        return
    attends_to_itself = problem.keys == problem.queries
    for depth, (heads, size) in enumerate(levels):
        tokens = -(-problem.queries // 4**depth)
        if depth:
            yield _resized(problem, heads, size, tokens, tokens if attends_to_itself else problem.keys)
        if attends_to_itself:
            yield _resized(problem, heads, size, tokens, _PROMPT_TOKENS)
