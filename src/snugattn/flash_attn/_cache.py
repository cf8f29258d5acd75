"""Translates flash-attn's calls on a key-value cache to `attention_with_cache`. Nothing here waits for a GPU.

A cache is (batch, capacity, heads, head size), or with a block table (pages, page size, heads, head size). The other
ways to say where a sequence lies become page tables too: a batch index is one page as long as the cache, and a left pad
is pages of one slot.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._compat import tracing
from .._core import mask_cache, validate
from .._dropin.operands import check_axes, integers
from .._front.kv_cache import attention_with_cache
from .._front.kv_cache_arguments import normalise
from .._masks.bands import Window
from .._masks.base import Mask
from . import _call, _layouts, _rotary
from ._layouts import Dense, Varlen

_CACHE_AXES = ("batch or pages", "slots", "heads", "head size")
_ONLY_TO_WRITE = {
    "mask": Window(0, 0, "bottom_right"),
    "scale": None,
    "softcap": None,
    "alibi": None,
    "return_lse": False,
}
_DENSE, _VARLEN = Dense(None), Varlen(None)


class Cache(NamedTuple):
    keys: Tensor
    values: Tensor
    lengths: Tensor  # before the call. A negative one marks a padding row, which writes nothing and sees nothing
    pages: Tensor | None

    def capacity(self) -> int:
        """The most keys that a sequence can have."""
        return self.keys.shape[1] * (1 if self.pages is None else self.pages.shape[1])

    def check(self, q: Tensor, offsets: Tensor | None, options: dict[str, Any]) -> None:
        """Raises what `call` would for these queries and options, but does nothing."""
        caches = self.keys.transpose(1, 2), self.values.transpose(1, 2)
        query = (_DENSE if offsets is None else _VARLEN).queries(q)
        given = query, *caches, self.lengths, None, None, self.pages, offsets, None, options["alibi"]
        normalise(given, options["mask"], options["scale"], options["softcap"], False)
        if offsets is not None:
            _layouts.check_offsets("cu_seqlens_q", offsets, q)

    def call(self, q: Tensor, k: Any, v: Any, offsets: Tensor | None, options: dict[str, Any]) -> tuple[Tensor, Any]:
        """Writes k and v, which have a token for each query or are None, and returns (output, log-sum-exp or None)."""
        layout, lengths = _DENSE if offsets is None else _VARLEN, self.lengths
        if lengths.is_cpu and not tracing.hides_values(lengths) and (lengths < 0).any():
            return self._call_without_padding(q, k, v, offsets, options)
        k, v = (k, v) if k is None else (layout.keys(k), layout.keys(v))
        tensors = layout.queries(q), self.keys.transpose(1, 2), self.values.transpose(1, 2), lengths
        found = attention_with_cache(*tensors, key=k, value=v, pages=self.pages, q_offsets=offsets, **options)
        return _call.results(layout, found, options["return_lse"])

    def _call_without_padding(
        self, q: Tensor, k: Any, v: Any, offsets: Tensor | None, options: dict[str, Any]
    ) -> tuple[Tensor, Any]:
        """Leaves the padding rows out, since `attention_with_cache` refuses a negative length that it can read."""
        self.check(q, offsets, options)
        picked = rows = (self.lengths >= 0).nonzero()[:, 0]
        if offsets is not None:
            starts, stops = offsets.cpu()[:-1][rows, None], offsets.cpu()[1:][rows, None]
            tokens = torch.arange(len(q), device="cpu")
            picked = tokens[((tokens >= starts) & (tokens < stops)).any(0)]
            offsets = pad((stops - starts)[:, 0].cumsum(0), (1, 0))
        if (slopes := options["alibi"]) is not None and slopes.shape[:-1] == self.lengths.shape:
            options = options | {"alibi": slopes[rows]}
        rest = Cache(
            self.keys, self.values, self.lengths[rows], rows[:, None] if self.pages is None else self.pages[rows]
        )
        k, v = (k, v) if k is None else (k[picked], v[picked])
        out, lse = rest.call(q[picked], k, v, offsets, options)

        def spread(x: Tensor, axis: int, fill: float) -> Tensor:
            whole = x.new_full((*x.shape[:axis], len(q), *x.shape[axis + 1 :]), fill)
            return whole.index_copy_(axis, picked.to(x.device), x)

        return spread(out, 0, 0.0), lse if lse is None else spread(lse, int(offsets is not None), -torch.inf)

    def after_writing(self, k: Tensor, v: Tensor, offsets: Tensor | None) -> Cache:
        """Appends tokens that are not one for each query. They serve as their own queries, which see one key each."""
        self.call(k, k, v, offsets, _ONLY_TO_WRITE)
        added = k.shape[1] if offsets is None else mask_cache.placed(offsets, self.lengths.device).diff()
        return Cache(self.keys, self.values, (self.lengths + added).where(self.lengths >= 0, 0), self.pages)

    def has_even_slots(self) -> bool:
        """Whether all the slots can be viewed as one axis."""
        return all([x.shape[0] == 1 or x.stride(0) == x.shape[1] * x.stride(1) for x in (self.keys, self.values)])  # noqa: C419

    def without(self, leftpad: Tensor) -> Cache:
        """The cache from each sequence's first valid slot on. It is a copy unless it `has_even_slots`."""
        (count, size), device = self.keys.shape[:2], self.keys.device
        pages = torch.arange(count, device=device)[:, None] if self.pages is None else self.pages.long()
        pages, lengths = mask_cache.placed(pages, device), mask_cache.placed(self.lengths, device)
        leftpad = leftpad.clamp(min=0)
        places = leftpad[:, None] + torch.arange(self.capacity(), device=device)
        page = pages.gather(1, (places // size).clamp(max=pages.shape[1] - 1))
        slots = (page * size + places % size).where(places < self.capacity(), -1)
        keys, values = (x.flatten(0, 1).unsqueeze(1) for x in (self.keys, self.values))
        return Cache(keys, values, lengths - leftpad, slots)


def _per_sequence(name: str, given: Any, sequences: int, device: torch.device) -> Tensor:
    return mask_cache.placed(integers(name, given, sequences), device)


def _rows_of(table: Tensor | None, rows: Tensor) -> Tensor:
    """The page table of the sequences that cache_batch_idx picks. A row that does not exist has no page that does."""
    if table is None:
        return rows[:, None]
    existing = rows.clamp(0, table.shape[0] - 1)
    return mask_cache.placed(table, rows.device)[existing].long().where((existing == rows)[:, None], -1)


def cache_of(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, lengths: Any, rows: Tensor | None, table: Any, offsets: Tensor | None
) -> Cache:
    """Checks and gathers the arguments that say what each sequence's cache holds, and where."""
    axes = Dense.AXES if offsets is None else Varlen.AXES
    for name, x, wanted in (("q", q, axes), ("k_cache", k_cache, _CACHE_AXES), ("v_cache", v_cache, _CACHE_AXES)):
        if not isinstance(x, Tensor) or x.ndim != len(wanted):
            check_axes(name, x, wanted)
    (heads, size), shape = q.shape[-2:], k_cache.shape
    if shape[3] != size or shape[2] == 0 or heads % shape[2] or shape[:3] != v_cache.shape[:3]:
        raise ValueError(
            f"k_cache and v_cache must be alike, ({', '.join(_CACHE_AXES)}), with heads that divide q's {heads} and "
            f"keys of its head size, {size}, got {tuple(shape)} and {tuple(v_cache.shape)}"
        )
    sequences = q.shape[0] if offsets is None else integers("cu_seqlens_q", offsets).shape[0] - 1
    if table is not None:
        validate.integers("block_table", validate.tensor("block_table", table), 2)
    if rows is not None:
        table = _rows_of(table, _per_sequence("cache_batch_idx", rows, sequences, q.device))
    elif table is not None:
        if table.shape[0] != sequences:
            raise ValueError(f"block_table must have a row for each of {sequences} sequences, got {tuple(table.shape)}")
    elif shape[0] < sequences:
        raise ValueError(f"k_cache must have a row for each of {sequences} sequences, got {tuple(shape)}")
    elif shape[0] > sequences:
        k_cache, v_cache = k_cache[:sequences], v_cache[:sequences]
    if isinstance(lengths, Tensor) and lengths.ndim:
        return Cache(k_cache, v_cache, integers("cache_seqlens", lengths, sequences), table)
    if isinstance(lengths, Tensor):
        return Cache(k_cache, v_cache, integers("cache_seqlens", lengths.expand(sequences)), table)
    capacity = Cache(k_cache, v_cache, lengths, table).capacity()
    length = capacity if lengths is None else validate.count("cache_seqlens", lengths)
    if length > capacity:
        raise ValueError(f"cache_seqlens must be at most the cache's capacity, {capacity}, got {length}")
    return Cache(k_cache, v_cache, q.new_full((sequences,), length, dtype=torch.int32), table)


class NewTokens(NamedTuple):
    """The keys and values that a call appends, and how it rotates them and its queries."""

    k: Any
    v: Any
    cos: Any = None
    sin: Any = None
    interleaved: bool = True
    offsets: Tensor | None = None  # cu_seqlens, if they are packed
    positions: Tensor | None = None  # of each sequence's first one, if not the cache's lengths

    def check(self, cache: Cache, given_lengths: Any) -> None:
        """Checks them, before anything is written. `given_lengths` is cache_seqlens as the caller gave it."""
        if (self.k is None) != (self.v is None) or (self.cos is None) != (self.sin is None):
            raise ValueError("k and v must be given together, and so must rotary_cos and rotary_sin")
        if self.k is None:
            if self.cos is not None:
                raise ValueError("rotary_cos and rotary_sin need k and v, since the cache holds rotated keys")
            return
        sequences = cache.lengths.shape[0]
        if self.offsets is not None:
            integers("cu_seqlens_k_new", self.offsets, sequences + 1)
        for name, x, held in (("k", self.k, cache.keys), ("v", self.v, cache.values)):
            axes, outer = (Dense.AXES, (sequences,)) if self.offsets is None else (Varlen.AXES, ())
            if not isinstance(x, Tensor) or x.ndim != len(axes):
                check_axes(name, x, axes)
            if x.shape != (wanted := (*outer, self.k.shape[-3], *held.shape[2:])):
                raise ValueError(f"{name} must be ({', '.join(axes)}), here {wanted}, got {tuple(x.shape)}")
        if given_lengths is None:
            raise ValueError("k and v need cache_seqlens, which says where to write them")
        dense_after_int = self.offsets is None and not isinstance(given_lengths, Tensor)
        if dense_after_int and given_lengths + self.k.shape[1] > cache.capacity():
            raise ValueError(
                f"the cache's capacity, {cache.capacity()}, must hold cache_seqlens and the new keys, "
                f"got {given_lengths} and {self.k.shape[1]}"
            )
        if self.cos is not None:
            _rotary.check_tables(self.cos, self.sin, self.k, cache.capacity())

    def rotated(self, x: Tensor, lengths: Tensor, offsets: Tensor | None, step: int) -> Tensor:
        firsts = lengths if self.positions is None else self.positions
        firsts = _per_sequence("rotary_seqlens", firsts, lengths.shape[0], x.device)
        offsets = offsets if offsets is None else mask_cache.placed(offsets, x.device)
        positions = _rotary.positions_of(x, firsts, offsets, step).clamp_(0, self.cos.shape[0] - 1)
        return _rotary.rotated(x, self.cos[positions], self.sin[positions], self.interleaved)


NO_TOKENS = NewTokens(None, None)


def attend(
    q: Tensor,
    q_offsets: Tensor | None,
    cache: Cache,
    leftpad: Tensor | None,
    new: NewTokens,
    mask: Mask | None,
    scoring: _call.Scoring,
    with_lse: bool,
) -> tuple[Tensor, Any]:
    """Returns the output, which is contiguous, and the log-sum-exp or None. Neither has a gradient."""
    if torch.is_grad_enabled():
        with torch.no_grad():
            return attend(q, q_offsets, cache, leftpad, new, mask, scoring, with_lse)
    k, v, options = new.k, new.v, scoring.keywords()
    if options.pop("dropout"):
        raise NotImplementedError(f"dropout_p must be 0 with a block_table, got {scoring.dropout_p}")
    options["mask"], options["return_lse"] = mask, with_lse
    one_for_each = k is not None and new.offsets is q_offsets and k.shape[-3] == q.shape[-3]
    if new.cos is not None:
        # Without a mask, flash-attn puts every query at the first new position.
        step = int(mask is not None or (q_offsets is None and q.shape[1] == 1))
        if one_for_each and step and q.dtype == k.dtype:  # together, which halves the launches
            both = new.rotated(torch.cat([q, k], -2), cache.lengths, q_offsets, 1)
            q, k = both.split_with_sizes([q.shape[-2], k.shape[-2]], -2)
        else:
            q, k = new.rotated(q, cache.lengths, q_offsets, step), new.rotated(k, cache.lengths, new.offsets, 1)
    if leftpad is not None:
        leftpad = _per_sequence("cache_leftpad", leftpad, cache.lengths.shape[0], q.device)
    # A prompt may start before its left pad, and `Cache.without` leaves no slots there to write.
    at_once = one_for_each and (leftpad is None or (q_offsets is None and q.shape[1] == 1 and cache.has_even_slots()))
    if k is not None and not at_once:
        cache.check(q, q_offsets, options)
        cache, k, v = cache.after_writing(k, v, new.offsets), None, None
    cache = cache if leftpad is None else cache.without(leftpad)
    return cache.call(q, k, v, q_offsets, options)


class _WithoutBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, *_operands: Tensor) -> Tensor:
        return output.detach()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> None:
        raise NotImplementedError("attention with a block_table has no gradient")


def attend_to_pages(
    operands: tuple[Tensor, Tensor, Tensor],
    sequences: tuple[Tensor, Any, Any, Any],
    table: Tensor,
    causal: bool,
    window_size: Any,
    scoring: _call.Scoring,
    with_lse: bool,
    seqused_k: Tensor | None = None,
    leftpad_k: Tensor | None = None,
) -> tuple[Tensor, Any]:
    """Serves a varlen call with a block table. `sequences` are its two cu_seqlens and its two max_seqlen."""
    (q, k, v), (cu_seqlens_q, cu_seqlens_k, _, longest) = operands, sequences
    entries = integers("cu_seqlens_q", cu_seqlens_q).shape[0]
    lengths = integers("cu_seqlens_k", cu_seqlens_k, entries).diff() if seqused_k is None else seqused_k
    cache = cache_of(q, k, v, lengths, None, table, cu_seqlens_q)
    mask = _layouts.varlen_band(causal, window_size, longest, False)
    out, lse = attend(q, cu_seqlens_q, cache, leftpad_k, NO_TOKENS, mask, scoring, with_lse)
    if torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
        out = _WithoutBackward.apply(out, q, k, v)  # type: ignore[no-untyped-call]
    return out, lse
