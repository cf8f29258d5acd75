"""Symbolic numbers, with which one run of the planners serves all the lengths that would take the same branches.

The planners are ordinary Python over a `Problem`. Given one whose lengths and strides are `Symbol`s, they leave a
trace: their arithmetic, and a guard for each comparison. `Trace.function` turns it into straight-line code, which makes
the plan for other lengths in microseconds, or returns None if a guard fails. So a plan never depends on earlier calls.

Whatever needs a symbol's number, such as `range` or a hash, pins it with a guard. That is right but makes each new
length plan anew, so a search over lengths belongs in an `opaque` function.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, is_dataclass
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])


def leaves(tree: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Any]]:
    """Yields every leaf of nested tuples, after the indices that lead to it."""
    if isinstance(tree, tuple):
        for index, field in enumerate(tree):
            yield from leaves(field, (*path, index))
    else:
        yield path, tree


def map_leaves(tree: Any, change: Callable[[Any], Any]) -> Any:
    """Applies `change` to every leaf of nested tuples."""
    if isinstance(tree, tuple):
        return getattr(type(tree), "_make", tuple)([map_leaves(field, change) for field in tree])
    return change(tree)


def _arithmetic(form: str, compute: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: operands[0].trace.result(form, compute, operands)


def _binary(sign: str, compute: Callable[[Any, Any], Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """An operator's method, and its reflected one."""
    return _arithmetic(f"{{0}} {sign} {{1}}", compute), _arithmetic(f"{{1}} {sign} {{0}}", lambda x, y: compute(y, x))


def _comparison(sign: str, compute: Callable[[Any, Any], bool]) -> Callable[..., Any]:
    def compare(symbol: Symbol, other: object) -> Any:
        if not isinstance(other, (Symbol, int, float)):
            return NotImplemented
        return symbol.trace.guard(f"{{0}} {sign} {{1}}", compute, (symbol, other))

    return compare


class Symbol:
    """A number that a trace follows. It is no subclass of int, so nothing can use its value without a guard."""

    __slots__ = ("name", "trace", "value")

    def __init__(self, trace: Trace, name: str, value: Any) -> None:
        self.trace, self.name, self.value = trace, name, value

    __add__, __radd__ = _binary("+", operator.add)
    __sub__, __rsub__ = _binary("-", operator.sub)
    __mul__, __rmul__ = _binary("*", operator.mul)
    __truediv__, __rtruediv__ = _binary("/", operator.truediv)
    __floordiv__, __rfloordiv__ = _binary("//", operator.floordiv)
    __mod__, __rmod__ = _binary("%", operator.mod)
    __or__, __ror__ = _binary("|", operator.or_)
    __neg__, __round__ = _arithmetic("-{0}", operator.neg), _arithmetic("round({0})", round)
    __ceil__ = _arithmetic("ceil({0})", math.ceil)
    __eq__, __ne__ = _comparison("==", operator.eq), _comparison("!=", operator.ne)
    __lt__, __le__ = _comparison("<", operator.lt), _comparison("<=", operator.le)
    __gt__, __ge__ = _comparison(">", operator.gt), _comparison(">=", operator.ge)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __index__(self) -> int:
        return operator.index(pinned(self))

    def __hash__(self) -> int:
        return hash(pinned(self))

    def __format__(self, form: str) -> str:
        """The present value, with no guard: messages do not shape a plan."""
        return format(self.value, form)


def pinned(number: Any) -> Any:
    """The plain number. For a symbol, the trace then holds only where it has this value."""
    if not isinstance(number, Symbol):
        return number
    number.trace.guard("{0} == {1}", operator.eq, (number, number.value))
    return number.value


def present_values(tree: Any) -> Any:
    """The nested tuples with numbers for their symbols, and no guards. It is for work that does not shape a plan."""
    return map_leaves(tree, lambda leaf: leaf.value if isinstance(leaf, Symbol) else leaf)


def symbols_in(tree: Any) -> dict[str, Symbol]:
    """The symbols in nested tuples and dataclasses, by name."""
    if isinstance(tree, Symbol):
        return {tree.name: tree}
    fields = tree if isinstance(tree, tuple) else vars(tree).values() if is_dataclass(type(tree)) else ()
    return {name: symbol for field in fields for name, symbol in symbols_in(field).items()}


def opaque(function: _Function) -> _Function:
    """Makes a trace record a pure function's call and not its branches. It returns a number, or a tuple of them."""

    @functools.wraps(function)
    def traced(*arguments: Any) -> Any:
        symbols = [*symbols_in(arguments).values()]
        if not symbols:
            return function(*arguments)
        trace = symbols[0].trace
        found = trace.result("{0}", lambda _: function(*present_values(arguments)), (Call(function, arguments),))
        if not isinstance(found.value, tuple):
            return found
        return tuple(trace.result("{0}[{1}]", operator.getitem, (found, index)) for index in range(len(found.value)))

    return traced  # type: ignore[return-value]


@dataclass(frozen=True, eq=False)
class Call:
    """Stands for a call that generated code makes."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]


@functools.lru_cache(256)
def _compiled(source: str, name: str) -> Any:
    return compile(source, f"<snugattn {name}>", "exec")


class Source:
    """The text of one generated function, with the objects that it names."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._objects: dict[str, Any] = {"new": tuple.__new__, "ceil": math.ceil}
        self._names: dict[int, str] = {}

    def expression(self, tree: Any) -> str:
        """The Python expression for nested tuples of symbols, calls and any other objects."""
        if isinstance(tree, Symbol):
            return tree.name
        if isinstance(tree, Call):
            return f"{self.expression(tree.function)}({', '.join(map(self.expression, tree.arguments))})"
        if tree is None or type(tree) in (int, bool):
            return repr(tree)
        if isinstance(tree, tuple) and not self._is_constant(tree):
            fields = f"({''.join(f'{self.expression(field)}, ' for field in tree)})"
            return f"new({self.expression(type(tree))}, {fields})" if hasattr(tree, "_fields") else fields
        name = self._names.setdefault(id(tree), f"c{len(self._names)}")
        self._objects[name] = tree
        return name

    def _is_constant(self, tree: Any) -> bool:
        return all(map(self._is_constant, tree)) if isinstance(tree, tuple) else not self._varies(tree)

    def _varies(self, leaf: object) -> bool:
        return isinstance(leaf, (Symbol, Call))

    def function(self, name: str, parameters: Sequence[str]) -> Callable[..., Any]:
        text = "\n    ".join([f"def {name}({', '.join(parameters)}):", *self.lines])
        exec(_compiled(text, name), self._objects)
        return self._objects[name]  # type: ignore[no-any-return]


class Trace:
    """The record of what is computed from some rows of numbers, which are its `inputs` as symbols."""

    def __init__(self, rows: Sequence[Sequence[float]]) -> None:
        self.inputs = tuple(
            tuple(Symbol(self, f"s{i}_{j}", n) for j, n in enumerate(row)) for i, row in enumerate(rows)
        )
        self._source = Source()
        self._steps: dict[str, tuple[Symbol | bool, tuple[Any, ...]]] = {}  # by their text: the outcome and operands
        self._ended = False

    def _text(self, form: str, operands: tuple[Any, ...]) -> str:
        assert not self._ended, "a plan has kept a symbol beyond its trace"
        return form.format(*map(self._source.expression, operands))

    def result(self, form: str, compute: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
        text = self._text(form, operands)
        if text not in self._steps:
            value = compute(*[x.value if isinstance(x, Symbol) else x for x in operands])
            self._steps[text] = Symbol(self, f"s{len(self._steps)}", value), operands
        return self._steps[text][0]

    def guard(self, form: str, compute: Callable[[Any, Any], bool], operands: tuple[Any, ...]) -> bool:
        holds = compute(*[x.value if isinstance(x, Symbol) else x for x in operands])
        self._steps.setdefault(self._text(form, operands), (holds, operands))
        return holds

    def function(self, result: Any) -> Callable[[Sequence[Sequence[float]]], Any]:
        """Ends the trace. Its function takes other rows, and returns the result for them, or None if a guard fails."""
        self._ended, source = True, self._source
        backwards, needed = [f"return {source.expression(result)}"], set(symbols_in(result))
        for text, (outcome, operands) in reversed(self._steps.items()):
            if isinstance(outcome, bool):
                backwards.append(f"if {'not ' * outcome}{text}: return None")
            elif outcome.name in needed:
                backwards.append(f"{outcome.name} = {text}")
            else:
                continue
            needed.update(symbols_in(operands))
        source.lines = [f"{source.expression(self.inputs)} = rows", *reversed(backwards)]
        return source.function("replay", ["rows"])
