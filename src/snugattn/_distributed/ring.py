"""Ring attention: queries stay, and each rank attends to the keys and values that it holds while it passes them on.

In backward they circle again, and the float32 sums of their gradients follow one step behind, back to their owner.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _dispatch, _serve
from .._backends.base import Saved
from .._compat import tracing
from .._core import memory_order
from .._core.problem import Inputs, Problem, statistics_dtype
from . import stripes
from .agreement import AgreedCall
from .communicator import Pending
from .redistribute import Exchange, redistribute
from .stripes import VisibleBlock

Visit = Callable[[int, VisibleBlock | None, Inputs], None]  # takes the keys' owner, the visible block and the operands


class _Ring:
    def __init__(self, call: AgreedCall, limits: tuple[int, int], key: Tensor, value: Tensor) -> None:
        self.call, self.limits = call, limits
        self.shapes = [[(*x.shape[:2], length, x.shape[3]) for x in (key, value)] for length in call.keys]

    def size(self, owner: int) -> int:
        """The number of elements in a rank's key and value together."""
        return sum(map(math.prod, self.shapes[owner]))

    def pair(self, flat: Tensor, owner: int) -> list[Tensor]:
        """The key and the value, or their gradients, in the buffer in which they travel."""
        shapes = self.shapes[owner]
        return [run.view(shape) for run, shape in zip(flat.split([*map(math.prod, shapes)]), shapes, strict=True)]

    def circulate(self, query: Tensor, key: Tensor, value: Tensor, visit: Visit) -> None:
        """Visits each rank's keys and values, while the next ones travel."""
        comm = self.call.comm
        flat = key.new_empty(self.size(comm.rank))
        for index, tensor in enumerate((key, value)):
            self.pair(flat, comm.rank)[index].copy_(tensor)
        for step in range(comm.size):
            owner = (comm.rank - step) % comm.size
            pending = comm.pass_on(flat, self.size(owner - 1)) if step + 1 < comm.size else None
            block = stripes.block_of(self.limits, comm.rank - owner, comm.size, query.shape[2], self.call.keys[owner])
            pair = self.pair(flat, owner)
            visit(owner, block, Inputs(query, pair[0], pair[1]))
            if pending is not None:
                flat = pending()

    def route(self, inputs: Inputs, block: VisibleBlock) -> _dispatch.Route:
        problem = Problem.of(inputs, self.call.options._replace(band=block.band), self.call.needs)
        return _dispatch.route(problem._replace(shares_card=True), inputs.query.device, self.call.backend)


def _in_memory(tensor: Any) -> Any:
    """Copies a lazy tensor. The ring calls kernels itself, so no dispatcher works out such a tensor's value."""
    return tensor.clone() if tensor is not None and tracing.is_lazy(tensor) else tensor


def _cut(inputs: Inputs, block: VisibleBlock) -> Inputs:
    return Inputs(inputs.query[:, :, block.queries], inputs.key[:, :, block.keys], inputs.value[:, :, block.keys])


def _accumulate(output: Tensor, statistics: Tensor, new_output: Tensor, new_statistics: Tensor | None) -> None:
    """Adds one more block of keys to the output, row max and row sum, in place: a step of the online softmax."""
    assert new_statistics is not None
    row_max = statistics[0].maximum(new_statistics[0])
    before, added = (x[1] * (x[0] - row_max).exp() for x in (statistics, new_statistics))
    statistics[0], statistics[1] = row_max, before + added
    output.mul_((before / statistics[1]).unsqueeze(3)).addcmul_(new_output, (added / statistics[1]).unsqueeze(3))


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ring: _Ring, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor | None]:
        dtype, shape = statistics_dtype(query.dtype), (*query.shape[:3], value.shape[3])
        strides = memory_order.strides_like(shape, query.shape, query.stride())
        accumulator = query.new_empty_strided(shape, strides, dtype=dtype).zero_()
        statistics = accumulator.new_zeros((2, *shape[:3]))
        statistics[0] = -torch.inf

        def visit(owner: int, block: VisibleBlock | None, inputs: Inputs) -> None:
            if block is not None:
                inputs = _cut(inputs, block)
                partial = _serve.forward(ring.route(inputs, block), inputs, True)
                _accumulate(accumulator[:, :, block.queries], statistics[..., block.queries], *partial)

        ring.circulate(query, key, value, visit)
        ctx.ring, output = ring, accumulator.to(query.dtype)
        ctx.save_for_backward(query, key, value, output, statistics)
        return output, _serve.lse(statistics) if ring.call.options.return_lse else None

    @staticmethod
    def backward(ctx: Any, d_output: Tensor, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise ValueError('create_graph=True needs strategy="all_to_all": the ring has no second derivative')
        ring, d_output, d_lse = ctx.ring, _in_memory(d_output), _in_memory(d_lse)
        query, key, value, output, statistics = map(_in_memory, ctx.saved_tensors)
        comm, needs = ring.call.comm, ring.call.needs
        d_query = torch.zeros_like(query, dtype=statistics.dtype) if needs.query else None
        pending: Pending | None = None

        def visit(owner: int, block: VisibleBlock | None, inputs: Inputs) -> None:
            nonlocal pending
            if block is not None:
                inputs, rows = _cut(inputs, block), (slice(None), slice(None), block.queries)
                incoming = d_output[rows], None if d_lse is None else d_lse[rows]
                saved = Saved(inputs, output[rows], statistics[..., block.queries], *incoming, more_keys=True)
                found = ring.route(inputs, block).plan.backward(saved)
                if d_query is not None:
                    d_query[rows].add_(found.query)
            if needs.key or needs.value:
                sums = statistics.new_zeros(ring.size(owner)) if pending is None else pending()
                for index, accumulator in enumerate(ring.pair(sums, owner), 1):
                    if block is not None and needs[index]:
                        accumulator[:, :, block.keys].add_(found[index])
                found = None  # freed now, to lower peak memory
                pending = comm.pass_on(sums, ring.size(owner - 1))

        ring.circulate(query, key, value, visit)
        gradients: list[Any] = [d_query, *([None, None] if pending is None else ring.pair(pending(), comm.rank))]
        return None, *[x.to(query.dtype) if needed else None for x, needed in zip(gradients, needs, strict=False)]


def attend(call: AgreedCall, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor | None]:
    comm, band, queries, keys = call.comm, call.options.band, sum(call.queries), sum(call.keys)
    limits = band.limits(slice(0, queries), slice(0, keys))
    if not band.has_left and not band.has_right:
        return _Attention.apply(_Ring(call, limits, key, value), _in_memory(query), key, value)  # type: ignore[no-untyped-call, no-any-return]
    of_queries, of_keys = (
        Exchange(*stripes.partitions(lengths, comm.rank, x.shape[1]), (x.shape, x.stride()))
        for x, lengths in ((query, call.queries), (key, call.keys))
    )
    call = call._replace(queries=stripes.lengths_of(queries, comm.size), keys=stripes.lengths_of(keys, comm.size))
    dealt = redistribute(comm, (of_queries, of_keys, of_keys), query, key, value)
    results = _Attention.apply(_Ring(call, limits, key, value), *dealt)  # type: ignore[no-untyped-call]
    output, lse = redistribute(comm, [of_queries.inverse()] * 2, *results)
    return output, lse
