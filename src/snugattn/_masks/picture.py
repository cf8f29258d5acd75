"""A mask as a small picture, in characters or in SVG. Queries run down it, and keys across."""

import torch

from .._core.visibility import Visibility, dense_rows

_MOST_CELLS = 32
_SAMPLES = 16  # queries looked at for each row of cells, which keeps a long mask's picture linear in cost
_SHADES = "·░▒▓█"
_CELL_PIXELS = 8


def _edges(length: int, step: int) -> list[int]:
    return [*range(0, length, step), length]


def shares(
    visibility: Visibility, scores: tuple[int, ...], place: tuple[int, int], device: torch.device
) -> list[list[float]]:
    """The visible share of each cell of the picture of one (batch, head), row by row."""
    queries, keys = scores[2:]
    # Cells are square unless that would leave an axis with very few.
    square = -(-max(queries, keys) // _MOST_CELLS)
    down, across = (max(min(square, length // 4), 1) for length in (queries, keys))
    columns = torch.tensor(_edges(keys, across), device="cpu")
    found = []
    for first in range(0, queries, down):
        rows = torch.arange(first, min(first + down, queries), -(-down // _SAMPLES), device=device)
        visible = dense_rows(visibility, rows, queries, keys, scores[:2])
        for name, index in zip(("batch", "head"), place, strict=True):
            if len(visible) != 1 and index >= len(visible):
                raise ValueError(f"{name} must be below the mask's {len(visible)}, got {index}")
            visible = visible[index if len(visible) != 1 else 0]
        counts = torch.nn.functional.pad(visible.sum(0).cpu().cumsum(0), (1, 0))
        found.append((counts[columns].diff().double() / (columns.diff() * len(rows))).tolist())
    return found


class Picture:
    """A mask's picture, which prints in a terminal and draws itself in a notebook."""

    def __init__(self, title: str, cells: list[list[float]]) -> None:
        self._title = title
        self._cells = cells

    def __repr__(self) -> str:
        def shade(share: float) -> str:
            return {0.0: _SHADES[0] + " ", 1.0: _SHADES[-1] * 2}.get(share) or _SHADES[1 + int(share * 3)] * 2

        return "\n".join([self._title, *("".join(map(shade, row)).rstrip() for row in self._cells)])

    def _repr_svg_(self) -> str:
        rows, columns = len(self._cells), max(map(len, self._cells), default=0)
        squares = "".join(
            f'<rect x="{x}" y="{y}" width="1" height="1" fill-opacity="{0.15 + 0.85 * share:.2f}"/>'
            for y, row in enumerate(self._cells)
            for x, share in enumerate(row)
            if share
        )
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{columns * _CELL_PIXELS}" height="{rows * _CELL_PIXELS}" '
            f'viewBox="0 0 {columns} {rows}" shape-rendering="crispEdges"><title>{self._title}</title>'
            f'<rect width="{columns}" height="{rows}" fill="#eef2f6"/><g fill="#1f5c99">{squares}</g></svg>'
        )
