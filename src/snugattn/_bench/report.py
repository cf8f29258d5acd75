"""Measurements as tables."""

from collections.abc import Callable, Iterator
from typing import Any

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from .._core.precisions import EXACT, INT8
from .workloads import MODES

Data = dict[str, Any]

_BAR_CELLS = 10  # the length of the bar for a ratio of 2
_WAY_TITLES = {"patch": "under patch_torch()", "enable": "after enable()", "name": "with transformers, by name"}


def machine_line(machine: Data, precision: str = EXACT) -> str:
    line = f"{machine['device']}; torch {machine['torch']}, Triton {machine['triton'] or 'not installed'}"
    libraries = ", ".join(f"{name} {version}" for name, version in machine.get("libraries", {}).items())
    peers = "8-bit peers" if precision == INT8 else "Peers beside PyTorch's"
    return f"{line}\n{peers}: {libraries}" if libraries else line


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
    permitted = ", with int8 permitted" * (results.get("precision") == INT8)
    title = f"Whole jobs {_WAY_TITLES[way]}{permitted}: stock PyTorch / snugattn"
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


def _error(error: float | None) -> str:
    return "-" if error is None else f"{error:.1e}"


def _int8_calls(results: Data) -> Iterator[str]:
    for job in results["jobs"]:
        for way, race in job["ways"].items():
            if found := race.get("int8"):
                share = f"{found['calls']} of {sum(race['calls'].values())} calls took int8"
                worst = f", with an error of at most {_error(found['worst_error'])}" if found["calls"] else ""
                others = f". Exact ones: {'; '.join(found['why_exact'])}" if found["why_exact"] else ""
                yield f"{job['name']} ({way}): {share}{worst}{others}"


def job_tables(results: Data) -> Group:
    legend = (
        "A ratio is stock's wall time over ours, as the median over pairs of steps.\n"
        "The mean is geometric, and leaves out the more jobs.\n"
        "* marks a job in which some calls went to a kernel borrowed from PyTorch.\n"
    )
    ways = [way for way in _WAY_TITLES if any(way in job["ways"] for job in results["jobs"])]
    return Group(*(_job_table(results, way) for way in ways), *_int8_calls(results), legend)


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
        if (of_pytorch := race["fastest_pytorch_peer"]) not in (peer, None):
            ratio = _ratio(race["pytorch_ratio"]["own"])
            table.add_row("", of_pytorch, duration(times[of_pytorch]), "", ratio, style="dim")
        if "plain" in times:
            table.add_row("", "plain", duration(times["plain"]), style="dim")
    table.add_section()
    # Without another library, the fastest peer is PyTorch's.
    against = {"": "fastest", "pytorch_": "PyTorch"} if results["machine"].get("libraries") else {"": ""}
    for prefix, peers in against.items() if mode in results["summary"] else ():
        for centre in ("mean", "median"):
            own, default = (results["summary"][mode][kind].get(prefix + centre) for kind in ("own", "default"))
            table.add_row(centre, peers, "", "", _ratio(own), _bar(own), _ratio(default))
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


def _left_out(results: Data) -> list[str]:
    """A line for each library that could not be used, and one for each peer and reason, with the rows it lost."""
    lost: dict[tuple[str, str], list[str]] = {}
    for row in results["rows"]:
        modes = [mode for mode in MODES if mode in row]
        for cause in dict.fromkeys(cause for mode in modes for cause in row[mode]["left_out"].items()):
            where = [mode for mode in modes if cause in row[mode]["left_out"].items()]
            lost.setdefault(cause, []).append(row["name"] if where == modes else f"{row['name']} ({where[0]})")
    unusable = results["machine"].get("libraries_left_out", {})
    return [
        *(f"{name} is left out: {reason}" for name, reason in unusable.items()),
        *(f"{name} is left out of {', '.join(rows)}: {reason}" for (name, reason), rows in lost.items()),
    ]


def int8_tables(results: Data) -> Group:
    table = _table("Forward in int8", ["", "contestant"], ["time", "error", "ratio", "by default"])
    for row in results["rows"]:
        race = row["forward"]
        ours, default = race["contestants"]["int8"]["microseconds"], race["by_default"]
        for name, found in race["contestants"].items():
            who = f"{race['backend'][name]} {name}" if name in race["backend"] else name
            figures = who, duration(found["microseconds"]), _error(found["error"])
            if name == "int8":
                table.add_row(row["name"], *figures, "", f"{default['backend']} {default['precision']}")
            else:
                mark = "*" if name == race["fastest_peer"] else " "
                table.add_row("", *figures, _ratio(found["microseconds"] / ours) + mark)
    legend = (
        "A ratio is that contestant's time over our int8 kernel's. * marks the fastest peer.\n"
        "Times include quantising. An error is the relative L2 error against float64.\n"
        "By default is what a call gets that permits int8 and forces no back end."
    )
    if not results["machine"]["libraries"]:
        legend += "\nThere is no peer: SageAttention and comfy-kitchen are used if installed, and only on a real card."
    return Group(table, *_left_out(results), legend)


def bench_tables(results: Data) -> Group:
    legend = (
        "A ratio is the fastest peer's time over ours. * marks a kernel borrowed from PyTorch.\n"
        "The geometric mean and the median leave out the vae, wide, sparse, function, derivative and more rows.\n"
        "Stock is PyTorch's own choice of kernel. It gets a sparse pattern as a full mask."
    )
    if any(row["lacks_flash"] for row in results["rows"]):
        legend += "\nOn this card PyTorch has only its memory-efficient and math kernels: no flash and no cuDNN."
    if results["machine"].get("libraries"):
        legend += "\nWhere another library is the fastest peer, the next line has PyTorch's fastest kernel."
    speeds = (_speed_table(results, mode) for mode in MODES)
    return Group(*speeds, _cost_table(results), _stock_table(results), *_left_out(results), legend)
