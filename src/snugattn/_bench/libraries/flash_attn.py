"""flash-attn 2, 3 and 4 as peers. Each function returns None for a case that its release has no form for."""

from types import ModuleType
from typing import Any

from ..case import Attend, Case
from . import operands

_LARGEST_HEAD = 256
_PAGE_MULTIPLE_IN_2 = 256


def _is_served(case: Case, mode: str) -> bool:
    w = case.workload
    # Padding is given as key lengths, and backward need not write the gradients of the keys past them.
    trains_with_padding = w.padding and mode == "training"
    return operands.can_be_stated(case) and w.head_size <= _LARGEST_HEAD and not trains_with_padding


def _reads_a_cache(case: Case, mode: str) -> bool:
    """Whether to call the function for KV caches, which alone takes lengths in release 2, and splits long keys."""
    return mode == "forward" and (case.workload.padding or case.workload.queries == 1)


def _options(case: Case) -> dict[str, Any]:
    """The arguments that every release spells alike."""
    w = case.workload
    window = {"window_size": (w.window - 1, 0)} if w.window else {}
    return {"causal": case.pattern is not None, "softcap": w.softcap or 0.0, **window}


def _on_batches(function: Any, **options: Any) -> Attend:
    return lambda case: operands.as_output(case, function(*operands.batched(case), **options))


def _with_gradients(module: ModuleType, case: Case, **options: Any) -> Attend:
    """The dense function, or the varlen one for documents."""
    if not case.workload.documents:
        return _on_batches(module.flash_attn_func, **options)
    offsets, longest = operands.offsets(case, case.workload.queries)
    options |= {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "max_seqlen_q": longest, "max_seqlen_k": longest}
    return lambda case: operands.as_output(case, module.flash_attn_varlen_func(*operands.packed(case), **options))


def release_2(module: ModuleType, case: Case, mode: str) -> Attend | None:
    w = case.workload
    if not _is_served(case, mode) or w.sinks or (w.page_size or 0) % _PAGE_MULTIPLE_IN_2 or (w.padding and w.dropout):
        return None
    if _reads_a_cache(case, mode) and not w.dropout:
        cache = {"cache_seqlens": operands.key_lengths(case), "block_table": operands.page_table(case)}
        return _on_batches(module.flash_attn_with_kvcache, **cache, **_options(case))
    return _with_gradients(module, case, dropout_p=w.dropout, **_options(case))


def release_3(module: ModuleType, case: Case, mode: str) -> Attend | None:
    if not _is_served(case, mode) or case.workload.sinks or case.workload.dropout:
        return None
    if _reads_a_cache(case, mode):
        cache = {"cache_seqlens": operands.key_lengths(case), "page_table": operands.page_table(case)}
        return _on_batches(module.flash_attn_with_kvcache, **cache, **_options(case))
    return _with_gradients(module, case, **_options(case))


def release_4(module: ModuleType, case: Case, mode: str) -> Attend | None:
    if not _is_served(case, mode) or case.workload.dropout:
        return None
    options = _options(case)
    if case.sinks is not None:
        options["learnable_sink"] = case.sinks if mode == "training" else case.sinks.detach()
    if _reads_a_cache(case, mode):
        options["num_splits"] = 0  # lets it choose
    if case.workload.padding:
        cache = {"seqused_k": operands.key_lengths(case), "page_table": operands.page_table(case)}
        return _on_batches(module.flash_attn_varlen_func, **cache, **options)
    return _with_gradients(module, case, **options)
