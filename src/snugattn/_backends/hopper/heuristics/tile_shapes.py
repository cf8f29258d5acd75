"""The tiles that a head allows, from what a CTA's registers and shared memory hold. Timed on Hopper with Triton 3.6."""

from typing import NamedTuple

from ...triton.variant import INT8_FEATURES, Build, Tile, Variant, pieces
from ..roles import HopperRole

ROWS = 64  # the M of one wgmma, and so the rows that a consumer warpgroup owns
SCANNED_KEYS = 2048  # of a padding mask, in each step of the kernel that makes the table of work tiles
_SHARED_BYTES = 227 * 1024 - 1024  # less the barriers and what Triton adds
_FORWARD_BYTES = _SHARED_BYTES - 5 * 1024  # less the key rows, and the scratch through which the output is stored
_SPARE_REGISTERS = 26  # of a thread, beside its tiles
_OPTION_REGISTERS = 8  # that a window or a key row takes in backward
_STAGING_BYTES = 2 * ROWS * ROWS * 4
_WIDE_CHUNK = 128  # features in each stage of a wide head's keys
_FOLLOWER_COLUMNS = 256  # of a wide head's output

Widths = tuple[int, int]  # of a head's pieces


class Form(NamedTuple):
    """The constexprs that follow from a build. `HopperSpec`, in kernels/spec.py, describes each."""

    qk: Widths
    v: Widths
    output: Widths
    warpgroups: int
    rows_in_registers: bool
    dq_chunk: int = 0
    dq_by_tma: bool = False
    dq_by_consumers: bool = False
    loads_base_early: bool = False


def padding_masks(variant: Variant) -> int:
    """The number of masks that are no block-sparse layout. The Gluon kernels take them only if each has one row."""
    return sum(kind.block == 1 for kind in variant.masks)


def has_layout(variant: Variant) -> bool:
    return len(variant.masks) > padding_masks(variant)


def _unpieced(size: int) -> Widths:
    """A head's pieces. Up to 64 it is one, padded: narrow ones cost more in instructions and copies than they save."""
    return (ROWS, 0) if size <= ROWS else pieces(size)


def _widths(variant: Variant) -> tuple[Widths, Widths]:
    qk = pieces(variant.head_size, INT8_FEATURES) if variant.int8 else _unpieced(variant.head_size)
    return qk, _unpieced(variant.value_size)


def _held_registers(*sizes: int) -> int:
    return sum(-(-size // 16) * 4 for size in sizes)


def _adds_dq_by_tma(variant: Variant) -> bool:
    """Whether dQ is added through shared memory by TMA: where its additions are the limit, and there is room."""
    narrow = 48 < variant.head_size <= 96 and variant.value_size <= 96
    return narrow and not variant.one_key_tile


def forward_tile(variant: Variant, most_warpgroups: int = 3) -> Tile:
    """Forward's tile. Three warpgroups keep the tensor cores busier than two, if each has enough registers."""
    qk, v = _widths(variant)
    warpgroups = most_warpgroups if variant.head_size <= 96 and variant.value_size <= ROWS else 2
    room = _FORWARD_BYTES - warpgroups * ROWS * 2 * sum(qk)
    keys = 128 if warpgroups * 128 * 2 * sum(qk + v) <= room and sum(v) <= 192 else 64
    stages = warpgroups if variant.splits_keys else 2
    return Tile(warpgroups * ROWS, keys, 4 * (warpgroups + 1), stages, registers=160 if warpgroups == 3 else 240)


def wide_forward_tile(variant: Variant) -> Tile:
    """The tile of kernels/forward_wide.py, whose stages are the chunks of one tile of keys."""
    return Tile(ROWS, ROWS, 12, stages=-(-variant.head_size // _WIDE_CHUNK), registers=240)


def short_forward_tile(variant: Variant) -> Tile:
    """Forward's tile for short main loops.

    Fewer keys at each step waste less at a ragged end or a diagonal, and leave room to fetch the next work tile's.
    """
    qk, v = _widths(variant)
    room = _FORWARD_BYTES - 2 * ROWS * 2 * sum(qk)
    return forward_tile(variant, 2)._replace(keys=ROWS, stages=min(room // (ROWS * 2 * sum(qk + v)), 4))


def can_split_keys(variant: Variant) -> bool:
    """Whether there is room to combine the warpgroups' results. A causal mask has short tiles to end with instead."""
    (qk, v), tile = _widths(variant), forward_tile(variant._replace(splits_keys=True))
    tiles = 2 * (tile.queries * sum(qk) + tile.stages * tile.keys * sum(qk + v))
    is_dense = not (variant.right or variant.left or variant.packed or variant.masks)
    return is_dense and tiles + 4 * (tile.queries - ROWS) * (sum(v) + 10) <= _FORWARD_BYTES


def _dq_chunk(variant: Variant) -> int:
    """The features of dQ that are computed at a time: few where the dK/dV warpgroups need every spare register."""
    qk, v = _widths(variant)
    return 32 if 192 < sum(qk + v) <= 256 else ROWS


def _dq_by_consumers(variant: Variant) -> bool:
    """Whether the consumers compute dQ. The producer's small chunks of it would saturate shared memory."""
    qk, v = _widths(variant)
    return qk == (2 * ROWS, 0) and sum(v) <= 2 * ROWS and _dq_chunk(variant) < ROWS


def backward_tile(variant: Variant) -> Tile:
    """Backward's tile.

    Its three warpgroups share 504 registers a thread. The producer needs 24 only to load, 56 for dQ in chunks
    of 32 features, and 72 for 64.
    """
    qk, v = _widths(variant)
    features = sum(qk + v)
    keys = ROWS if features > 256 else 2 * ROWS
    if _dq_by_consumers(variant):
        return Tile(ROWS, keys, 12, stages=3, registers=240)
    room = _SHARED_BYTES - _STAGING_BYTES * _adds_dq_by_tma(variant) - keys * 2 * features
    stages = min(room // (ROWS * (2 * features + 2 * keys + 16)), 4)  # rows, dS, and lse_delta
    return Tile(ROWS, keys, 12, stages, registers=232 if keys == ROWS else 224 if _dq_chunk(variant) == 32 else 216)


def form_of(build: Build) -> Form:
    role, variant, tile = build
    qk, v = _widths(variant)
    spare = (tile.registers or 0) - _SPARE_REGISTERS
    if role is HopperRole.WIDE_FORWARD:
        v = (_FOLLOWER_COLUMNS, max(1 << (variant.value_size - _FOLLOWER_COLUMNS - 1).bit_length(), ROWS))
        return Form((_WIDE_CHUNK, 0), v, v, 2, rows_in_registers=False)
    if role is HopperRole.FORWARD:
        v = pieces(variant.value_size)  # which leaves a head of 40 room for its queries
        output = (v[0], 8) if v[0] + 8 == variant.value_size else v
        spare -= 3 * tile.keys // 4 + sum(output) // 2  # scores, weights and the output
        return Form(qk, v, output, tile.queries // ROWS, variant.int8 or _held_registers(variant.head_size) <= spare)
    spare -= ROWS + sum(qk + v) // 2  # scores, dP, dK and dV
    spare -= _OPTION_REGISTERS * (variant.left + bool(variant.masks or variant.bias))
    held, by_consumers = _held_registers(variant.head_size, variant.value_size), _dq_by_consumers(variant)
    holds = held <= spare
    is_crowded = variant.softcap and bool(variant.masks or variant.bias)  # an early load spills from Triton 3.8 on
    early = (by_consumers and not is_crowded) or spare - held * holds >= ROWS // 4
    return Form(qk, v, v, 2, holds, _dq_chunk(variant), _adds_dq_by_tma(variant), by_consumers, early)
