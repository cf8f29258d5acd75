"""Weighs the GPU time that a further launch would save against what it costs, on the GPU and on the host.

A small eager call waits for the host, so a launch is made only if it saves as much as both. The figures are in
microseconds, from an H100 whose host ran with cold caches. The host's are for the C++ module, the cheaper of the two
paths, since a choice must not depend on which one serves.
"""

import torch

from ...._core.problem import Problem
from ...._hardware.devices import Device
from .sizes import cdiv, query_tiles

_LAUNCH_ON_HOST = 5.0  # with its buffers
_LAUNCH_ON_GPU = 3.0  # of a kernel that does little
_TENSOR_MAP = 0.5

_SIDE = 64  # of a typical tile
_STEP = 0.5  # in which an SM takes one such tile through forward, at head size 64 in half precision
_LEAST_WAVES = 1.5  # a CTA that has an SM to itself cannot hide its latency
_FLOAT32_STEPS = 4
# How much longer a step takes than on Hopper. Too high a figure errs on the side of the GPU's time.
_SLOWER = {"sm_90": 1, "sm_100": 1, "cpu": 10_000}
_OTHERS_SLOWER = 4


def repays(saved: float, launches: int, tensor_maps: int = 0) -> bool:
    """Whether so many further launches and TMA descriptors cost no more than the microseconds of GPU time they save."""
    return saved >= launches * (_LAUNCH_ON_HOST + _LAUNCH_ON_GPU) + tensor_maps * _TENSOR_MAP


def slowness(dtype: torch.dtype, device: Device) -> int:
    """How many times as long a step takes as it does on Hopper in half precision."""
    return _SLOWER.get(device.target, _OTHERS_SLOWER) * (_FLOAT32_STEPS if dtype == torch.float32 else 1)


def forward_microseconds(problem: Problem, device: Device) -> float:
    """The time of the portable forward's main loops, if only the band hides keys."""
    keys = problem.keys_in_band
    if problem.options.band.has_right and not problem.options.band.has_left:
        keys -= min(problem.queries, keys) // 2
    waves = max(cdiv(query_tiles(problem, _SIDE), device.sm_count), _LEAST_WAVES)
    features = max(problem.head_size, _SIDE) + max(problem.value_size, _SIDE)
    return waves * cdiv(keys, _SIDE) * (_STEP * slowness(problem.dtype, device) * features / (2 * _SIDE))
