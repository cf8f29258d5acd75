"""Masks as functions of the four indices, which is the form in which `|` and `~` can join any of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._core import mask_cache
from .._core.visibility import OPEN, Band, Visibility, reach

Rule = Callable[[Tensor, Tensor, Tensor, Tensor], Any]  # (batch, head, query, key) -> whether the key is visible


def _joined(rules: Sequence[Rule], join: Callable[[Any, Any], Any]) -> Rule:
    def rule(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Any:
        visible = rules[0](batch, head, query, key)
        for other in rules[1:]:
            visible = join(visible, other(batch, head, query, key))
        return visible

    return rules[0] if len(rules) == 1 else rule


def all_of(rules: Sequence[Rule]) -> Rule:
    return _joined(rules, lambda one, other: one & other) if rules else lambda batch, head, query, key: True


def any_of(rules: Sequence[Rule]) -> Rule:
    return _joined(rules, lambda one, other: one | other)


def opposite_of(rule: Rule) -> Rule:
    return lambda batch, head, query, key: rule(batch, head, query, key) ^ True  # `~` would make -2 of Python's True


def _of_band(band: Band, shift: int) -> list[Rule]:
    """`shift` is the number of keys less that of the queries."""
    sides: list[tuple[bool, Rule]] = [
        (band.left < OPEN.left, lambda batch, head, query, key: key >= query - band.left),
        (band.right < OPEN.right, lambda batch, head, query, key: key <= query + band.right),
        (band.end_left < OPEN.end_left, lambda batch, head, query, key: key >= query + (shift - band.end_left)),
        (band.end_right < OPEN.end_right, lambda batch, head, query, key: key <= query + (shift + band.end_right)),
    ]
    return [rule for is_bounded, rule in sides if is_bounded]


def _of_table(table: Tensor, block: int) -> Rule:
    def rule(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Any:
        indices = (batch, head, query, key) if block == 1 else (batch, head, query // block, key // block)
        return table[tuple([0 if table.shape[axis] == 1 else indices[axis] for axis in range(4)])]

    return rule


def _of_sequences(visibility: Visibility, queries: int, keys: int, device: torch.device | None) -> Rule:
    """The sequences, and the band within each, by the range of keys that they leave to each query."""
    table = visibility.packing if visibility.lengths is None else visibility.lengths
    assert table is not None
    if device is not None:
        table = mask_cache.placed(table, device)
    tables = (None, table) if visibility.lengths is None else (table, None)
    found = reach(Visibility(visibility.band, *tables), torch.arange(queries, device=table.device), queries, keys)
    first, stop = (_of_table(bound.int(), 1) for bound in (found.first.clamp(max=keys), found.stop.clamp(min=0)))
    return lambda *indices: (indices[3] >= first(*indices)) & (indices[3] < stop(*indices))


def of_visibility(
    visibility: Visibility, queries: int, keys: int, has_own_sequences: bool, device: torch.device | None
) -> list[Rule]:
    """Rules that together say what the `Visibility` does. Sequences that are not its own only place its band."""
    found = [_of_table(visibility.masks[index], block) for index, block in enumerate(visibility.blocks)]
    if visibility.lengths is None and visibility.packing is None:
        return _of_band(visibility.band, keys - queries) + found
    has_band = visibility.band.has_left or visibility.band.has_right
    return [_of_sequences(visibility, queries, keys, device), *found] if has_band or has_own_sequences else found
