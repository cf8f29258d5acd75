"""Turns the processes' records into the estimate that `snugattn run --compare` prints.

The host and the GPU work at the same time, and only the one that the other waits for decides how long a program takes.
So each call costs its host time and its GPU time, weighted by how often the GPU was found to be behind.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .records import Record, Row, Times

_SHOWN = 6
_NO_DIFFERENCE = 0.005  # of the program's time
_CLEARLY_BOUND = 0.75


class _Cost(NamedTuple):
    """The seconds of some calls, backward included."""

    host: float
    gpu: float
    program: float  # what they add to the program's time


class _Line(NamedTuple):
    label: str
    calls: int
    backward_calls: int
    ours: _Cost
    stock: _Cost
    noise: float  # of the difference that they make to the program's time


def _cost(row: Row, times: Times, gpu_bound: float) -> _Cost:
    scale = row.work / row.calls / row.timed_work
    host = times.host * row.calls + times.backward_host * row.backward_calls
    if not row.on_gpu:
        return _Cost(host * scale, 0.0, host * scale)
    gpu = (times.gpu * row.calls + times.backward_gpu * row.backward_calls) * scale
    return _Cost(host, gpu, host + gpu_bound * (gpu - host))


def _estimate(record: Record) -> tuple[list[_Line], float, float]:
    """A process's kinds, its seconds, and the part of those in which it was bound by the GPU."""
    rows = [row for row in record.rows if row.calls and row.timed_work]
    seconds = max(record.span - record.left_out, 1e-9)
    # A program that waits after each call is never found ahead of the GPU, but attention's own GPU time shows it.
    busy = sum(_cost(row, row.ours, 1.0).gpu for row in rows) / seconds
    gpu_bound = min(max(record.lags / max(record.probes, 1), busy), 1.0)
    lines = [
        _Line(
            "~" * row.varies + row.label.decode(),
            row.calls,
            row.backward_calls,
            _cost(row, row.ours, gpu_bound),
            _cost(row, row.stock, gpu_bound),
            _cost(row, row.noise, gpu_bound).program,
        )
        for row in rows
    ]
    seconds -= record.bookkeeping * (1 - gpu_bound)
    # The GPU may have run on after the last call, and threads' calls overlap.
    return lines, max(seconds, sum(line.ours.program for line in lines), 1e-9), gpu_bound


def _total(label: str, lines: Iterable[_Line]) -> _Line:
    _, calls, backward_calls, *sides, noise = zip(*lines, strict=True)
    ours, stock = (_Cost(*map(sum, zip(*side, strict=True))) for side in sides)
    return _Line(label, sum(calls), sum(backward_calls), ours, stock, math.hypot(*noise))


def _duration(seconds: float) -> str:
    return f"{seconds:,.2f} s" if abs(seconds) >= 0.999 else f"{round(seconds * 1e3, 3):.3g} ms"


def _table(lines: list[_Line], seconds: float) -> list[str]:
    merged = [_total(label, (x for x in lines if x.label == label)) for label in {x.label: None for x in lines}]
    merged.sort(key=lambda line: -max(line.ours.program, line.stock.program))
    if len(merged) > _SHOWN + 1:
        merged[_SHOWN:] = [_total(f"{len(merged) - _SHOWN} other kinds", merged[_SHOWN:])]
    cells = [["B x H x Lq x Lk x D", "calls", "backward", "host us", "GPU us", "share", "saved"]]
    for label, calls, backward_calls, ours, stock, _ in merged:
        host, gpu = (f"{ours[i] / calls * 1e6:,.0f} / {stock[i] / calls * 1e6:,.0f}" for i in (0, 1))
        share, saved = f"{ours.program / seconds:.1%}", _duration(stock.program - ours.program)
        cells.append([label, f"{calls:,}", f"{backward_calls:,}", host, gpu if ours.gpu else "", share, saved])
    columns = [column for column in zip(*cells, strict=True) if any(column[1:])]
    padded = [
        [(cell.rjust if place else cell.ljust)(max(map(len, column))) for cell in column]
        for place, column in enumerate(columns)
    ]
    return ["  " + "  ".join(row) for row in zip(*padded, strict=True)]


def _gain(saved: float) -> str:
    return f"{'saves' if saved >= 0 else 'costs'} {_duration(abs(saved))}"


def _verdict(total: _Line, seconds: float, gpu_bound: float) -> str:
    ours, stock = total.ours, total.stock
    saved = stock.program - ours.program
    change = saved / (seconds + saved)
    host, gpu = stock.host - ours.host, stock.gpu - ours.gpu
    if (
        host * gpu < 0
        and abs(host - gpu) > 2 * _NO_DIFFERENCE * seconds
        and 1 - _CLEARLY_BOUND < gpu_bound < _CLEARLY_BOUND
    ):
        return (
            f"snugattn may have made this program slower by up to {-min(host, gpu) / seconds:.1%} or faster by up to "
            f"{max(host, gpu) / seconds:.1%}, since the host and the GPU each hold it up in turn"
        )
    if abs(change) < _NO_DIFFERENCE:
        return "snugattn made no real difference to this program's time"
    if abs(saved) < total.noise:
        return "the difference that snugattn made to this program's time is within the noise of the timing"
    how = f"faster: about {change:.1%} less" if saved > 0 else f"slower: about {-change:.1%} more"
    return f"snugattn made this program {how} time than with PyTorch's attention"


def lines(records: Sequence[Record]) -> list[str]:
    """The report. The times of several processes are added up."""
    missed = Counter[str]()
    for record in records:
        for row in record.rows:
            if row.calls and not row.timed_work:
                missed[row.obstacle.decode() or "that were never timed"] += row.calls
    notes = [f"not compared: {count:,} call{'s' * (count > 1)} {why}" for why, count in missed.most_common()]
    estimates = [_estimate(record) for record in records]
    kinds = [line for found, _, _ in estimates for line in found]
    if not kinds:
        return [*notes, "verdict: none, since no call could be compared with PyTorch's attention."] if notes else []
    seconds = sum(own for _, own, _ in estimates)
    gpu_bound = sum(own * bound for _, own, bound in estimates) / seconds
    total = _total("", kinds)
    ours, stock = total.ours, total.stock
    summed = f", summed over {len(records)} processes" if len(records) > 1 else ""
    report = [
        "the costliest kinds of call, with the time of one as snugattn / PyTorch:",
        *_table(kinds, seconds),
        f"attention took {ours.program / seconds:.1%} of the {_duration(seconds)} from its first call to its last"
        f"{summed}, without {_duration(sum(record.left_out for record in records))} of timing and compiling",
    ]
    if ours.gpu:
        report.append(
            f"snugattn {_gain(stock.host - ours.host)} on the host and {_gain(stock.gpu - ours.gpu)} on the GPU, "
            f"and the GPU set the pace about {gpu_bound:.0%} of the time"
        )
    report.append(
        f"in all snugattn {_gain(stock.program - ours.program)}, give or take {_duration(total.noise)}: "
        f"{_duration(ours.program)} against PyTorch's {_duration(stock.program)}"
    )
    scope = "judged only by the calls that were compared, " if notes else ""
    return [*report, *notes, f"verdict: {scope}{_verdict(total, seconds, gpu_bound)}."]
