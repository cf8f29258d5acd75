"""xformers' block-diagonal masks, over packed (varlen) sequences. Within a sequence, each class has its own band."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from ...._compat import tracing
from ...._core import mask_cache
from ...._masks.base import Mask
from ...._masks.sequences import Integers, Packed
from ._bands import BOTTOM_RIGHT, TOP_LEFT, AttentionBias, Translation, both_sides, last_keys
from ._sequences import Device, Numbers, _GappySeqInfo, _PaddedSeqLenInfo, _SeqLenInfo, counts

_Self = TypeVar("_Self", bound="_Blocks")
_Whole = TypeVar("_Whole", bound="BlockDiagonalMask")


def _lengths(info: _SeqLenInfo) -> list[int]:
    return [stop - start for start, stop in info.intervals()]


def _of_queries(q_seqlen: Numbers, device: Device) -> _SeqLenInfo:
    return _SeqLenInfo.from_seqlens(counts("q_seqlen", q_seqlen), device=device)


@dataclass(eq=False)
class _Blocks(AttentionBias):
    q_seqinfo: _SeqLenInfo
    k_seqinfo: Any

    _last = None, Translation()  # the last call that was translated from the lists, and its translation

    def __post_init__(self) -> None:
        queries, keys = (len(info.seqstart_py) - 1 for info in (self.q_seqinfo, self.k_seqinfo))
        if queries != keys:
            raise ValueError(f"kv_seqlen must have as many entries as q_seqlen, {queries}, got {keys}")
        self._band()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_last"}

    def _band(self) -> Mask | None:
        return None

    def _pack(self, q_offsets: Integers, keys: int, device: torch.device | None) -> Translation:
        raise NotImplementedError

    def _translate(self, queries: int, keys: int, device: torch.device | None) -> Translation:
        """A translation that reads the tensors on this device at each call, or without a device, a constant one."""
        self._check_total("queries", self.q_seqinfo, queries)
        packed, band = self._pack(self.q_seqinfo._numbers("seqstart", device), keys, device), self._band()
        if band is None or packed.mask is None:
            return packed
        return Translation(packed.mask.__and__(band), packed.bias, packed.key_order)

    def _for_call(self, queries: int, keys: int, device: torch.device) -> Translation:
        # Compiled code and CUDA graphs outlive this call, and a client may get hold of the tensors later.
        is_recorded = tracing.hides_values() or mask_cache.capturing(device)
        if is_recorded or not (self.q_seqinfo._is_private and self.k_seqinfo._is_private):
            return self._translate(queries, keys, device)
        call, (last, found) = (self.q_seqinfo, self.k_seqinfo, self._band(), queries, keys), self._last
        if call != last:
            found = self._translate(queries, keys, None)
            self._last = call, found  # type: ignore[assignment]
        if found.key_order is None:
            return found
        return found._replace(key_order=mask_cache.placed(found.key_order, device))

    def materialize(self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Device = "cpu") -> Tensor:
        """The dense mask to add to scores of this shape. As in xformers, its leading axes share one matrix."""
        return self._dense(shape, dtype, device)

    def _check_total(self, kind: str, info: _SeqLenInfo, given: int) -> None:
        if info.seqstart_py[-1] != given:
            raise ValueError(f"attn_bias, a {type(self).__name__}, covers {info.seqstart_py[-1]} {kind}, got {given}")

    def to(self: _Self, device: Device) -> _Self:
        moved = copy.copy(self)
        moved.q_seqinfo = self.q_seqinfo.to(device)
        moved.k_seqinfo = moved.q_seqinfo if self.k_seqinfo is self.q_seqinfo else self.k_seqinfo.to(device)
        return moved


def _join(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([x.flatten(0, 1) for x in tensors])[None]


def _each_length(tensors: Sequence[Tensor]) -> list[int]:
    return [x.shape[1] for x in tensors for _ in range(len(x))]


@dataclass(eq=False)
class BlockDiagonalMask(_Blocks):
    """Each sequence's queries see all of its keys."""

    _batch_sizes: Sequence[int] | None = None

    def _pack(self, q_offsets: Integers, keys: int, device: torch.device | None) -> Translation:
        self._check_total("keys", self.k_seqinfo, keys)
        same = self.k_seqinfo is self.q_seqinfo
        return Translation(Packed(q_offsets, None if same else self.k_seqinfo._numbers("seqstart", device)))

    @classmethod
    def from_seqlens(
        cls: type[_Whole], q_seqlen: Numbers, kv_seqlen: Numbers | None = None, *, device: Device = None
    ) -> _Whole:
        queries = _of_queries(q_seqlen, device)
        lengths = None if kv_seqlen is None else counts("kv_seqlen", kv_seqlen)
        same = lengths is None or lengths == _lengths(queries)
        return cls(queries, queries if same else _SeqLenInfo.from_seqlens(lengths or [], device=device))

    @classmethod
    def from_tensor_list(cls: type[_Whole], tensors: Sequence[Tensor]) -> tuple[_Whole, Tensor]:
        """Returns the mask, and the (sequences, length, ...) tensors joined into one of shape (1, total, ...)."""
        mask = cls.from_seqlens(_each_length(tensors), device=tensors[0].device)
        mask._batch_sizes = [len(x) for x in tensors]
        return mask, _join(tensors)

    @classmethod
    def from_tensor_lists_qkv(
        cls: type[_Whole],
        tensors_q: Sequence[Tensor],
        tensors_k: Sequence[Tensor],
        tensors_v: Sequence[Tensor] | None = None,
    ) -> tuple[_Whole, Tensor, Tensor, Tensor | None]:
        sizes = [len(x) for x in tensors_q]
        if [len(x) for x in tensors_k] != sizes:
            raise ValueError(f"the keys must have the queries' batch sizes, {sizes}, got {[len(x) for x in tensors_k]}")
        if tensors_v is not None and [x.shape[:2] for x in tensors_v] != [x.shape[:2] for x in tensors_k]:
            raise ValueError("the values must have the keys' batch sizes and lengths")
        mask = cls.from_seqlens(_each_length(tensors_q), _each_length(tensors_k), device=tensors_q[0].device)
        mask._batch_sizes = sizes
        return mask, _join(tensors_q), _join(tensors_k), None if tensors_v is None else _join(tensors_v)

    def split_queries(self, tensor: Tensor) -> list[Tensor]:
        return self.q_seqinfo.split(tensor, self._batch_sizes)

    def split_kv(self, tensor: Tensor) -> list[Tensor]:
        return self.k_seqinfo.split(tensor, self._batch_sizes)  # type: ignore[no-any-return]

    def split(self, tensor: Tensor) -> list[Tensor]:
        if self.q_seqinfo.seqstart_py != self.k_seqinfo.seqstart_py:
            raise ValueError("the queries' and the keys' lengths differ, so use split_queries or split_kv")
        return self.split_queries(tensor)

    def _as(self, kind: type[_Whole], *window: int) -> _Whole:
        return kind(self.q_seqinfo, self.k_seqinfo, self._batch_sizes, *window)

    def make_causal(self) -> BlockDiagonalCausalMask:
        return self._as(BlockDiagonalCausalMask)

    def make_causal_from_bottomright(self) -> BlockDiagonalCausalFromBottomRightMask:
        return self._as(BlockDiagonalCausalFromBottomRightMask)

    def make_local_attention(self, window_size: int) -> BlockDiagonalCausalLocalAttentionMask:
        """A mask with a causal window, whether or not this mask is causal."""
        return self._as(BlockDiagonalCausalLocalAttentionMask, window_size)

    def make_local_attention_from_bottomright(
        self, window_size: int
    ) -> BlockDiagonalCausalLocalAttentionFromBottomRightMask:
        return self._as(BlockDiagonalCausalLocalAttentionFromBottomRightMask, window_size)

    def _surplus_queries(self) -> int:
        """The most by which a sequence's queries outnumber its keys."""
        return max((q - k for q, k in zip(_lengths(self.q_seqinfo), _lengths(self.k_seqinfo), strict=True)), default=0)


class BlockDiagonalCausalMask(BlockDiagonalMask):
    def _band(self) -> Mask:
        return TOP_LEFT


class BlockDiagonalCausalFromBottomRightMask(BlockDiagonalMask):
    def __post_init__(self) -> None:
        super().__post_init__()
        if (surplus := self._surplus_queries()) > 0:
            raise ValueError(f"each sequence must have at least as many keys as queries, but one has {surplus} fewer")

    def _band(self) -> Mask:
        return BOTTOM_RIGHT


@dataclass(eq=False)
class BlockDiagonalCausalLocalAttentionMask(BlockDiagonalCausalMask):
    _window_size: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if (surplus := self._surplus_queries()) >= self._window_size:
            raise RuntimeError(
                f"window_size must exceed {surplus}, the queries that a sequence has beyond its keys, or the last "
                f"would see nothing; got {self._window_size}"
            )

    def _band(self) -> Mask:
        return last_keys(self._window_size, "top_left")


@dataclass(eq=False)
class BlockDiagonalCausalLocalAttentionFromBottomRightMask(BlockDiagonalCausalFromBottomRightMask):
    _window_size: int = 0

    def _band(self) -> Mask:
        return last_keys(self._window_size, "bottom_right")


class BlockDiagonalPaddedKeysMask(_Blocks):
    """Sequence b's keys start at b * kv_padding, and the first kv_seqlen[b] count. The rest are never read."""

    def _pack(self, q_offsets: Integers, keys: int, device: torch.device | None) -> Translation:
        self._check_total("keys", self.k_seqinfo, keys)
        starts, lengths = (self.k_seqinfo._numbers(name, device) for name in ("seqstart", "seqlen"))
        return Translation(Packed(q_offsets, starts, k_lengths=lengths))

    @classmethod
    def _of(cls: type[_Self], q_seqlen: Numbers, padding: int, lengths: Numbers, device: Device, *window: int) -> _Self:
        keys = _PaddedSeqLenInfo.from_seqlens_padded(lengths, padding, device=device)
        return cls(_of_queries(q_seqlen, device), keys, *window)

    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: Numbers,
        kv_padding: int,
        kv_seqlen: Numbers,
        causal_diagonal: object = None,  # xformers ignores it too
        *,
        device: Device = None,
    ) -> BlockDiagonalPaddedKeysMask:
        return cls._of(q_seqlen, kv_padding, kv_seqlen, device)

    def make_local_attention(self, window_left: int, window_right: int) -> BlockDiagonalLocalAttentionPaddedKeysMask:
        return BlockDiagonalLocalAttentionPaddedKeysMask(self.q_seqinfo, self.k_seqinfo, window_left, window_right)


class BlockDiagonalCausalWithOffsetPaddedKeysMask(BlockDiagonalPaddedKeysMask):
    def _band(self) -> Mask:
        return BOTTOM_RIGHT


@dataclass(eq=False)
class BlockDiagonalLocalAttentionPaddedKeysMask(BlockDiagonalPaddedKeysMask):
    window_left: int
    window_right: int

    def _band(self) -> Mask:
        return both_sides(self.window_left, self.window_right)

    @classmethod
    def from_seqlens_local(
        cls, q_seqlen: Numbers, kv_padding: int, kv_seqlen: Numbers, window_left: int, window_right: int
    ) -> BlockDiagonalLocalAttentionPaddedKeysMask:
        return cls._of(q_seqlen, kv_padding, kv_seqlen, None, window_left, window_right)


@dataclass(eq=False)
class BlockDiagonalCausalLocalAttentionPaddedKeysMask(BlockDiagonalPaddedKeysMask):
    _window_size: int

    def _band(self) -> Mask:
        return last_keys(self._window_size, "bottom_right")

    @classmethod
    def from_seqlens_local(
        cls, q_seqlen: Numbers, kv_padding: int, kv_seqlen: Numbers, window_size: int
    ) -> BlockDiagonalCausalLocalAttentionPaddedKeysMask:
        return cls._of(q_seqlen, kv_padding, kv_seqlen, None, window_size)


class BlockDiagonalGappyKeysMask(_Blocks):
    """Sequence b has kv_seqlen[b] keys from kv_seqstarts[b]. If they overlap or are out of order, they are gathered."""

    def _pack(self, q_offsets: Integers, keys: int, device: torch.device | None) -> Translation:
        spans = list(self.k_seqinfo.intervals())
        if (last := max((stop for _, stop in spans), default=0)) > keys:
            raise ValueError(f"attn_bias, a {type(self).__name__}, reaches to {last} keys, got {keys}")
        lengths = self.k_seqinfo._numbers("seqlen", device)
        if all(earlier[1] <= later[0] for earlier, later in itertools.pairwise(spans)):
            starts = self.k_seqinfo._numbers("seqstart", device)[:-1]
            offsets = [*starts, keys] if device is None else torch.nn.functional.pad(starts, (0, 1), value=keys)
            return Translation(Packed(q_offsets, offsets, k_lengths=lengths))
        # Clients lengthen a sequence in place, so each is gathered with its room, up to the next one's start.
        next_start = dict(itertools.pairwise([*sorted({start for start, _ in spans}), keys]))
        rooms = [torch.arange(start, max(stop, next_start[start]), device=device or "cpu") for start, stop in spans]
        starts = [0, *itertools.accumulate(map(len, rooms))]
        order = mask_cache.constant(lambda: torch.cat(rooms))
        return Translation(Packed(q_offsets, starts, k_lengths=lengths), None, order)

    @classmethod
    def _of(
        cls: type[_Self], q_seqlen: Numbers, starts: Numbers, lengths: Numbers, device: Device, *window: int
    ) -> _Self:
        keys = _GappySeqInfo.from_seqlens_gappy(starts, lengths, device=device)
        return cls(_of_queries(q_seqlen, device), keys, *window)

    @classmethod
    def from_seqlens(
        cls, q_seqlen: Numbers, kv_seqstarts: Numbers, kv_seqlen: Numbers, *, device: Device = None
    ) -> BlockDiagonalGappyKeysMask:
        return cls._of(q_seqlen, kv_seqstarts, kv_seqlen, device)


class BlockDiagonalCausalWithOffsetGappyKeysMask(BlockDiagonalGappyKeysMask):
    def _band(self) -> Mask:
        return BOTTOM_RIGHT


@dataclass(eq=False)
class BlockDiagonalLocalAttentionFromBottomRightGappyKeysMask(BlockDiagonalGappyKeysMask):
    window_left: int
    window_right: int

    def _band(self) -> Mask:
        return both_sides(self.window_left, self.window_right)

    @classmethod
    def from_seqlens_local_gappy(
        cls,
        q_seqlen: Numbers,
        kv_seqstarts: Numbers,
        kv_seqlen: Numbers,
        window_left: int,
        window_right: int,
        device: Device = None,
    ) -> BlockDiagonalLocalAttentionFromBottomRightGappyKeysMask:
        return cls._of(q_seqlen, kv_seqstarts, kv_seqlen, device, window_left, window_right)
