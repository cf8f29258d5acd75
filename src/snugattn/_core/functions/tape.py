"""`Element`, the stand-in on which a score or mask function is called, and the `Tape` on which it notes each step."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..._compat import torch_internals
from . import aten_graph
from .recording import ARGUMENTS, NAMESPACES, Captured

SCORE_FUNCTION, MASK_FUNCTION = "the score function", "the mask function"
CHANGES_GRADIENT = "uses torch.no_grad or an autograd.Function; only .detach() can change its gradient"

_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
_UNREFLECTED = ("lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs", "invert")
_LEAVE_TORCH = ("Tensor.item", "Tensor.tolist", "Tensor.numpy", "Tensor.cpu", "Tensor.cuda")
_ELEMENTWISE = "it must be made of elementwise torch operations, and of indexing into tensors"
_SEVERAL = "uses several of a tensor's elements at once; give each of its axes an index"


@functools.lru_cache(1024)
def _name_of(function: Any) -> str:
    """The function's name in a recording. For one that has none there, its own name after a question mark."""
    name = getattr(function, "__name__", "")
    if getattr(function, "__module__", None) == "_operator":  # as Dynamo has them
        name = f"__{name.rstrip('_')}__"
    if name.startswith("__i") and name[3:-2] in _OPERATORS:  # as in `score += 1`, which changes only a local
        return f"Tensor.__{name[3:]}"
    for own in (name, name.removeprefix("special_"), name.replace("_", "")):
        for namespace, holder in NAMESPACES.items():
            if getattr(holder, own, None) is function:
                return f"{namespace}.{own}"
    is_method = name.startswith("__") or getattr(function, "__qualname__", "").startswith("Tensor")
    return f"Tensor.{name}" if is_method else f"?{name}"


@torch_internals.constant_when_compiled
def name_of(function: Any) -> str:
    return _name_of(function)


@torch_internals.constant_when_compiled
def _word_for(constant: Any) -> str:
    return repr(constant)


class Tape:
    """The steps that one function has taken so far."""

    def __init__(self, what: str, earlier: Captured, dtype: torch.dtype, device: torch.device | None) -> None:
        self.what, self.dtype, self.device = what, dtype, device
        self.steps: list[str] = []
        self.captures: list[tuple[Tensor, int]] = []  # this function's tensors, each with its value's index
        self.tensors, self.integers, self.floats = [*earlier.tensors], [*earlier.integers], [*earlier.floats]
        self.with_gradients = what == SCORE_FUNCTION and torch.is_grad_enabled()

    def refuse(self, fault: str) -> NoReturn:
        raise TypeError(f"{self.what} {fault}")

    def add(self, step: str) -> int:
        self.steps.append(step)
        return ARGUMENTS - 1 + len(self.steps)

    def capture(self, tensor: Tensor) -> int:
        for known, value in self.captures:
            if known is tensor:
                return value
        is_learnt = self.what == SCORE_FUNCTION and tensor.is_floating_point() and torch_internals.may_be_learnt(tensor)
        self.tensors.append(tensor)
        place, kind = len(self.tensors) - 1, "learnt" if is_learnt else "tensor"
        self.captures.append((tensor, self.add(f"{kind} {place} {_word_for(tensor.dtype)} {tensor.ndim}")))
        return self.captures[-1][1]

    def value_of(self, operand: Any) -> int:
        """The index of an operand's value. One that is not an `Element` gets a step."""
        if type(operand) is Element:
            if operand.tape is not self:
                self.refuse("uses a value that it has kept from an earlier call")
            return operand.value
        if operand is None or isinstance(operand, (bool, torch.dtype)):
            return self.add(f"constant {_word_for(operand)}")
        if isinstance(operand, (int, torch.SymInt)):
            self.integers.append(operand)  # type: ignore[arg-type]
            return self.add(f"integer {len(self.integers) - 1}")
        if isinstance(operand, (float, torch.SymFloat)):
            self.floats.append(operand)  # type: ignore[arg-type]
            return self.add(f"float {len(self.floats) - 1}")
        if isinstance(operand, Tensor) and operand.numel() == 1:
            return self.add(f"gather {self.capture(operand.reshape(()) if operand.ndim else operand)}")
        if isinstance(operand, (Tensor, Row)):
            self.refuse(_SEVERAL)
        if isinstance(operand, str) and operand.isidentifier():
            return self.add(f"constant {_word_for(operand)}")
        if isinstance(operand, (tuple, list)) and len(operand) == 0:
            return self.add("constant ()")
        if not isinstance(operand, numbers.Real):  # as NumPy's numbers are
            self.refuse(f"passes a {type(operand).__name__} to torch; {_ELEMENTWISE}")
        return self.value_of(int(operand) if isinstance(operand, numbers.Integral) else float(operand))

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any] | None = None) -> Element:
        if self.with_gradients and not torch.is_grad_enabled():
            self.refuse(CHANGES_GRADIENT)
        step = name
        for operand in args:
            step += f" {self.value_of(operand)}"
        if kwargs:
            for keyword, operand in kwargs.items():
                if keyword != "device":
                    step += f" {keyword}={self.value_of(operand)}"
        return Element(self, self.add(step))

    def checked_call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Element:
        writes = (name.endswith("_") and not name.endswith("__")) or (kwargs is not None and "out" in kwargs)
        if writes or name.startswith("?") or name in _LEAVE_TORCH:
            self.refuse(f"calls {name.lstrip('?')}; {_ELEMENTWISE}, none of them in place")
        return self.call(name, args, kwargs)

    def index(self, tensor: Tensor, indices: tuple[Any, ...]) -> Element | Row:
        if len(indices) > tensor.ndim:
            self.refuse(f"has {len(indices)} indices for a tensor with {tensor.ndim} axes")
        for index in indices:
            if index is None or index is Ellipsis or isinstance(index, slice):
                self.refuse("slices a tensor as it indexes it; slice it first, as in table[:, 0][query]")
        if len(indices) < tensor.ndim:
            return Row(self, tensor, indices)
        step = f"gather {self.capture(tensor)}"
        for index in indices:
            step += f" {self.value_of(index)}"
        return Element(self, self.add(step))


def as_tuple(index: Any) -> tuple[Any, ...]:
    return index if isinstance(index, tuple) else (index,)


class Row:
    """A captured tensor that has been given an index for only some of its axes, as in `table[head][query]`."""

    def __init__(self, tape: Tape, tensor: Tensor, indices: tuple[Any, ...]) -> None:
        self.tape, self.tensor, self.indices = tape, tensor, indices

    def __getitem__(self, index: Any) -> Element | Row:
        return self.tape.index(self.tensor, (*self.indices, *as_tuple(index)))

    def __iter__(self) -> Any:
        return iter([self[index] for index in range(self.tensor.shape[len(self.indices)])])

    def refuse(self, *_: object) -> NoReturn:
        """Stands for every operator. Python's own `==` would say False, and Dynamo's errors cannot be caught."""
        self.tape.refuse(_SEVERAL)

    @classmethod
    def __torch_function__(cls, function: Any, types: object, args: Any = (), kwargs: Any = None) -> NoReturn:
        raise TypeError(f"a score or mask function {_SEVERAL}")


def _tape_among(operands: Any) -> Tape | None:
    for operand in operands:
        if type(operand) is Element:
            return operand.tape
        if isinstance(operand, (tuple, list)) and (tape := _tape_among(operand)) is not None:
            return tape
    return None


class Element:
    """Stands for a tensor of one element: an argument of the function, or whatever it computes from them."""

    shape, ndim = torch.Size(), 0
    __array_ufunc__ = None  # so that NumPy's numbers leave arithmetic to this class

    def __init__(self, tape: Tape, value: int) -> None:
        self.tape, self.value = tape, value

    @property
    def dtype(self) -> torch.dtype:
        return aten_graph.dtype_of(";".join([*self.tape.steps, f"return {self.value}"]), self.tape.dtype)

    @property
    def device(self) -> torch.device:
        return self.tape.device or torch.device("cpu")

    def to(self, *args: Any, **kwargs: Any) -> Element:
        for given in (*args, kwargs.get("dtype")):
            if isinstance(given, (torch.dtype, Element, Tensor)):
                return self.tape.call("Tensor.to", (self, given if isinstance(given, torch.dtype) else given.dtype))
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(Tensor, name):
            raise AttributeError(f"a tensor has no attribute {name!r}")
        return lambda *args, **kwargs: self.tape.checked_call(f"Tensor.{name}", (self, *args), kwargs)

    @classmethod
    def __torch_function__(cls, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        tape, name = _tape_among((*args, *(kwargs or {}).values())), name_of(function)
        assert tape is not None
        if name == "Tensor.__getitem__":
            return tape.index(args[0], as_tuple(args[1]))
        if name in ("Tensor.__bool__", "Tensor.__index__", "Tensor.__int__", "Tensor.__float__"):
            return getattr(args[0], name.removeprefix("Tensor."))()
        if name == "Tensor.to" and type(args[0]) is Element:
            return args[0].to(*args[1:], **(kwargs or {}))
        return tape.checked_call(name, args, kwargs)

    def __bool__(self) -> bool:
        self.tape.refuse("calls bool() on a value, as `if`, `and`, `or` and `max` do; use torch.where, &, | and ~")

    def __index__(self) -> int:
        self.tape.refuse(
            "makes a Python number of a value, as int(), math and a list's index do; use torch and tensors"
        )

    __float__ = __int__ = __index__


def _operator(name: str) -> Callable[..., Element]:
    return lambda *operands: operands[0].tape.call(name, operands)


for _name in (*_OPERATORS, *(f"r{name}" for name in _OPERATORS), *_UNREFLECTED):
    setattr(Element, f"__{_name}__", _operator(f"Tensor.__{_name}__"))
    setattr(Row, f"__{_name}__", Row.refuse)
for _name in ("matmul", "rmatmul", "bool"):
    setattr(Row, f"__{_name}__", Row.refuse)
