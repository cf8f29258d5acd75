"""Masks that give each sequence lengths of its own: key padding, and packed (varlen) batches.

A tensor of lengths or offsets is read at every call, so it may be updated in place. On the host its values are checked.
Elsewhere reading them would wait, so they are clamped where they are used.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat import tracing
from .._core import mask_cache, validate
from .._core.visibility import FAR, Visibility, changed
from . import packing
from .base import Extent, Mask, _Resolved, describe

Integers = Sequence[int] | Tensor
_Held = list[int] | Tensor

_SHOWN = 8


def _hold(name: str, given: object) -> _Held:
    if isinstance(given, Tensor):
        return validate.integers(name, given, 1)
    if isinstance(given, (str, bytes)) or not isinstance(given, (list, tuple, Iterable)):
        raise TypeError(f"{name} must be a list or a tensor of integers, got {type(given).__name__}")
    return [validate.count(f"{name}[{index}]", number) for index, number in enumerate(given)]


def _values(held: _Held | None) -> list[int] | None:
    """The values as a list, or None if they cannot be read without waiting for a GPU."""
    if isinstance(held, Tensor):
        return held.tolist() if held.device.type == "cpu" and not tracing.hides_values(held) else None
    return held


def _awaited_values(held: _Held | None) -> list[int] | None:
    """The values, waiting for a GPU if they are on one. This is for showing a mask, never for a call."""
    if not isinstance(held, Tensor):
        return held
    return held.tolist() if mask_cache.is_readable(held) else None


def _tensor(held: _Held) -> Tensor:
    if isinstance(held, Tensor):
        return held
    return torch.tensor([min(number, FAR) for number in held], dtype=torch.int64, device="cpu")


def _count(held: _Held) -> int:
    """The number of entries. `len` would make a constant of a size that an export leaves open."""
    return held.shape[0] if isinstance(held, Tensor) else len(held)


def _show(held: _Held) -> str:
    values = _values(held)
    if values is None:
        assert isinstance(held, Tensor)
        return describe(held)
    return str(values) if len(values) <= _SHOWN else f"{str(values[: _SHOWN - 2])[:-1]}, ..., {values[-1]}]"


class _SequenceMask(Mask):
    """A mask given by lengths or offsets, which it turns into one tensor.

    If all are on the host, they are checked and converted only when one has changed. Constants are converted once.
    """

    _known: tuple[list[list[int] | None], Tensor] | None = None

    def __init__(self, *held: _Held | None) -> None:
        self._held = held
        self._check(*[_values(x) for x in held])

    def __getstate__(self) -> dict[str, object]:
        return {"_held": self._held}

    def _check(self, *values: list[int] | None) -> None:
        raise NotImplementedError

    def _combine(self, *tensors: Any) -> Tensor:
        raise NotImplementedError

    def _given_tensors(self) -> tuple[Tensor, ...]:
        return tuple(held for held in self._held if isinstance(held, Tensor))

    def _shown(self, name: str, *labels: str) -> str:
        arguments = [label + _show(held) for label, held in zip(labels, self._held, strict=True) if held is not None]
        return f"{name}({', '.join(arguments)})"

    def _combined(self) -> Tensor:
        return self._combine(*mask_cache.together(*[x if x is None else _tensor(x) for x in self._held]))

    def _read(self) -> tuple[list[list[int] | None], Tensor]:
        """Returns the values that are on the host, and the tensor that the back ends read."""
        values = [_values(held) for held in self._held]
        if tracing.hides_values():
            return values, self._combined()
        known = self._known
        if any(x is None and y is not None for x, y in zip(values, self._held, strict=True)):  # some are on a GPU
            if not all(map(mask_cache.is_constant, self._given_tensors())):
                return values, self._combined()
            if known is None or not mask_cache.is_constant(known[1]):
                known = self._known = values, mask_cache.constant(self._combined)
            return known
        if known is None or known[0] != values:
            self._check(*values)
            made = mask_cache.constant(lambda: self._combine(*[x if x is None else _tensor(x) for x in values]))
            known = self._known = values, made
        return known


def _joined(visibility: Visibility, lengths: Tensor | None, table: Tensor | None) -> Visibility:
    if visibility.lengths is None and visibility.packing is None:
        return changed(visibility, lengths=lengths, packing=table)
    lengths, table, old_lengths, old_table = mask_cache.together(lengths, table, visibility.lengths, visibility.packing)
    if lengths is not None and old_lengths is not None:
        if _count(lengths) != _count(old_lengths):
            raise ValueError(f"lengths must have one entry for each batch, got {len(old_lengths)} and {len(lengths)}")
        return changed(visibility, lengths=lengths.minimum(old_lengths))
    if table is not None and old_table is not None:
        return changed(visibility, packing=packing.intersection(old_table, table))
    lengths, table = (old_lengths, table) if lengths is None else (lengths, old_table)
    assert lengths is not None
    assert table is not None
    if len(lengths) != 1:
        raise ValueError(
            f"lengths must have 1 entry beside Packed, whose batch size is 1, got {len(lengths)}; "
            "give each packed sequence a length with Packed(k_lengths=)"
        )
    return changed(visibility, lengths=None, packing=packing.cut(table, lengths))


class KeyLengths(_SequenceMask):
    """In batch b, only the first `lengths[b]` keys count. The rest are never read.

    `Causal`, `Window` and ALiBi then take `lengths[b]` for Lk.
    """

    def __init__(self, lengths: Integers) -> None:
        super().__init__(_hold("lengths", lengths))

    def _check(self, *values: list[int] | None) -> None:
        validate.counts("lengths", values[0])

    def _combine(self, *tensors: Any) -> Tensor:
        lengths: Tensor = tensors[0]
        return lengths.long().contiguous()

    def _narrow(self, visibility: Visibility, queries: int, keys: int) -> Visibility:
        (values,), lengths = self._read()
        if values and max(values) > keys:
            raise ValueError(f"lengths must be at most the number of keys, {keys}, got {max(values)}")
        return _joined(visibility, lengths, None)

    def _fewest_keys(self) -> int:
        return max(_values(self._held[0]) or [0])

    def __repr__(self) -> str:
        return self._shown("KeyLengths", "")


class Packed(_SequenceMask):
    """Sequences laid end to end in a batch of 1, each of which sees only itself.

    Sequence s has the queries from `q_offsets[s]` to `q_offsets[s + 1]`, and the keys from `k_offsets[s]` to
    `k_offsets[s + 1]`, or only the first `k_lengths[s]` of those. `k_offsets` defaults to `q_offsets`. A sequence may
    be empty, and tokens outside every sequence see nothing and are never read. For `Causal`, `Window` and ALiBi,
    positions restart with each sequence.

    Offsets are FlashAttention's `cu_seqlens`: a 0, then the running sum of the lengths. Any other first offset leaves
    the tokens before it in no sequence, as left padding needs, and the repr says so.
    """

    def __init__(
        self, q_offsets: Integers, k_offsets: Integers | None = None, *, k_lengths: Integers | None = None
    ) -> None:
        queries = _hold("q_offsets", q_offsets)
        keys = None if k_offsets is None else _hold("k_offsets", k_offsets)
        lengths = None if k_lengths is None else _hold("k_lengths", k_lengths)
        if _count(queries) == 0:
            raise ValueError("q_offsets must have one more entry than there are sequences, got none")
        if keys is not None and _count(keys) != _count(queries):
            raise ValueError(f"k_offsets must have as many entries as q_offsets, {len(queries)}, got {len(keys)}")
        if lengths is not None and _count(lengths) != _count(queries) - 1:
            raise ValueError(
                f"k_lengths must have one entry for each of {len(queries) - 1} sequences, got {len(lengths)}"
            )
        super().__init__(queries, keys, lengths)

    def _check(self, *values: list[int] | None) -> None:
        queries, keys, lengths = values
        validate.offsets("q_offsets", queries)
        validate.offsets("k_offsets", keys)
        validate.counts("k_lengths", lengths)
        keys = queries if self._held[1] is None else keys
        for index, length in enumerate(lengths or ()):
            if keys is not None and length > keys[index + 1] - keys[index]:
                room = keys[index + 1] - keys[index]
                raise ValueError(
                    f"k_lengths[{index}] must be at most the {room} keys between its offsets, got {length}"
                )

    def _combine(self, *tensors: Any) -> Tensor:
        return packing.table(*tensors)

    def _ends(self, values: Sequence[list[int] | None]) -> Extent:
        queries, keys = values[0], values[0 if self._held[1] is None else 1]
        return queries[-1] if queries else None, keys[-1] if keys else None

    def _narrow(self, visibility: Visibility, queries: int, keys: int) -> Visibility:
        values, table = self._read()
        last_query, last_key = self._ends(values)
        if last_query is not None and last_query > queries:
            raise ValueError(f"q_offsets must end within the {queries} queries, got {last_query}")
        if last_key is not None and last_key > keys:
            name = "q_offsets, which also serve the keys," if self._held[1] is None else "k_offsets"
            raise ValueError(f"{name} must end within the {keys} keys, got {last_key}")
        return _joined(visibility, None, table)

    def _extent(self) -> Extent:
        return self._ends([_awaited_values(held) for held in self._held])

    def __repr__(self) -> str:
        text = self._shown("Packed", "", "", "k_lengths=")
        names = ("tokens" if self._held[1] is None else "queries", "keys")
        for name, held in zip(names, self._held[:2], strict=True):
            offsets = _awaited_values(held)
            if offsets and offsets[0] > 0:
                text += f" <no leading 0: the {name} before {offsets[0]} are in no sequence>"
        return text


class PackedForOneCall(Mask):
    """`Packed(q_offsets, k_offsets) & band`, for a caller that makes its mask anew in every layer, as flash-attn's do.

    The offsets are vectors of integers, of one length, and `rows` are the call's (1, heads, queries). If the offsets
    are on the call's GPU there is nothing more to check, so it is resolved at once, which spares the host much time.
    """

    def __init__(
        self, q_offsets: Tensor, k_offsets: Tensor, band: Mask | None, rows: tuple[int, ...], device: torch.device
    ) -> None:
        self._offsets, self._band = (q_offsets, None if k_offsets is q_offsets else k_offsets), band
        if tracing.needs_operators(q_offsets, k_offsets) or not q_offsets.device == k_offsets.device == device:
            return
        if _values(q_offsets) is None:
            found = Visibility(packing=packing.table(q_offsets, k_offsets, None))
            found = found if band is None else band._narrow(found, rows[2], FAR)
            self._last = _Resolved((rows, device), range(FAR), [], [], found)

    def _terms(self) -> tuple[Mask | Tensor, ...]:
        packed = Packed(*self._offsets)
        return (packed,) if self._band is None else (packed, self._band)
