"""Forward and backward as separate passes, for what `attention` cannot be asked.

flash-attn's callers may keep dropout's seed themselves, ask one call for a deterministic backward, and give backward
the output and log-sum-exp of a whole ring. The general operators take none of that, so backward has one of its own.

A call is the operator's first arguments, as `flatten` makes them: seven tensors or None, and four settings.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _dispatch, _operators
from .._backends.base import Saved
from .._compat import tracing
from .._core import memory_order
from .._core.problem import Inputs, Needs, Options, Problem
from .._core.visibility import Band

_SCHEMA = (
    "(Tensor query, Tensor key, Tensor value, Tensor? alibi, Tensor? lengths, Tensor? packing, Tensor? seed, "
    "float scale, float dropout, float? softcap, SymInt[] band, "
    "Tensor output, Tensor statistics, Tensor d_output, bool deterministic, bool more_keys) -> Tensor[]"
)
_TENSORS = 7
_OPERANDS = Needs(True, True, True)


def flatten(inputs: Inputs, options: Options, seed: Tensor | None) -> tuple[Any, ...]:
    tensors = inputs.query, inputs.key, inputs.value, inputs.alibi, inputs.lengths, inputs.packing, seed
    return *tensors, options.scale, options.dropout, options.softcap, list(options.band)


def _unflatten(call: Sequence[Any], return_lse: bool) -> tuple[Inputs, Options]:
    query, key, value, alibi, lengths, packing, seed, scale, dropout, softcap, band = call
    inputs = Inputs(query, key, value, alibi=alibi, lengths=lengths, packing=packing, seed=seed)
    return inputs, Options(scale, dropout, softcap, return_lse, Band(*band))


def _gradients(*arguments: Any) -> list[Tensor]:
    *call, output, statistics, d_output, deterministic, more_keys = arguments
    inputs, options = _unflatten(call, False)
    problem = Problem.of(inputs, options, _OPERANDS)
    route = _dispatch.route(problem._replace(deterministic=True) if deterministic else problem, output.device, None)
    found: Sequence[Any] = route.plan.backward(Saved(inputs, output, statistics, d_output, None, more_keys=more_keys))
    strides = [layout.dense_strides() for layout in (problem.query, problem.key, problem.value)]
    return [memory_order.with_strides(*pair) for pair in zip(found, strides, strict=False)]


_operator = torch.library.custom_op("snugattn::flash_backward", _gradients, mutates_args=(), schema=_SCHEMA)
_operator.register_fake(lambda *arguments: [memory_order.empty_like(x) for x in arguments[:3]])


def forward(call: Sequence[Any]) -> tuple[Tensor, Tensor, Tensor]:
    """Returns (output, log-sum-exp, statistics)."""
    output, lse, statistics = _operators.OperatorCall(*_unflatten(call, True), Needs(), None).run()
    return output, lse, statistics


def backward(call: Sequence[Any], *results: Tensor, deterministic: bool, more_keys: bool) -> list[Tensor]:
    """The gradients of the query, key and value. The results are the output, its statistics and its gradient."""
    run: Any = _operator if tracing.needs_operators(*call[:_TENSORS], *results) else _gradients
    return run(*call, *results, deterministic, more_keys)  # type: ignore[no-any-return]


class Deterministic(torch.autograd.Function):
    """Takes a call, and returns (output, log-sum-exp), with a backward that gives the same bits on every run."""

    @staticmethod
    def forward(ctx: Any, *call: Any) -> tuple[Tensor, Tensor]:
        output, lse, statistics = forward(call)
        ctx.settings = call[_TENSORS:]
        ctx.save_for_backward(*call[:_TENSORS], output, statistics)
        ctx.mark_non_differentiable(lse)
        return output, lse

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_output: Tensor, _d_lse: Tensor) -> tuple[Tensor | None, ...]:
        *tensors, output, statistics = ctx.saved_tensors
        call = *tensors, *ctx.settings
        found = backward(call, output, statistics, d_output, deterministic=True, more_keys=False)
        return *found, *[None] * (len(call) - len(found))
