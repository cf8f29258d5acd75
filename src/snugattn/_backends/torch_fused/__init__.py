"""PyTorch's fused kernels: flash on CPU, memory-efficient on NVIDIA cards.

They are held to the same tests as our own. Where they would fail one, this package pads, copies or declines.
"""

from __future__ import annotations

import torch

from ..._core import features
from ..._core.problem import Problem
from ..._hardware import cards
from ..._hardware.devices import Device
from ..base import LARGEST_FUSED_HEAD, Plan, Reason
from .kernels import INDEX_LIMIT
from .whole import Whole

FEATURES = frozenset((features.CAUSAL, features.WINDOW, "return_lse", "deterministic"))  # within the limits below
WHY_NOT = {
    **dict.fromkeys(
        features.MASKS - FEATURES,
        "its kernels would need the mask as a full-size float tensor, and mishandle rows that see no key",
    ),
    "bias": "its kernels give wrong gradients for rows with a huge finite bias",
    "dropout": "its kernels have a dropout pattern of their own",
}

_GRID_LIMIT = 65535


def reasons(problem: Problem, device: Device, forced: bool) -> list[Reason]:
    options, (low, high) = problem.options, problem.limits
    refusals: dict[str, object] = {
        "its kernels take no gradient for the log-sum-exp": options.return_lse and problem.training,
        f"its only structured mask is top-left causal, which over {problem.queries} x {problem.keys} this is not": (
            low > 1 - problem.queries or (high != 0 and high < problem.keys - 1)
        ),
        f"its kernels need a positive scale, not {options.scale}": options.scale <= 0,
    }
    if device.is_nvidia and device.target in cards.ARCHITECTURES:
        refusals |= _cuda_refusals(problem, device, forced)
    elif device.target != "cpu":
        refusals[f"its kernels have not been held to our tests on {device.target}"] = True
    return [Reason(cause) for cause, applies in refusals.items() if applies]


def _cuda_refusals(problem: Problem, device: Device, forced: bool) -> dict[str, object]:
    count = max(problem.batches, problem.heads)
    width = problem.widest_head
    elements = problem.batches * problem.heads * max(problem.queries, problem.keys) * (width + 7)
    return {
        "its kernel has no float64": problem.dtype == torch.float64,
        f"its kernel has no bfloat16 on {device.target}": problem.dtype == torch.bfloat16 and device.capability < 80,
        f"its kernel takes at most {_GRID_LIMIT:,} batches or heads, not {count:,}": count > _GRID_LIMIT,
        f"its kernel indexes in 32 bits, and a tensor may have {elements:,} elements": elements >= INDEX_LIMIT,
        f"tiled is faster at head size {width}, above {LARGEST_FUSED_HEAD}": width > LARGEST_FUSED_HEAD and not forced,
    }


def plan(problem: Problem, device: Device, forced: bool, to_run: bool) -> Plan:
    return Whole(problem, device)
