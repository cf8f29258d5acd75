"""Takes a call down through torch.func's transforms and autograd, one level at a time, to its implementation.

This is the operators' kernel at the keys of torch.func and of autograd. An eager call starts here too, and meets
PyTorch's dispatcher only if something beneath the transforms must see it: a tracer, a dispatch mode or a subclass.

A level that differentiates the call makes it exact for all those beneath. So a lower precision reaches the
implementation only if no derivative is wanted, whatever was expected when the call was traced.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._compat import functorch, torch_internals
from .._core.precisions import EXACT
from .._core.problem import Direction
from . import batching, derivatives, implementations
from .fields import ALIBI, PER_DIRECTION

if TYPE_CHECKING:
    from .call import CallSpec, OperatorCall


class OperatorFunction(torch.autograd.Function):
    """The autograd function of all three operators, at one level. `beneath(slots)` runs the call at the next."""

    @staticmethod
    def forward(ctx: Any, beneath: Callable[..., Any], spec: CallSpec, *slots: Any) -> tuple[Tensor, ...]:
        results = tuple(beneath(slots))
        ctx.spec = spec
        if spec.is_forward:
            ctx.mark_non_differentiable(results[2])
            slots = spec.with_saved(slots, results[0], results[2])
        ctx.save_for_backward(*slots)
        ctx.save_for_forward(*slots)
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        spec = ctx.spec
        wanted = spec.unflatten(ctx.needs_input_grad[2:])
        return None, None, *derivatives.vjp(spec.saved(ctx.saved_tensors), wanted, incoming)

    @staticmethod
    def jvp(ctx: Any, _beneath: None, _spec: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        spec = ctx.spec
        derivatives.refuse_alibi(tangents[ALIBI] is not None)
        if spec.is_forward:
            return *_descend(*spec.along(ctx.saved_tensors, tangents)), None
        return tuple(derivatives.jvp(spec.saved(ctx.saved_tensors), spec.unflatten(tangents)))


class _DualFunction(torch.autograd.Function):
    """A quicker `OperatorFunction` for forward on plain tensors that need no gradient, but may be dual."""

    @staticmethod
    def forward(ctx: Any, call: OperatorCall, *_floats: Tensor | None) -> Any:
        output, lse, statistics = _implemented(call)
        ctx.point = call, output, statistics
        ctx.mark_non_differentiable(statistics)
        ctx.set_materialize_grads(False)
        return output, lse, statistics

    @staticmethod
    def jvp(ctx: Any, _call: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        derivatives.refuse_alibi(tangents[ALIBI] is not None)
        call, output, statistics = ctx.point
        direction = Direction._make(tangents[:PER_DIRECTION])
        call = call._make((*call[:4], output.detach(), statistics, None, None, (direction,)))
        return *(_implemented(call) if _need_only_serving(direction) else call.run()), None


_apply, _apply_to_duals = map(torch_internals.bare_apply, (OperatorFunction, _DualFunction))
_apply_at_one_level = functorch.at_one_level(OperatorFunction)


def _records(tensors: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and True in [tensor.requires_grad for tensor in tensors]


def _need_only_serving(slots: Sequence[Any]) -> bool:
    tensors = [x for x in slots if x is not None]
    return not _records(tensors) and functorch.are_plain(tensors)


def _mapped(spec: CallSpec, slots: Sequence[Any], axes: Sequence[Any], count: Any) -> tuple[Any, Any]:
    if axes.count(None) < len(axes):
        return batching.run_mapped(spec, slots, axes, count)
    results = _descend(spec, slots)
    return results, [None] * len(results)


def _implemented(call: OperatorCall) -> Any:
    with torch_internals.below_autograd():
        return implementations.real(call)


def _beneath_autograd(plain: bool, spec: CallSpec, slots: Sequence[Any]) -> Any:
    call = spec.unflatten(slots)
    with torch_internals.below_autograd():
        return implementations.real(call) if plain else call.call_operator()


def _descend(spec: CallSpec, slots: Sequence[Any], at_autograd_key: bool = False) -> Any:
    """Runs the call at the innermost transform's level, or at autograd's if no transform is left."""
    tensors = [x for x in slots if x is not None]
    transform = functorch.innermost()
    if transform is None:
        plain = functorch.are_plain(tensors)
        if not plain and not at_autograd_key:
            return spec.unflatten(slots).call_operator()
        floats = spec.with_derivatives(slots)
        if _records(floats) or torch_internals.have_tangents(floats):
            spec = spec if spec.options.precision == EXACT else spec.exact()
            return _apply(partial(_beneath_autograd, plain, spec), spec, *slots)
        return _beneath_autograd(plain, spec, slots)
    if functorch.is_vmap(transform):
        return functorch.beneath_vmap(transform, slots, partial(_mapped, spec))
    level = functorch.Derivative(transform)
    # To ask a wrapped tensor for its tangent would take as long as the autograd function does.
    if functorch.is_forward_mode_enabled() or _records(tensors):
        spec = spec if spec.options.precision == EXACT else spec.exact()
        return _apply_at_one_level(partial(level.beneath, partial(_descend, spec)), spec, *level.lifted(slots))
    return level.beneath(partial(_descend, spec), slots)


def run(call: OperatorCall) -> Any:
    """Returns the operator's results, as a sequence of any type."""
    is_exact_forward = call.output is None and call.options.precision == EXACT
    if is_exact_forward and functorch.innermost() is None and _need_only_serving(call.inputs.flat()):
        return _apply_to_duals(call, *call.inputs[: ALIBI + 1])
    return _descend(*call.flatten())


def from_autograd_key(call: OperatorCall) -> Any:
    """`run`, for a call that the dispatcher has already shown to whatever comes before autograd."""
    return _descend(*call.flatten(), at_autograd_key=True)
