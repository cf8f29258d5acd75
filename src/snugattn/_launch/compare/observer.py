"""Counts one process's attention calls by kind, and has a bounded number of each kind timed."""

from __future__ import annotations

import functools
import math
import statistics
import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from ..._compat import torch_internals
from . import calls, records, timing
from .calls import Call, Contestant, NotCompared
from .records import Row, Times

# The calls of a kind that are timed. They come in runs, so that PyTorch's code too has been run by the layer before.
VISITS = 1, 2, 3, 8, 9, 10, 32, 33, 34, 128, 129, 130
_FEWEST_VISITS, _SECONDS_FOR_A_KIND = 3, 1.0
_MOST_KINDS = records.MOST_ROWS - 32  # the other rows are for calls that are not compared
_MOST_SHAPES = 4096
_PROBE_EVERY = 7  # a prime, so that the probes move through a model's layers
_SHORTEST_COMPILE = 5e-3  # seconds, which reading a kernel from the disk takes too

_CAPTURED = "captured in CUDA graphs, whose replays are not seen"
_NO_ROOM = "with too little memory to time them"


class _Kind:
    def __init__(self, row: Row) -> None:
        self.row = row
        self.visits = 0
        self.warm: Hashable = None  # the shapes that PyTorch last ran
        self._spent = 0.0
        self._samples: list[tuple[int, Times, Times]] = []

    def is_due(self) -> bool:
        """Whether the next call to be counted is to be timed."""
        if self.visits == len(VISITS) or (self.visits >= _FEWEST_VISITS and self._spent > _SECONDS_FOR_A_KIND):
            return False
        return bool(self.row.calls + 1 >= VISITS[self.visits])

    def add(self, work: int, ours: Times, stock: Times) -> None:
        self._spent += _wall(ours) + _wall(stock)
        self._samples.append((work, ours, stock))
        works, *sides = zip(*self._samples, strict=True)
        for name, *_ in Times._fields_:
            our_times, stock_times = ([getattr(times, name) for times in side] for side in sides)
            setattr(self.row.ours, name, statistics.median(our_times))
            setattr(self.row.stock, name, statistics.median(stock_times))
            setattr(self.row.noise, name, _noise([x - y for x, y in zip(our_times, stock_times, strict=True)]))
        self.row.timed_work = statistics.median(works)


def _noise(values: list[float]) -> float:
    """Two standard errors of the median, from the median absolute deviation. Too few values may be all noise."""
    middle = statistics.median(values)
    if len(values) < _FEWEST_VISITS:
        return 2 * abs(middle)
    return 3.7 * statistics.median(abs(x - middle) for x in values) / math.sqrt(len(values))


def _wall(times: Times) -> float:
    return float(max(times.host, times.gpu) + max(times.backward_host, times.backward_gpu))


class Observer:
    """Keeps a process's record. No fault of its own reaches the program: the call is then reported as not compared."""

    def __init__(self, folder: str) -> None:
        self.timing_thread: int | None = None
        self._record = records.create(folder)
        self._lock = threading.RLock()  # held while a call is timed, so other threads' calls wait
        self._kinds: dict[Hashable, _Kind] = {}
        self._by_shapes: dict[Hashable, _Kind] = {}
        self._first: float | None = None
        self._left_out = 0.0
        self._passes = 0
        self._probe: Any = None
        self._captures: set[int] = set()
        self._watch_captures()

    def _watch_captures(self) -> None:
        """Tracks every thread's captures of CUDA graphs, which waiting for the GPU or asking about it would spoil."""
        graph: Any = torch.cuda.CUDAGraph
        begin, end = graph.capture_begin, graph.capture_end

        @functools.wraps(begin)
        def capture_begin(own: object, *args: Any, **kwargs: Any) -> None:
            with self._lock:
                begin(own, *args, **kwargs)
                self._captures.add(id(own))

        @functools.wraps(end)
        def capture_end(own: object, *args: Any, **kwargs: Any) -> None:
            try:
                end(own, *args, **kwargs)
            finally:
                self._captures.discard(id(own))

        graph.capture_begin, graph.capture_end = capture_begin, capture_end

    def _is_capturing(self) -> bool:
        return bool(self._captures) or torch.cuda.is_current_stream_capturing()

    def _kind(self, name: Hashable) -> _Kind:
        if name not in self._kinds:
            self._kinds[name] = _Kind(self._record.rows[min(len(self._kinds), records.MOST_ROWS - 1)])
        return self._kinds[name]

    def _extend(self, start: float) -> None:
        """Extends the span to now, from `start` if this is the first call."""
        if self._first is None:
            self._first = start
        self._record.span, self._record.left_out = perf_counter() - self._first, self._left_out

    def _note_not_compared(self, obstacle: str, start: float) -> None:
        with self._lock:
            row = self._kind(obstacle).row
            row.obstacle = records.text(obstacle)
            row.calls += 1
            self._extend(start)

    def note_unseen(self, was_left: bool) -> None:
        obstacle = "left to PyTorch" if was_left else "in compiled code or in snugattn.distributed"
        self._note_not_compared(obstacle, perf_counter())

    def _ask_probe(self) -> None:
        """Notes whether the GPU has yet to reach the last pass, now that the host has come to the next."""
        probe, self._probe = self._probe, None
        if probe is not None:
            self._record.lags += not probe.query()
            self._record.probes += 1

    def _set_probe(self, device: torch.device) -> None:
        self._passes += 1
        if self._passes % _PROBE_EVERY == 0:
            self._probe = timing.mark(device)

    def _note_backward(self, row: Row, device: torch.device, _: object) -> None:
        if torch.compiler.is_compiling():  # compiled autograd
            return
        with self._lock, suppress(RuntimeError):
            start = perf_counter()
            row.backward_calls += 1
            self._extend(start)
            if row.on_gpu and not self._is_capturing():
                self._ask_probe()
                self._set_probe(device)
            self._record.bookkeeping += perf_counter() - start

    def _find(self, call: Call, shapes: Hashable) -> _Kind:
        """The kind of a call with new shapes."""
        name = call.kind()
        if name in self._kinds:
            self._kinds[name].row.varies |= self._kinds[name].row.work != call.work * self._kinds[name].row.calls
        elif len(self._kinds) < _MOST_KINDS:
            label, row = records.text(call.label()), self._kind(name).row
            row.label, row.on_gpu = label, call.query.is_cuda
        else:
            raise NotCompared(f"beyond the first {_MOST_KINDS} kinds")
        if len(self._by_shapes) >= _MOST_SHAPES:
            self._by_shapes.clear()
        self._by_shapes[shapes] = self._kinds[name]
        return self._kinds[name]

    def _time(self, kind: _Kind, call: Call, ours: Contestant, is_attention: bool) -> None:
        device, shapes = call.query.device, call.exactly()
        if shapes != kind.warm and call.spare_bytes() > timing.room(device):
            raise NotCompared(_NO_ROOM)
        with timing.unnoticed(device, call.dropout):
            stock = (
                call.for_pytorch(ours.kwargs)
                if is_attention
                else ours._replace(function=torch_internals.stock_attention)
            )
            if shapes != kind.warm:
                for contestant in (ours, stock):
                    timing.warm_up(contestant, device)
                kind.warm = shapes
            step = 1 if kind.visits % 2 else -1  # each goes first in turn
            kind.add(call.work, *[timing.time(contestant, device) for contestant in (ours, stock)[::step]][::step])

    def _visit(self, kind: _Kind, call: Call, ours: Contestant, is_attention: bool) -> None:
        """Times a call on both sides. Waiting for the work that the program has queued is the program's own time."""
        if call.query.is_cuda and not self._captures:
            with suppress(RuntimeError):  # the program's own fault, which it will meet again
                timing.mark(call.query.device).synchronize()
        with self._lock:
            if not kind.is_due() or self._captures:
                return
            start = perf_counter()
            kind.visits += 1
            try:
                self.timing_thread = threading.get_ident()
                self._time(kind, call, ours, is_attention)
            except Exception as error:
                kind.row.obstacle = records.text(_obstacle(error))
            finally:
                self.timing_thread, self._probe = None, None
                self._left_out += perf_counter() - start

    def observe(
        self, function: Callable[..., Any], is_attention: bool, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Makes the program's call. One that raises is not counted."""
        entered = perf_counter()
        try:
            call = calls.read(is_attention, args, kwargs)
            shapes = call.exactly()
            with self._lock:
                if call.query.is_cuda:
                    if self._is_capturing():
                        raise NotCompared(_CAPTURED)
                    self._ask_probe()
                is_new = shapes not in self._by_shapes
                kind = self._find(call, shapes) if is_new else self._by_shapes[shapes]
                self._record.bookkeeping += perf_counter() - entered
        except Exception as error:
            obstacle = _obstacle(error)
        else:
            return self._observe_kind(kind, call, Contestant(function, args, kwargs), is_attention, is_new)
        output = function(*args, **kwargs)
        self._note_not_compared(obstacle, entered)
        return output

    def _observe_kind(self, kind: _Kind, call: Call, ours: Contestant, is_attention: bool, is_new: bool) -> Any:
        """Times a call before making it, while its code is cold, unless its shapes are new and so may be refused."""
        entered, row, is_due = perf_counter(), kind.row, kind.is_due()
        if self._first is None:
            self._first = entered
        if is_due and not is_new:
            self._visit(kind, call, ours, is_attention)
        start = perf_counter()
        output = ours.function(*ours.args, **ours.kwargs)
        seconds = perf_counter() - start
        if is_due and is_new:
            self._visit(kind, call, ours, is_attention)
        with self._lock, suppress(RuntimeError):
            start = perf_counter()
            row.calls += 1
            row.work += call.work
            if is_new and (row.on_gpu or row.timed_work) and seconds > 3 * row.ours.host + _SHORTEST_COMPILE:
                self._left_out += seconds - row.ours.host
            self._extend(entered)
            if isinstance(output, Tensor) and output.grad_fn is not None:
                output.grad_fn.register_prehook(functools.partial(self._note_backward, row, output.device))
            if row.on_gpu and not is_due and not self._captures:
                self._set_probe(output.device)
            self._record.bookkeeping += perf_counter() - start
        return output


def _obstacle(error: Exception) -> str:
    if isinstance(error, NotCompared):
        return str(error)
    if isinstance(error, (MemoryError, torch.OutOfMemoryError)):
        return _NO_ROOM
    return f"whose timing raised {type(error).__name__}: {' '.join(str(error).split())}"
