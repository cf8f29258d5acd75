"""The offsets (cu_seqlens) of a block-diagonal mask.

Clients copy and replace these, and change their tensors in place. But until a client has been given one of the tensors,
they still hold what the lists do, and the mask can be prepared once for all the layers that share it.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from ...._core import validate

Device = torch.device | str | int | None
Numbers = Iterable[int] | Tensor
_Self = TypeVar("_Self", bound="_SeqLenInfo")
_TENSORS = {"_seqstart": "seqstart", "_seqlen": "seqlen"}  # the attributes that hold them, and their public names


def counts(name: str, given: Numbers) -> list[int]:
    if not isinstance(given, Iterable) or (isinstance(given, Tensor) and given.ndim != 1):
        raise TypeError(f"{name} must be a list of integers, got {given!r}")
    plain = [x.item() if isinstance(x, Tensor) else x for x in (given.tolist() if isinstance(given, Tensor) else given)]
    return [validate.count(f"{name}[{index}]", number) for index, number in enumerate(plain)]


def _tensor(numbers: list[int], device: Device) -> Tensor:
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    return torch.tensor(numbers, dtype=torch.int32, device=device)


def _bounds(lengths: list[int]) -> tuple[int, int]:
    return max(lengths, default=0), min(lengths, default=0)


def _gappy_fields(
    starts: list[int], lengths: list[int], device: Device
) -> tuple[Tensor, int, int, list[int], Tensor, list[int]]:
    return _tensor(starts, device), *_bounds(lengths), starts, _tensor(lengths, device), lengths


def _shared_tensor(name: str) -> property:
    """The public side of a tensor that lies in the attribute `name`."""

    def get(info: _SeqLenInfo) -> Any:
        info._is_private = False
        return getattr(info, name)

    def put(info: _SeqLenInfo, tensor: Tensor) -> None:
        info._is_private = False
        setattr(info, name, tensor)

    return property(get, put)


def _private(info: _Self) -> _Self:
    info._is_private = True
    return info


@dataclasses.dataclass(eq=False)
class _SeqLenInfo:
    """Sequences that lie end to end."""

    seqstart: Tensor
    max_seqlen: int
    min_seqlen: int
    seqstart_py: list[int]

    _is_private = False  # no client has held its tensors

    def __getstate__(self) -> dict[str, Any]:
        names = [_TENSORS.get(name, name) for name in vars(self) if name != "_is_private"]
        return {name: getattr(self, name) for name in names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            setattr(self, name, value)

    def _numbers(self, name: str, device: torch.device | None) -> list[int] | Tensor:
        """A field's tensor on the device, which stays private, or without a device its list."""
        return getattr(self, f"{name}_py") if device is None else getattr(self, f"_{name}").to(device)  # type: ignore[no-any-return]

    @classmethod
    def from_seqlens(cls, seqlens: Numbers, *, device: Device = None) -> _SeqLenInfo:
        lengths = counts("seqlens", seqlens)
        starts = [0, *itertools.accumulate(lengths)]
        return _private(_SeqLenInfo(_tensor(starts, device), *_bounds(lengths), starts))

    def intervals(self) -> Iterator[tuple[int, int]]:
        return itertools.pairwise(self.seqstart_py)

    def to(self: _Self, device: Device) -> _Self:
        moved = {name: getattr(self, name).to(device) for name in _TENSORS if hasattr(self, name)}
        if all(tensor is getattr(self, name) for name, tensor in moved.items()):
            return self
        found = dataclasses.replace(self, **{_TENSORS[name]: tensor for name, tensor in moved.items()})
        return _private(found) if self._is_private else found

    def split(self, x: Tensor, batch_sizes: Sequence[int] | None = None) -> list[Tensor]:
        """Splits (1, total, ...) into a (sequences, length, ...) tensor for each of `batch_sizes`."""
        starts = self.seqstart_py
        if x.shape[:2] != (1, starts[-1]):
            raise ValueError(f"the tensor must have the shape (1, {starts[-1]}, ...), got {tuple(x.shape)}")
        sizes = [1] * (len(starts) - 1) if batch_sizes is None else batch_sizes
        edges = [starts[index] for index in (0, *itertools.accumulate(sizes))]
        groups = x[0].split([stop - start for start, stop in itertools.pairwise(edges)])
        return [group.unflatten(0, (size, len(group) // size)) for group, size in zip(groups, sizes, strict=True)]


@dataclasses.dataclass(eq=False)
class _GappySeqInfo(_SeqLenInfo):
    """Sequences that start anywhere. The last start belongs to none of them."""

    seqlen: Tensor
    seqlen_py: list[int]

    @classmethod
    def from_seqlens_gappy(cls, seqstarts: Numbers, seqlens: Numbers, *, device: Device = None) -> _GappySeqInfo:
        starts, lengths = counts("kv_seqstarts", seqstarts), counts("kv_seqlen", seqlens)
        if len(starts) != len(lengths) + 1:
            raise ValueError(
                f"kv_seqstarts must have one more entry than kv_seqlen's {len(lengths)}, got {len(starts)}"
            )
        return _private(_GappySeqInfo(*_gappy_fields(starts, lengths, device)))

    def intervals(self) -> Iterator[tuple[int, int]]:
        return iter([(start, start + length) for start, length in zip(self.seqstart_py, self.seqlen_py, strict=False)])


@dataclasses.dataclass(eq=False)
class _PaddedSeqLenInfo(_GappySeqInfo):
    """Sequences that each have room for `padding` keys."""

    padding: int

    @classmethod
    def from_seqlens_padded(cls, seqlens: Numbers, padding: int, *, device: Device = None) -> _PaddedSeqLenInfo:
        lengths, padding = counts("kv_seqlen", seqlens), validate.count("kv_padding", padding)
        if max(lengths, default=0) > padding:
            raise ValueError(f"kv_seqlen must be at most kv_padding, {padding}, got {max(lengths)}")
        starts = [index * padding for index in range(len(lengths) + 1)]
        return _private(_PaddedSeqLenInfo(*_gappy_fields(starts, lengths, device), padding))


# These come last, or the dataclasses would take them for their fields' defaults.
_SeqLenInfo.seqstart, _GappySeqInfo.seqlen = map(_shared_tensor, _TENSORS)  # type: ignore[assignment]
