"""A call on a KV cache: its tensors, its `Problem`, and the checks that every call needs, compiled or not."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import validate
from .problem import CacheKind, Inputs, Layout, Needs, Options, Problem

_NAMES = ("query", "key_cache", "value_cache", "lengths", "key", "value", "pages", "q_offsets", "sinks", "alibi")


class CacheInputs(NamedTuple):
    """The validated tensors of `attention_with_cache`. A plan for a problem with a cache takes these as its inputs."""

    query: Tensor
    key: Tensor  # the cache
    value: Tensor
    lengths: Tensor
    new_key: Tensor | None = None
    new_value: Tensor | None = None
    pages: Tensor | None = None
    q_offsets: Tensor | None = None
    sinks: Tensor | None = None
    alibi: Tensor | None = None  # (H,) or (sequences or 1, H)

    def flat(self) -> tuple[Tensor | None, ...]:
        return self

    @classmethod
    def of(cls, flat: Sequence[Any]) -> CacheInputs:
        return cls(*flat)

    @property
    def capacity(self) -> int:
        """The most keys that a sequence can hold."""
        columns = 1 if self.pages is None else self.pages.shape[1]
        return columns * self.key.shape[2] if self.key.shape[0] != 0 and self.lengths.shape[0] != 0 else 0

    def problem(self, options: Options) -> Problem:
        """The problem, whose key and value have the cache's strides, the query's batch size and the capacity."""
        query, pages, offsets = self.query, self.pages, self.q_offsets
        plain = Inputs(query, self.key, self.value, sinks=self.sinks, alibi=self.alibi, lengths=self.lengths)
        key, value = (
            Layout((len(query), x.shape[1], self.capacity, x.shape[3]), x.stride(), x.dtype) for x in self[1:3]
        )  # type: ignore[union-attr]
        dtypes = [None if x is None else x.dtype for x in (pages, offsets)]
        kind = CacheKind(
            self.new_key is not None, 0 if pages is None else self.key.shape[2], self.lengths.dtype, *dtypes
        )
        packed = 0 if offsets is None else len(self.lengths) + 2  # with the two ends that a packing has
        return Problem.of(plain, options, Needs())._replace(key=key, value=value, packed=packed, cache=kind)


class CachedSequence(NamedTuple):
    """One sequence, as the host has read it."""

    batch: int  # of the query
    queries: slice
    held: int  # keys in the cache before the call
    keys: int  # and after it


def sequences(inputs: CacheInputs) -> list[CachedSequence]:
    """Reads the lengths and the offsets, which must be on the host."""
    lengths, appends = inputs.lengths.tolist(), inputs.new_key is not None
    if inputs.q_offsets is None:
        places = [(batch, slice(0, inputs.query.shape[2])) for batch in range(len(lengths))]
    else:
        offsets = inputs.q_offsets.tolist()
        places = [(0, slice(*offsets[index : index + 2])) for index in range(len(lengths))]
    return [
        CachedSequence(batch, rows, held, held + appends * (rows.stop - rows.start))
        for (batch, rows), held in zip(places, lengths, strict=True)
    ]


def overwrites_operands(inputs: CacheInputs) -> bool:
    """Whether the call appends to memory that holds its query, new keys or new values.

    It compares addresses, since DLPack and NumPy can give the same memory two storages.
    """
    if inputs.new_key is None or inputs.new_value is None:
        return False
    keys, values = inputs.key.untyped_storage(), inputs.value.untyped_storage()
    first_key, key_bytes, first_value, value_bytes = keys.data_ptr(), keys.nbytes(), values.data_ptr(), values.nbytes()
    for operand in (inputs.query, inputs.new_key, inputs.new_value):
        storage = operand.untyped_storage()
        first, size = storage.data_ptr(), storage.nbytes()
        if -size < first - first_key < key_bytes or -size < first - first_value < value_bytes:
            return True
    return False


def check_no_gradient(given: Sequence[Any]) -> None:
    """`given` are the call's arguments, in the order of `CacheInputs`."""
    for name, tensor in zip(_NAMES, given):  # noqa: B905
        if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
            continue
        if (tensor.requires_grad and torch.is_grad_enabled()) or validate.has_tangent(tensor):
            raise RuntimeError(
                f"attention_with_cache has no gradient, and one is wanted of {name}; "
                "call it under torch.no_grad(), or train with snugattn.attention"
            )


def _check_pages(inputs: CacheInputs, found: list[CachedSequence]) -> None:
    """Checks that the pages in use exist, and that no two new keys would go to one slot."""
    assert inputs.pages is not None
    (count, _, size, _), table = inputs.key.shape, inputs.pages.tolist()
    written: dict[int, list[tuple[int, range]]] = {}
    for index, (_, _, held, keys) in enumerate(found):
        for column, page in enumerate(table[index][: -(-keys // max(size, 1))]):
            if not 0 <= page < count:
                raise ValueError(
                    f"pages[{index}, {column}] must be one of the cache's {count} pages, since sequence {index} "
                    f"has {keys} keys in pages of {size}, got {page}"
                )
            slots = range(max(held - column * size, 0), min(keys - column * size, size))
            for other, taken in written.get(page, ()) if slots else ():
                if slots.start < taken.stop and taken.start < slots.stop:
                    raise ValueError(
                        f"pages would have sequences {other} and {index} write the same slot of page {page}"
                    )
            if slots:
                written.setdefault(page, []).append((index, slots))


def check_values(inputs: CacheInputs) -> None:
    """Checks the lengths, offsets and pages that are on the host. On a GPU the back ends clamp them instead."""
    lengths, offsets = inputs.lengths, inputs.q_offsets
    if offsets is not None and offsets.is_cpu:
        validate.offsets_within("q_offsets", offsets.tolist(), inputs.query.shape[2], "queries")
    if not lengths.is_cpu:
        return
    validate.counts("lengths", lengths.tolist())
    if offsets is not None and not offsets.is_cpu:
        return
    found = sequences(inputs)
    for index, (_, _, held, keys) in enumerate(found):
        if keys > inputs.capacity:
            new = f" and {keys - held} new" if keys > held else ""
            raise ValueError(
                f"lengths[{index}] must fit in the cache, which has room for {inputs.capacity} keys in each sequence, "
                f"got {held}{new}"
            )
    if inputs.pages is not None and inputs.pages.is_cpu:
        _check_pages(inputs, found)
