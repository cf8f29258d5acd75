"""ffpa as a peer. It has kernels only for large heads, and hands the other calls to PyTorch."""

from types import ModuleType
from typing import Any

from ..._hardware import devices
from ..case import Attend, Case
from . import operands

_HOPPER = 90
_HEADS_OF_ITS_HOPPER_KERNELS = range(320, 513)


def _with_backend(backend: str, module: ModuleType, case: Case) -> Attend | None:
    w = case.workload
    has_options = w.is_sparse or w.is_beyond_stock or w.padding or w.dropout
    if not w.has_large_head or has_options or not operands.can_be_stated(case):
        return None

    def attend(case: Case) -> Any:
        tensors = map(operands.as_needed, (case.query, case.key, case.value))
        return module.ffpa_attn_func(*tensors, is_causal=w.causal, enable_gqa=bool(w.key_heads), backend=backend)

    return attend


def cute(module: ModuleType, case: Case, mode: str) -> Attend | None:
    return _with_backend("cutedsl", module, case)


def triton(module: ModuleType, case: Case, mode: str) -> Attend | None:
    """Its default back end, which is not worth compiling where the CuTe one has kernels written for the card."""
    on_hopper = devices.describe(case.query.device).capability == _HOPPER
    if on_hopper and case.workload.head_size in _HEADS_OF_ITS_HOPPER_KERNELS:
        return None
    return _with_backend("triton", module, case)
