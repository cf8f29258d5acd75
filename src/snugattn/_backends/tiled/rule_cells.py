"""Finds the square cells of the scores that a mask function leaves empty or full, and keeps them for later calls."""

from __future__ import annotations

import threading
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._core import mask_cache
from ..._core.functions import recording
from ..._core.functions.recording import Recording
from ..._core.problem import Problem, is_worth_a_copy

_LEAST_SIDE = {True: 64, False: 128}  # by whether the call is on the host
_CELLS_PER_TOKEN = 16  # at most. Very long calls get larger cells, which keeps the memory linear
_ELEMENTS_AT_ONCE = 1 << 21
_MOST_KEPT = 32


class Cells(NamedTuple):
    """Two bool tensors on the host, (B or 1, H or 1, query cells, key cells)."""

    some: Tensor  # the function shows some of the cell
    full: Tensor
    side: int


_kept: dict[object, tuple[tuple[Tensor, ...], Cells]] = {}  # with copies of the tensors that they were found for
_lock = threading.Lock()


def _any_by_cell(flags: Tensor, side: int) -> Tensor:
    """Whether each cell along the keys has a true flag, in any of the rows."""
    columns = flags.view(torch.uint8).amax(2)
    return pad(columns, (0, -columns.shape[2] % side)).view(*columns.shape[:2], -1, side).amax(3).bool()


def _find(rule: Recording, sizes: tuple[int, ...], side: int, device: torch.device) -> Cells:
    batches, heads, queries, keys = (torch.arange(size, device=device) for size in sizes)
    shape = (*sizes[:2], -(-sizes[2] // side), -(-sizes[3] // side))
    shown, hidden = (torch.zeros(shape, dtype=torch.bool, device=device) for _ in range(2))
    step = max(_ELEMENTS_AT_ONCE // (sizes[0] * sizes[1] * sizes[3]), 1)
    for cell, whole in enumerate(queries.split(side)):
        for rows in whole.split(step):
            visible = recording.visible_by(rule, recording.index_grid(batches, heads, rows, keys))
            visible = visible.expand(-1, -1, -1, sizes[3])
            shown[:, :, cell] |= _any_by_cell(visible, side)
            hidden[:, :, cell] |= _any_by_cell(~visible, side)
    return Cells(shown.cpu(), ~hidden.cpu(), side)


def cells_of(rule: Recording, problem: Problem, device: torch.device) -> Cells | None:
    """The cells, or None if they would not pay, or if every call would have to wait for a GPU to know them.

    Kept cells serve any call whose captured tensors have the same values, however those were changed in between.
    """
    on_host, tensors = device.type == "cpu", rule.captured.tensors
    side = _LEAST_SIDE[on_host]
    while _CELLS_PER_TOKEN * side * side < min(problem.queries, problem.keys):
        side *= 2
    if min(problem.queries, problem.keys) <= side or (tensors and not on_host):
        return None
    sizes = (*problem.rule_heads, problem.queries, problem.keys)
    key = rule.text, rule.captured[1:], sizes, device, *[(x.shape, x.dtype) for x in tensors]
    if (known := _kept.get(key)) is not None and all(map(torch.equal, known[0], tensors)):
        return known[1]
    if mask_cache.capturing(device):
        return None
    found = _find(rule, sizes, side, device)
    if is_worth_a_copy(tensors, problem.tokens):
        with _lock:
            _kept[key] = tuple(tensor.clone() for tensor in tensors), found
            if len(_kept) > _MOST_KEPT:
                del _kept[next(iter(_kept))]
    return found
