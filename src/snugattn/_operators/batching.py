"""The operators' `vmap` rule. N calls become one: the axes (N, batch, head) are folded into (batch, head).

Of the three ways to do that, it takes the one that leaves the masks and the bias smallest. For any one of them there
is a way that copies nothing, however it is shared. The other tensors are linear in the lengths, and may be copied.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from .._backends import dropout
from .._core.problem import Direction
from .fields import differentiable_fields, picked

if TYPE_CHECKING:
    from .call import CallSpec, OperatorCall

Sizes = tuple[Any, ...]  # of (N, batch, head)


def _permuted(tensor: Tensor, order: tuple[int, ...]) -> Tensor:
    """The tensor with its first three axes in this order."""
    return tensor if order == (0, 1, 2) else tensor.permute(*order, *range(3, tensor.ndim))


class _Fold(NamedTuple):
    """Which of the three axes go into the batch, and which into the heads."""

    batch: tuple[int, ...]
    head: tuple[int, ...]

    def widened(self, own: Sizes, full: Sizes) -> Sizes:
        """The sizes to which a tensor is expanded, since axes that are joined must all be broadcast, or all be full."""
        whole = [axis for axes in self if any(own[axis] != 1 for axis in axes) for axis in axes]
        return tuple(full[axis] if axis in whole else 1 for axis in range(3))

    def join(self, tensor: Any, sizes: Sizes) -> Any:
        if tensor is None:
            return None
        rest = tensor.shape[3:]
        ordered = _permuted(tensor.expand(*sizes, *rest), self.batch + self.head)
        return ordered.reshape(*[math.prod(map(sizes.__getitem__, axes)) for axes in self], *rest)

    def unfold(self, tensor: Tensor, sizes: Sizes) -> Tensor:
        order = self.batch + self.head
        ordered = tensor.reshape(*[sizes[axis] for axis in order], *tensor.shape[2:])
        return _permuted(ordered, tuple(map(order.index, range(3))))


_FOLDS = (_Fold((0, 1), (2,)), _Fold((1,), (0, 2)), _Fold((0,), (1, 2)))


def _with_batches(tensor: Any, axes: int) -> Any:
    """Inserts a batch axis into a tensor that has fewer axes than this, as a packing or an (N, H) tensor has."""
    return tensor if tensor is None or tensor.ndim >= axes else tensor.unsqueeze(1)


class _Mapped:
    """A call each of whose tensors has a first axis of N, or of 1 if it is shared."""

    def __init__(self, call: OperatorCall, count: Any) -> None:
        self.call, inputs = call, call.inputs
        self.rows, self.keys = ((count, *tensor.shape[1:3]) for tensor in (inputs.query, inputs.key))
        self.lengths = None if inputs.lengths is None else inputs.lengths.unsqueeze(2)
        self.packing = None if inputs.packing is None else _with_batches(inputs.packing, 4).unsqueeze(2)
        # A bias shares one shape with its tangents, and with its gradient, which is each call's own.
        biases = [x for x in (inputs.bias, *[direction.bias for direction in call.directions]) if x is not None]
        mapped = (call.d_output is not None and call.needs.bias) or any(bias.shape[0] != 1 for bias in biases)
        self.bias = (count if mapped else 1, *(biases[0].shape[1:3] if biases else (1, 1)))
        self.fold = min(filter(self._suits, _FOLDS), key=self._elements) if biases or inputs.masks else _FOLDS[0]
        own = {"key": self.keys, "value": self.keys, "bias": self.fold.widened(self.bias, self.rows)}
        self.operand_sizes = [own.get(name, self.rows) for name in Direction._fields]

    def _suits(self, fold: _Fold) -> bool:
        """Whether all the heads of each folded batch have the same sequences, as the back ends require."""
        return all(x is None or x.shape[axis] == 1 for x in (self.lengths, self.packing) for axis in fold.head)

    def _elements(self, fold: _Fold) -> Any:
        """The size of the masks and the bias after folding."""
        inputs = self.call.inputs
        tables: list[tuple[Sizes, Tensor]] = [(mask.shape[:3], mask) for mask in inputs.masks]
        tables += [] if inputs.bias is None else [(self.bias, inputs.bias)]
        return sum(math.prod((*fold.widened(own, self.rows), *table.shape[3:])) for own, table in tables)

    def _operands(self, tensors: Direction) -> Direction:
        """Folds the differentiable inputs, or their tangents."""
        pairs = zip(tensors, self.operand_sizes, strict=True)
        return Direction._make([x if x is None else self.fold.join(_with_batches(x, 3), sizes) for x, sizes in pairs])

    def _per_batch(self, tensor: Any) -> Any:
        if tensor is None:
            return None
        sizes = tuple(size if axis in self.fold.batch else 1 for axis, size in enumerate(self.rows))
        return self.fold.join(tensor, sizes).squeeze(1)

    def _seeds(self, seed: Any) -> Any:
        """A dropout seed for each head, which so keeps the pattern of its own call whichever way a pass is folded."""
        if seed is None:
            return None
        if seed.dtype is torch.bool:
            return self.fold.join(seed, self.rows)
        _, batches, heads = self.rows
        numbers = torch.arange(batches * heads, dtype=torch.int32, device=seed.device).view(1, batches, heads)
        seeds = seed if seed.ndim == 4 else seed[:, None, None]
        return dropout.renumbered(self.fold.join(seeds, self.rows), self.fold.join(numbers, self.rows))

    def folded(self) -> OperatorCall:
        call, inputs, join = self.call, self.call.inputs, self.fold.join
        masks = [join(mask, self.fold.widened(mask.shape[:3], self.rows)) for mask in inputs.masks]
        masks = [x if block == 1 else x.contiguous() for x, block in zip(masks, call.options.blocks, strict=True)]
        inputs = inputs._replace(
            **self._operands(differentiable_fields(inputs))._asdict(),
            alibi=join(inputs.alibi, self.rows),
            lengths=self._per_batch(self.lengths),
            packing=self._per_batch(self.packing),
            seed=self._seeds(inputs.seed),
            masks=tuple(masks),
        )
        return call._replace(
            inputs=inputs,
            output=join(call.output, self.rows),
            statistics=None if call.output is None else join(call.statistics.movedim(1, 4), self.rows).movedim(3, 0),
            d_output=join(call.d_output, self.rows),
            d_lse=join(call.d_lse, self.rows),
            directions=tuple(map(self._operands, call.directions)),
        )

    def gradients(self, results: Sequence[Tensor]) -> list[Tensor]:
        needed = picked(zip(differentiable_fields(self.call.inputs), self.operand_sizes, strict=True), self.call.needs)
        found = []
        for result, (tensor, sizes) in zip(results, needed, strict=True):
            shape = (self.rows[0], *_with_batches(tensor, result.ndim + 1).shape[1:])
            unfolded = self.fold.unfold(result, sizes)
            summed = [axis for axis in (1, 2) if shape[axis] != unfolded.shape[axis]]
            found.append(
                (unfolded.sum(summed, keepdim=True) if summed else unfolded).reshape(shape[0], *tensor.shape[1:])
            )
        return found


def _one_by_one(spec: CallSpec, slots: Sequence[Any], axes: Sequence[Any], count: Any) -> tuple[Any, Any]:
    """Makes each of the calls apart, as functions need: folding would change the batch and head that they are given."""
    calls = (
        spec.unflatten([x if axis is None else x.select(axis, index) for x, axis in zip(slots, axes, strict=True)])
        for index in range(count)
    )
    results = tuple(map(torch.stack, zip(*[call.run() for call in calls], strict=True)))
    return results, (0,) * len(results)


def run_mapped(spec: CallSpec, slots: Sequence[Any], axes: Sequence[Any], count: Any) -> tuple[Any, Any]:
    """Returns the results, and the axis on which each is mapped. `axes` has None for a tensor that is shared."""
    if spec.options.has_functions:
        return _one_by_one(spec, slots, axes, count)
    led = [
        x if x is None or axis == 0 else x.unsqueeze(0) if axis is None else x.movedim(axis, 0)
        for x, axis in zip(slots, axes, strict=True)
    ]
    mapped = _Mapped(spec.unflatten(led), count)
    results = mapped.folded().run()
    if mapped.call.d_output is not None:
        return tuple(mapped.gradients(results)), (0,) * len(results)
    output, lse, *statistics = results
    output, rows = mapped.fold.unfold(output, mapped.rows), mapped.rows
    lse, lse_axis = (mapped.fold.unfold(lse, rows), 0) if spec.options.return_lse else (lse, None)
    statistics = [mapped.fold.unfold(x.movedim(0, 3), rows).movedim(4, 1) for x in statistics]
    return (output, lse, *statistics), (0, lse_axis, *[0] * len(statistics))
