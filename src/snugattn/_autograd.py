"""An eager call's autograd function. Whatever is traced, transformed or differentiated twice goes to `_operators`.

Backward's plan is looked up anew when a mask or bias may have come back with other strides, or a setting has changed
since forward.
"""

from __future__ import annotations

import atexit
import time
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _dispatch, _operators, _prepared, _serve, _torch_internals
from ._backends import dropout
from ._backends.base import Saved
from ._problem import Inputs, Needs, Options

_NO_NEEDS = Needs()

# After `backward()` returns, autograd's GPU thread may still wait for Python's lock, to free a function like ours.
# If Python has begun to shut down by then, the process aborts. This lends it the lock first.
atexit.register(time.sleep, 0.02)


def needs_of(inputs: Inputs) -> Needs:
    if not torch.is_grad_enabled():
        return _NO_NEEDS
    query, key, value, bias, sinks, *_ = inputs  # torch 2.6 cannot compile a slice of it
    return Needs(*[tensor is not None and tensor.requires_grad for tensor in (query, key, value, bias, sinks)])


class Settled(NamedTuple):
    """All of an eager call but its tensors."""

    route: _dispatch.Route
    options: Options
    needs: Needs
    backend: str | None

    def attend(self, *tensors: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Takes the query, key and value alone, or all of `Inputs.flat`."""
        if True in self.needs:
            return _Attention.apply(self, *tensors)  # type: ignore[no-untyped-call, no-any-return]
        output, statistics = _serve.forward(self.route, Inputs.of(tensors), self.options.return_lse)
        return output, _serve.lse(statistics) if self.options.return_lse else None


def attend(
    inputs: Inputs, options: Options, backend: str | None, key: tuple[object, ...] | None
) -> tuple[Tensor, Tensor | None]:
    """(output, log-sum-exp or None). What was settled for the call is kept under the key, if there is one."""
    needs = needs_of(inputs)
    if _prepared.tracing(*inputs.flat()):
        if _operators.plain.is_wanted():
            return _operators.plain.attend(inputs, options)
        output, lse, _ = _operators.Call(_seeded(inputs, options), options, needs, backend).run()
        return output, lse if options.return_lse else None
    # First, so that a refusal leaves the generator alone.
    settled = Settled(_serve.route(inputs, options, needs, backend), options, needs, backend)
    if key is not None and settled.route.lasting:
        _dispatch.remember(key, settled)
    return settled.attend(*_seeded(inputs, options).flat())


def _seeded(inputs: Inputs, options: Options) -> Inputs:
    return inputs._replace(seed=dropout.draw_seed(inputs.query.device)) if options.dropout else inputs


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settled: Settled, *inputs: Tensor | None) -> tuple[Tensor, Tensor | None]:
        ctx.settled = settled
        output, statistics = _serve.forward(settled.route, Inputs.of(inputs), True)
        ctx.save_for_backward(*inputs, output, statistics)
        return output, _serve.lse(statistics) if settled.options.return_lse else None

    @staticmethod
    def backward(ctx: Any, d_output: Tensor, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        route, options, needs, backend = ctx.settled
        *tensors, output, statistics = ctx.saved_tensors
        inputs = Inputs.of(tensors)
        if (
            torch.is_grad_enabled()
            or _prepared.tracing(d_output, d_lse)
            or _torch_internals.is_stacked(d_output, d_lse)
        ):
            call = _operators.Call(inputs, options, needs, backend, output.detach(), statistics, d_output, d_lse)
            gradients = call.gradients()
        elif inputs.bias is not None or inputs.masks or route.environment != _dispatch.environment():
            gradients = _serve.backward(Saved(inputs, output, statistics, d_output, d_lse), options, needs, backend)
        else:
            gradients = route.plan.backward(Saved(inputs, output, statistics, d_output, d_lse))
        # Autograd drops a surplus of Nones.
        return None, *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))
