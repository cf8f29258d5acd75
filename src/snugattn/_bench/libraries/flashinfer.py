"""FlashInfer as a peer. It has no backward. Its wrappers plan here, and only their `run` is timed."""

import math
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..case import Attend, Case
from . import operands

_HEAD_SIZES = (64, 128, 256)
_WORKSPACE_BYTES = 1 << 28
_PAGE_SIZE = 16  # at most, for keys that are not paged already
_GROUP_FOR_TENSOR_CORES = 4


def peer(module: ModuleType, case: Case, mode: str) -> Attend | None:
    w = case.workload
    if mode != "forward" or not operands.can_be_stated(case) or w.head_size not in _HEAD_SIZES or w.dropout:
        return None
    if w.sinks and (w.documents or w.softcap):
        return None
    workspace = torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=case.query.device)
    if w.queries == 1 and not w.sinks:
        return _decode(module, case, workspace)
    return (_paged_prefill if w.padding or w.sinks else _ragged_prefill)(module, case, workspace)


def _heads(case: Case) -> tuple[int, int, int]:
    w = case.workload
    return w.heads, w.key_heads or w.heads, w.head_size


def _options(case: Case) -> dict[str, Any]:
    w, dtype = case.workload, case.query.dtype
    window = w.window - 1 if w.window else -1
    return {"window_left": window, "logits_soft_cap": w.softcap, "q_data_type": dtype, "kv_data_type": dtype}


def _page_size(case: Case) -> int:
    """The cache's own, or one by which keys that are not paged can be viewed as pages."""
    return case.workload.page_size or math.gcd(case.workload.keys, _PAGE_SIZE)


def _page_lists(case: Case) -> tuple[Tensor, Tensor, Tensor]:
    """Each sequence's pages as offsets into one list, that list, and the number of keys in each last page."""
    w, size, device = case.workload, _page_size(case), case.query.device
    lengths, table = operands.key_lengths(case), operands.page_table(case)
    if lengths is None:
        lengths = torch.full((w.batches,), w.keys, device=device)
    if table is None:
        table = torch.arange(w.batches * w.keys // size, device=device).view(w.batches, -1)
    counts = (lengths + size - 1) // size
    used = table[torch.arange(table.shape[1], device=device) < counts[:, None]]
    offsets = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
    return offsets.int(), used.int(), (lengths - (counts - 1) * size).int()


def _on_pages(wrapper: Any, size: int, *arguments: object) -> Attend:
    def attend(case: Case) -> Tensor:
        query, *cache = operands.batched(case)
        pages = tuple(x.view(-1, size, *x.shape[2:]) for x in cache)
        return operands.as_output(case, wrapper.run(query.flatten(0, 1), pages, *arguments))

    return attend


def _decode(module: ModuleType, case: Case, workspace: Tensor) -> Attend:
    heads, key_heads, _ = _heads(case)
    wrapper = module.BatchDecodeWithPagedKVCacheWrapper(
        workspace, "NHD", use_tensor_cores=heads // key_heads >= _GROUP_FOR_TENSOR_CORES
    )
    wrapper.plan(*_page_lists(case), *_heads(case), _page_size(case), **_options(case))
    return _on_pages(wrapper, _page_size(case))


def _paged_prefill(module: ModuleType, case: Case, workspace: Tensor) -> Attend:
    """Only the wrappers for paged keys take key lengths or sinks."""
    w, options = case.workload, _options(case)
    arguments: tuple[object, ...] = ()
    if case.sinks is None:
        wrapper = module.BatchPrefillWithPagedKVCacheWrapper(workspace, "NHD")
    else:
        built_for = {name: options[name] for name in ("q_data_type", "kv_data_type", "window_left")}
        wrapper = module.BatchAttentionWithAttentionSinkWrapper(
            workspace, "NHD", head_dim_qk=w.head_size, head_dim_vo=w.head_size, **built_for
        )
        arguments = case.sinks.detach().float(), w.head_size**-0.5
    offsets, _ = operands.offsets(case, w.queries)
    wrapper.plan(
        offsets, *_page_lists(case), *_heads(case), _page_size(case), causal=case.pattern is not None, **options
    )
    return _on_pages(wrapper, _page_size(case), *arguments)


def _ragged_prefill(module: ModuleType, case: Case, workspace: Tensor) -> Attend:
    wrapper = module.BatchPrefillWithRaggedKVCacheWrapper(workspace, "NHD")
    offsets = (operands.offsets(case, length)[0] for length in (case.workload.queries, case.workload.keys))
    wrapper.plan(*offsets, *_heads(case), causal=case.pattern is not None, **_options(case))
    return lambda case: operands.as_output(case, wrapper.run(*operands.packed(case)))
