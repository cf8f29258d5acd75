"""Whether our fused kernels would serve a function, for integrations that could make the call in another way.

Outside those kernels a function is slower than a dense mask, or than Inductor's kernel. It also costs the host more
than either does, so a call must be large enough for the GPU's time to hide that.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from .. import _dispatch
from .._backends import registry, triton
from .._backends.triton.heuristics.kernel_choice import has_large_head
from .._compat import torch_internals
from .._core.problem import Layout, Needs, Options, Problem
from .._hardware.devices import Device

LEAST_WORK = 1 << 37  # B x H x Lq x Lk x D. Unmasked, that is about 1 ms of an H100's forward


def fuses(
    shapes: Sequence[tuple[int, ...]], dtype: torch.dtype, options: Options, needs: Needs, device: Device
) -> bool:
    """Whether `triton` would serve a query, key and value of these shapes with its fused kernels."""
    forced = _dispatch.forced_name(None)
    if forced not in (None, registry.TRITON):
        return False
    query, key, value = (Layout(x, (math.prod(x[1:]), math.prod(x[2:]), x[3], 1), dtype) for x in shapes)
    deterministic = any(needs) and torch_internals.is_deterministic()
    tf32 = dtype == torch.float32 and torch_internals.allows_tf32()
    problem = Problem(query, key, value, None, (), 0, False, False, 0, 0, options, needs, deterministic, tf32)
    return not has_large_head(problem) and not triton.reasons(problem, device, forced is not None)
