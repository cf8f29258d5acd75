"""`tiled` on a KV cache: it appends by indexing, gathers the keys of a few sequences at a time, and attends as usual.

On the host it reads the lengths, and gathers only the keys in use. On a GPU reading would wait, so it gathers every
slot that a sequence could have, and hides the others.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._core import cache_writes, kv_cache
from ..._core.kv_cache import CacheInputs
from ..._core.problem import Gradients, Inputs, Needs, Problem, statistics_dtype
from ..._core.symbolic import Call
from ..._core.visibility import FAR
from ..._hardware.devices import Device
from .. import sinks
from ..base import Plan, Saved
from . import blocks
from .passes import Tiled

ELEMENTS_AT_ONCE = 1 << 26  # of gathered keys, or of the outputs that packed sequences each have for all the queries


def gathered(cache: Tensor, pages: Tensor | None, some: slice, keys: int) -> Tensor:
    """The first keys or values of some sequences, (sequences, Hkv, keys, D). A page that does not exist is zeros."""
    if pages is None:
        return cache[some, :, :keys]
    numbers = pages[some, : -(-keys // cache.shape[2])].long()
    existing = numbers.clamp(0, len(cache) - 1)
    found: Tensor = cache[:, :, :keys].transpose(1, 2).index_select(0, existing.flatten()).unflatten(0, numbers.shape)
    if not (blocks.on_host(pages) and existing.equal(numbers)):
        found.masked_fill_((existing != numbers)[..., None, None, None], 0.0)
    return found.flatten(1, 2)[:, :keys].transpose(1, 2)


class TiledCache(Plan):
    method = "matrix products over blocks of queries, on keys that are gathered from the cache"

    def __init__(self, problem: Problem, device: Device) -> None:
        self.problem, self.device = problem, device

    def remade(self) -> Call:
        return Call(type(self), (self.problem, self.device))

    def _plan(self, problem: Problem) -> Plan:
        """The plan for keys that have been gathered."""
        return Tiled(problem, self.device)

    def _attend(
        self, inputs: CacheInputs, query: Tensor, some: slice, keys: int, keep_statistics: bool, **bounds: Tensor
    ) -> tuple[Tensor, Any]:
        """The output and the statistics of some sequences, over this many slots of each."""
        key, value = (gathered(cache, inputs.pages, some, keys) for cache in (inputs.key, inputs.value))
        alibi = None if inputs.alibi is None else inputs.alibi.expand(len(inputs.lengths), -1)[some]
        plain = Inputs(query, key, value, sinks=inputs.sinks, alibi=alibi, **bounds)  # type: ignore[arg-type]
        return self._plan(Problem.of(plain, self.problem.options, Needs())).forward(plain, keep_statistics)

    def _by_sequence(self, inputs: CacheInputs, output: Tensor, statistics: Tensor | None) -> None:
        for index, (batch, rows, _, keys) in enumerate(kv_cache.sequences(inputs)):
            place = slice(batch, batch + 1), slice(None), rows
            if keys and rows.stop > rows.start:
                some = slice(index, index + 1)
                output[place], found = self._attend(inputs, inputs.query[place], some, keys, statistics is not None)
                if statistics is not None:
                    statistics[(slice(None), *place)] = found

    def _without_reading(self, inputs: CacheInputs, output: Tensor, statistics: Tensor | None) -> None:
        p, keys, keep = self.problem, cache_writes.lengths_after(inputs), statistics is not None
        first, stop = cache_writes.query_bounds(inputs)
        step = max(ELEMENTS_AT_ONCE // (max(p.key_heads * p.keys, p.heads * p.queries) * p.widest_head), 1)
        for some in (slice(start, start + step) for start in range(0, len(keys), step)):
            if not p.packed:
                output[some], found = self._attend(inputs, inputs.query[some], some, p.keys, keep, lengths=keys[some])
                if statistics is not None:
                    statistics[:, some] = found
                continue
            # Each sequence is a batch with all the queries, and a packing in which only its own ones see keys.
            zero, far = torch.zeros_like(keys[some]), torch.full_like(keys[some], FAR)
            table = (zero, first[some], stop[some], far, zero, zero, far, far, zero, zero, keys[some], zero)
            query = inputs.query.expand(len(zero), -1, -1, -1)
            each, found = self._attend(inputs, query, some, p.keys, keep, packing=torch.stack(table, 1).view(-1, 3, 4))
            rows = torch.arange(p.queries, device=keys.device)
            owned, owner = ((rows >= first[some, None]) & (rows < stop[some, None])).int().max(0)
            output[0] = each[owner, :, rows].transpose(0, 1).where(owned.bool()[:, None], output[0])
            if statistics is not None:
                statistics[:, 0] = found[:, owner, :, rows].permute(1, 2, 0).where(owned.bool(), statistics[:, 0])

    def forward(self, inputs: CacheInputs, keep_statistics: bool) -> tuple[Tensor, Tensor | None]:  # type: ignore[override]
        p = self.problem
        output = inputs.query.new_empty_strided(p.output_shape, p.output_strides).zero_()
        statistics = None
        if keep_statistics:
            statistics = output.new_zeros((2, *p.output_shape[:3]), dtype=statistics_dtype(p.dtype))
            statistics[0] = -torch.inf
            if inputs.sinks is not None:
                statistics[0], statistics[1], _ = sinks.join(inputs.sinks, *statistics)
        if not p.empty:
            if inputs.new_key is not None:
                with torch.inference_mode():  # in which a cache may have been made
                    for cache, page, slot, rows in cache_writes.writes(inputs):
                        cache[page, :, slot] = rows
            (self._by_sequence if blocks.on_host(inputs.lengths) else self._without_reading)(inputs, output, statistics)
        return output, statistics

    def backward(self, saved: Saved) -> Gradients:
        raise NotImplementedError  # the front refuses a call that wants a gradient
