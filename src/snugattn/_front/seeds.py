"""Draws dropout's seed for a GPU without a launch, by working out on the host what `dropout.draw_seed` would give.

PyTorch's CUDA generator is a key and an offset for Philox-4x32-10, and a launch only moves the offset. So seeds,
checkpointing, CUDA graphs and compiled code all see the same stream, whichever of the two ways a call draws.
"""

from __future__ import annotations

import functools
import struct

import torch
from torch import Tensor

from .._backends import dropout
from .._core import mask_cache

_WORD = (1 << 32) - 1
_BOTH = 1 << 64 | 1  # the seed's two words come from two threads, whose Philox runs side by side in one integer
_LOW_WORDS = _WORD * _BOTH
_MULTIPLIERS, _KEY_STEPS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)
_OFFSETS_PER_LAUNCH = 4
_SEED = struct.Struct("2i")


@functools.lru_cache(16)
def _round_keys(key: int) -> list[tuple[int, int]]:
    return [
        ((key + turn * _KEY_STEPS[0] & _WORD) * _BOTH, ((key >> 32) + turn * _KEY_STEPS[1] & _WORD) * _BOTH)
        for turn in range(10)
    ]


def philox(key: int, counter: int) -> tuple[int, int]:
    """The first 64 bits of Philox's block with this counter, for threads 0 and 1."""
    a, b, c, d = (counter & _WORD) * _BOTH, (counter >> 32) * _BOTH, 1 << 64, 0
    first, second = _MULTIPLIERS
    for low, high in _round_keys(key):
        of_a, of_c = a * first, c * second
        a, b, c, d = (of_c >> 32 ^ b ^ low) & _LOW_WORDS, of_c, (of_a >> 32 ^ d ^ high) & _LOW_WORDS, of_a
    blocks = a << 32 | b & _LOW_WORDS
    return blocks & (1 << 64) - 1, blocks >> 64


def draw_on_host(device: torch.device) -> Tensor:
    """The next seed of the device's generator. Only a captured graph, whose replays draw anew, has it on the GPU."""
    if device.type != "cuda" or mask_cache.capturing(device):
        return dropout.draw_seed(device)
    generator = torch.cuda.default_generators[device.index]
    offset = generator.get_offset()
    generator.set_offset(offset + _OFFSETS_PER_LAUNCH)
    low, high = philox(generator.initial_seed(), offset // _OFFSETS_PER_LAUNCH)
    return torch.frombuffer(bytearray(_SEED.pack(low % _WORD - (1 << 31), high % _WORD - (1 << 31))), dtype=torch.int32)
