"""Records a transformers mask function, with its offsets, padding and documents, as a rule that cannot change."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._compat import torch_internals, tracing
from .._core import mask_cache
from .._core.functions import recorder, recording
from .._core.functions.recording import Recording
from .._masks.rules import Rule, all_of

Offsets = tuple[Any, Any]  # the positions of the first query and the first key. A static cache gives a tensor


def _placed(function: Rule, offsets: Offsets, device: torch.device) -> Rule:
    """The function of a call's own indices. transformers evaluates it for head 0, and gives that to every head."""
    # As tensors, new offsets do not make torch.compile compile a layer again.
    first_query, first_key, first_head = (
        x if isinstance(x, Tensor) else torch.full((), x, device=device) for x in (*offsets, 0)
    )
    return lambda batch, head, query, key: function(batch, first_head, query + first_query, key + first_key)


def _within_documents(starts: Tensor, first_query: Any, keys: int) -> Rule:
    """Documents divide only the tokens that no cache precedes. A static cache's unused keys belong to none."""
    numbers = pad(starts.cumsum(1, dtype=torch.int32), (0, keys - starts.shape[1]), value=-1) * (first_query == 0)
    return lambda batch, head, query, key: numbers[batch, query] == numbers[batch, key]


def _can_keep(tensor: Tensor, scores: int, device: torch.device) -> bool:
    """Whether a copy of the tensor is smaller than the mask, and gives a rule the values that transformers gets."""
    is_widened = recording.gathered_dtype(tensor.dtype) != tensor.dtype
    is_at_hand = tensor.device == device or not mask_cache.capturing(device)
    return 0 < tensor.numel() < scores and is_at_hand and not is_widened and not tracing.needs_operators(tensor)


def constant_copy(tensor: Tensor, device: torch.device) -> Tensor:
    return mask_cache.constant(lambda: tensor.detach().to(device, memory_format=torch.contiguous_format, copy=True))


def snapshot(
    function: Rule,
    offsets: Offsets,
    present: Tensor | None,
    starts: Tensor | None,
    shape: Sequence[int],
    device: torch.device,
) -> Recording | None:
    """The whole mask, with private copies of all that it reads, or None if it must be dense.

    `present` is (B, Lk) and True where a key is not padding. `starts` is (B, Lq) and True where a document starts.
    """
    rules = [_placed(function, offsets, device)]
    if present is not None:
        rules.append(lambda batch, head, query, key: present[batch, key])
    if starts is not None:
        rules.append(_within_documents(starts, offsets[0], shape[3]))
    try:
        text, captured = recorder.record_rule(all_of(rules), device)
    except Exception:  # it was written for real tensors, and may fail in any way on others. A true fault will recur
        return None
    scores = math.prod(dense_shape(Recording(text, captured), shape))
    if not all(_can_keep(tensor, scores, device) for tensor in captured.tensors):
        return None
    return Recording(
        text, captured._replace(tensors=tuple(constant_copy(tensor, device) for tensor in captured.tensors))
    )


def dense_shape(rule: Recording, shape: Sequence[int]) -> tuple[int, int, int, int]:
    """The shape of the rule's values. If it does not tell the rows of a batch apart, they share one."""
    return shape[0] if recording.reads(rule.text, recording.BATCH) else 1, 1, shape[2], shape[3]


def spelt_out(rule: Recording, shape: Sequence[int]) -> Tensor:
    """The rule's values, as bools that broadcast to the shape. They are worked out once for all who hold the rule."""
    source = rule.captured.tensors[0]  # there is always an offset

    def values() -> Tensor:
        axes = [torch.arange(size, device=source.device) for size in dense_shape(rule, shape)]
        return recording.visible_by(rule, recording.index_grid(*axes))

    if type(source) is not Tensor:  # a compiler's stand-in
        return values()
    # Only the first layer to ask does this work. So no mode or transform may see it, as selective checkpointing would.
    with torch_internals.without_dispatch_modes(), torch_internals.without_functorch():
        return mask_cache.derived(source, "values", source.device, values)
