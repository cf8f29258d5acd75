"""Before any tensor moves, ranks tell each other what they were given. So they all go on, or all raise."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .._compat import torch_internals
from .link import Link

_LONGEST_TEXT = 300  # characters, which keeps a note within its fixed size


def _short(text: object) -> str:
    return str(text).encode("ascii", "replace").decode()[:_LONGEST_TEXT]


def report(link: Link, error: Exception, near: object) -> None:
    """In place of `agree`, for a rank that is about to raise."""
    with torch_internals.untransformed():  # a transform may be what is refused
        link.share({"error": _short(error), "of type": isinstance(error, TypeError)}, near)


def _ranks(numbers: list[int]) -> str:
    return f"rank {numbers[0]}" if len(numbers) == 1 else f"ranks {', '.join(map(str, numbers))}"


def agree(link: Link, shared: Mapping[str, object], own: Any, near: object) -> list[Any]:
    """Every rank's `own`, if all have the same `shared`."""
    notes = link.share({"shared": {name: _short(value) for name, value in shared.items()}, "own": own}, near)
    for rank, note in enumerate(notes):
        if "error" in note:
            raise (TypeError if note["of type"] else ValueError)(f"on rank {rank}, {note['error']}")
    for name in shared:
        holders: dict[str, list[int]] = {}
        for rank, note in enumerate(notes):
            holders.setdefault(note["shared"][name], []).append(rank)
        if len(holders) > 1:
            found = "; ".join(f"{value} on {_ranks(ranks)}" for value, ranks in holders.items())
            raise ValueError(f"{name} must be the same on every rank, got {found}")
    return [note["own"] for note in notes]
