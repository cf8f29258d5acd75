"""Hopper's forward has two consumer warpgroups or three, by what is faster. Tests are too small to reach both so."""

from snugattn._backends.hopper.heuristics import tile_choice
from snugattn._backends.hopper.heuristics.tile_shapes import ROWS

from .caches import forget_plans


def prefer_warpgroups(monkeypatch, count):
    """Makes forward choose that many where it can. Large heads and layouts always have two."""
    monkeypatch.setattr(tile_choice, "_forward_cost", lambda problem, build, _: build.tile.queries != count * ROWS)
    if count == 3:
        monkeypatch.setattr(tile_choice, "is_short", lambda *_: False)
    forget_plans(monkeypatch)
