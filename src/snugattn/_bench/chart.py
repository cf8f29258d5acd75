"""The benchmark's ratios as a chart."""

from pathlib import Path
from typing import NamedTuple

from .report import Data, machine_line
from .workloads import MODES

_SERIES = (("whole job", 0.0, "#4d9a6a"), ("forward", -0.19, "#8fb8de"), ("training", 0.19, "#1f5c99"))
_LOSS = "#c62828"


class _Bar(NamedTuple):
    ratio: float
    peer: str = ""


def _lines(results: Data) -> list[tuple[str, dict[str, _Bar]]]:
    """Each line's name, and its bars by series."""
    lines = [
        (f"{job['name']} ({way})", {"whole job": _Bar(race["ratio"])})
        for job in results["jobs"]
        for way, race in job["ways"].items()
    ]
    for row in results["rows"]:
        races = {mode: row[mode] for mode in MODES if row.get(mode, {}).get("fastest_peer")}
        lines.append((row["name"], {mode: _Bar(x["ratio"]["own"], x["fastest_peer"]) for mode, x in races.items()}))
    return lines


def save_chart(results: Data, path: Path) -> None:
    """Draws the ratios as bars from 1. The axis is logarithmic, so twice as fast is as long as twice as slow."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    lines = _lines(results)
    figure = Figure(figsize=(8, 2 + 0.34 * len(lines)), layout="constrained")
    axes = figure.subplots()
    legend = []
    for series, shift, colour in _SERIES:
        bars = {place + shift: found[series] for place, (_, found) in enumerate(lines) if series in found}
        if not bars:
            continue
        axes.barh(list(bars), [bar.ratio - 1 for bar in bars.values()], 0.38, 1, color=colour)
        legend.append(Patch(color=colour, label=series))
        for place, bar in bars.items():
            # A loss is labelled across the axis from its bar, where there is always room.
            axes.annotate(
                f"{bar.ratio:.2f} {bar.peer}".rstrip(),
                (max(bar.ratio, 1), place),
                (3, 0),
                textcoords="offset points",
                va="center",
                fontsize=7,
                color=_LOSS if bar.ratio < 1 else "black",
            )
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    ratios = [1.0, *(bar.ratio for _, found in lines for bar in found.values())]
    span = max(max(ratios) / min(ratios), 2)
    axes.set_xlim(min(ratios) / span**0.03, min(ratios) * span**1.2)
    axes.set_ylim(len(lines) - 0.5, -0.5)
    axes.set_yticks(range(len(lines)), [name for name, _ in lines])
    lost = [place for place, (_, found) in enumerate(lines) if any(bar.ratio < 1 for bar in found.values())]
    for place in lost:
        axes.axhspan(place - 0.5, place + 0.5, color=_LOSS, alpha=0.12, linewidth=0, zorder=0)
        axes.get_yticklabels()[place].set_color(_LOSS)
    if lost:
        legend.append(Patch(color=_LOSS, alpha=0.12, linewidth=0, label="snugattn is slower"))
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("The other side's time / snugattn's: stock PyTorch for a job, the fastest peer for a call")
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(machine_line(results["machine"]), fontsize=9)
    figure.legend(handles=legend, loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=130)
