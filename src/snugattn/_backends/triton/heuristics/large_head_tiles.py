"""The tiles of a large head's backward kernels: a first choice, then smaller ones in case it does not fit."""

from ...._core.problem import Problem
from ...._hardware import cards
from ...._hardware.devices import Device
from ...runtime.kernel_set import KernelRole
from ..variant import Role, Tile

# Queries x keys, and the features of each step.
_HOPPER_SCORES = Tile(128, 128, 4, 3, features=64)
_SCORES = (Tile(128, 128, 8, 3, features=32), Tile(128, 128, 8, 2, features=32), Tile(64, 64, 4, 2, features=32))
# The rows that a CTA owns x those that each step sums, and the features that it owns.
_HOPPER_WIDE_PRODUCTS = Tile(128, 64, 8, 4, features=256)
_HOPPER_PRODUCTS = Tile(128, 64, 4, 3, features=128)
_PRODUCTS = (Tile(128, 32, 8, 3, features=128), Tile(128, 32, 8, 2, features=128), Tile(64, 32, 4, 2, features=64))
_LAST_RESORT = Tile(32, 32, 4, 1, features=32)


def _on_hopper(role: KernelRole, problem: Problem) -> Tile:
    if role is Role.D_SCORES:
        return _HOPPER_SCORES
    wide = _HOPPER_WIDE_PRODUCTS
    return wide if problem.head_size % wide.features == problem.value_size % wide.features == 0 else _HOPPER_PRODUCTS


def tiles(role: KernelRole, problem: Problem, device: Device) -> list[Tile]:
    found = [*(_SCORES if role is Role.D_SCORES else _PRODUCTS), _LAST_RESORT]
    if device.target == cards.TURING:  # no copy is asynchronous there, so a third stage would only take memory
        return [tile for tile in found if tile.stages <= 2]
    return [_on_hopper(role, problem), *found] if device.target == "sm_90" else found
