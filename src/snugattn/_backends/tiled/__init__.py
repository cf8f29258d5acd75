"""Attention from plain matmuls, a block of queries at a time. It serves every call, on every device.

A block holds whole rows of scores, so its softmax is the ordinary one, and backward computes it anew.
Blocks have a fixed number of elements, or one row if that is more: memory is linear in the lengths.
"""

from ..._core import features
from ..._core.problem import Problem
from ..._hardware.devices import Device
from ..base import Plan, Reason
from . import scores
from .derivatives import Derivatives
from .kv_cache import TiledCache
from .passes import Tiled

FEATURES = scores.FEATURES | {features.KV_CACHE, "sinks", "return_lse", "tangents", "deterministic"}
WHY_NOT: dict[str, str] = {}


def reasons(problem: Problem, device: Device, forced: bool) -> list[Reason]:
    return []


def plan(problem: Problem, device: Device, forced: bool, to_run: bool) -> Plan:
    return (TiledCache if problem.cache else Derivatives if problem.tangents else Tiled)(problem, device)
