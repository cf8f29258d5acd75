"""Runs the Triton source that is made of a function on one tile, with no attention around it."""

import torch
import triton
import triton.language as tl

from snugattn._backends.triton.functions import source
from snugattn._backends.triton.functions.expressions import Target
from snugattn._backends.triton.functions.kernel_function import kernel_function, parameters_of
from snugattn._backends.triton.jit import jitted
from snugattn._core.functions.recording import KEY, QUERY
from snugattn._core.problem import Needs, Problem
from snugattn._front.arguments import normalise
from snugattn.masks import Function

ROWS, COLUMNS = 32, 16


@triton.jit
def _on_a_tile(
    tile,
    slopes,
    total,
    batch,
    head,
    first_query,
    first_key,
    start,
    given,
    function: tl.constexpr,
    gradient: tl.constexpr,
):
    rows, columns = tl.arange(0, 32)[:, None], tl.arange(0, 16)[None, :]
    places, queries, keys = rows * 16 + columns, first_query + rows, first_key + columns
    logits = tl.load(tile + places)
    if gradient is None:
        tl.store(tile + places, tl.where(function(batch, head, queries, keys, start, given), logits * 0 + 1, 0.0))
    else:
        gain, d_scores = tl.cast(0.5, tl.float32), tl.load(slopes + places)
        tl.store(tile + places, function(logits, gain, batch, head, queries, keys, start, given))
        found = gradient(d_scores, d_scores, total, first_query, logits, gain, batch, head, queries, keys, start, given)
        tl.store(slopes + places, found)


def run_inlined(function, corner, looped, scores=None, d_scores=None, huge=False):
    """A mask function's tile at (batch, head, first query, first key); or a score function's, and its gradients."""
    operand = torch.empty(1, 1, 1, 8)
    inputs, options = normalise(
        *[operand] * 3, **{"mask": Function(function)} if scores is None else {"score": function}
    )
    problem = Problem.of(inputs, options, Needs())._replace(huge_captures=huge)
    own = kernel_function(options.rule or options.score, problem)
    target = Target(looped, ROWS if looped == QUERY else COLUMNS, False, operand.is_cuda and not torch.version.hip)

    def argument(what, place, axis, _dtype):
        if what in ("integer", "float"):
            return getattr(options, f"{what}s")[place]
        tensor = inputs.captured[place]
        return tensor if what == "pointer" else getattr(tensor, what)(axis)

    given = (*[argument(*parameter) for parameter in parameters_of(own)], 0)
    place = *corner, corner[2 if looped == QUERY else 3], given
    if scores is None:
        tile = torch.zeros(ROWS, COLUMNS)
        _on_a_tile[(1,)](tile, tile, tile, *place, jitted(source.of_rule(own, target)), None)
        return tile != 0
    tile, slopes = 2 * scores.detach(), d_scores.clone()
    total = torch.zeros(1 if inputs.learnt is None else len(inputs.learnt))
    sources = source.of_score(own, target), source.of_gradient(own, target, ROWS * (looped == KEY))
    _on_a_tile[(1,)](tile, slopes, total, *place, *map(jitted, sources))
    return tile, slopes, None if inputs.learnt is None else (inputs.learnt, total)
