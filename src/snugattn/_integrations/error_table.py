"""The errors that int8 made, by kind of call, and their table. `snugattn run` prints it where torch is not loaded."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

_COLUMNS = ("layer", "B x H x Lq x Lk x D", "calls", "mean", "worst", "in")
_WORST_LAYERS = 5


@dataclass
class Row:
    """The calls of one kind that permitted int8. Errors are relative L2 errors of the output."""

    layer: str  # its class, or "" if the calls came from no module
    shape: str  # of the first call
    why_exact: str  # or "" if int8 served them
    varies: bool = False  # the calls have several shapes
    calls: int = 0
    total: float = 0.0  # the sum of the errors
    worst: dict[str, float] = field(default_factory=dict)  # by the layer's name

    def add(self, calls: int, total: float, worst: dict[str, float]) -> None:
        self.calls += calls
        self.total += total
        for name, error in worst.items():
            self.worst[name] = max(error, self.worst.get(name, 0.0))


def merged(rows: Iterable[Row]) -> list[Row]:
    """Joins the rows that read alike, as those of several processes do."""
    found: dict[tuple[str, str, str], Row] = {}
    for row in rows:
        key = row.layer, row.shape, row.why_exact
        joined = found.setdefault(key, Row(*key))
        joined.varies |= row.varies
        joined.add(row.calls, row.total, row.worst)
    return list(found.values())


def is_sound(rows: list[Row]) -> bool:
    """Whether int8 served some call, and every error is finite."""
    return any(row.worst for row in rows) and all(math.isfinite(row.total) for row in rows)


def _cells(row: Row) -> list[str]:
    start = [row.layer, "~" * row.varies + row.shape, f"{row.calls:,}"]
    if row.why_exact:
        return [*start, "exact", "", f"because {row.why_exact}"]
    name = max(row.worst, key=row.worst.__getitem__)
    return [*start, f"{row.total / row.calls:.1e}", f"{row.worst[name]:.1e}", name]


def lines(rows: Iterable[Row]) -> list[str]:
    """The table, with the largest errors first."""
    ordered = sorted(merged(rows), key=lambda row: (-max(row.worst.values(), default=-1.0), -row.calls))
    if not ordered:
        return ["no error was measured, since snugattn served no call that permitted int8"]
    cells = [list(_COLUMNS), *map(_cells, ordered)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    table = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    found = ["the relative L2 error of int8 against the exact kernel, in the calls that permitted it:", *table]
    every = Row("", "", "")
    for row in ordered:
        every.add(0, 0.0, {name: error for name, error in row.worst.items() if name})
    if len(every.worst) > 1:
        names = sorted(every.worst, key=every.worst.__getitem__, reverse=True)[:_WORST_LAYERS]
        found.append(f"the worst layers: {', '.join(f'{name} ({every.worst[name]:.1e})' for name in names)}")
    return found
