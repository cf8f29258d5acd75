"""The score function on one block, with its derivatives of any order.

It is an elementwise function of some variables: the score, and each value that it gathers from a learnt tensor.
Autograd gives its partial derivatives, and the chain rule joins those with the variables' own jets (see jets.py).
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._compat import torch_internals
from ..._core.functions import recording
from ..._core.functions.recording import Captured, TensorKind
from . import jets
from .jets import Jet

Order = tuple[int, ...]  # the variables by which a derivative is taken, in rising order. The score is variable 0


class _Gather(NamedTuple):
    places: Tensor  # in `Inputs.learnt`, with four axes
    values: Tensor  # the variable, with an element for each score


def _places(tensor: Tensor, indices: Sequence[Any], start: int) -> Tensor:
    """Where the gathered elements are in the flattened tensor, if that begins at `start`."""
    found = torch.zeros((1, 1, 1, 1), dtype=torch.int64, device=tensor.device)
    for index, size in zip(indices, tensor.shape, strict=True):
        found = found * size + recording.within(index, size)
    return found + start


class ScoreDerivatives:
    """Applies the function to a block of scores, in place, and can then differentiate it there."""

    def __init__(self, text: str, captured: Captured, scores: Tensor, indices: Sequence[Tensor]) -> None:
        starts = recording.learnt_starts(text, captured.tensors)
        self._gathers: list[_Gather] = []

        def read(kind: TensorKind, tensor: Tensor, where: Sequence[Any]) -> Tensor:
            values = recording.gather(kind, tensor, where)
            if kind.learnt:
                values = values.expand(scores.shape).detach().requires_grad_()
                self._gathers.append(_Gather(_places(tensor, where, starts[kind.place]), values))
            return values

        with torch_internals.with_autograd():
            own = scores.clone().requires_grad_()
            result = recording.replay(text, (own, *[x.clone() for x in indices]), captured, read)
            result = torch.as_tensor(result, device=scores.device).to(scores.dtype)
        scores.copy_(result.detach())
        self._variables = [own, *[gather.values for gather in self._gathers]]
        self._partials: dict[Order, Tensor | None] = {(): result}
        self._jets: list[Jet] = [[None]] * len(self._variables)
        self._hidden: Tensor | None = None

    def hide(self, scores: Tensor) -> None:
        """Takes the finished scores. Where one is hidden the function may be NaN, and its derivatives count as 0."""
        self._hidden = scores == -torch.inf

    def follow(self, score_jet: Jet, tangents: Sequence[Tensor | None]) -> None:
        """Takes the jet of the function's score, and the tangent of `Inputs.learnt` in each direction."""
        self._jets = [score_jet.copy()] + [
            jets.straight(None, [None if x is None else x[gather.places].to(gather.values.dtype) for x in tangents])
            for gather in self._gathers
        ]

    def _partial(self, order: Order) -> Tensor | None:
        if order not in self._partials:
            earlier, found = self._partial(order[:-1]), None
            if earlier is not None and earlier.requires_grad:
                # Without directions only first derivatives are asked for, which need no graph of their own.
                variable, is_nested = self._variables[order[-1]], len(self._jets[0]) > 1
                with torch_internals.with_autograd(), torch.autograd.set_multithreading_enabled(False):
                    (found,) = torch.autograd.grad(
                        earlier.expand(variable.shape).sum(), variable, None, True, is_nested, allow_unused=True
                    )
            self._partials[order] = found
        return self._partials[order]

    def _term(self, order: Order, index: int) -> Tensor | None:
        """A term of the jet of one partial derivative."""
        assert self._hidden is not None
        if index == 0:
            found = self._partial(order)
            return found if found is None else found.detach().masked_fill(self._hidden, 0.0)
        total = None
        for variable, own in enumerate(self._jets):
            # The chain rule takes the lowest direction, so the slope's terms are needed only along the others.
            rest = index & (index - 1)
            if any(term is not None for term in own[1:]):
                higher = tuple(sorted((*order, variable)))
                slope = [self._term(higher, some) if some & rest == some else None for some in range(len(own))]
                if (part := jets.chained(own, slope, index)) is not None:
                    total = part if total is None else total + part
        return total

    def jet(self, order: Order) -> Jet:
        """The jet of a partial derivative. For the function itself, the first term is left out."""
        return [self._term(order, index) if order or index else None for index in range(len(self._jets[0]))]

    def add_gradients(self, total: Tensor, d_scores: Jet) -> None:
        """Adds the last term of the learnt tensors' gradient, given the jet of the new scores' gradient."""
        for variable, (places, _) in enumerate(self._gathers, 1):
            if (found := jets.term(d_scores, self.jet((variable,)), len(d_scores) - 1)) is not None:
                total.index_add_(0, places.flatten(), found.sum_to_size(places.shape).flatten().to(total.dtype))
