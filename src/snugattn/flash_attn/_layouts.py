"""flash-attn's layouts of a call, each with its way to snugattn's (batch, heads, length, head size) and back.

Dense    (batch, length, heads, head size); the log-sum-exp is (batch, heads, length)
Varlen   (tokens, heads, head size), with cu_seqlens; the log-sum-exp is (heads, tokens)
Padded   as Varlen, but spread over a batch, which gives each sequence ALiBi slopes of its own
"""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch
from torch import Tensor

from .._compat import tracing
from .._core import mask_cache, validate
from .._dropin.operands import check_axes, integers
from .._masks.bands import Causal, Window
from .._masks.base import Mask
from .._masks.sequences import KeyLengths, Packed, PackedForOneCall

_CAUSAL = Causal("bottom_right")
_window = functools.lru_cache(64)(Window)


def _side(side: Any, keys: int | None) -> int | None:
    if not isinstance(side, (int, torch.SymInt)):
        if not hasattr(side, "__index__"):
            raise TypeError(f"window_size must hold two integers, with -1 for no bound, got {side!r}")
        side = side.__index__()
    return None if side < 0 or (keys is not None and side >= keys) else side


def band(causal: bool, window_size: Any, keys: int | None) -> Mask | None:
    """The mask for `causal` and `window_size`. As in flash-attn, a side of `keys` or more is no bound."""
    if type(window_size) is not tuple or len(window_size) != 2:
        if not hasattr(window_size, "__len__") or len(window_size) != 2:
            raise TypeError(f"window_size must be (left, right), with -1 for no bound, got {window_size!r}")
    elif window_size == (-1, -1):
        return _CAUSAL if causal else None
    left, right = _side(window_size[0], keys), 0 if causal else _side(window_size[1], keys)
    if left is None and right in (0, None):
        return None if right is None else _CAUSAL
    return (Window if torch.compiler.is_compiling() else _window)(left, right, "bottom_right")


class Dense:
    AXES: tuple[str, ...] = ("batch", "length", "heads", "head size")

    def __init__(self, mask: Mask | None) -> None:
        self.mask = mask

    def queries(self, x: Tensor) -> Tensor:
        """Brings a tensor with a row for each query to snugattn's layout."""
        return x.transpose(1, 2)

    def lse(self, x: Tensor) -> Tensor:
        return x

    def queries_back(self, x: Tensor) -> Tensor:
        return x.transpose(1, 2)

    def lse_back(self, x: Tensor) -> Tensor:
        return x

    keys, keys_back = queries, queries_back


class Varlen(Dense):
    AXES = ("tokens", "heads", "head size")

    def queries(self, x: Tensor) -> Tensor:
        return x.unsqueeze(0).transpose(1, 2)

    def lse(self, x: Tensor) -> Tensor:
        return x.unsqueeze(0)

    def queries_back(self, x: Tensor) -> Tensor:
        return x.transpose(1, 2).squeeze(0)

    def lse_back(self, x: Tensor) -> Tensor:
        return x.squeeze(0)

    keys, keys_back = queries, queries_back


class _Slots:
    """The token in each slot of a (sequences, width) batch. Slots without a token all name a spare row of zeros."""

    def __init__(self, origins: Tensor, starts: Tensor, stops: Tensor, width: int, tokens: int) -> None:
        index = origins[:, None].long() + torch.arange(width, device=origins.device)
        in_use = (index >= starts[:, None].clamp(min=0)) & (index < stops[:, None].clamp(max=tokens))
        self.index, self.tokens = index.where(in_use, tokens), tokens

    def spread(self, x: Tensor) -> Tensor:
        return torch.cat([x, x.new_zeros((1, *x.shape[1:]))])[self.index].transpose(1, 2)

    def collect(self, x: Tensor, fill: float = 0.0) -> Tensor:
        rows = x.transpose(1, 2).flatten(0, 1)
        return rows.new_full((self.tokens + 1, *rows.shape[1:]), fill).index_copy(0, self.index.flatten(), rows)[:-1]


class Padded(Dense):
    """Keys start their row of the batch and queries end theirs, so that each sequence keeps its diagonal."""

    AXES = Varlen.AXES

    def __init__(self, mask: Mask, queries: _Slots, keys: _Slots) -> None:
        self.mask, self._queries, self._keys = mask, queries, keys

    def queries(self, x: Tensor) -> Tensor:
        return self._queries.spread(x)

    def keys(self, x: Tensor) -> Tensor:
        return self._keys.spread(x)

    def lse(self, x: Tensor) -> Tensor:
        return self._queries.spread(x.T)

    def queries_back(self, x: Tensor) -> Tensor:
        return self._queries.collect(x)

    def keys_back(self, x: Tensor) -> Tensor:
        return self._keys.collect(x)

    def lse_back(self, x: Tensor) -> Tensor:
        return self._queries.collect(x, -torch.inf).T.contiguous()


def dense(k: Tensor, causal: bool, window_size: Any) -> Dense:
    return Dense(band(causal, window_size, k.shape[1] if isinstance(k, Tensor) and k.ndim == 4 else None))


def check_offsets(name: str, offsets: Tensor, x: Tensor, longest: int | None = None) -> None:
    """Checks cu_seqlens that are on the host against their tensor, and against their max_seqlen if it is given."""
    if offsets.is_cpu and not tracing.hides_values(offsets):
        validate.offsets_within(name, values := offsets.tolist(), len(x), "tokens")
        if longest is not None and (found := max(map(operator.sub, values[1:], values), default=0)) > longest:
            raise ValueError(f"{name} has a sequence of {found} tokens, which is more than its max_seqlen, {longest}")


def _bounds(name: str, offsets: Tensor, used: Tensor | None, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each sequence's first token and its stop, where only the first `used` tokens count."""
    offsets = mask_cache.placed(offsets, device)
    starts, stops = offsets[:-1], offsets[1:]
    if used is not None:
        stops = stops.minimum(starts + mask_cache.placed(integers(name, used, starts.shape[0]), device).clamp(min=0))
    return starts, stops


def varlen_band(causal: bool, window_size: Any, longest: Any, same_offsets: bool) -> Mask | None:
    """`band`, where the longest sequence has `longest` keys.

    That changes a result only by lifting a right bound from a sequence with more queries than keys, so only then is a
    tensor read for it.
    """
    mask = band(causal, window_size, None)
    if isinstance(mask, Window) and mask.right and not same_offsets:
        unreadable = isinstance(longest, Tensor) and not mask_cache.is_readable(longest)
        if not unreadable and longest is not None and mask.right >= longest:
            return band(causal, (window_size[0], -1), None)
    return mask


def varlen(
    q: Tensor,
    k: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: Any,
    max_seqlen_k: Any,
    causal: bool,
    window_size: Any,
    alibi_slopes: Tensor | None = None,
    *,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    leftpad_k: Tensor | None = None,
) -> Dense:
    """The layout of a varlen call."""
    sequences, same = integers("cu_seqlens_q", cu_seqlens_q).shape[0] - 1, cu_seqlens_k is cu_seqlens_q
    if not same:
        integers("cu_seqlens_k", cu_seqlens_k, sequences + 1)
    whole = seqused_q is None and seqused_k is None and leftpad_k is None
    mask = varlen_band(causal, window_size, max_seqlen_k, same and whole)
    own_slopes = isinstance(alibi_slopes, Tensor) and alibi_slopes.ndim == 2 and alibi_slopes.shape[0] != 1
    if not isinstance(q, Tensor) or q.ndim != 3:
        check_axes("q", q, Varlen.AXES)
    (tokens, heads, _), device = q.shape, q.device
    if whole and not own_slopes:
        return Varlen(PackedForOneCall(cu_seqlens_q, cu_seqlens_k, mask, (1, heads, tokens), device))
    q_starts, q_stops = _bounds("seqused_q", cu_seqlens_q, seqused_q, device)
    k_starts, k_stops = _bounds("seqused_k", cu_seqlens_k, seqused_k, device)
    if leftpad_k is not None:
        skipped = mask_cache.placed(integers("leftpad_k", leftpad_k, sequences), device)
        k_starts = k_stops.minimum(k_starts + skipped.clamp(min=0))
    if own_slopes:
        q_width, k_width = int(max_seqlen_q), int(max_seqlen_k)
        check_offsets("cu_seqlens_q", cu_seqlens_q, q, q_width)
        check_offsets("cu_seqlens_k", cu_seqlens_k, validate.tensor("k", k), k_width if whole else None)
        queries = _Slots(q_stops - q_width, q_starts, q_stops, q_width, tokens)
        keys = _Slots(k_starts, k_starts, k_stops, k_width, k.shape[0])
        return Padded(_within(KeyLengths(k_stops - k_starts), mask), queries, keys)
    # The unused tokens between two sequences become a sequence too, in which no key counts.
    q_offsets, k_offsets, lengths = (
        torch.stack(pair, 1).flatten()
        for pair in ((q_starts, q_stops), (k_starts, k_stops), (k_stops - k_starts, torch.zeros_like(k_stops)))
    )
    return Varlen(_within(Packed(q_offsets, k_offsets, k_lengths=lengths[:-1]), mask))


def _within(sequences: Mask, mask: Mask | None) -> Mask:
    return sequences if mask is None else sequences.__and__(mask)
