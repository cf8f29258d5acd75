"""The Triton source of a mask function, a score function, and the score function's gradient.

Each takes `batch, head, queries, keys, start, given`. The positions broadcast to the tile's shape, `start` is the first
of them on the main loop's axis, and `given` holds the function's `parameters_of`. A score function takes
`logits, gain` before those, whose product is the score.
"""

from __future__ import annotations

import functools
import math

from ...._core.functions import recording
from ...._core.functions.recording import KEY, QUERY, SCORE
from .conditions import Conditions
from .expressions import Expressions, Target
from .kernel_function import KernelFunction
from .lowering import needed

_PLACE = "batch, head, queries, keys, start, given"
# A slope that is made of these alone is finite wherever the score is.
_TAME = ("argument", "integer", "float", "constant", "convert", "add", "sub", "mul", "neg", "tanh", "sigmoid")


def _function(parameters: str, lines: list[str], result: str) -> str:
    return "\n    ".join([f"def NAME({parameters}):", *lines, f"return {result}\n"])


@functools.lru_cache(1024)
def of_rule(function: KernelFunction, target: Target) -> str:
    code = Expressions(function, target, [])
    return _function(_PLACE, code.lines, Conditions(code).written(code.graph.result))


@functools.lru_cache(1024)
def of_score(function: KernelFunction, target: Target) -> str:
    code = Expressions(function, target, [])
    result = code.value(code.graph.result, "tl.float32")
    is_whole = SCORE in code.facts[code.graph.result].axes
    return _function(f"logits, gain, {_PLACE}", code.lines, result if is_whole else f"{result} + tl.zeros_like(logits)")


def _times_slope(code: Expressions, slope: int) -> str:
    """d_scores * slope. Where a weight is 0 that is 0, although the function may be NaN at a hidden score."""
    product = f"d_scores * {code.value(slope, 'tl.float32')}"
    nodes = [code.nodes[index] for index in needed(code.graph, slope)]
    is_tame = all(x.operator in _TAME or (x.operator == "div" and not code.facts[x.operands[1]].axes) for x in nodes)
    return code.let(product if is_tame else f"tl.where(weights == 0.0, 0.0, {product})")


def _learnt_offset(code: Expressions, gather: int) -> str:
    """Where the gathered element is among the learnt tensors, which lie end to end."""
    own, width = code.nodes[gather].detail, f"tl.uint{64 if code.function.huge else 32}"

    def size(kind: recording.TensorKind, axis: int) -> str:
        return f"tl.cast({code.given('size', kind.place, axis)}, {width})"

    earlier = [kind for kind in recording.tensor_kinds(code.function.text) if kind.learnt and kind.place < own.place]
    counts = [" * ".join(["1", *[size(kind, axis) for axis in range(kind.axes)]]) for kind in earlier]
    offset = f"tl.cast(0, {width})"
    for axis in range(own.axes):
        offset = code.let(f"{offset} * {size(own, axis)} + {code.position(gather, axis)}")
    return code.let(f"({' + '.join([offset, *counts])}).to(tl.int64)")


def _add_learnt_gradient(code: Expressions, gather: int, values: str, rows: int) -> None:
    """Adds a tile's gradients to one gather's tensor. Those known to fall on one element are summed first."""
    facts = code.facts[gather]
    if facts.drift == 0 and facts.axes >= {QUERY, KEY}:  # as by relative position, each diagonal reads one element
        skewed = code.let(f"skewed({values})")
        for wraps in range(math.ceil((rows - 1) / code.target.step) + 1):
            first = code.let(f"first_query + {wraps * code.target.step}")
            offset = _learnt_offset(Expressions(code.function, code.target, code.lines, first), gather)
            code.lines.append(f"add_nonzero(total + {offset}, diagonal_sums({skewed}, {wraps}))")
        return
    for axis, index in enumerate((QUERY, KEY)):
        if not facts.spans & {index, SCORE}:
            values = code.let(f"tl.sum({values}, {axis}, keep_dims=True)")
    code.lines.append(f"add_nonzero(total + {_learnt_offset(code, gather)}, {values})")


@functools.lru_cache(1024)
def of_gradient(function: KernelFunction, target: Target, learning_rows: int) -> str:
    """The function from the new scores' gradient to the old ones'.

    Given the rows of a tile of (queries, keys), it also adds the learnt tensors' gradients to `total`.
    """
    code = Expressions(function, target, [])
    slope = code.graph.slope
    result = "tl.zeros_like(d_scores)" if slope is None else _times_slope(code, slope)
    for gather, gather_slope in code.graph.gather_slopes if learning_rows else ():
        _add_learnt_gradient(code, gather, _times_slope(code, gather_slope), learning_rows)
    return _function(f"d_scores, weights, total, first_query, logits, gain, {_PLACE}", code.lines, result)
