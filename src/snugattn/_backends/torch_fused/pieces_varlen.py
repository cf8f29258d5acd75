"""Sequences whose bounds are on the GPU, through the memory-efficient kernel's own cu_seqlens. Nothing waits.

The kernel's grid and buffers grow with the count of sequences times a bound on their length, which the host must give.
So sequences are sorted, longest first: the nth then has at most 1/n of all the queries, and a few launches serve them.

The kernel leaves some results of a row with no key unwritten, and miscounts a diagonal that starts before the first
key. So such rows are left out. Its backward takes every window for top-left, so a bottom-right one is made square.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._compat import torch_internals
from ..._core import memory_order
from ..._core.problem import Gradients, Inputs, Problem
from ..._core.symbolic import Call
from ..._core.visibility import FAR
from ..._hardware.devices import Device
from ..base import Plan, Saved
from .kernels import ALIGNMENT, Efficient, kernel_for
from .pieces_band import (
    BOTTOM_RIGHT,
    LSE_ALIGNMENT,
    NO_MASK,
    NO_SEED,
    TOP_LEFT,
    KernelBand,
    has_only_a_band,
    kernel_band,
    statistics,
)

_GRID_LIMIT = 65535
_GROWTH = 4  # of the count of sequences from launch to launch. Its buffers are this many times the queries' size
_FEWEST_TOKENS = 1024  # a call with fewer may have buffers as large as one with so many
_QUERY_TILE = 64  # of backward
_FILLING = 256  # CTAs. With fewer, a sequence's keys are split between several
_SHORTEST_SPLIT = 256  # keys, in decoding


class Spans(NamedTuple):
    """Each sequence's queries and keys, counted over the tokens of all the batches. A query is in one at most."""

    first_query: Tensor
    queries: Tensor
    first_key: Tensor
    keys: Tensor


def takes(p: Problem) -> bool:
    """With cu_seqlens the kernel has no table, and its dropout would give every head one pattern."""
    return has_only_a_band(p) and (kernel_band(p) is not None or (p.queries == 1 and not p.packed and not p.training))


def _spans(p: Problem, inputs: Inputs) -> Spans:
    batch = torch.arange(p.batches, device=inputs.query.device)
    if inputs.lengths is not None:
        keys = inputs.lengths.clamp(0, p.keys)
        return Spans(batch * p.queries, torch.full_like(batch, p.queries), batch * p.keys, keys)
    assert inputs.packing is not None
    tables, batch = inputs.packing.reshape(p.batches, 3, -1), batch[:, None]
    offsets, (firsts, stops) = tables[:, 0].clamp(max=p.queries), tables[:, 1:].clamp(max=p.keys).unbind(1)
    first_query, first_key = offsets[:, :-1].add(batch, alpha=p.queries), firsts[:, :-1].add(batch, alpha=p.keys)
    keys = (stops[:, 1:] - firsts[:, :-1]).clamp_(min=0)
    return Spans(first_query.flatten(), offsets.diff().flatten(), first_key.flatten(), keys.flatten())


class Slots:
    """Runs of tokens, laid end to end in `total` slots. Each run may start with `leads` slots that hold no token."""

    def __init__(self, firsts: Tensor, counts: Tensor, total: int, leads: Tensor | int = 0) -> None:
        self.numbers = torch.arange(total, device=firsts.device)
        self.offsets = pad(counts.cumsum(0), (1, 0))
        self.run = torch.searchsorted(self.offsets[1:], self.numbers, right=True).clamp_(max=len(counts) - 1)
        self.place = self.numbers - self.offsets[self.run]  # within its run
        within = self.place if isinstance(leads, int) else self.place - leads[self.run]
        self.is_used = (within >= 0) & (self.numbers < self.offsets[-1])
        self.tokens = (firsts[self.run] + within.clamp(min=0)).masked_fill_(self.numbers >= self.offsets[-1], 0)
        self.cu_seqlens = self.offsets.int()

    def taken(self, tensor: Tensor) -> Tensor:
        """(B, H, L, ...) -> (slots, H, ...)."""
        return tensor.transpose(1, 2).flatten(0, 1).index_select(0, self.tokens)

    def later(self, first: int, earlier: Tensor | None, found: Tensor) -> Tensor:
        """The results so far, with those of the runs from `first` on as the latest launch found them."""
        return found if earlier is None else found.where((self.run >= first)[:, None, None], earlier)

    def returned(self, tensor: Tensor, batches: int, length: int, missing: float) -> Tensor:
        """Undoes `taken`. A token that is in no run gets the value `missing`."""
        count = batches * length
        slot = self.numbers.new_full((count + len(self.numbers),), -1)
        slot = slot.scatter_(0, self.tokens.where(self.is_used, self.numbers + count), self.numbers)[:count]
        shape = batches, tensor.shape[1], length, tensor.shape[2]
        found = tensor.new_empty_strided(shape, memory_order.token_major_strides(shape))
        flat = found.transpose(1, 2).flatten(0, 1)
        torch.index_select(tensor, 0, slot.clamp(min=0), out=flat)
        flat.masked_fill_((slot < 0)[:, None, None], missing)
        return found


def _launches(count: int, total: int, most: int, least: int) -> Iterator[tuple[int, int, int]]:
    """(first, stop, a bound on their lengths), over `count` sorted sequences with at most `most` of `total` tokens.

    The kernel's buffers hold `least` queries for even the shortest sequence.
    """
    first = 0
    while first < min(count, total):
        longest = min(total // (first + 1), most)
        stop = first + min(_GROWTH * max(total, _FEWEST_TOKENS) // max(longest, least), _GRID_LIMIT)
        yield first, min(stop, count), longest
        first = stop


class Varlen(Plan):
    method = "PyTorch's memory-efficient kernel, with cu_seqlens"

    def __init__(self, problem: Problem, device: Device) -> None:
        self.problem, self.device = problem, device
        self.kernel = Efficient(kernel_for(device, problem.dtype).dtype)
        self.mask_type, self.window = kernel_band(problem) or KernelBand(NO_MASK, None)  # decoding needs neither

    def remade(self) -> Call:
        return Call(Varlen, (self.problem, self.device))

    def _conformed(self, tensor: Tensor) -> Tensor:
        spare = -tensor.shape[3] % ALIGNMENT
        return self.kernel.conformed(pad(tensor, (0, spare)) if spare else tensor)

    def _in_one_batch(self, key: Tensor, value: Tensor, first_key: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The pair as (1, tokens, Hkv, D), in place if it can be, and where those keys then are."""
        pair, (batches, heads, keys, _) = [self._conformed(key), self._conformed(value)], key.shape
        pitch = max(pair[0].stride(0) // pair[0].stride(2), 1) if batches > 1 else keys
        if batches > 1 and any(x.stride(0) != pitch * x.stride(2) for x in pair):
            key, value = (x.transpose(1, 2).contiguous().view(1, -1, heads, x.shape[3]) for x in pair)
            return key, value, first_key
        key, value = (
            x.as_strided((1, (batches - 1) * pitch + keys, heads, x.shape[3]), (0, x.stride(2), x.stride(1), 1))
            for x in pair
        )
        return key, value, first_key if pitch == keys else first_key + first_key // keys * (pitch - keys)

    def _sorted(self, spans: Spans) -> Spans:
        """Without the rows that see no key and the keys that no row sees, and with the most queries first."""
        first_query, queries, first_key, keys = spans
        if self.mask_type == BOTTOM_RIGHT:
            seeing = queries.minimum(keys)
            seen = keys if self.window is None else keys.minimum(seeing + (self.window - 1))
            first_query, first_key = first_query + (queries - seeing), first_key + (keys - seen)
        else:
            seeing = queries if self.window is None else queries.minimum(keys + (self.window - 1))
            seen = keys.minimum(queries) if self.mask_type == TOP_LEFT else keys
        seeing, seen = seeing * (seen > 0), seen * (seeing > 0)
        return _by(seeing, Spans(first_query, seeing, first_key, seen))

    def _run(
        self, query: Tensor, pair: tuple[Tensor, Tensor], bounds: tuple[Tensor, ...], longest: int, with_lse: bool
    ) -> tuple[Tensor, Tensor]:
        """One launch on (tokens, Hkv, D) queries. Its bounds are their offsets, the first keys and the keys' counts."""
        mask_type, window = (NO_MASK, None) if self._decodes else (self.mask_type, self.window)
        numbers = longest, pair[0].shape[1], 0.0, mask_type, with_lse
        settings = {"scale": self.problem.options.scale, "seqlen_k": bounds[2], "window_size": window}
        output, lse = torch_internals.varlen(query[None], *pair, None, *bounds[:2], *numbers, **settings)[:2]
        return output[0], lse

    @property
    def _decodes(self) -> bool:
        return self.problem.queries == 1 and not self.problem.packed

    def forward(self, inputs: Inputs, keep_statistics: bool) -> tuple[Tensor, Tensor | None]:
        return self.attend(*inputs[:3], _spans(self.problem, inputs), keep_statistics)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, spans: Spans, keep_statistics: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Forward. The key and the value may have another count of batches than the query."""
        p = self.problem
        *pair, first_key = self._in_one_batch(key, value, spans.first_key)
        run = self._decode if self._decodes else self._over_launches
        output, lse = run(
            self._conformed(query), (pair[0], pair[1]), spans._replace(first_key=first_key), keep_statistics
        )
        if output.shape[3] != p.value_size:
            output = output[..., : p.value_size].clone()
        return output.to(p.dtype), None if lse is None else statistics(lse)

    def _over_launches(
        self, query: Tensor, pair: tuple[Tensor, Tensor], spans: Spans, with_lse: bool
    ) -> tuple[Tensor, Tensor | None]:
        p, spans, batches = self.problem, self._sorted(spans), len(query)
        slots = Slots(spans.first_query, spans.queries, batches * p.queries)
        first_key, keys = pad(spans.first_key, (0, 1)).int(), spans.keys.int()
        # The kernel has no GQA, so each head of a group has a launch of its own, which copies no key.
        members = slots.taken(query).unflatten(1, (p.key_heads, p.group)).unbind(2)
        output = lse = None
        for first, stop, longest in _launches(len(keys), batches * p.queries, p.queries, 1):
            bounds = slots.cu_seqlens[first : stop + 1], first_key[first : stop + 1], keys[first:stop]
            outputs, lses = zip(*[self._run(x, pair, bounds, longest, with_lse) for x in members], strict=True)
            output = slots.later(first, output, _joined(outputs))
            if with_lse:
                run, place = (slots.run - first).clamp_(0, stop - first - 1), slots.place.clamp(max=longest - 1)
                lse = slots.later(first, lse, _joined(lses)[run, :, place, None])
        assert output is not None
        lse = None if lse is None else slots.returned(lse, batches, p.queries, -torch.inf).squeeze(3)
        return slots.returned(output, batches, p.queries, 0.0), lse

    def _decode(
        self, query: Tensor, pair: tuple[Tensor, Tensor], spans: Spans, with_lse: bool
    ) -> tuple[Tensor, Tensor | None]:
        """One query for each sequence. Its band is a range of keys, which is split, and its group makes the rows."""
        p, band, count = self.problem, self.problem.options.band, len(query)
        splits = max(min(_FILLING // (count * p.key_heads), p.keys // _SHORTEST_SPLIT), 1)
        first, keys = spans.first_key[:, None], spans.keys[:, None]
        if band.has_left or band.right < FAR:
            skipped = (keys - (1 + band.end_left)).clamp_(min=0)
            first, keys = first + skipped, (keys.clamp(max=band.right + 1) - skipped).clamp_(min=0)
        if splits > 1:
            edges = keys * torch.arange(splits + 1, device=query.device) // splits
            first, keys = first + edges[:, :-1], edges.diff()
        rows = query.reshape(count, 1, p.key_heads, p.group, -1).transpose(2, 3).expand(-1, splits, -1, -1, -1)
        offsets = torch.arange(0, (count * splits + 1) * p.group, p.group, dtype=torch.int32, device=query.device)
        bounds = offsets, pad(first.flatten(), (0, 1)).int(), keys.flatten().int()
        output, lse = self._run(rows.flatten(0, 2).contiguous(), pair, bounds, p.group, with_lse or splits > 1)
        is_empty = (keys == 0)[..., None, None]
        output = output.view(count, splits, p.group, p.key_heads, -1).masked_fill_(is_empty[..., None], 0.0)
        total = None
        if with_lse or splits > 1:
            lse = lse[..., : p.group].unflatten(0, (count, splits)).masked_fill(is_empty, -torch.inf)
            total = lse.logsumexp(1).view(count, p.heads, 1) if with_lse else None
        if splits > 1:
            shares = lse.softmax(1).masked_fill_(is_empty, 0.0).transpose(2, 3)
            output = (output * shares[..., None]).sum(1, keepdim=True)
        found = output.new_empty((count, p.heads, 1, output.shape[4]))
        found.view(count, p.key_heads, p.group, -1).copy_(output[:, 0].transpose(1, 2))
        return found, total

    def backward(self, saved: Saved) -> Gradients:
        p, spans = self.problem, self._sorted(_spans(self.problem, saved.inputs))
        is_squared = self.mask_type == BOTTOM_RIGHT and self.window is not None
        spans = _by(spans.keys, spans) if is_squared else spans
        heights, most = (spans.keys, p.keys) if is_squared else (spans.queries, p.queries)
        leads = heights - spans.queries
        rows = Slots(spans.first_query, heights, p.batches * most, leads if is_squared else 0)
        columns = Slots(spans.first_key, spans.keys, p.batches * p.keys)
        d_output, query, output = (
            rows.taken(self._conformed(x))[None] for x in (saved.d_output, saved.inputs.query, saved.output)
        )
        key, value = (columns.taken(self._conformed(x))[None] for x in saved.inputs[1:3])
        if p.group > 1:
            key, value = (x.repeat_interleave(p.group, 2) for x in (key, value))
        lse = rows.taken(saved.statistics[1].log().add_(saved.statistics[0]))
        lse = pad(lse.masked_fill_(~rows.is_used[:, None], torch.inf), (0, 0, 0, 1), value=torch.inf)  # no weight
        totals: list[Tensor | None] = [None] * 3
        for first, stop, longest in _launches(len(heights), p.batches * most, most, _QUERY_TILE):
            places = torch.arange(longest + -longest % LSE_ALIGNMENT, device=lse.device)
            index = (rows.offsets[first:stop, None] + places).where(places < heights[first:stop, None], len(lse) - 1)
            bounds = rows.cu_seqlens[first : stop + 1], columns.cu_seqlens[first : stop + 1], longest, p.keys
            rest = lse[index].transpose(1, 2).contiguous(), 0.0, NO_SEED, NO_SEED, self.mask_type, False
            splits = 1 if (stop - first) * p.heads >= _FILLING else None
            settings = {"scale": p.options.scale, "num_splits_key": splits, "window_size": self.window}
            found = torch_internals.varlen_backward(
                d_output, query, key, value, None, output, *bounds, *rest, **settings
            )
            triples = zip((rows, columns, columns), totals, found, strict=False)
            totals = [slots.later(first, total, part[0]) for slots, total, part in triples]
        gradients = []
        for slots, total, given in zip((rows, columns, columns), totals, saved.inputs[:3], strict=True):
            assert total is not None
            _, heads, length, size = given.shape
            total = total if heads == p.heads else total.unflatten(1, (heads, -1)).sum(2)
            gradients.append(slots.returned(total[..., :size].to(p.dtype), p.batches, length, 0.0))
        return Gradients(*gradients)


def _by(lengths: Tensor, spans: Spans) -> Spans:
    """The sequences in falling order of these lengths."""
    return Spans(*torch.stack(spans)[:, lengths.argsort(descending=True, stable=True)])


def _joined(members: tuple[Tensor, ...]) -> Tensor:
    """The results of each head of a group, with the heads on the second axis, in their order."""
    return members[0] if len(members) == 1 else torch.stack(members, 2).flatten(1, 2)
