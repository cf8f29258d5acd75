"""What is known of each value of a function's graph before any call."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable
from typing import NamedTuple

import torch

from ...._core.functions.aten_graph import COMPARISONS, Graph, Node
from ...._core.functions.recording import KEY, QUERY, SCORE
from .kernel_function import LONGEST
from .lowering import needed

Range = tuple[int, int]  # the least and the most

_OVERHANG = 1 << 10  # by which a tile's positions may pass the length
_STEPPED = (*COMPARISONS, "floor", "ceil", "trunc", "round", "floor_divide", "remainder", "fmod")
_MONOTONIC: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "minimum": min,
    "maximum": max,
    "convert": int,
}


class Facts(NamedTuple):
    axes: frozenset[int]  # which of SCORE, QUERY and KEY it depends on
    spans: frozenset[int]  # those of them along which it varies within a tile
    range: Range | None  # of an integer or a bool
    drift: int | None  # what it gains when the query and the key both gain 1, if that is always the same
    is_sharp: bool = False  # a comparison or a rounding depends on it, so its last bit may matter


def range_of(dtype: torch.dtype) -> Range:
    return (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def _unwrapped_range(node: Node, ranges: list[Range]) -> Range | None:
    """The range that an integer operator's result would have if it never overflowed."""
    name = node.operator
    if name in _MONOTONIC:
        corners = [_MONOTONIC[name](*corner) for corner in itertools.product(*ranges)]
        return min(corners), max(corners)
    if name == "where":
        return min(ranges[1][0], ranges[2][0]), max(ranges[1][1], ranges[2][1])
    if name == "abs":
        return 0, max(map(abs, ranges[0]))
    if name == "floor_divide" and ranges[1][0] > 0:
        corners = [x // y for x, y in itertools.product(*ranges)]
        return min(corners), max(corners)
    if name in ("floor_divide", "fmod", "bitwise_right_shift"):
        most = max(map(abs, ranges[0]))
        return 0 if min(ranges[0][0], ranges[1][0]) >= 0 else -most, most
    if name == "remainder":
        return min(ranges[1][0] + 1, 0), max(ranges[1][1] - 1, 0)
    if name.startswith("bitwise") and "shift" not in name:
        most = 1 << max(abs(end).bit_length() for ends in ranges for end in ends)
        return 0 if name != "bitwise_not" and min(least for least, _ in ranges) >= 0 else -most, most - 1
    return None


def _range(node: Node, operands: list[Facts]) -> Range | None:
    if node.dtype.is_floating_point:
        return None
    whole, ranges = range_of(node.dtype), [x.range for x in operands if x.range is not None]
    found: Range | None = None
    if node.operator == "argument":
        found = 0, LONGEST + _OVERHANG
    elif node.operator == "integer":
        found = -LONGEST, LONGEST
    elif node.operator == "constant" and node.dtype != torch.bool:
        found = int(node.detail), int(node.detail)
    elif node.operator != "gather" and node.dtype != torch.bool and len(ranges) == len(operands):
        found = _unwrapped_range(node, ranges)
    return found if found is not None and whole[0] <= found[0] and found[1] <= whole[1] else whole


def _drift(node: Node, operands: list[Facts]) -> int | None:
    if node.operator == "argument":
        return None if node.detail == SCORE else int(node.detail in (QUERY, KEY))
    drifts = [x.drift for x in operands if x.drift is not None]
    if len(drifts) < len(operands):
        return None
    if node.operator in ("add", "sub", "neg", "convert") and node.dtype in (torch.int32, torch.int64):
        return _MONOTONIC[node.operator](*drifts)
    return None if any(drifts) else 0


def is_whole_tiles(graph: Graph, dividend: int, divisor: int, looped: int, step: int) -> bool:
    """Whether this divides the looped axis's index by a multiple of the tile's side. A tile then has one quotient."""
    node = graph.nodes[dividend]
    while node.operator == "convert" and node.dtype in (torch.int32, torch.int64):
        node = graph.nodes[node.operands[0]]
    return (node.operator, node.detail) == ("argument", looped) and divisor > 0 and divisor % step == 0


def facts_of(graph: Graph, looped: int, step: int) -> list[Facts]:
    """The facts of each node, in a kernel whose tiles are `step` long on the `looped` axis."""
    found: list[Facts] = []
    for node in graph.nodes:
        operands = [found[index] for index in node.operands]
        own = frozenset({node.detail} & {SCORE, QUERY, KEY} if node.operator == "argument" else ())
        axes, spans = own.union(*[x.axes for x in operands]), own.union(*[x.spans for x in operands])
        if node.operator == "floor_divide" and not node.dtype.is_floating_point:
            least, most = operands[1].range or (0, 0)
            if least == most and is_whole_tiles(graph, node.operands[0], least, looped, step):
                spans = frozenset()
        found.append(Facts(axes, spans, _range(node, operands), _drift(node, operands)))
    # The score is rounded differently from one back end to the next anyway, and so is all that follows from it.
    steps = [n for n, node in enumerate(graph.nodes) if node.operator in _STEPPED or not node.dtype.is_floating_point]
    sharp = needed(graph, *steps)
    return [x._replace(is_sharp=n in sharp and SCORE not in x.axes) for n, x in enumerate(found)]
