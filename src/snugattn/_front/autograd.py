"""Runs a planned eager call, with its autograd function. Tracing, transforms and double backward use `_operators`.

Backward's plan is looked up anew when a mask or bias has come back with another layout, or a setting has changed
since forward.
"""

from __future__ import annotations

import atexit
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _dispatch, _operators, _serve
from .._backends import dropout, registry
from .._backends.base import Saved
from .._compat import torch_internals, tracing
from .._core import mask_cache
from .._core.problem import SINGLE_INPUTS, Gradients, Inputs, Needs, Options
from . import mask_snapshots, seeds

Result = Tensor | tuple[Tensor, Tensor]  # as `attention` returns it

_NO_NEEDS = Needs()
_INPUTS, _DIFFERENTIABLE = Inputs._fields, Needs._fields
_SEED = _INPUTS.index("seed")
_FIRST_MASK = 2 + SINGLE_INPUTS  # among the saved tensors
_new: Any = tuple.__new__  # makes a named tuple without a call of Python code

# After `backward()` returns, autograd's GPU thread may still wait for Python's lock, to free a function like ours.
# If Python has begun to shut down by then, the process aborts. This lends it the lock first.
atexit.register(time.sleep, 0.02)


def needs_of(inputs: Inputs) -> Needs:
    if not torch.is_grad_enabled():
        return _NO_NEEDS
    return Needs(*[(tensor := getattr(inputs, name)) is not None and tensor.requires_grad for name in _DIFFERENTIABLE])


class PlannedCall(NamedTuple):
    """An eager call without its tensors, for which dispatch has chosen a plan."""

    route: _dispatch.Route
    needs: Needs
    backend: str | None

    def run(self, inputs: Inputs) -> Result:
        """Runs forward. The seed is drawn only now, after dispatch, so that a refusal leaves the generator alone."""
        route, needs, _ = self
        options = route.options
        if options.dropout and route.backend == registry.TORCH:
            route = route._replace(plan=route.plan.drawing())  # type: ignore[attr-defined]
            self = self._replace(route=route)
        elif options.dropout:
            seed = (seeds.draw_on_host if route.plan.is_fused else dropout.draw_seed)(inputs.query.device)
            inputs = _new(Inputs, (*inputs[:_SEED], seed, *inputs[_SEED + 1 :]))
        if True in needs:
            return _apply(self, inputs, *inputs[: len(needs)])  # type: ignore[no-any-return]
        output, statistics = _serve.forward(route, inputs, options.return_lse)
        return (output, _serve.lse(statistics)) if options.return_lse else output


def attend(inputs: Inputs, options: Options, backend: str | None) -> tuple[Tensor, Tensor | None]:
    """Returns (output, log-sum-exp or None) for a validated call."""
    needs = needs_of(inputs)
    if tracing.needs_operators(*inputs.flat()) and not (options.dropout and _draws_its_own(inputs, options, backend)):
        if _operators.decomposition.is_wanted():
            return _operators.decomposition.attend(inputs, options)
        if not torch.compiler.is_compiling() and True in needs:
            inputs = mask_snapshots.take(inputs, options.blocks, as_bits=False)
        output, lse, _ = _operators.OperatorCall(_with_seed(inputs, options), options, needs, backend).run()
        return output, lse if options.return_lse else None
    if True in needs:
        inputs = mask_snapshots.take(inputs, options.blocks, as_bits=True)
    found = PlannedCall(_serve.route(inputs, options, needs, backend), needs, backend).run(inputs)
    return found if isinstance(found, tuple) else (found, None)


def _draws_its_own(inputs: Inputs, options: Options, backend: str | None) -> bool:
    """Whether a call that is only watched, as by a FLOP counter, would get PyTorch's dropout pattern if it were not.

    Then it gets that pattern now too, since checkpointing may repeat it with or without the watcher.
    """
    if torch.compiler.is_compiling() or torch_internals.has_tracing_mode():
        return False
    with torch_internals.without_dispatch_modes():
        given = [x for x in inputs.flat()[: len(_DIFFERENTIABLE)] if x is not None]
        if tracing.hides_values(*inputs.flat()) or torch_internals.have_tangents(given):
            return False
        return _serve.route(inputs, options, needs_of(inputs), backend).backend == registry.TORCH


def _with_seed(inputs: Inputs, options: Options) -> Inputs:
    if not options.dropout:
        return inputs
    seed = dropout.draw_seed(inputs.query.device)
    # torch 2.6 cannot compile `_replace`.
    return Inputs(*[seed if name == "seed" else getattr(inputs, name) for name in _INPUTS])  # type: ignore[arg-type]


def _table_layouts(bias: Tensor | None, masks: Sequence[Tensor]) -> list[object]:
    return [(table.stride(), table.data_ptr() % 16 == 0) for table in (bias, *masks) if table is not None]


def _needs_operators(tensors: Sequence[Tensor | None], d_output: Tensor, d_lse: Tensor | None) -> bool:
    """Whether backward must go through the operators. A hook may have put a subclass in a saved tensor's place."""
    return (
        torch.is_grad_enabled()
        or tracing.needs_operators(*tensors, d_output, d_lse)
        or torch_internals.is_legacy_batched(d_output, d_lse)
    )


def replanned_gradients(
    planned: PlannedCall, inputs: Inputs, output: Tensor, statistics: Tensor, d_output: Tensor, d_lse: Tensor | None
) -> Gradients:
    """The gradients of a backward that forward's plan may not suit."""
    (_, needs, backend), options = planned, planned.route.options
    by_operators = _needs_operators((*inputs.flat(), output, statistics), d_output, d_lse)
    if options.dropout and inputs.seed is None:  # PyTorch's kernel drew the pattern, and only this plan knows it
        plan: Any = planned.route.plan
        with torch_internals.without_dispatch_modes():
            if _needs_operators((*inputs.flat(), output, statistics), d_output, None):
                with torch.no_grad(), torch_internals.without_functorch():
                    inputs, backend = inputs._replace(seed=plan.dropped(output.device)), registry.TILED
        if inputs.seed is None:
            restored = mask_snapshots.restore(inputs, as_bits=True)
            return plan.backward(Saved(restored, output, statistics, d_output, None))  # type: ignore[no-any-return]
    inputs = mask_snapshots.restore(inputs, as_bits=not by_operators)
    if inputs.seed is not None:
        inputs = inputs._replace(seed=mask_cache.placed(inputs.seed, inputs.query.device))
    if by_operators:
        results = output.detach(), statistics, d_output, d_lse
        return _operators.OperatorCall(inputs, options, needs, backend, *results).gradients()
    return _serve.backward(Saved(inputs, output, statistics, d_output, d_lse), options, needs, backend)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, planned: PlannedCall, inputs: Inputs, *_differentiable: Tensor | None) -> Result:
        output, statistics = _serve.forward(planned.route, inputs, True)
        # The C++ module saves these in the same order, since checkpointing may repeat a call by the other of the two.
        ctx.save_for_backward(
            *(tensors := (output, statistics, *inputs[:SINGLE_INPUTS], *inputs.masks, *inputs.captured))
        )
        has_tables = inputs.bias is not None or inputs.masks
        has_masks = inputs.masks or inputs.captured or inputs.lengths is not inputs.packing
        # Checkpointing and other hooks return new tensors, under which nothing is cached, so backward takes these back.
        constants = has_masks and mask_cache.constants_among(tensors)
        ctx.call = planned, has_tables and _table_layouts(inputs.bias, inputs.masks), constants
        return (output, _serve.lse(statistics)) if planned.route.options.return_lse else output

    @staticmethod
    def backward(ctx: Any, d_output: Tensor, d_lse: Tensor | None = None) -> tuple[Tensor | None, ...]:
        (planned, tables, constants), tensors = ctx.call, ctx.saved_tensors
        if constants:
            tensors = tuple(map(constants.get, range(len(tensors)), tensors))
        first_captured = _FIRST_MASK + len(planned.route.options.blocks)
        inputs = _new(Inputs, (*tensors[2:_FIRST_MASK], tensors[_FIRST_MASK:first_captured], tensors[first_captured:]))
        if (
            _needs_operators(tensors, d_output, d_lse)
            or planned.route.environment != _dispatch.environment()
            or (tables and tables != _table_layouts(inputs.bias, inputs.masks))
        ):
            return None, None, *replanned_gradients(planned, inputs, tensors[0], tensors[1], d_output, d_lse)
        return None, None, *planned.route.plan.backward(_new(Saved, (inputs, *tensors[:2], d_output, d_lse, (), False)))


_apply = torch_internals.bare_apply(_Attention)
