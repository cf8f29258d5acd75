"""The first choices of tile. Each table lists (the largest head that a tile is for, the tile), smallest first.

Hopper's come from timings with Triton 3.6 on an H200, and for short sequences, the JVP and double backward on an
H100. The portable ones were timed there too, lowered for sm_86, and Turing's with only as many CTAs on an SM as a T4
holds. That is only a proxy for the cards that use them; tools/sweep.py times forward's and backward's on a real one.
Rows between the timed head sizes follow their neighbours and the compiler's count of spilled registers.
"""

from typing import NamedTuple

from ..variant import Tile

Table = tuple[tuple[int, Tile], ...]


class Choices(NamedTuple):
    """A kernel's tables for each kind of problem. Where one has no row for a head, `usual` serves."""

    usual: Table
    large: Table = ()  # enough queries to fill the card with the tallest tile
    few_keys: Table = ()  # many queries over a prompt's worth of keys
    busy: Table = ()  # a bias, a dense mask or dropout competes for registers
    masked: Table = ()  # of those, only a dense mask does
    sparse: Table = ()  # a window, sequences, a layout or padding keep the main loops short
    short: Table = ()  # many sequences a few tiles long: most tiles are edges, so one pipelined loop takes them all
    tiny: Table = ()  # many sequences that would leave most of a usual tile empty
    functions: Table = ()  # a score or mask function
    learning: Table = ()  # a score function's learnt tensors need a gradient


class Family(NamedTuple):
    """The tables for one kind of card, in half precision or in float32."""

    forward: Choices
    backward: Choices
    jvp: Choices
    double_backward: Choices


def _in_one_loop(queries: int, keys: int, warps: int, stages: int, dkdv: tuple[int, int] | None = None) -> Tile:
    return Tile(queries, keys, warps, stages, dkdv, one_loop=True, dkdv_one_loop=dkdv is not None)


_TINY_FORWARD = ((256, _in_one_loop(16, 16, 1, 2)),)
_TINY_BACKWARD = ((160, _in_one_loop(16, 16, 1, 2, (16, 16))), (256, _in_one_loop(16, 16, 2, 2, (16, 16))))
_TINY_FLOAT32_FORWARD = ((96, _in_one_loop(16, 16, 1, 1)),)
_TINY_FLOAT32_BACKWARD = ((64, _in_one_loop(16, 16, 1, 1, (16, 16))), (96, _in_one_loop(16, 16, 2, 1, (16, 16))))

HOPPER_HALF = Family(
    Choices(
        usual=((160, Tile(64, 64, 4, 3)), (256, Tile(64, 32, 4, 2))),
        large=(
            (48, Tile(128, 64, 4, 3)),
            (64, Tile(64, 64, 4, 3, registers=128)),
            (80, Tile(128, 64, 4, 3)),
            (128, Tile(64, 64, 4, 3)),
            (160, Tile(128, 64, 8, 3)),
            (256, Tile(128, 32, 8, 3)),
        ),
        few_keys=((160, Tile(64, 32, 4, 3, one_loop=True)),),
        busy=((64, Tile(64, 64, 4, 3, registers=168)), (96, Tile(64, 64, 4, 3)), (160, Tile(64, 32, 4, 3))),
        sparse=(
            (64, Tile(64, 64, 4, 3, one_loop=True, registers=128)),
            (160, Tile(64, 64, 4, 3, one_loop=True)),
            (256, Tile(128, 32, 8, 3, one_loop=True)),
        ),
        short=((160, _in_one_loop(64, 32, 4, 3)),),
        tiny=_TINY_FORWARD,
        functions=((64, Tile(64, 64, 4, 3, registers=128)), (128, Tile(64, 64, 4, 3)), (160, Tile(64, 32, 4, 3))),
    ),
    Choices(
        usual=(
            (96, Tile(64, 64, 4, 3, (64, 64))),
            (160, Tile(64, 32, 4, 3, (32, 64))),
            (256, Tile(128, 32, 8, 2, (64, 64), one_loop=True, dkdv_one_loop=True)),
        ),
        large=((48, Tile(128, 64, 4, 3, (32, 128))),),
        few_keys=(
            (80, Tile(128, 32, 4, 3, (64, 64), one_loop=True)),
            (160, Tile(64, 32, 4, 3, (32, 64), one_loop=True)),
        ),
        busy=(
            (64, Tile(64, 32, 4, 3, (32, 64), registers=168)),
            (128, Tile(64, 32, 4, 3, (32, 64))),
            (160, Tile(64, 32, 4, 3, (16, 64))),
        ),
        masked=((64, Tile(64, 64, 4, 3, (32, 64), registers=168)),),
        sparse=((64, Tile(64, 64, 4, 3, (32, 64), one_loop=True, dkdv_one_loop=True, registers=168)),),
        short=((128, _in_one_loop(64, 32, 4, 3, (32, 64))),),
        tiny=_TINY_BACKWARD,
        functions=((64, Tile(64, 64, 4, 3, (32, 64), registers=168)), (128, Tile(64, 32, 4, 3, (32, 64)))),
        learning=((64, Tile(64, 32, 4, 3, (32, 64), registers=168)),),
    ),
    Choices(
        usual=(
            (64, Tile(64, 64, 4, 3)),
            (80, Tile(128, 64, 8, 3)),
            (128, Tile(128, 32, 8, 3)),
            (160, Tile(128, 32, 8, 2)),
            (256, Tile(64, 32, 4, 2)),
        )
    ),
    Choices(
        usual=(
            (64, Tile(64, 32, 4, 3, (32, 64))),
            (80, Tile(64, 32, 4, 2, (32, 64))),
            (128, Tile(64, 32, 4, 1, (32, 64))),
            (160, Tile(64, 16, 4, 2, (16, 64))),
            (256, Tile(32, 16, 4, 1, (16, 32))),
        )
    ),
)

HOPPER_FLOAT32 = Family(
    Choices(
        usual=((96, Tile(64, 32, 4, 1)), (128, Tile(32, 32, 4, 1))),
        large=((64, Tile(128, 64, 8, 1)), (96, Tile(128, 64, 8, 3))),
        short=((96, _in_one_loop(64, 32, 4, 1)),),
        tiny=_TINY_FLOAT32_FORWARD,
    ),
    Choices(
        usual=(
            (64, Tile(64, 32, 4, 1, (32, 64))),
            (96, Tile(128, 32, 8, 1, (32, 128))),
            (128, Tile(16, 16, 4, 1, (16, 16))),
        ),
        tiny=_TINY_FLOAT32_BACKWARD,
    ),
    Choices(usual=((64, Tile(64, 32, 4, 1)), (96, Tile(128, 32, 8, 1)))),
    Choices(usual=((64, Tile(64, 32, 4, 1, (16, 64))),)),
)

PORTABLE_HALF = Family(
    Choices(
        usual=((160, Tile(64, 64, 4, 2)), (256, Tile(64, 32, 4, 2))),
        large=((80, Tile(128, 64, 4, 2)), (128, Tile(128, 32, 4, 2))),
        few_keys=((80, Tile(128, 32, 4, 2, one_loop=True)), (160, Tile(64, 32, 4, 2, one_loop=True))),
        busy=((160, Tile(64, 32, 4, 2)),),
        masked=((64, Tile(128, 64, 4, 2)),),
        short=((80, _in_one_loop(64, 32, 4, 2)), (128, _in_one_loop(128, 32, 4, 2))),
        tiny=_TINY_FORWARD,
        functions=((64, Tile(128, 64, 4, 2)), (128, Tile(128, 32, 4, 2)), (160, Tile(64, 32, 4, 2))),
    ),
    Choices(
        usual=(
            (80, Tile(64, 64, 4, 2, (64, 64))),
            (160, Tile(64, 32, 4, 2, (32, 64))),
            (256, Tile(32, 32, 8, 1, (32, 32))),
        ),
        large=((48, Tile(128, 32, 4, 2, (32, 128))),),
        few_keys=(
            (48, Tile(128, 32, 4, 2, (64, 64), one_loop=True)),
            (128, Tile(64, 32, 4, 2, (32, 64), one_loop=True)),
        ),
        busy=((96, Tile(64, 32, 4, 2, (32, 64))), (160, Tile(64, 32, 4, 2, (16, 64)))),
        tiny=_TINY_BACKWARD,
        functions=((128, Tile(64, 32, 4, 2, (32, 64))),),
    ),
    Choices(usual=((64, Tile(128, 32, 4, 2)), (128, Tile(64, 32, 4, 2)), (256, Tile(64, 16, 4, 1)))),
    Choices(
        usual=(
            (80, Tile(64, 32, 4, 2, (32, 64))),
            (128, Tile(64, 16, 4, 2, (16, 64))),
            (256, Tile(32, 16, 4, 1, (16, 32))),
        )
    ),
)

PORTABLE_FLOAT32 = Family(
    Choices(
        usual=((96, Tile(64, 32, 4, 2)), (128, Tile(32, 32, 4, 1))),
        large=((48, Tile(128, 32, 4, 2)),),
        tiny=_TINY_FLOAT32_FORWARD,
    ),
    Choices(
        usual=((96, Tile(64, 16, 4, 1, (16, 64))), (128, Tile(16, 16, 4, 1, (16, 16)))), tiny=_TINY_FLOAT32_BACKWARD
    ),
    Choices(usual=((96, Tile(64, 16, 4, 1)),)),
    Choices(usual=((64, Tile(64, 16, 4, 1, (16, 64))),)),
)

# An SM has 64 KiB of shared memory there, so a tile of four warps should take at most half of that.
TURING_HALF = Family(
    Choices(
        usual=(
            (80, Tile(64, 64, 4, 2)),
            (160, Tile(64, 32, 4, 2)),
            (256, Tile(32, 32, 4, 2)),
        ),
        large=(
            (48, Tile(128, 32, 4, 2, registers=168)),
            (64, Tile(128, 64, 4, 2)),
            (80, Tile(128, 32, 4, 2)),
            (128, Tile(128, 64, 8, 2)),
        ),
        few_keys=((80, Tile(128, 16, 4, 2, one_loop=True)), (160, Tile(64, 32, 4, 2, one_loop=True))),
        busy=((64, Tile(64, 64, 4, 2)), (128, Tile(64, 32, 4, 2)), (160, Tile(64, 16, 4, 2))),
        sparse=((64, Tile(64, 64, 4, 2, one_loop=True)), (128, Tile(64, 32, 4, 2, one_loop=True))),
        short=((128, _in_one_loop(64, 32, 4, 2)),),
        tiny=_TINY_FORWARD,
    ),
    Choices(
        usual=(
            (96, Tile(64, 32, 4, 2, (32, 64))),
            (128, _in_one_loop(64, 32, 4, 2, (32, 64))),
            (160, Tile(64, 16, 4, 2, (16, 64))),
            (256, Tile(32, 16, 4, 2, (16, 32))),
        ),
        large=((48, Tile(128, 32, 4, 2, (16, 128))),),
        few_keys=((96, Tile(64, 16, 4, 2, (32, 64), one_loop=True)), (128, _in_one_loop(64, 32, 4, 2, (32, 64)))),
        short=((64, _in_one_loop(32, 32, 2, 2, (32, 32))),),
        tiny=_TINY_BACKWARD,
    ),
    Choices(usual=((64, Tile(64, 32, 4, 2)), (128, Tile(64, 16, 4, 2)), (256, Tile(16, 16, 4, 1)))),
    Choices(
        usual=(
            (80, Tile(64, 16, 4, 2, (16, 64))),
            (128, Tile(32, 16, 4, 2, (16, 32))),
            (256, Tile(16, 16, 4, 1, (16, 16))),
        )
    ),
)
