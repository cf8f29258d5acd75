"""PyTorch's fused kernels: flash on CPUs, and on NVIDIA cards the memory-efficient one, flash and cuDNN.

They are held to the same tests as our own. Where they would fail one, this package pads, copies or declines.
"""

from __future__ import annotations

from ..._core import features
from ..._core.problem import Problem
from ..._hardware.devices import Device
from ..base import Plan, Reason
from . import whole
from .whole import Whole

FEATURES = frozenset(
    (
        *(features.CAUSAL, features.WINDOW, features.BOOL_MASK, features.KEY_LENGTHS),
        *("bias", "dropout", "return_lse", "deterministic"),
    )
)  # within the limits of `reasons`
WHY_NOT: dict[str, str] = {}


def reasons(problem: Problem, device: Device, forced: bool) -> list[Reason]:
    found = whole.reasons(problem, device, forced)
    if not whole.has_its_band(problem):
        sizes = f"{problem.queries} x {problem.keys}"
        found.append(Reason(f"its only structured mask is top-left causal, which over {sizes} this is not"))
    return found


def plan(problem: Problem, device: Device, forced: bool, to_run: bool) -> Plan:
    return Whole(problem, device)
