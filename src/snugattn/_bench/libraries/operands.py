"""A case's tensors in the forms that other libraries take. What is made inside a timed call is only a view."""

import itertools

import torch
from torch import Tensor

from ..case import Case


def can_be_stated(case: Case) -> bool:
    """Whether the case needs no more than the libraries' common terms: half precision, a band, lengths and offsets."""
    w = case.workload
    if w.dtype == "float32" or w.derivative or w.block_size or w.function or case.bias is not None:
        return False
    # They align a band with each sequence's last key, and the benchmark aligns it with the first.
    return case.pattern is None or (w.queries == w.keys and not w.padding)


def as_needed(tensor: Tensor) -> Tensor:
    """Detaches a tensor in inference, or a library would also compute what its backward needs."""
    return tensor if torch.is_grad_enabled() else tensor.detach()


def batched(case: Case) -> list[Tensor]:
    """The query, key and value as (B, L, H, D). A paged cache's key and value are (pages, page size, H, D)."""
    cached = case.cache and (case.cache["key_cache"], case.cache["value_cache"])
    return [as_needed(x).transpose(1, 2) for x in (case.query, *(cached or (case.key, case.value)))]


def packed(case: Case) -> list[Tensor]:
    """The query, key and value as (tokens, H, D)."""
    return [x.flatten(0, 1) for x in batched(case)]


def as_output(case: Case, result: Tensor | tuple[Tensor, ...]) -> Tensor:
    """A batched or packed output as (B, H, Lq, D). Some functions return it in a pair with the log-sum-exp."""
    w = case.workload
    output = result[0] if isinstance(result, tuple) else result
    return output.view(w.batches, w.queries, w.heads, w.head_size).transpose(1, 2)


def offsets(case: Case, length: int) -> tuple[Tensor, int]:
    """The cu_seqlens of the documents, or else of batch entries of this length, and the longest sequence's length."""
    documents = case.pattern and case.pattern.offsets
    found = documents or [length * batch for batch in range(case.workload.batches + 1)]
    longest = max(stop - start for start, stop in itertools.pairwise(found))
    return torch.tensor(found, dtype=torch.int32, device=case.query.device), longest


def key_lengths(case: Case) -> Tensor | None:
    """The number of real keys in each batch entry, under padding."""
    return None if case.mask is None else case.mask.flatten(1).sum(1, dtype=torch.int32)


def page_table(case: Case) -> Tensor | None:
    return None if case.cache is None else case.cache["pages"]
