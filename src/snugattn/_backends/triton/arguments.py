"""A kernel's arguments, settled once, with stand-ins for the tensors that change from call to call."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

Tensors = Mapping[str, Tensor]
Launch = Callable[[Tensors], None]

_strides_of: Callable[[Tensor], tuple[int, ...]] = Tensor.stride


@dataclass(frozen=True)
class Slot:
    """The address of the tensor with this name."""

    name: str


@dataclass(frozen=True)
class Mapped:
    """A tensor map of it, for Hopper's copy engine. Strides are in elements."""

    name: str
    shape: Sequence[int]
    strides: Sequence[int]


class Bindable(Protocol):
    def bind(self, programs: int, *arguments: Any) -> Launch: ...


class Step:
    """One launch of a plan. `arrange` gets the strides of the named tensors, and returns (programs, *arguments)."""

    def __init__(self, program: Bindable, arrange: Callable[..., tuple[Any, ...]], *strided: str) -> None:
        self._program, self._arrange, self._strided = program, arrange, strided
        self._launches: dict[tuple[tuple[int, ...], ...], Launch] = {}

    def __call__(self, tensors: Tensors) -> None:
        strides = tuple(map(_strides_of, map(tensors.__getitem__, self._strided)))
        launch = self._launches.get(strides)
        if launch is None:
            launch = self._launches[strides] = self._program.bind(*self._arrange(*strides))
        launch(tensors)


def leaves(tree: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Any]]:
    """Of nested tuples, with the way to each."""
    if isinstance(tree, tuple):
        for index, field in enumerate(tree):
            yield from leaves(field, (*path, index))
    else:
        yield path, tree


def changed(tree: Any, change: Callable[[Any], Any]) -> Any:
    """The same tuples around other leaves."""
    if isinstance(tree, tuple):
        return getattr(type(tree), "_make", tuple)(changed(field, change) for field in tree)
    return change(tree)
