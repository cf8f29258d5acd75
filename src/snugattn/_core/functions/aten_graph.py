"""Traces a recording, and its gradient, into a graph of elementwise ATen operators.

The recording is repeated on tiny tensors under a dispatch mode, so the dispatcher decides every operator and dtype, and
autograd every derivative. A trace shows whether a function is elementwise at all, and is what a kernel is made from.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Container, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._compat import torch_internals
from . import recording
from .recording import ARGUMENTS, Captured, Step, TensorKind

COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")

_INDEX_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_ELEMENTS = 2  # of each traced tensor. With one, a sum or a softmax could pass for elementwise
_UNCHANGED = ("alias", "clone", "detach", "lift_fresh", "lift_fresh_copy", "expand", "positive")
_FILLS = {"ones_like": 1, "zeros_like": 0, "new_ones": 1, "new_zeros": 0, "ones": 1, "zeros": 0}
_FILLS_WITH_LAST = ("full_like", "new_full", "full", "scalar_tensor")
_CONVERSIONS = ("_to_copy", "convert_element_type")
_UNTAGGED = ("floor_divide", "masked_fill", "__lshift__", "__rshift__", "rsub", "where", "fmax", "fmin")


class Node(NamedTuple):
    """One value of a graph. Equal nodes are one value.

    Beside ATen's operators by name, there are "argument", "integer", "float" and "constant", whose `detail` says which,
    "gather", whose `detail` is the tensor's kind, and "convert".
    """

    operator: str
    operands: tuple[int, ...]  # the indices of earlier nodes
    dtype: torch.dtype
    detail: Any = None  # for a comparison, the dtype to which its operands are promoted


class Graph(NamedTuple):
    nodes: tuple[Node, ...]
    result: int
    slope: int | None = None  # the result's derivative by the score, or None if it is 0
    gather_slopes: tuple[tuple[int, int], ...] = ()  # each gather from a learnt tensor, with the derivative by it


class NotElementwise(Exception):
    pass


Rewrites = Mapping[str, Callable[..., Any]]  # by operator. Each computes it with others, or returns NotImplemented


class _Tracer(torch_internals.PlainDispatchMode):
    def __init__(self, kept: Container[str] | None, rewrites: Rewrites) -> None:
        """Operators that are not `kept` are decomposed, if PyTorch can do that. None keeps all that are elementwise."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.kept, self.rewrites = kept, rewrites
        self.nodes: dict[Node, int] = {}
        # Autograd may hand back a saved tensor as a new object, so tensors are known by their memory, and kept alive.
        self._known: dict[int, tuple[int, Tensor]] = {}

    def define(self, tensor: Tensor, operator: str, operands: Sequence[Any] = (), detail: Any = None) -> Tensor:
        node = Node(operator, tuple(map(self.node_of, operands)), tensor.dtype, detail)
        self._known[tensor.data_ptr()] = self.nodes.setdefault(node, len(self.nodes)), tensor
        return tensor

    def node_of(self, value: Any) -> int:
        if isinstance(value, Tensor) and value.data_ptr() in self._known:
            return self._known[value.data_ptr()][0]
        with torch_internals.without_dispatch_modes():  # a number, which PyTorch may have wrapped in a tensor
            tensor = value if isinstance(value, Tensor) else torch.tensor(value)
            number = value.item() if isinstance(value, Tensor) else value
        return self.nodes.setdefault(Node("constant", (), tensor.dtype, repr(number)), len(self.nodes))

    def __torch_dispatch__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name, kwargs = function.overloadpacket.__name__, kwargs or {}
        if name in _UNCHANGED:
            return self._same(function(*args, **kwargs), args[0])
        if name in _FILLS or name in _FILLS_WITH_LAST:
            return self.define(function(*args, **kwargs), "convert", [_FILLS.get(name, args[-1])])
        if name in _CONVERSIONS:
            return self.define(function(*args, **kwargs).clone(), "convert", args[:1])
        is_elementwise = torch.Tag.pointwise in function.tags or name in _UNTAGGED
        if name.endswith("_") and not name.endswith("__"):  # autograd's formulas work in place on their own tensors
            with self:
                found = getattr(torch.ops.aten, name[:-1])(*args, **kwargs).to(args[0].dtype)
            return self._same(args[0], found)
        attempts = [self.rewrites.get(name)]
        if not is_elementwise or (self.kept is not None and name not in self.kept):
            attempts += [torch_internals.decomposition_of(function), function.decompose]
        for attempt in filter(None, attempts):
            with self, contextlib.suppress(*[IndexError, RuntimeError] * (not is_elementwise)):
                if (found := attempt(*args, **kwargs)) is not NotImplemented:
                    return found
        if not is_elementwise:
            raise NotElementwise(name)
        operands: list[Any] = [x for x in args if isinstance(x, (Tensor, int, float))]
        promoted = torch.result_type(*operands) if name in COMPARISONS else None
        return self.define(function(*args, **kwargs).fill_(1), name, operands, promoted)  # never a divisor of 0

    def _same(self, result: Tensor, source: Tensor) -> Tensor:
        self._known[result.data_ptr()] = self.node_of(source), result
        return result


def _stand_ins(text: str, integers: Mapping[int, Any], floats: Mapping[int, Any]) -> Captured:
    """Tensors of the right kinds, and these numbers, with 1 for any that is not given."""
    kinds = {kind.place: torch.ones((1,) * kind.axes, dtype=kind.dtype) for kind in recording.tensor_kinds(text)}
    integer_places, float_places = recording.number_places(text)
    numbers = {n: integers.get(n, 1) for n in integer_places}, {n: floats.get(n, 1.0) for n in float_places}
    return Captured(kinds, *numbers)  # type: ignore[arg-type]


def _trace(
    text: str,
    dtype: torch.dtype,
    tracer: _Tracer,
    fixed: tuple[Mapping[int, int], Mapping[int, float]] | None,
    notice: Callable[[Step], None] | None = None,
) -> Graph:
    def ones(dtype: torch.dtype, *shape: int) -> Tensor:
        with torch_internals.without_dispatch_modes():
            return torch.ones(shape, dtype=dtype)

    def read(kind: TensorKind, tensor: Tensor, indices: Sequence[Any]) -> Tensor:
        if any(type(index) is not int and getattr(index, "dtype", None) not in _INDEX_DTYPES for index in indices):
            raise IndexError("an index must be an integer")
        found = ones(recording.gathered_dtype(kind.dtype), *[_ELEMENTS] * (kind.learnt or kind.axes > 0))
        if kind.learnt:
            learnt.append(found.requires_grad_())
        return tracer.define(found, "gather", indices, kind)

    learnt: list[Tensor] = []
    dtypes = (dtype, *[torch.int64] * (ARGUMENTS - 1))
    arguments = [tracer.define(ones(x, _ELEMENTS), "argument", detail=index) for index, x in enumerate(dtypes)]
    integers, floats = (dict[int, Any](given) for given in fixed or ({}, {}))
    if fixed is not None:  # the others are tensors with no axes, which are promoted as Python's numbers are
        of_each = ("integer", integers, torch.int64), ("float", floats, torch.float32)
        for (name, given, kind), places in zip(of_each, recording.number_places(text), strict=True):
            given |= {n: tracer.define(ones(kind), name, detail=n) for n in places if n not in given}
    captured, score = _stand_ins(text, integers, floats), arguments[0].requires_grad_()
    with tracer:
        result = recording.replay(text, arguments, captured, read, notice)
    slopes: Sequence[Tensor | None] = [None] * (1 + len(learnt))
    if fixed is not None and isinstance(result, Tensor) and result.requires_grad:
        total = result.sum()  # given a gradient in its place, autograd would import SymPy, which takes seconds
        with tracer:
            slopes = torch.autograd.grad(total, [score, *learnt], allow_unused=True)
    result_node, slope = tracer.node_of(result), None if slopes[0] is None else tracer.node_of(slopes[0])
    pairs = zip(learnt, slopes[1:], strict=True)
    gather_slopes = tuple((tracer.node_of(x), tracer.node_of(slope)) for x, slope in pairs if slope is not None)
    return Graph(tuple(tracer.nodes), result_node, slope, gather_slopes)


def _apart(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls the function in a thread of its own, out of reach of the caller's modes, transforms and default device."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


@functools.lru_cache(1024)
def _checked(text: str, dtype: torch.dtype) -> torch.dtype | str:
    """The dtype of the function's result, or what is wrong with the function."""
    taken: list[Step] = []
    try:
        graph: Graph = _apart(_trace, text, dtype, _Tracer(None, {}), None, taken.append)
    except NotElementwise:
        return f"calls {taken[-1].name}, which is not elementwise"
    except (AssertionError, IndexError, RuntimeError, TypeError, ValueError) as error:
        name = "indexing" if taken[-1].name == "gather" else taken[-1].name
        return f"fails in {name}: {str(error).partition(chr(10))[0]}"
    return graph.nodes[graph.result].dtype


@torch_internals.constant_when_compiled
def dtype_of(text: str, score_dtype: torch.dtype) -> torch.dtype:
    found = _checked(text, score_dtype)
    return score_dtype if isinstance(found, str) else found  # the fault is reported once the function has returned


@torch_internals.constant_when_compiled
def fault_in(text: str, score_dtype: torch.dtype, is_rule: bool) -> str:
    """What is wrong with a recorded function, as the end of a sentence, or nothing."""
    found = _checked(text, score_dtype)
    if isinstance(found, str):
        return found
    if is_rule and found != torch.bool:
        return f"must return a bool, got {found}; compare it with something, or pass it as score="
    return "must return a number, got a bool; pass it as mask=masks.Function(...)" * (
        found == torch.bool and not is_rule
    )


def traced(
    text: str, integers: Mapping[int, int], floats: Mapping[int, float], kept: Container[str], rewrites: Rewrites
) -> Graph:
    """The graph of a function and its derivatives, for float32 scores. The numbers that are given are constants."""
    return _apart(_trace, text, torch.float32, _Tracer(kept, rewrites), (integers, floats))  # type: ignore[no-any-return]
