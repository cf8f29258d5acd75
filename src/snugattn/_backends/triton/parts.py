"""How work is shared among programs, and in what order they start. Pure, and no cause of a compile."""

from collections.abc import Mapping
from typing import NamedTuple

from ..._hardware.devices import Device
from ..._problem import Problem
from .variant import BACKWARDS, Build, Role, Tile

_QUERIES_WORTH_A_PART = 512  # fewer do not repay the kernel that adds the parts (H200)
_QUERIES_WORTH_A_HEADS_PART = 64
_KEYS_WORTH_A_PART = 64
_KEYS_IN_A_LONG_PART = 256
_WIDE_ROW_BYTES = 256
_LARGE_TILE_BYTES = 32 * 1024
_BYTES_WORTH_MERGING = 48 * 1024  # of keys that splitting spares each program (H100)
_MOST_KEY_PARTS = 128  # see kernels/decode.py
_TILE_ROWS = 128  # a tile sees this many keys, however narrow the band


class Parts(NamedTuple):
    """How a problem's work is shared out, where its tiles alone would not fill the card."""

    members: int = 1  # heads of a group in one decoding tile
    keys: int = 1  # into how many parts decoding cuts the keys
    queries: int = 1  # and the dK/dV pass the queries, or a group's heads
    abreast: int = 1  # key heads whose programs take turns in the grid
    processors: int = 3  # for a kernel that keeps one program on each


def sequence_queries(problem: Problem) -> int:
    """On average. A packing has two sequences of its own, which are usually empty."""
    return -(-problem.queries // max(problem.packed - 2, 1))


def members_in(problem: Problem, rows: int) -> int:
    """As many heads as fit a tile with all their queries, and can share a list."""
    if any(mask.strides[1] for mask in problem.masks):
        return 1
    return divisor(problem.group, rows // sequence_queries(problem))


def row_bytes(problem: Problem) -> int:
    return problem.widest_head * problem.dtype.itemsize


def divisor(number: int, most: int) -> int:
    """The largest that is not above `most`."""
    return next((count for count in range(min(most, number), 1, -1) if number % count == 0), 1)


def _abreast(problem: Problem, device: Device) -> int:
    """Tiles of unequal length end best if the short ones of all heads come last. But only so many heads' keys stay in
    the cache."""
    keys = min(problem.keys_in_band, problem.keys // max(problem.packed - 2, 1))
    head_bytes = (
        problem.group * max(keys, _TILE_ROWS) * (problem.head_size + problem.value_size) * problem.dtype.itemsize
    )
    return divisor(problem.batches * problem.key_heads, device.cache_bytes // 3 // head_bytes)


def query_tiles(problem: Problem, rows: int) -> int:
    """Over all batches and heads."""
    return problem.batches * problem.heads * -(-problem.queries // rows)


def key_tiles(problem: Problem, rows: int) -> int:
    """Over all batches and key heads."""
    return problem.batches * problem.key_heads * -(-problem.keys // rows)


def room_for_parts(problem: Problem, device: Device, programs: int) -> int:
    """Into how many each of a dK/dV pass's programs may be cut. Under a causal mask half of them end early (H100)."""
    return (
        round(1.5 * device.processors / programs) if problem.options.band.has_right else device.processors // programs
    )


def _query_parts(problem: Problem, room: int) -> int:
    """A group's heads are dealt out first, since that spares a program the start of each one's walk."""
    group, rows = problem.group, problem.queries * problem.group
    most = max(min(3 * room // 2, rows // _QUERIES_WORTH_A_HEADS_PART), 1)
    if most < group:
        return -(-group // -(-group // most))  # the fewest with which no part has more heads
    return group * max(min(room, rows // _QUERIES_WORTH_A_PART) // group, 1)


def _sequences(problem: Problem) -> int:
    return max(problem.packed - 2, problem.batches)


def _decoding_programs(problem: Problem, rows: int) -> int:
    """Before the keys are cut."""
    members = members_in(problem, rows)
    return _sequences(problem) * problem.heads // members * -(-sequence_queries(problem) * members // rows)


def _share_of_one_wave(programs: int, device: Device) -> float:
    """Of the processors that have work, if each gets one part at most. 0 if the programs are too many for that."""
    return device.processors // programs * programs / device.processors


def _large_tiles_fill(programs: int, device: Device) -> bool:
    """A tile of 32 KiB has a processor to itself, and draws all the memory's bandwidth from 0.6 of them (H200)."""
    return _share_of_one_wave(programs, device) >= 0.6


def _has_long_parts(programs: int, keys: int, device: Device, waves: int) -> bool:
    return programs * keys >= waves * device.processors * _KEYS_IN_A_LONG_PART


def suits_large_tiles(problem: Problem, device: Device, rows: int) -> bool:
    """Whether one wave of them would fill the card, with enough keys for each."""
    programs = _decoding_programs(problem, rows)
    long = _has_long_parts(programs, problem.keys_in_band, device, 1)
    return long and not problem.ragged and _large_tiles_fill(programs, device)


def _decoding_waves(problem: Problem, device: Device, programs: int, keys: int, step: int) -> int:
    """How many programs to a processor draw all of the memory's bandwidth (H200)."""
    if problem.ragged or problem.masks:  # sequences of unknown lengths need more, to even out
        return 4 if problem.ragged else 3
    if step * row_bytes(problem) >= _LARGE_TILE_BYTES:
        enough = _large_tiles_fill(programs, device)
    elif row_bytes(problem) >= _WIDE_ROW_BYTES:
        enough = _share_of_one_wave(programs, device) >= 0.9
    elif step >= _TILE_ROWS:
        enough = programs >= 0.9 * device.processors  # a second wave would gain less than merging costs
    else:
        return 2
    return 1 if enough or not _has_long_parts(programs, keys, device, 2) else 2


def _key_parts(problem: Problem, device: Device, tile: Tile) -> int:
    programs = _decoding_programs(problem, tile.queries)
    keys = min(problem.keys_in_band, problem.keys * problem.batches // _sequences(problem))
    room = _decoding_waves(problem, device, programs, keys, tile.keys) * device.processors // programs
    parts = max(min(room, keys // _KEYS_WORTH_A_PART, _MOST_KEY_PARTS), 1)
    return parts if (keys - keys // parts) * row_bytes(problem) >= _BYTES_WORTH_MERGING else 1


def parts_of(problem: Problem, device: Device, builds: Mapping[Role, Build]) -> Parts:
    members = key_parts = query_parts = 1
    if Role.DECODE in builds:
        tile = builds[Role.DECODE].tile
        members, key_parts = members_in(problem, tile.queries), _key_parts(problem, device, tile)
    for role in builds.keys() & BACKWARDS:
        programs = key_tiles(problem, builds[role].tile.of_key_pass().keys)
        query_parts = _query_parts(problem, room_for_parts(problem, device, programs))
    return Parts(members, key_parts, max(query_parts, 1), _abreast(problem, device), device.processors)
