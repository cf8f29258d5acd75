"""Packed (varlen) sequences: their cu_seqlens as one int64 table of shape (3, sequences + 1).

Sequence s has the queries from table[0, s] to table[0, s + 1], and owns the keys from table[1, s] to table[1, s + 1],
of which those before table[2, s + 1] count. The first two rows rise from 0 to FAR or more, and a reader clamps them to
the tensors' lengths. So whatever offsets were given, every query and every key has exactly one sequence: those that
the offsets leave out fall to a first and a last one, in which no key counts.

Nothing here reads a value, so offsets on a GPU cause no wait.
"""

import functools

import torch
from torch import Tensor

from .._compat import tracing
from .._compat.onnx import count_up_to, running_max
from .._core import mask_cache
from .._core.visibility import FAR

_HOST = torch.device("cpu")


def _frame(entries: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """A zero of the offsets' dtype, and the least and the most that each entry of their table may be."""
    rows, columns = torch.arange(3, device=device)[:, None], torch.arange(entries + 2, device=device)
    least, most = (rows < 2) & (columns == entries + 1), (rows < 2) | (columns != 1)
    return torch.zeros(1, dtype=dtype, device=device), least.long() * FAR, most.long() * FAR


@functools.lru_cache(256)
def _constant_frame(entries: int, dtype: torch.dtype) -> list[Tensor]:
    return [mask_cache.constant(part.clone) for part in _frame(entries, dtype, _HOST)]


def table(q_offsets: Tensor, k_offsets: Tensor | None, k_lengths: Tensor | None) -> Tensor:
    """Offsets on a GPU may change at any time, so every layer's call makes this anew. It takes three launches."""
    keys, traced = q_offsets if k_offsets is None else k_offsets, tracing.hides_values(q_offsets, k_offsets)
    if traced or not q_offsets.dtype == keys.dtype == torch.int32:
        q_offsets, keys = q_offsets.long(), keys.long()
    entries, dtype, device = q_offsets.shape[0], q_offsets.dtype, q_offsets.device
    if traced:
        zero, least, most = _frame(entries, dtype, device)
    else:
        zero, least, most = [mask_cache.placed(part, device) for part in _constant_frame(entries, dtype)]
    rows = torch.cat([zero, q_offsets, zero, zero, keys, zero, zero, keys, zero]).view(3, -1)
    found = running_max(rows).clamp(least, most)
    if k_lengths is None:
        return found
    stops = found[2, 2:-1].minimum(found[1, 1:-2] + k_lengths.long().clamp(0, FAR))
    return torch.cat([found[:2].flatten(), found[2, :2], stops, found[2, -1:]]).view(3, -1)


def cut(packing: Tensor, length: Tensor) -> Tensor:
    """The packing in which only the first `length` keys of the whole tensor count."""
    stops = packing[2].minimum(length).maximum(torch.cat([packing[1, :1], packing[1, :-1]]))
    return torch.cat([packing[:2], stops[None]])


def intersection(one: Tensor, other: Tensor) -> Tensor:
    """The packing with a sequence for each run of queries that are together in both, and the keys that both give it."""
    offsets = torch.cat([one[0], other[0]]).sort().values
    starts = offsets[1:-1].clamp(max=FAR - 1)
    in_one, in_other = (count_up_to(packing[0], starts) for packing in (one, other))
    key_offsets = torch.cat([offsets[:1], one[1, in_one - 1].maximum(other[1, in_other - 1]), offsets[-1:]])
    stops = one[2, in_one].minimum(other[2, in_other]).clamp(key_offsets[1:-1], key_offsets[2:])
    return torch.stack([offsets, key_offsets, torch.cat([offsets[:2], stops])])
