"""PyTorch's fused kernels: flash on CPUs, and on NVIDIA cards the memory-efficient one, flash and cuDNN.

They are held to the same tests as our own. Where they would fail one, this package pads, copies or declines.
"""

from __future__ import annotations

from ..._core import features
from ..._core.problem import Problem
from ..._hardware.devices import Device
from ..base import Plan, Reason
from . import pieces, whole
from .pieces_cache import FusedCache

FEATURES = features.MASKS | {features.KV_CACHE, "bias", "dropout", "return_lse", "deterministic"}
WHY_NOT: dict[str, str] = {}


def reasons(problem: Problem, device: Device, forced: bool) -> list[Reason]:
    return (whole.reasons if pieces.is_whole(problem) else pieces.reasons)(problem, device, forced)


def plan(problem: Problem, device: Device, forced: bool, to_run: bool) -> Plan:
    return FusedCache(problem, device) if problem.cache else pieces.plan(problem, device)
