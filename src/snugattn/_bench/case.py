"""A workload's random tensors, and its reference results in float64."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._masks.base import Mask
from ..masks import Function
from .functions import functions_of
from .patterns import pattern_of
from .workloads import Workload

Attend = Callable[["Case"], Tensor]

_REFERENCE_BLOCK = 1 << 23  # scores that the reference holds at a time
_PADDING_BIAS = -10000.0  # as diffusers has it
_SINK_MEAN = 4.0  # a sink then weighs as much as some tens of keys, so that a result without it is plainly wrong


def _cache(key: Tensor, value: Tensor, lengths: Tensor, page_size: int, generator: torch.Generator) -> dict[str, Any]:
    """The arguments by which `attention_with_cache` reads these keys and values."""
    pages = None
    if page_size:
        order = torch.randperm(len(key) * key.shape[2] // page_size, generator=generator, device=key.device)
        pools = (x.transpose(1, 2).unflatten(1, (-1, page_size)).flatten(0, 1)[order] for x in (key, value))
        key, value = (pool.transpose(1, 2) for pool in pools)
        pages = order.argsort().view(len(lengths), -1).int()
    return {"key_cache": key.detach(), "value_cache": value.detach(), "lengths": lengths.int(), "pages": pages}


class Case:
    """A workload's tensors on one device. `forward` and `training` run a contestant on them."""

    def __init__(self, workload: Workload, device: torch.device) -> None:
        w = self.workload = workload
        # Where the reference is computed. Apple's GPUs and many of Intel's have no float64.
        self._exact = device if device.type == "cuda" else torch.device("cpu")
        generator = torch.Generator(self._exact).manual_seed(0)

        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, device=self._exact).to(device, getattr(torch, w.dtype))

        def tokens(length: int, heads: int) -> Tensor:
            return normal(w.batches, length, heads, w.head_size).transpose(1, 2)  # as models pass them

        self.query = tokens(w.queries, w.heads).requires_grad_()
        self.key, self.value = (tokens(w.keys, w.key_heads or w.heads).requires_grad_() for _ in range(2))
        self.d_output = tokens(w.queries, w.heads)
        self.bias = normal(1, w.heads, w.queries, w.keys).requires_grad_() if w.trained_bias else None
        self.pattern = pattern_of(w, device)
        self.functions = functions_of(w, device)
        self.mask = None
        lengths = torch.linspace(w.keys // 8, w.keys, w.batches, device=device).round()
        real = torch.arange(w.keys, device=device) < lengths.view(-1, 1, 1, 1)
        if w.padding:
            self.mask = real
        if w.added_padding:
            self.bias = (~real * _PADDING_BIAS).to(self.query.dtype).repeat(1, w.heads, 1, 1)
        if w.prompt:
            used, whole = w.prompt
            self.bias = self.query.new_zeros(1, 1, 1, w.keys)
            self.bias[..., used:whole] = _PADDING_BIAS
        self.sinks = (normal(w.heads) + _SINK_MEAN).requires_grad_() if w.sinks else None
        self.cache = None if w.page_size is None else _cache(self.key, self.value, lengths, w.page_size, generator)
        self._references: dict[tuple[int, int], list[Tensor]] = {}

    @functools.cached_property
    def our_mask(self) -> Mask | Tensor | None:
        if self.functions.rule is not None:
            return Function(self.functions.rule)
        if self.pattern is None:
            return self.mask
        return self.pattern.mask if self.mask is None else self.pattern.mask & self.mask

    @functools.cached_property
    def dense_mask(self) -> Tensor | None:
        """The bool mask that PyTorch's attention needs, which is full-sized for a sparse or a padded pattern."""
        if self.pattern is None or (self.mask is None and not self.workload.is_sparse):
            return self.mask
        positions = torch.arange(self.workload.queries, device=self.query.device)
        visible = self.pattern.rule(positions[:, None], positions)
        return visible if self.mask is None else visible & self.mask

    def forward(self, attend: Attend) -> list[Tensor]:
        with torch.no_grad():
            return [attend(self)]

    def training(self, attend: Attend) -> list[Tensor]:
        """Runs forward and backward, and returns the output, then the gradients."""
        output = attend(self)
        tensors = (self.query, self.key, self.value, self.bias, self.sinks, self.functions.table)
        inputs = [x for x in tensors if x is not None and x.requires_grad]
        return [output.detach(), *torch.autograd.grad(output, inputs, self.d_output)]

    def _double(self, tensor: Tensor) -> Tensor:
        return tensor.detach().to(self._exact).double()

    def _heads(self, key_head: int) -> tuple[slice, ...]:
        """The slices of the head axis that belong to one key head, in the output, dQ, dK and dV."""
        group = self.query.shape[1] // self.key.shape[1]
        heads, key_heads = slice(key_head * group, (key_head + 1) * group), slice(key_head, key_head + 1)
        return heads, heads, key_heads, key_heads

    def _differentiate(
        self, output: Tensor, d_output: Tensor, leaves: tuple[Tensor, ...], batch: int, key_head: int
    ) -> Tensor:
        """Adds one block of queries to the reference's gradients, and returns the block's output."""
        torch.autograd.backward(output, d_output, inputs=leaves)
        return output.detach()

    def _reference(self, batch: int, key_head: int) -> list[Tensor]:
        """The output, dQ, dK and dV of one key head, by the plain formula in float64, a block of queries at a time."""
        w = self.workload
        heads, *places = self._heads(key_head)
        tensors = (self.query, self.key, self.value)
        q, k, v = (self._double(x[batch, place]).requires_grad_() for x, place in zip(tensors, places, strict=True))
        positions = torch.arange(max(w.batches, w.heads, w.queries, w.keys), device=q.device)
        d_output, outputs = self._double(self.d_output[batch, heads]), []
        for rows in positions[: w.queries].split(max(_REFERENCE_BLOCK // (len(q) * w.keys), 1)):
            scores = q[:, rows] @ k.mT / math.sqrt(w.head_size)
            if w.softcap:
                scores = w.softcap * torch.tanh(scores / w.softcap)
            indices = positions[batch], positions[heads].view(-1, 1, 1), rows[:, None], positions[: w.keys]
            if self.functions.score is not None:
                scores = self.functions.score(scores, *indices)
            if self.functions.rule is not None:
                scores = scores.masked_fill(~self.functions.rule(*indices), -math.inf)
            if self.bias is not None:
                scores = scores + self._double(self.bias.expand(w.batches, w.heads, w.queries, -1)[batch, heads, rows])
            if self.mask is not None:
                scores = scores.masked_fill(~self.mask[batch].to(self._exact), -math.inf)
            if self.pattern is not None:
                scores = scores.masked_fill(~self.pattern.rule(rows[:, None], positions[: w.keys]), -math.inf)
            if self.sinks is not None:
                scores = torch.cat([scores, self._double(self.sinks[heads]).view(-1, 1, 1).expand(-1, len(rows), 1)], 2)
            output = scores.softmax(-1)[..., : w.keys] @ v
            # cuBLAS warns if it makes the first CUDA call of autograd's thread.
            with torch.autograd.set_multithreading_enabled(False):
                outputs.append(self._differentiate(output, d_output[:, rows], (q, k, v), batch, key_head))
        return [torch.cat(outputs, 1), *(x.grad for x in (q, k, v) if x.grad is not None)]

    def error(self, results: list[Tensor], *, every_head: bool) -> float | None:
        """The worst relative L2 error of the output, dQ, dK and dV, or None under dropout.

        It is over every head of every batch, or else over the last batch's last key head. Under padding that batch is
        full, so the first batch's first key head is added.
        """
        if self.workload.dropout:
            return None
        if not all(result.isfinite().all() for result in results):
            return math.inf
        heads = list(itertools.product(range(self.workload.batches), range(self.key.shape[1])))
        if not every_head:
            heads = [heads[0], heads[-1]] if self.workload.padding or self.workload.added_padding else heads[-1:]
        worst = 0.0
        for batch, key_head in heads:
            if (batch, key_head) not in self._references:
                self._references[batch, key_head] = self._reference(batch, key_head)
            for result, place, right in zip(
                results, self._heads(key_head), self._references[batch, key_head], strict=False
            ):
                worst = max(worst, float((self._double(result[batch, place]) - right).norm() / right.norm()))
        return worst
