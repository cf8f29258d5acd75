"""Keeps a mask function's block lists from call to call.

Nothing on the host tells of every change to a captured tensor, and asking the GPU would wait. So the lists are kept
with a copy of each tensor that they depend on. Every pass compares those on the GPU (kernels/note_changes.py), and the
kernel that builds the lists ends at once if nothing has changed. That holds in the replay of a CUDA graph too.

Since passes write to kept lists, each thread, stream and CUDA graph has its own.
"""

from __future__ import annotations

import math
import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from ...._compat import torch_internals
from ...._core import mask_cache, memory_order
from ...._core.problem import is_worth_a_copy
from ...runtime import cuda_driver

# Beyond so many bytes the lists that were used longest ago are dropped, within these limits on their number.
_MOST_BYTES = 64 << 20
_ALWAYS_KEPT, _MOST_KEPT = 12, 512
_ALIGNMENT = 16  # bytes

Comparison = tuple[Tensor, Tensor, int, int]  # a tensor's bytes, their copy, their number, and the CTAs for them


class _Kept:
    """Block lists, an int32 that counts their tensors' changes, and copies of those tensors. All start as zeros."""

    def __init__(self, words: int, watched: Sequence[Tensor], device: torch.device, lasts: bool) -> None:
        sizes = [-(-size // _ALIGNMENT) * _ALIGNMENT for size in (4 * words, 4, *map(len, watched))]
        self.bytes, self.is_built = sum(sizes), False
        with torch.inference_mode(False):
            memory = (_lasting_bytes if lasts else _bytes)(self.bytes, device).zero_()
            lists, version, *self.copies = memory.split(sizes)
            self.lists, self.version = lists.view(torch.int32), version.view(torch.int32)

    def builds(self) -> Iterator[None]:
        """Yields once if the builder must be launched. Only after that do the lists count as built."""
        if self.copies or not self.is_built:
            yield
        self.is_built = True


def _bytes(count: int, device: torch.device) -> Tensor:
    return torch.empty(count, dtype=torch.uint8, device=device)


def _lasting_bytes(count: int, device: torch.device) -> Tensor:
    """Memory that may outlive the call.

    torch.compile warms its CUDA graphs up on a side stream, in a pool where nothing may stay. Another thread, on the
    default stream, allocates outside that pool.
    """
    if device.type != "cuda" or (stream := torch.cuda.current_stream(device)) == torch.cuda.default_stream(device):
        return _bytes(count, device)
    with ThreadPoolExecutor(1) as pool:
        memory = pool.submit(_bytes, count, device).result()
    stream.wait_stream(torch.cuda.default_stream(device))
    memory.record_stream(stream)
    return memory


_kept: OrderedDict[tuple[Hashable, Hashable], _Kept] = OrderedDict()  # by what they list, and by their owner
_in_graphs: dict[tuple[Hashable, Hashable], _Kept] = {}  # a replay may use these at any time
_lock = threading.Lock()


def _make_room() -> None:
    total = sum(kept.bytes for kept in _kept.values())
    while len(_kept) > _MOST_KEPT or (total > _MOST_BYTES and len(_kept) > _ALWAYS_KEPT):
        total -= _kept.popitem(last=False)[1].bytes


def _for_a_graph(key: Hashable, device: torch.device) -> _Kept | None:
    """A graph takes over the lists of its warm-up. Those that watch nothing are never written again, and are shared."""
    own = key, cuda_driver.capture_id(device)
    warm = next((place for place in reversed(_kept) if place[0] == key and _kept[place].is_built), None)
    if own not in _in_graphs and warm is not None:
        _in_graphs[own] = _kept.pop(warm) if _kept[warm].copies else _kept[warm]
    return _in_graphs.get(own)


def _find(key: Hashable, words: int, watched: Sequence[Tensor], device: torch.device) -> _Kept | None:
    with _lock:
        if mask_cache.capturing(device):
            return _for_a_graph(key, device)
        place = key, (threading.get_ident(), device.type == "cuda" and torch_internals.current_stream(device.index))
        if place not in _kept:
            _kept[place] = _Kept(words, watched, device, lasts=True)
            _make_room()
        _kept.move_to_end(place)
        return _kept[place]


def lists_for(
    what: Hashable, shape: Sequence[int], tokens: int, tensors: Sequence[Tensor], device: torch.device, cta_bytes: int
) -> tuple[Tensor, Tensor, list[Comparison], Iterator[None]]:
    """Returns (the lists, their version, the comparisons to launch, an item for any launch of the builder).

    `what` and the tensors decide the lists. Those of tensors that are too large to copy are built at every call.
    """
    compact, words = [*map(memory_order.compact, tensors)], math.prod(shape)
    if is_worth_a_copy(compact, tokens):
        watched = [x.contiguous().view(-1).view(torch.uint8) for x in compact]
        key = what, device, *[(x.shape, own.shape, x.dtype) for x, own in zip(tensors, compact, strict=True)]
        if (kept := _find(key, words, watched, device)) is not None:
            pairs = zip(watched, kept.copies, strict=True)
            comparisons = [(now, copy, now.numel(), -(-now.numel() // cta_bytes)) for now, copy in pairs]
            return kept.lists, kept.version, comparisons, kept.builds()
    once = _Kept(words, (), device, lasts=False)
    return once.lists, once.version, [], once.builds()
