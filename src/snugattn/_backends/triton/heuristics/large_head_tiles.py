"""The tiles of a large head's backward kernels: a first choice, then smaller ones in case it does not fit.

The scores' tile is queries x keys, with the features of each step. The products' is the rows that a CTA owns x those
that each step sums, with the features that it owns. From Ampere on, the first choices let two CTAs share an SM, so
that one's matmuls hide the other's loads and stores. Only Hopper's have been timed (H200).
"""

from typing import NamedTuple

from ...._hardware import cards
from ...._hardware.devices import Device
from ...runtime.kernel_set import KernelRole
from ..variant import Role, Tile


class _Tiles(NamedTuple):
    scores: Tile
    products: Tile


# Products of 256 features are 2% faster over one long sequence, and 12% slower under a causal mask.
_HOPPER = _Tiles(Tile(128, 128, 8, 3, registers=128, features=64), Tile(128, 64, 4, 3, features=128))
_AMPERE = _Tiles(Tile(128, 128, 4, 4, features=32), Tile(128, 32, 4, 4, features=128))
_WITHOUT_ASYNCHRONOUS_COPIES = _Tiles(Tile(128, 128, 8, 2, features=32), Tile(128, 32, 8, 2, features=128))
_SMALLER = (
    _Tiles(Tile(64, 64, 4, 2, features=32), Tile(64, 32, 4, 2, features=64)),
    _Tiles(*[Tile(32, 32, 4, 1, features=32)] * 2),
)


def tiles(role: KernelRole, device: Device) -> list[Tile]:
    found = [_WITHOUT_ASYNCHRONOUS_COPIES, *_SMALLER]
    if device.is_nvidia and device.target != cards.TURING:
        found.insert(0, _HOPPER if device.target == "sm_90" else _AMPERE)
    return [pair.scores if role is Role.D_SCORES else pair.products for pair in found]
