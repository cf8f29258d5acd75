"""A call on a KV cache. It appends and gathers pages as `tiled` does, and has a fused kernel attend."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._core import cache_writes
from ..._core.kv_cache import CacheInputs
from ..._core.problem import Problem
from ..base import Plan
from ..tiled import kv_cache
from ..tiled.kv_cache import TiledCache
from . import pieces, pieces_varlen
from .kernels import ALIGNMENT, INDEX_LIMIT
from .pieces_varlen import Spans, Varlen

_MOST_SEQUENCES = 1 << 14  # in a launch


class FusedCache(TiledCache):
    method = "a fused kernel of PyTorch's, on each sequence's keys in the cache"

    def _plan(self, problem: Problem) -> Plan:
        return pieces.plan(problem, self.device)

    def _without_reading(self, inputs: CacheInputs, output: Tensor, statistics: Tensor | None) -> None:
        p = self.problem
        if not pieces_varlen.takes(p):
            return super()._without_reading(inputs, output, statistics)
        plan, keys = Varlen(p, self.device), cache_writes.lengths_after(inputs)
        first, stop = cache_writes.query_bounds(inputs)
        is_copied = plan.kernel.dtype != p.dtype or p.head_size % ALIGNMENT or p.value_size % ALIGNMENT
        most = kv_cache.ELEMENTS_AT_ONCE if is_copied or inputs.pages is not None else INDEX_LIMIT // 4
        step = min(max(most // (p.key_heads * p.keys * p.widest_head), 1), _MOST_SEQUENCES)
        for some in (slice(start, start + step) for start in range(0, len(keys), step)):
            key, value = (kv_cache.gathered(cache, inputs.pages, some, p.keys) for cache in (inputs.key, inputs.value))
            batch, batches = torch.arange(len(key), device=keys.device), slice(None) if p.packed else some
            first_query = first[some] if p.packed else batch * p.queries
            spans = Spans(first_query, stop[some] - first[some], batch * p.keys, keys[some])
            rows, found = plan.attend(inputs.query[batches], key, value, spans, statistics is not None)
            # A packed query is zeros in every launch but that of its own sequence, and its row max is -inf.
            (output.add_ if p.packed else output[some].copy_)(rows)
            if statistics is not None and found is not None:
                statistics[:, batches] = statistics[:, batches].where(found[:1] == -torch.inf, found)
        return None
