"""A report's contents as Markdown, in ASCII. Messages are in code blocks, so they are never links or mentions."""

import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator

from .._bench.report import duration
from .._bench.workloads import MODES
from .contents import Data

_WIDTH = 110
_MOST_WARNINGS = 8
_HEADINGS = ("Row", "B, H (key heads), Lq, Lk, D", "dtype", "Back end", "Error", "Forward", "Training", "Result")
_LEGEND = (
    "Each pair is snugattn / PyTorch's own attention. The error is the worst relative L2 error against float64.\n"
    "Times are eager wall times, and training is forward plus backward. Above 1x, snugattn is faster."
)
_ADVICE = {
    "out of memory": "Close other programs that use the device, and run it again.",
    "out of time": "Run it again, since compiled kernels are kept, or allow more time with --timeout.",
    "hang": "If the machine is only slow or busy, allow more time with --timeout.",
}


def _verdict(report: Data) -> str:
    outcomes = Counter(row["outcome"] for row in report["rows"])
    total, right = outcomes.total(), outcomes.pop("ok", 0)
    if report["ok"]:
        return f"**All {total} rows are right.**"
    counts = "".join(f"; {outcome}: {count}" for outcome, count in outcomes.items())
    rows = f"Rows that are right: {right} of {total}{counts}." if total else "No row could be run."
    troubles = {trouble["outcome"] for trouble in report["troubles"]}
    only_slow = troubles == {"out of time"} and "wrong" not in outcomes
    return f"**{'The time ran out' if only_slow else 'Something went wrong'}.** {rows}"


def _pretence(machine: Data) -> str:
    if not (pretended := machine.get("pretended")):
        return ""
    return (
        f"**The {pretended['card']} is only pretended.** All of this ran on the {pretended['on']},\n"
        f"so it is no test of a real {pretended['card']}, nor of its speed."
    )


def _joined(*parts: object) -> str:
    return ", ".join(str(part) for part in parts if part)


def _facts(report: Data) -> Iterator[str]:
    machine = report["machine"]
    free, total = (machine.get(name, 0) / 2**30 for name in ("free_bytes", "total_bytes"))
    native = [row["native"] for row in report["rows"] if "native" in row]
    module = f"with its C++ module in {sum(native)} of {len(native)} timed rows" if any(native) else "Python only"
    facts = {
        "Device": machine.get("device", "torch did not reach one"),
        "Memory": total and f"{total:.1f} GiB, of which {free:.1f} were free",
        "Cards": _joined(*(card + f" x {count}" * (count > 1) for card, count in Counter(machine["cards"]).items())),
        "Driver": _joined(machine["driver"], machine["driver_cuda"] and f"CUDA {machine['driver_cuda']}"),
        "System": f"{machine['system']}, Python {machine['python']}",
        "torch": _joined(machine["torch"] or "not found", machine["torch_for"]),
        "Triton": machine["triton"] or "not found",
        "snugattn": _joined(machine["snugattn"], module),
        "Variables that are set": _joined(*machine["variables"]),
    }
    return (f"- {label}: {value}" for label, value in facts.items() if value)


def _cells(row: Data) -> Iterator[str]:
    yield from (row["name"], row["shape"], row["dtype"], row.get("backend", "-"))
    yield " / ".join("-" if error is None else f"{error:.0e}" for error in map(row.get, ("error", "pytorch_error")))
    for mode in MODES:
        ours, stock = map(row.get(mode, {}).get, ("snugattn", "pytorch"))
        yield f"{duration(ours)} / {duration(stock)}" + (f" ({stock / ours:.2f}x)" if stock else "")
    limit = f" (above {row['error_limit']:g})" if row["outcome"] == "wrong" else ""
    yield "ok" if row["outcome"] == "ok" else f"**{row['outcome'].upper()}**{limit}"


def _table(rows: list[Data]) -> Iterator[str]:
    """The table's lines, padded so that it can be read in a terminal too."""
    headings, *lines = _HEADINGS, *([*_cells(row)] for row in rows)
    widths = [max(map(len, column)) for column in zip(headings, *lines, strict=True)]
    for cells in (headings, ["-" * width for width in widths], *lines):
        yield f"| {' | '.join(map(str.ljust, cells, widths))} |"


def _wrapped(text: str, indent: str = "  ") -> Iterator[str]:
    for line in text.splitlines():
        yield textwrap.fill(
            line, _WIDTH, initial_indent=indent, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
        )


def _trouble(trouble: Data) -> Iterator[str]:
    what = f"{trouble['outcome'].capitalize()} while {trouble['step']}"
    yield from _wrapped(_joined(what, trouble["detail"], trouble["rows"] and f"in {_joined(*trouble['rows'])}"), "")
    yield from _wrapped(trouble["message"])
    yield from (f"  at {place}" for place in trouble["places"])
    yield from _wrapped(_ADVICE.get(trouble["outcome"], ""))


def _finding(finding: Data) -> Iterator[str]:
    yield from _wrapped(f"{'Fault' if finding['fault'] else 'Note'}: {finding['title']} [{finding['code']}]", "")
    yield from _wrapped(finding["cause"])
    for index, fix in enumerate(finding["fixes"]):
        yield from _wrapped(f"{'Or' if index else 'Fix'}: {fix['what']}:")
        yield from (f"    {command}" for command in fix["commands"])


def _section(title: str, entries: Iterable[Iterable[str]]) -> str:
    content = "\n\n".join(map("\n".join, entries))
    return content and f"### {title}\n\n```text\n{content}\n```"


def text(report: Data) -> str:
    parts = (
        "## snugattn report",
        _verdict(report),
        _pretence(report["machine"]),
        "\n".join(_facts(report)),
        *(("\n".join(_table(report["rows"])), _LEGEND) if report["rows"] else ()),
        _section("Failures", map(_trouble, report["troubles"])),
        _section("Warnings", (_wrapped(warning, "") for warning in report["warnings"][:_MOST_WARNINGS])),
        _section("The doctor's findings", map(_finding, report["findings"])),
    )
    return "\n\n".join(filter(None, parts)).encode("ascii", "replace").decode() + "\n"
