"""Measurements as tables and as a chart."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from .workloads import MODES

Data = dict[str, Any]

_BAR_CELLS = 10  # the length of the bar for a ratio of 2
_WAY_TITLES = {"patch": "under patch_torch()", "enable": "after enable()", "name": "with transformers, by name"}
_SERIES = (("whole job", 0.0, "#d9822b"), ("forward", -0.19, "#8fb8de"), ("training", 0.19, "#1f5c99"))  # of the chart


def machine_line(machine: Data) -> str:
    return f"{machine['device']}; torch {machine['torch']}, Triton {machine['triton'] or 'not installed'}"


def duration(microseconds: float | None) -> str:
    if microseconds is None:
        return "-"
    number, unit = (microseconds, "us") if microseconds < 1000 else (microseconds / 1000, "ms")
    return f"{number:.{(number < 10) + (number < 100)}f} {unit}"


def _table(title: str, words: list[str], numbers: list[str]) -> Table:
    table = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in words:
        table.add_column(heading, no_wrap=True)
    for heading in numbers:
        table.add_column(heading, justify="right", no_wrap=True)
    return table


def check_table(results: Data) -> Table:
    title = f"Forward and backward in {results['rows'][0]['dtype']}"
    table = _table(title, ["", "B, H, Lq, Lk, D", "back end"], ["error", "time", "PyTorch", ""])
    for row in results["rows"]:
        times = duration(row["microseconds"]), duration(row["pytorch_microseconds"])
        verdict = Text("ok", "green") if row["ok"] else Text("WRONG", "bold red")
        table.add_row(row["name"], row["shape"], row["backend"], f"{row['error']:.0e}", *times, verdict)
    return table


def _ratio(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}"


def _bar(ratio: float | None) -> Text:
    cells = round((ratio or 0) * _BAR_CELLS / 2)
    bar = "#" * min(cells, _BAR_CELLS) + ">" * (cells > _BAR_CELLS)
    return Text(bar.ljust(_BAR_CELLS + 1, "."), "green" if (ratio or 0) >= 1 else "yellow")


def _mebibytes(count: int | None) -> str:
    return "-" if count is None else f"{count / 2**20:.0f}"


def _milliseconds(microseconds: float | None) -> str:
    return "-" if microseconds is None else f"{microseconds / 1000:.{int(microseconds < 1e5)}f}"


def _both_sides(race: Data, key: str, written: Callable[[Any], str]) -> str:
    return "/".join(written(race[side][key]) for side in ("stock", "ours"))


def _job_table(results: Data, way: str) -> Table:
    title = f"Whole jobs {_WAY_TITLES[way]}: stock PyTorch / snugattn"
    table = _table(title, [""], ["calls", "wall ms", "GPU ms", "peak MiB", "ratio", "quartiles"])
    table.show_edge, table.caption = False, " "  # so that it fits in 80 columns
    for job in (job for job in results["jobs"] if way in job["ways"]):
        race = job["ways"][way]
        table.add_row(
            job["name"],
            f"{sum(race['calls'].values())}{'*' * ('torch' in race['calls'])}",
            _both_sides(race, "microseconds", _milliseconds),
            _both_sides(race, "gpu_microseconds", _milliseconds),
            _both_sides(race, "peak_bytes", _mebibytes),
            Text(_ratio(race["ratio"]), "green" if race["ratio"] >= 1 else "yellow"),
            "-".join(map(_ratio, race["quartiles"])),
        )
    if found := results["job_summary"].get(way):
        table.add_section()
        table.add_row(f"mean of {found['jobs']}", "", "", "", "", _ratio(found["mean"]))
    return table


def job_tables(results: Data) -> Group:
    legend = (
        "A ratio is stock's wall time over ours, as the median over pairs of steps.\n"
        "The mean is geometric, and leaves out the more jobs.\n"
        "* marks a job in which some calls went to a kernel borrowed from PyTorch.\n"
    )
    ways = [way for way in _WAY_TITLES if any(way in job["ways"] for job in results["jobs"])]
    return Group(*(_job_table(results, way) for way in ways), legend)


def _speed_table(results: Data, mode: str) -> Table:
    table = _table(f"{mode.capitalize()}: speed", ["", "peer"], ["its time", "ours", "ratio", "", "by default"])
    for row in (row for row in results["rows"] if mode in row):
        race, backend = row[mode], row[mode]["backend"]
        times = {name: found["microseconds"] for name, found in race["contestants"].items()}
        borrowed = "*" if backend["default"] == "torch" else ""
        default = f"{backend['default']}{borrowed} {_ratio(race['ratio']['default'])}"
        own, peer = race["ratio"]["own"], race["fastest_peer"]
        table.add_row(
            row["name"],
            peer or "none",
            duration(times.get(peer)),
            duration(times[backend["own"]]),
            _ratio(own),
            _bar(own),
            default,
        )
        if "plain" in times:
            table.add_row("", "plain", duration(times["plain"]), style="dim")
    table.add_section()
    for centre in ("mean", "median") if mode in results["summary"] else ():
        own, default = (results["summary"][mode][kind][centre] for kind in ("own", "default"))
        table.add_row(centre, "", "", "", _ratio(own), _bar(own), _ratio(default))
    return table


def _stock_table(results: Data) -> Table:
    table = _table("Wall time: stock PyTorch / snugattn by default", [""], ["forward", "ratio", "training", "ratio"])
    for row in results["rows"]:
        cells = []
        for race in map(row.get, MODES):
            if race is None:
                cells += ["", ""]
                continue
            ours = race["contestants"][race["backend"]["default"]]["eager_microseconds"]
            cells += [f"{duration(race['stock_microseconds'])} / {duration(ours)}", _ratio(race["stock_ratio"])]
        table.add_row(row["name"], *cells)
    return table


def _cost_table(results: Data) -> Table:
    table = _table("Training: our own kernels / the fastest peer", [""], ["eager wall time", "peak MiB", "error"])
    for row in results["rows"]:
        race = row.get("training") or row["forward"]
        pair = [race["contestants"][name] for name in (race["backend"]["own"], race["fastest_peer"]) if name]
        table.add_row(
            row["name"],
            " / ".join(duration(found["eager_microseconds"]) for found in pair),
            " / ".join(_mebibytes(found["peak_bytes"]) for found in pair),
            " / ".join("-" if found["error"] is None else f"{found['error']:.0e}" for found in pair),
        )
    return table


def bench_tables(results: Data) -> Group:
    legend = (
        "A ratio is the fastest peer's time over ours. * marks a kernel borrowed from PyTorch.\n"
        "The geometric mean and the median leave out the vae, wide, sparse, derivative and more rows.\n"
        "Stock is PyTorch's own choice of kernel. It gets a sparse pattern as a full mask."
    )
    if any(row["lacks_flash"] for row in results["rows"]):
        legend += "\nOn this card PyTorch has only its memory-efficient and math kernels: no flash and no cuDNN."
    speeds = (_speed_table(results, mode) for mode in MODES)
    return Group(*speeds, _cost_table(results), _stock_table(results), legend)


def save_chart(results: Data, path: Path) -> None:
    """Draws the ratios as bars from 1. The axis is logarithmic, so twice as fast is as long as twice as slow."""
    from matplotlib.figure import Figure

    lines = [
        (f"{job['name']} ({way})", {"whole job": race["ratio"]})
        for job in results["jobs"]
        for way, race in job["ways"].items()
    ]
    lines += [
        (row["name"], {mode: row[mode]["ratio"]["own"] for mode in MODES if mode in row}) for row in results["rows"]
    ]
    figure = Figure(figsize=(8, 1.6 + 0.34 * len(lines)), layout="constrained")
    axes = figure.subplots()
    for mode, shift, colour in _SERIES:
        ratios = {place + shift: found[mode] for place, (_, found) in enumerate(lines) if found.get(mode)}
        if not ratios:
            continue
        bars = axes.barh(list(ratios), [ratio - 1 for ratio in ratios.values()], 0.38, 1, color=colour, label=mode)
        axes.bar_label(bars, [f"{ratio:.2f}" for ratio in ratios.values()], padding=2, fontsize=7)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_yticks(range(len(lines)), [name for name, _ in lines])
    axes.margins(x=0.08, y=0.01)
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("PyTorch's time / snugattn's (for a single call, its fastest fused kernel / our own)")
    axes.set_title(machine_line(results["machine"]), fontsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=130)
