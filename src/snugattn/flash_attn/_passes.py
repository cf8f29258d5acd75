"""Forward and backward as separate passes, for what `attention` cannot be asked.

flash-attn's callers may keep dropout's seed themselves, ask one call for a deterministic backward, and give backward
the output and log-sum-exp of a whole ring. Backward is an operator of its own, so that `torch.compile` sees through
none of that.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _dispatch, _operators
from .._backends.base import Saved
from .._backends.dropout import draw_seed
from .._compat import tracing
from .._core import memory_order
from .._core.problem import Inputs, Needs, Options, Problem
from .._core.visibility import Band

_OPERANDS = Needs(True, True, True)


def _gradients(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    alibi: Tensor | None,
    lengths: Tensor | None,
    packing: Tensor | None,
    seed: Tensor | None,
    output: Tensor,
    statistics: Tensor,
    d_output: Tensor,
    scale: float,
    dropout: float,
    softcap: float | None,
    band: Sequence[int],
    deterministic: bool,
    more_keys: bool,
) -> list[Tensor]:
    inputs = Inputs(query, key, value, alibi=alibi, lengths=lengths, packing=packing, seed=seed)
    problem = Problem.of(inputs, Options(scale, dropout, softcap, band=Band(*band)), _OPERANDS)
    route = _dispatch.route(problem._replace(deterministic=True) if deterministic else problem, query.device, None)
    found: Sequence[Any] = route.plan.backward(Saved(inputs, output, statistics, d_output, None, more_keys=more_keys))
    strides = [layout.dense_strides() for layout in (problem.query, problem.key, problem.value)]
    return [memory_order.with_strides(*pair) for pair in zip(found, strides, strict=False)]


_operator = torch.library.custom_op("snugattn::flash_backward", _gradients, mutates_args=())
_operator.register_fake(lambda *arguments: [memory_order.empty_like(x) for x in arguments[:3]])


def forward(inputs: Inputs, options: Options, seed: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Returns (output, log-sum-exp, statistics)."""
    inputs = Inputs(*inputs[:3], alibi=inputs.alibi, lengths=inputs.lengths, packing=inputs.packing, seed=seed)
    options = Options(options.scale, options.dropout, options.softcap, True, options.band)
    output, lse, statistics = _operators.OperatorCall(inputs, options, Needs(), None).run()
    return output, lse, statistics


def backward(
    inputs: Inputs, options: Options, seed: Tensor | None, *results: Tensor, deterministic: bool, more_keys: bool
) -> list[Tensor]:
    """The gradients of the query, key and value. The results are the output, its statistics and its gradient."""
    tensors = (*inputs[:3], inputs.alibi, inputs.lengths, inputs.packing, seed, *results)
    run: Any = _operator if tracing.needs_operators(*tensors) else _gradients
    settings = options.scale, options.dropout, options.softcap, list(options.band), bool(deterministic), more_keys
    return run(*tensors, *settings)  # type: ignore[no-any-return]


class _Deterministic(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, alibi: Any, lengths: Any, packing: Any, seed: Any,
        scale: float, dropout: float, softcap: Any, band: Any,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        ctx.settings = scale, dropout, softcap, band
        inputs = Inputs(query, key, value, alibi=alibi, lengths=lengths, packing=packing)
        output, lse, statistics = forward(inputs, Options(scale, dropout, softcap, band=Band(*band)), seed)
        ctx.save_for_backward(query, key, value, alibi, lengths, packing, seed, output, statistics)
        ctx.mark_non_differentiable(lse)
        return output, lse

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_output: Tensor, _d_lse: Tensor) -> tuple[Tensor | None, ...]:
        return *_operator(*ctx.saved_tensors, d_output, *ctx.settings, True, False), *[None] * 8


def attend_deterministically(inputs: Inputs, options: Options) -> tuple[Tensor, Tensor]:
    """Returns (output, log-sum-exp), with a backward that gives the same bits on every run."""
    seed = draw_seed(inputs.query.device) if options.dropout else None
    tensors = *inputs[:3], inputs.alibi, inputs.lengths, inputs.packing, seed
    return _Deterministic.apply(*tensors, options.scale, options.dropout, options.softcap, list(options.band))  # type: ignore[no-any-return, no-untyped-call]
