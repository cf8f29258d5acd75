"""Causal masks and sliding windows, which depend only on how far a key is from the diagonal."""

from dataclasses import dataclass

from .._core import validate
from .._core.visibility import FAR, Band, Visibility, changed
from .base import Mask


def _check_align(align: str) -> None:
    if align not in ("top_left", "bottom_right"):
        raise ValueError(f"align must be 'top_left' or 'bottom_right', got {align!r}")


def _within(visibility: Visibility, left: int, right: int, align: str) -> Visibility:
    band = visibility.band
    if align == "top_left":
        band = Band(min(band.left, left), min(band.right, right), band.end_left, band.end_right)
    else:
        band = Band(band.left, band.right, min(band.end_left, left), min(band.end_right, right))
    return changed(visibility, band=band)


@dataclass(frozen=True)
class Causal(Mask):
    """Query i sees key j when j <= i ("top_left") or when j <= i + Lk - Lq ("bottom_right").

    The two differ only when the lengths do. PyTorch's `is_causal` is "top_left"; queries that follow a cache of
    earlier keys want "bottom_right".
    """

    align: str = "top_left"
    _is_band = True

    def __post_init__(self) -> None:
        _check_align(self.align)

    def _narrow(self, visibility: Visibility, queries: int, keys: int) -> Visibility:
        if self.align == "bottom_right" and queries == 1:
            return visibility  # the last query sees every key
        return _within(visibility, FAR, 0, self.align)


@dataclass(frozen=True)
class Window(Mask):
    """Query i sees key j when i - left <= j <= i + right. None is no bound, and "bottom_right" adds Lk - Lq to i.

    Neither side counts the query's own position, so `Window(1023, 0)` is the last 1024 keys.
    """

    left: int | None
    right: int | None
    align: str = "top_left"
    _is_band = True

    def __post_init__(self) -> None:
        _check_align(self.align)
        for name, side in (("left", self.left), ("right", self.right)):
            if side is not None:
                validate.count(name, side, "; None means no bound")

    def _narrow(self, visibility: Visibility, queries: int, keys: int) -> Visibility:
        left, right = (FAR if side is None else int(side) for side in (self.left, self.right))
        return _within(visibility, left, right, self.align)
