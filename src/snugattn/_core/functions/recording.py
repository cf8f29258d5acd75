"""A recording of a score or mask function: its text, and how to repeat it on tensors.

The text is a list of steps with semicolons between them. A step is a name and its operands, and defines the next value.
Values 0 to 4 are the score, the batch, the head, the query and the key. Exported programs store this text.

| Step | Value |
| integer N, float N | The call's N-th number of that type |
| tensor N DTYPE AXES | The call's N-th captured tensor |
| learnt N DTYPE AXES | The same, for one that may have a derivative |
| constant TEXT | None, a bool, an empty tuple, a quoted word or a dtype |
| gather T I ... | The element of value T at these indices, in float32 if T is in half precision |
| Tensor.add 0 7, torch.clamp 3 min=5 | What that function of torch returns for these values |
| return V | The result |

Tensors and numbers are not in the text, so new values, and new lengths, leave it as it is.
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

SCORE, BATCH, HEAD, QUERY, KEY = range(5)
ARGUMENTS = 5
NAMESPACES = {"Tensor": Tensor, "torch": torch, "functional": torch.nn.functional, "special": torch.special}
_LEAVES = ("integer", "float", "tensor", "learnt", "constant")


class Captured(NamedTuple):
    """What a call's functions take from their surroundings. The mask function's come first."""

    tensors: tuple[Tensor, ...] = ()
    integers: tuple[int, ...] = ()
    floats: tuple[float, ...] = ()


class Recording(NamedTuple):
    text: str
    captured: Captured


class Step(NamedTuple):
    name: str
    operands: tuple[int, ...] = ()
    keywords: tuple[str, ...] = ()  # of the last operands
    leaf: Any = None  # a constant, the index of a number, or a `TensorKind`


class TensorKind(NamedTuple):
    place: int  # among the call's captured tensors
    dtype: torch.dtype
    axes: int
    learnt: bool


def _dtype(name: str) -> torch.dtype:
    dtype = getattr(torch, name.removeprefix("torch."))
    assert isinstance(dtype, torch.dtype)
    return dtype


def _step(name: str, *words: str) -> Step:
    if name not in _LEAVES:
        keywords = tuple(word.partition("=")[0] for word in words if "=" in word)
        return Step(name, tuple(int(word.rpartition("=")[2]) for word in words), keywords)
    if name in ("tensor", "learnt"):
        return Step("tensor", leaf=TensorKind(int(words[0]), _dtype(words[1]), int(words[2]), name == "learnt"))
    return Step(name, leaf=_dtype(words[0]) if words[0].startswith("torch.") else ast.literal_eval(words[0]))


@functools.lru_cache(1024)
def steps_of(text: str) -> tuple[Step, ...]:
    """The step that defines each value."""
    return (Step("argument"),) * ARGUMENTS + tuple(_step(*line.split()) for line in text.split(";") if line)


@functools.lru_cache(1024)
def tensor_kinds(text: str) -> tuple[TensorKind, ...]:
    return tuple(step.leaf for step in steps_of(text) if step.name == "tensor")


@functools.lru_cache(1024)
def number_places(text: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The places of the function's integers, and of its floats, among the call's."""
    integers, floats = (tuple(x.leaf for x in steps_of(text) if x.name == name) for name in ("integer", "float"))
    return integers, floats


@functools.lru_cache(1024)
def _last_uses(text: str) -> dict[int, int]:
    return {operand: index for index, step in enumerate(steps_of(text)) for operand in step.operands}


@functools.lru_cache(1024)
def _needed(text: str) -> frozenset[int]:
    """The values on which the result depends. `batch.new_ones(())` and its like do not depend on the batch."""
    steps = steps_of(text)
    found = {len(steps) - 1}
    for index, step in reversed(list(enumerate(steps))):
        if index in found:
            found.update(step.operands[step.name.startswith("Tensor.new_") :])
    return frozenset(found)


def reads(text: str, argument: int) -> bool:
    """Whether the function's result depends on one of its five arguments."""
    return argument in _needed(text)


def indexed_sizes(recording: Recording, argument: int) -> list[int]:
    """The sizes of the captured tensors' axes that the function indexes with this very argument."""
    steps = steps_of(recording.text)
    return [
        recording.captured.tensors[steps[step.operands[0]].leaf.place].shape[axis]
        for step in steps
        if step.name == "gather"
        for axis, index in enumerate(step.operands[1:])
        if index == argument
    ]


def learnt_starts(text: str, tensors: Sequence[Tensor]) -> dict[int, int]:
    """Where each learnt tensor starts when they are laid end to end, by its place among the captured ones."""
    starts, total = {}, 0
    for kind in tensor_kinds(text):
        if kind.learnt:
            starts[kind.place], total = total, total + tensors[kind.place].numel()
    return starts


def of_rule(text: str, captured: Captured) -> Recording:
    """The mask function's recording, without what only the score function captures."""
    counts = len(tensor_kinds(text)), *map(len, number_places(text))
    return Recording(text, Captured._make(own[:count] for own, count in zip(captured, counts, strict=True)))


def with_learnt(text: str, captured: Captured, learnt: Tensor | None) -> Captured:
    """Puts the parts of `learnt`, which may also be its tangent, in place of the tensors that they stand for."""
    if learnt is None:
        return captured
    tensors = list(captured.tensors)
    for place, start in learnt_starts(text, tensors).items():
        tensors[place] = learnt[start : start + tensors[place].numel()].reshape(tensors[place].shape)
    return captured._replace(tensors=tuple(tensors))


def gathered_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def within(index: Any, size: int) -> Any:
    """An index into an axis. A negative one counts from the end, and one that is outside reads the last element."""
    if not isinstance(index, Tensor):
        return index % size if -size <= index < size else size - 1
    index = index.long()
    return torch.where((index < -size) | (index >= size), size - 1, index % size)


def gather(_kind: TensorKind, tensor: Tensor, indices: Sequence[Any]) -> Tensor:
    return tensor[tuple(map(within, indices, tensor.shape))].to(gathered_dtype(tensor.dtype))


Gather = Callable[[TensorKind, Tensor, Sequence[Any]], Tensor]


def function_named(name: str) -> Callable[..., Any]:
    namespace, _, attribute = name.partition(".")
    return getattr(NAMESPACES[namespace], attribute)  # type: ignore[no-any-return]


def replay(
    text: str,
    arguments: Sequence[Tensor | None],
    captured: Captured,
    read: Gather = gather,
    notice: Callable[[Step], None] | None = None,
) -> Any:
    """Makes the recorded calls on these five arguments, and returns the last value. `notice` is told of each step."""
    values: list[Any] = [*arguments]
    steps, last_uses = steps_of(text), _last_uses(text)
    sources = {"integer": captured.integers, "float": captured.floats}
    for index, step in enumerate(steps[ARGUMENTS:], ARGUMENTS):
        if notice is not None:
            notice(step)
        operands = [values[operand] for operand in step.operands]
        if step.name in sources:
            value = sources[step.name][step.leaf]
        elif step.name == "tensor":
            value = captured.tensors[step.leaf.place]
        elif step.name == "constant":
            value = step.leaf
        elif step.name == "gather":
            value = read(steps[step.operands[0]].leaf, operands[0], operands[1:])
        elif step.name == "return":
            value = operands[0]
        else:
            positional = len(operands) - len(step.keywords)
            named = dict(zip(step.keywords, operands[positional:], strict=True))
            value = function_named(step.name)(*operands[:positional], **named)
        values.append(value)
        for operand in step.operands:
            if last_uses[operand] == index:
                values[operand] = None  # each may be as large as a block of scores
    return values[-1]


def visible_by(recording: Recording, indices: Sequence[Tensor]) -> Tensor:
    """A mask function's result for a batch, head, query and key that have four axes each. It has four too."""
    found = torch.as_tensor(replay(recording.text, (None, *indices), recording.captured), device=indices[0].device)
    return found[(None,) * (4 - found.ndim)]


def index_grid(*axes: Tensor) -> list[Tensor]:
    """The batches, heads, queries and keys, each along its own axis of the scores."""
    return [numbers.view([-1 if axis == own else 1 for axis in range(4)]) for own, numbers in enumerate(axes)]
