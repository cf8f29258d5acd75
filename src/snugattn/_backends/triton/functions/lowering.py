"""The graph of a function and its gradient, in the few operators that expressions.py can write."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from ...._core.functions import aten_graph
from ...._core.functions.aten_graph import COMPARISONS, Graph
from .kernel_function import KernelFunction

FLOAT_FUNCTIONS = (
    *("exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt", "rsqrt", "sin", "cos", "tanh", "sigmoid", "erf"),
    *("floor", "ceil", "trunc", "round"),
)
BITWISE = {"bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^"}
SHIFTS = {"bitwise_left_shift": "<<", "bitwise_right_shift": ">>"}
_OPERATORS = frozenset(
    (
        *("add", "sub", "mul", "div", "neg", "abs", "minimum", "maximum", "where", "pow"),
        *("floor_divide", "remainder", "fmod", "bitwise_not"),
        *COMPARISONS,
        *FLOAT_FUNCTIONS,
        *BITWISE,
        *SHIFTS,
    )
)
_LEAVES = ("argument", "integer", "float", "constant", "gather", "convert")
DTYPES = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
DTYPES += (torch.float16, torch.bfloat16, torch.float32)  # type: ignore[assignment]
_LARGEST_UNROLLED_POWER = 4


def _as_tensor(x: Any, like: Tensor) -> Tensor:
    return x if isinstance(x, Tensor) else torch.full((), x, dtype=torch.result_type(like, x))


def _clamp(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    x = x if min is None else torch.maximum(x, _as_tensor(min, x))
    return x if max is None else torch.minimum(x, _as_tensor(max, x))


def _div(x: Tensor, y: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return NotImplemented
    if rounding_mode == "floor":
        return torch.floor_divide(x, y)
    return torch.trunc(x / y) if torch.result_type(x, y).is_floating_point else (x - torch.fmod(x, y)) // y


def _pow(x: Any, power: Any) -> Any:
    if isinstance(power, Tensor):
        return NotImplemented
    x = x.to(torch.result_type(x, power))
    if power in range(_LARGEST_UNROLLED_POWER + 1):
        return functools.reduce(torch.mul, [x] * int(power)) if power else torch.ones_like(x)
    return {0.5: torch.sqrt, -0.5: torch.rsqrt, -1: torch.reciprocal}.get(power, lambda x: NotImplemented)(x)


def _sign(x: Tensor) -> Tensor:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def _round(x: Tensor, decimals: int = 0) -> Any:
    return torch.round(x * 10.0**decimals) / 10.0**decimals if decimals else NotImplemented


_REWRITES: aten_graph.Rewrites = {
    "add": lambda x, y, alpha=1: NotImplemented if alpha == 1 else x + y * alpha,
    "sub": lambda x, y, alpha=1: NotImplemented if alpha == 1 else x - y * alpha,
    "rsub": lambda x, y, alpha=1: torch.sub(_as_tensor(y, x), x, alpha=alpha),
    "reciprocal": lambda x: torch.div(torch.ones(()), x),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, max: _clamp(x, None, max),
    "relu": lambda x: _clamp(x, 0),
    "masked_fill": lambda x, hidden, value: torch.where(hidden, _as_tensor(value, x).to(x.dtype), x),
    "div": _div,
    "pow": _pow,
    "round": _round,
    "sign": _sign,
    "sgn": _sign,
    "log10": lambda x: torch.log(x) * 0.4342944819032518,
    "sinh": lambda x: (torch.expm1(x) - torch.expm1(-x)) * 0.5,
    "cosh": lambda x: (torch.exp(x) + torch.exp(-x)) * 0.5,
    "tan": lambda x: torch.sin(x) / torch.cos(x),
    "tanh_backward": lambda gradient, y: gradient * (1 - y * y),  # PyTorch's own would import SymPy
    "sigmoid_backward": lambda gradient, y: gradient * (y * (1 - y)),
    "isnan": lambda x: x != x,
    "logical_and": lambda x, y: x.bool() & y.bool(),
    "logical_or": lambda x, y: x.bool() | y.bool(),
    "logical_xor": lambda x, y: x.bool() ^ y.bool(),
    "logical_not": lambda x: ~x.bool(),
    "__lshift__": torch.bitwise_left_shift,
    "__rshift__": torch.bitwise_right_shift,
}


def needed(graph: Graph, *results: int | None) -> set[int]:
    """The nodes from which these results are computed, and they themselves."""
    found = {result for result in results if result is not None}
    for index in reversed(range(len(graph.nodes))):
        if index in found:
            found.update(graph.nodes[index].operands)
    return found


@functools.lru_cache(256)
def lowered(function: KernelFunction) -> Graph | str:
    """The graph, or what it has that the kernels lack, such as "lgamma" or "float64"."""
    try:
        graph = aten_graph.traced(function.text, dict(function.integers), dict(function.floats), _OPERATORS, _REWRITES)
    except aten_graph.NotElementwise as error:  # a part of one of PyTorch's decompositions or derivatives
        return str(error)
    except (RuntimeError, TypeError) as error:
        return f"an operation that cannot be traced with its derivative ({str(error).splitlines()[0]})"
    for index in sorted(needed(graph, graph.result, graph.slope, *[slope for _, slope in graph.gather_slopes])):
        node = graph.nodes[index]
        if node.operator not in _OPERATORS and node.operator not in _LEAVES:
            return node.operator
        stored = node.detail.dtype if node.operator == "gather" else node.dtype
        if stored not in DTYPES and node.operator != "constant":
            return str(stored).removeprefix("torch.")
    return graph


def graph_of(function: KernelFunction) -> Graph:
    graph = lowered(function)
    assert isinstance(graph, Graph)
    return graph


def has_bfloat16(function: KernelFunction) -> bool:
    """Whether the function rounds to bfloat16, or loads it."""
    graph = lowered(function)
    nodes = graph.nodes if isinstance(graph, Graph) else ()
    return any(torch.bfloat16 in (node.dtype, getattr(node.detail, "dtype", None)) for node in nodes)
