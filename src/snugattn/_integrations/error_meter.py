"""Measures the error of int8 on a program's own activations: each call that it serves is repeated exactly.

It wraps `call_cache.attend`, which every eager call passes before any of its quicker paths, so no other program pays
for it. The program gets its own results, and the repeated calls are not counted in `stats`.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from .. import _dispatch, _serve
from .._compat import torch_internals
from .._core import mask_cache
from .._core.precisions import EXACT
from .._core.problem import Inputs, Needs, Options, Problem
from .._front import autograd, call_cache
from .._front.arguments import autocast, normalise
from .._hardware import devices
from .error_table import Row

_NO_KERNEL_YET = "its int8 kernel was still being compiled, or failed its first-use check"


class _Call(NamedTuple):
    inputs: Inputs
    options: Options
    needs: Needs
    backend: str | None

    @classmethod
    def of(
        cls, query: Tensor, key: Tensor, value: Tensor, mask: Any, bias: Any, sinks: Any, alibi: Any, *rest: Any
    ) -> _Call:
        """The call with these arguments of `call_cache.attend`."""
        settings, *stock = rest
        if stock and bias is not None:  # the drop-in function casts a float mask
            bias = autocast(bias)
        named = call_cache.named(settings)
        inputs, options = normalise(query, key, value, mask=mask, bias=bias, sinks=sinks, alibi=alibi, **named)
        return cls(inputs, options, autograd.needs_of(inputs), settings[4])

    @property
    def shape(self) -> str:
        query, key = self.inputs[:2]
        sizes = *query.shape[:3], key.shape[2], query.shape[3]
        return f"{'x'.join(map(str, sizes))} {str(query.dtype).removeprefix('torch.')}"

    @property
    def kind(self) -> Hashable:
        """All that may decide for int8, with one bucket for each doubling of a size."""
        problem = Problem.of(*self[:3])
        buckets = [size.bit_length() for size in (problem.batches, problem.queries, problem.keys)]
        return problem.family, *buckets, problem.options.dropout > 0, self.backend

    def is_exact(self) -> bool:
        return any(self.needs) or _serve.route(*self).precision == EXACT

    def why_exact(self) -> str:
        if any(self.needs):
            return "it needs a gradient"
        decision = _dispatch.explain(Problem.of(*self[:3]), devices.describe(self.inputs.query.device), self.backend)
        return "; ".join(decision.why_exact) or _NO_KERNEL_YET

    def error(self, output: Tensor) -> float:
        """The relative L2 error of the call's output. It is infinite if only that one is not finite."""
        route = _serve.route(self.inputs, self.options._replace(precision=EXACT), self.needs, self.backend)
        exact = route.plan.forward(self.inputs, False)[0]
        size = float(torch.linalg.vector_norm(exact, dtype=torch.float32))
        if not math.isfinite(size):  # the inputs are to blame
            return 0.0
        distance = float(torch.linalg.vector_norm(exact.sub_(output), dtype=torch.float32))
        return distance and (distance / size if size and math.isfinite(distance) else math.inf)


class Meter:
    """Keeps a `Row` for each kind of call. Layers are named as in `roots`, or else in the outermost running module."""

    def __init__(self, roots: Mapping[str, nn.Module] = {}, on_change: Callable[[], None] = lambda: None) -> None:
        self.rows: dict[Hashable, Row] = {}
        self._on_change, self._lock = on_change, threading.Lock()
        self._names: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()
        for name, root in roots.items():
            self._learn_names(root, name)

    def _learn_names(self, root: nn.Module, prefix: str) -> None:
        for name, module in root.named_modules(prefix=prefix):
            self._names.setdefault(module, name)

    def _layer(self) -> tuple[str, str]:
        """The class and the name of the innermost running module."""
        running = torch_internals.running_modules()
        for outer in reversed(running):
            if running[0] not in self._names:
                self._learn_names(outer, "")
        return (type(running[0]).__name__, self._names[running[0]]) if running else ("", "")

    def _note(self, call: _Call, output: Tensor) -> None:
        is_captured = mask_cache.capturing(output.device)  # then nothing may be planned, or read back
        if is_captured or not output.numel():
            return
        is_exact = call.is_exact()
        error = 0.0 if is_exact else call.error(output)
        with self._lock:
            layer, name = self._layer()
            if (key := (layer, call.kind, is_exact)) not in self.rows:
                self.rows[key] = Row(layer, call.shape, call.why_exact() if is_exact else "")
            row = self.rows[key]
            row.varies |= row.shape != call.shape
            row.add(1, error, {} if is_exact else {name: error})
            self._on_change()

    def watching(self, attend: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps `call_cache.attend`."""

        def measuring(*arguments: Any) -> Any:
            found = attend(*arguments)
            if found is not None and call_cache.named(arguments[7])["precision"] != EXACT:
                self._note(_Call.of(*arguments), found[0] if isinstance(found, tuple) else found)
            return found

        return measuring

    @contextmanager
    def installed(self) -> Iterator[None]:
        attend, call_cache.attend = call_cache.attend, self.watching(call_cache.attend)
        try:
            yield
        finally:
            call_cache.attend = attend
