"""The operators' VJP and JVP rules. Three operators give derivatives of every order.

The derivative of any of them is a sum of calls of `tangent` and `backward`, with at most one direction more.
All are partial derivatives of one form, g . D^n F(x)[t1 ... tn], which is linear in g and in each t, and does not
depend on their order. Differentiating by x adds a direction, and by g or a t takes that one's place.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._compat import functorch
from .._core.problem import Direction, Gradients, Inputs, Needs
from .fields import differentiable_fields, spread

if TYPE_CHECKING:
    from .call import OperatorCall

_NOTHING = Gradients(None, None, None)


def refuse_alibi(asked: object) -> None:
    if asked:
        raise ValueError("alibi has no derivative; detach it, or pass the slopes' penalties as a bias=")


def _any(tensors: Sequence[Tensor | None]) -> bool:
    return True in [tensor is not None for tensor in tensors]


def _with_incoming(call: OperatorCall, d_output: Tensor | None, d_lse: Tensor | None) -> OperatorCall:
    """The call of `backward` with these incoming gradients, and zeros for those that are missing."""
    if call.options.return_lse and d_lse is None:
        d_lse = torch.zeros_like(call.statistics[0])
    d_output = torch.zeros_like(call.output) if d_output is None else d_output
    return call._replace(d_output=d_output, d_lse=d_lse if call.options.return_lse else None)


def _gradients(call: OperatorCall, directions: Sequence[Direction], wanted: Direction) -> Gradients:
    """Runs `backward` along these directions, for the gradients that are flagged in `wanted`."""
    needs = Needs._make(map(bool, wanted))
    return call._replace(needs=needs, directions=tuple(directions)).gradients() if any(needs) else _NOTHING


def vjp(call: OperatorCall, wanted: OperatorCall, incoming: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    """A gradient for each of the call's slots that is flagged in `wanted`, given one for each of its results."""
    refuse_alibi(wanted.inputs.alibi)
    directions, d_output, d_lse = call.directions, None, None
    if not _any(incoming):
        return (None,) * len(call.flatten()[1])
    if call.d_output is None:
        call = _with_incoming(call, *incoming[:2])
    else:
        directions = (*directions, Direction(*spread(incoming, call.needs)))
        if wanted.d_output or wanted.d_lse:
            d_output, d_lse = call._replace(d_output=None, d_lse=None, directions=directions).run()
    of_directions = tuple(
        _gradients(call, (*directions[:index], *directions[index + 1 :]), asked)
        for index, asked in enumerate(wanted.directions)
    )
    gradients: Sequence[Any] = _gradients(call, directions, differentiable_fields(wanted.inputs))
    found = call._replace(
        inputs=Inputs(*gradients, masks=(None,) * len(call.inputs.masks), captured=(None,) * len(call.inputs.captured)),  # type: ignore[misc, arg-type]
        output=None,
        statistics=None,
        d_output=d_output,
        d_lse=d_lse if wanted.d_lse else None,
        directions=of_directions,
    )
    return found.flatten()[1]


def jvp(call: OperatorCall, tangent_of: OperatorCall) -> Sequence[Tensor]:
    """The tangents of the results of `tangent` or `backward`, given a tangent or None for each of the call's slots."""
    summands, directions = [], call.directions
    for index, tangent in enumerate((*tangent_of.directions, differentiable_fields(tangent_of.inputs))):
        if _any(tangent):
            summands.append(call._replace(directions=(*directions[:index], tangent, *directions[index + 1 :])).run())
    if tangent_of.d_output is not None or tangent_of.d_lse is not None:
        summands.append(_with_incoming(call, tangent_of.d_output, tangent_of.d_lse).run())
    total: Sequence[Tensor] = summands.pop()
    for summand in summands:
        with functorch.forward_mode(True):  # it is off inside a JVP rule, where an outer `jvp` would lose its tangents
            total = list(map(torch.add, total, summand))
    return total
