"""The operators' real implementation, their fake one for tracers, and their FLOP formula."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from .. import _serve
from .._backends.base import Point, Saved
from .._core import memory_order
from .._core.precisions import EXACT
from .._core.problem import Direction, Needs, statistics_dtype
from .fields import differentiable_fields, picked

if TYPE_CHECKING:
    from .call import OperatorCall


def _cast(tangents: Sequence[Any], tensors: Sequence[Any]) -> list[Any]:
    """Casts tangents to their tensors' dtypes, which PyTorch does not. A cast in `jvp` would drop an outer tangent."""
    return [t if t is None or t.dtype == x.dtype else t.to(x.dtype) for t, x in zip(tangents, tensors, strict=False)]


@functools.lru_cache(maxsize=256)
def _gradient_strides(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...]:
    return memory_order.strides_like(shape, shape, strides)


def real(call: OperatorCall) -> Any:
    """Runs the call. A log-sum-exp is empty unless it was asked for, and each gradient has its input's memory order."""
    inputs, options, needs, backend, output, statistics, d_output, d_lse, directions = call
    if output is None:
        if options.precision != EXACT:  # no backward follows, although an exported program may have expected one
            needs = Needs()
        output, statistics = _serve.forward(_serve.route(inputs, options, needs, backend), inputs, True)
        assert statistics is not None
        # The output of PyTorch's own kernel may count as a view here, which could not be changed in place.
        return output.detach(), _serve.lse(statistics) if options.return_lse else statistics.new_empty(0), statistics
    directions = tuple([Direction._make(_cast(direction, inputs)) for direction in directions])
    if d_output is None:
        output, lse = _serve.tangent(Point(inputs, output, statistics, directions), options, backend)
        return output, lse if options.return_lse else lse.new_empty(0)
    d_output, d_lse = _cast((d_output, d_lse), (output, statistics))
    gradients = _serve.backward(Saved(inputs, output, statistics, d_output, d_lse, directions), options, needs, backend)
    return [
        memory_order.with_strides(gradient, _gradient_strides(tensor.shape, tensor.stride()))
        for gradient, tensor in zip(picked(gradients, needs), picked(inputs, needs), strict=True)
    ]


def fake(call: OperatorCall) -> Any:
    if call.d_output is not None:
        return [memory_order.empty_like(tensor) for tensor in picked(differentiable_fields(call.inputs), call.needs)]
    query, rows = call.inputs.query, call.inputs.query.shape[:3]
    output = memory_order.empty_like(query, (*rows, call.inputs.value.shape[3]))
    lse = query.new_empty(rows if call.options.return_lse else 0, dtype=statistics_dtype(query.dtype))
    return (output, lse, lse.new_empty((2, *rows))) if call.output is None else (output, lse)


def flops(call: OperatorCall) -> int:
    """The matmul FLOPs over all the scores, whatever is masked, which is how PyTorch counts its own attention."""
    batches, heads, queries, head_size = call.inputs.query.shape
    keys, value_size = call.inputs.value.shape[2:]
    order = len(call.directions)
    # By Leibniz's rule: the scores with all their derivatives, and the weights' matmul with the values.
    features = (1 + order * (order + 1)) * head_size + (1 + order) * value_size
    if call.d_output is not None:
        features += 2 * (1 + order) * head_size + value_size
    return 2 * batches * heads * queries * keys * features
