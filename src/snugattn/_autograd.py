"""Autograd and tracing. Eager calls take an autograd function; tracers see two registered operators.

Every back end saves the same state: the output, and each row's peak and sum. So any plan's backward can follow any
plan's forward. It is looked up anew when a mask or bias may have come back with other strides, or a setting has
changed since.
"""

from __future__ import annotations

import atexit
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _counts, _dispatch, _layout, _torch_internals
from ._backends import dropout
from ._backends.base import Gradients, Saved
from ._problem import Inputs, Needs, Options, Problem, statistics_dtype
from ._visibility import Band

_NO_NEEDS = Needs()
_NEED_COUNT = len(Needs._fields)

# After `backward()` returns, autograd's GPU thread may still wait for Python's lock, to free a function like ours.
# If Python has begun to shut down by then, the process aborts. This lends it the lock first.
atexit.register(time.sleep, 0.02)


def needs_of(inputs: Inputs) -> Needs:
    if not torch.is_grad_enabled():
        return _NO_NEEDS
    return _requiring(inputs)


def _requiring(tensors: Sequence[Any]) -> Needs:
    return Needs(*[tensor is not None and tensor.requires_grad for tensor in tensors[:_NEED_COUNT]])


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
        output, statistics = _forward(self.route, Inputs.of(tensors), self.options.return_lse)
        return output, _lse(statistics) if self.options.return_lse else None


def attend(
    inputs: Inputs, options: Options, backend: str | None, key: tuple[object, ...] | None
) -> tuple[Tensor, Tensor | None]:
    """(output, log-sum-exp or None). What was settled for the call is kept under the key, if there is one."""
    needs = needs_of(inputs)
    if torch.compiler.is_compiling() or _torch_internals.is_traced(inputs.flat()):
        output, lse, _ = _forward_operator(*_listed(_seeded(inputs, options)), *_listed(options), list(needs), backend)
        return output, lse if options.return_lse else None
    # First, so that a refusal leaves the generator alone.
    settled = Settled(_route(inputs, options, needs, backend), options, needs, backend)
    if key is not None and settled.route.lasting:
        _dispatch.remember(key, settled)
    tensors = _seeded(inputs, options).flat()
    if _torch_internals.is_transformed():  # it must see the call, to refuse it
        return _Attention.apply(settled, *tensors)  # type: ignore[no-untyped-call, no-any-return]
    return settled.attend(*tensors)


def _seeded(inputs: Inputs, options: Options) -> Inputs:
    return inputs._replace(seed=dropout.draw_seed(inputs.query.device)) if options.dropout else inputs


def _listed(fields: Sequence[Any]) -> list[Any]:
    """As an operator takes them."""
    return [list(field) if isinstance(field, tuple) else field for field in fields]


def _route(inputs: Inputs, options: Options, needs: Needs, backend: str | None) -> _dispatch.Route:
    return _dispatch.route(Problem.of(inputs, options, needs), inputs.query.device, backend)


def _forward(route: _dispatch.Route, inputs: Inputs, keep_statistics: bool) -> tuple[Tensor, Tensor | None]:
    output, statistics = route.plan.forward(inputs, keep_statistics)
    _counts.count(route.backend)
    return _layout.with_strides(output, route.output_strides), statistics


def _backward(saved: Saved, options: Options, needs: Needs, backend: str | None) -> Gradients:
    return _route(saved.inputs, options, needs, backend).plan.backward(saved)


def _lse(statistics: Tensor | None) -> Tensor:
    assert statistics is not None
    return statistics[1].log().add_(statistics[0])


def _traced_backward(saved: Saved, options: Options, needs: Needs, backend: str | None) -> list[Tensor | None]:
    found = iter(_backward_operator(*_listed(saved.inputs), *saved[1:], *_listed(options), list(needs), backend))
    return [next(found) if needed else None for needed in needs]


def _restore(ctx: Any, options: Options, d_output: Tensor, d_lse: Tensor | None) -> Saved:
    *inputs, output, statistics = ctx.saved_tensors
    return Saved(Inputs.of(inputs), output, statistics, d_output, d_lse if options.return_lse else None)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settled: Settled, *inputs: Tensor | None) -> tuple[Tensor, Tensor | None]:
        ctx.settled = settled
        output, statistics = _forward(settled.route, Inputs.of(inputs), True)
        ctx.save_for_backward(*inputs, output, statistics)
        return output, _lse(statistics) if settled.options.return_lse else None

    @staticmethod
    def backward(ctx: Any, d_output: Tensor, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        route, options, needs, backend = ctx.settled
        saved = _restore(ctx, options, d_output, d_lse)
        tables = saved.inputs.bias is not None or saved.inputs.masks
        gradients: Sequence[Tensor | None]
        # Under create_graph=True the operator records a node that refuses a second derivative; else it would be 0.
        if torch.is_grad_enabled() or torch.compiler.is_compiling() or _torch_internals.is_traced((d_output,)):
            gradients = _traced_backward(saved, options, needs, backend)
        elif tables or route.environment != _dispatch.environment():
            gradients = _backward(saved, options, needs, backend)
        else:
            gradients = route.plan.backward(saved)
        # Autograd drops a surplus of Nones.
        return None, *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))


_INPUTS = (
    "Tensor query, Tensor key, Tensor value, Tensor? bias, Tensor? sinks, Tensor? alibi, Tensor? lengths, "
    "Tensor? packing, Tensor? seed, Tensor[] masks"
)
_SETTINGS = (
    "float scale, float dropout, float? softcap, bool return_lse, SymInt[] band, SymInt[] blocks, bool[] needs, "
    "str? backend"
)
_INPUT_COUNT = len(Inputs._fields)
_SETTING_COUNT = len(Options._fields) + 2


def _settings(arguments: Sequence[Any]) -> tuple[Options, Needs, str | None]:
    *options, band, blocks, needs, backend = arguments[-_SETTING_COUNT:]
    return Options._make((*options, Band(*band), tuple(blocks))), Needs(*needs), backend


def _inputs(arguments: Sequence[Any]) -> Inputs:
    return Inputs.of((*arguments[: _INPUT_COUNT - 1], *arguments[_INPUT_COUNT - 1]))


@torch.library.custom_op(
    "snugattn::forward", mutates_args=(), schema=f"({_INPUTS}, {_SETTINGS}) -> (Tensor, Tensor, Tensor)"
)
def _forward_operator(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    """(output, log-sum-exp, statistics). The second is empty unless it was asked for."""
    options, needs, backend = _settings(arguments)
    inputs = _inputs(arguments)
    output, statistics = _forward(_route(inputs, options, needs, backend), inputs, True)
    assert statistics is not None
    return output, _lse(statistics) if options.return_lse else statistics.new_empty(0), statistics


@_forward_operator.register_fake
def _(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    query, _, value = arguments[:3]
    rows = query.shape[:3]
    statistics = query.new_empty((2, *rows), dtype=statistics_dtype(query.dtype))
    lse = statistics.new_empty(rows if _settings(arguments)[0].return_lse else 0)
    return _layout.empty_like(query, (*rows, value.shape[3])), lse, statistics


@torch.library.custom_op(
    "snugattn::backward",
    mutates_args=(),
    schema=f"({_INPUTS}, Tensor output, Tensor statistics, Tensor d_output, Tensor? d_lse, {_SETTINGS}) -> Tensor[]",
)
def _backward_operator(*arguments: Any) -> list[Tensor]:
    """The gradients that are needed, each in its input's memory order."""
    options, needs, backend = _settings(arguments)
    inputs = _inputs(arguments)
    gradients = _backward(Saved(inputs, *arguments[_INPUT_COUNT:-_SETTING_COUNT]), options, needs, backend)
    return [
        _layout.with_strides(gradient, _layout.strides_like(tensor.shape, tensor.shape, tensor.stride()))
        for gradient, tensor, needed in zip(gradients, arguments, needs, strict=False)
        if needed and gradient is not None
    ]


@_backward_operator.register_fake
def _(*arguments: Any) -> list[Tensor]:
    return [_layout.empty_like(x) for x, needed in zip(arguments, _settings(arguments)[1], strict=False) if needed]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    ctx.options, _, ctx.backend = _settings(inputs)
    ctx.needs = _requiring(inputs)
    ctx.save_for_backward(*_inputs(inputs).flat(), output[0], output[2])
    ctx.mark_non_differentiable(output[2])


def _differentiate(ctx: Any, d_output: Tensor, d_lse: Tensor, _: Tensor) -> tuple[Any, ...]:
    gradients = _traced_backward(_restore(ctx, ctx.options, d_output, d_lse), ctx.options, ctx.needs, ctx.backend)
    # An argument that autograd took for a list of tensors, as it does an empty one, needs a list back.
    rest = ctx.needs_input_grad[len(gradients) :]
    return *gradients, *[[None] * len(needed) if isinstance(needed, list) else None for needed in rest]


def _refuse_second_derivative(ctx: Any, *_: Any) -> None:
    raise NotImplementedError("snugattn has no second derivative: its backward cannot itself be differentiated")


_forward_operator.register_autograd(_differentiate, setup_context=_remember)
_backward_operator.register_autograd(_refuse_second_derivative)
