"""Runs one pass on real tensors, with the plan that dispatch gives it. Autograd sees none of this."""

from __future__ import annotations

from torch import Tensor

from . import _counts, _dispatch
from ._backends.base import Point, Saved
from ._core import memory_order
from ._core.problem import Gradients, Inputs, Needs, Options, Problem


def route(inputs: Inputs, options: Options, needs: Needs, backend: str | None) -> _dispatch.Route:
    return _dispatch.route(Problem.of(inputs, options, needs), inputs.query.device, backend)


def forward(found: _dispatch.Route, inputs: Inputs, keep_statistics: bool) -> tuple[Tensor, Tensor | None]:
    output, statistics = found.plan.forward(inputs, keep_statistics)
    _counts.count(found.backend)
    if output.stride() != found.output_strides:
        output = memory_order.with_strides(output, found.output_strides)
    return output, statistics


def backward(saved: Saved, options: Options, needs: Needs, backend: str | None) -> Gradients:
    problem = Problem.of(saved.inputs, options, needs).along(saved.directions)
    return _dispatch.route(problem, saved.output.device, backend).plan.backward(saved)


def tangent(point: Point, options: Options, backend: str | None) -> tuple[Tensor, Tensor]:
    problem = Problem.of(point.inputs, options, Needs()).along(point.directions)
    found = _dispatch.route(problem, point.output.device, backend)
    output, lse = found.plan.tangent(point)
    return memory_order.with_strides(output, found.output_strides), lse


def lse(statistics: Tensor | None) -> Tensor:
    assert statistics is not None
    return statistics[1].log().add_(statistics[0])
