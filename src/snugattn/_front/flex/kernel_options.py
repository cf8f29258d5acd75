"""FlexAttention's `kernel_options`. Those that tune its kernels, or make them promises, leave the result as it is."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

_TILES = ("BLOCK_M", "BLOCK_N", "BLOCK_M1", "BLOCK_N1", "BLOCK_M2", "BLOCK_N2", "SPLIT_KV")
_LAUNCH = ("num_warps", "num_stages", "num_consumer_groups", "num_buffers_warp_spec")
_LAUNCH_ON_AMD = ("kpack", "matrix_instr_nonkdim", "waves_per_eu")
_METHODS = ("BACKEND", "FORCE_USE_FLEX_ATTENTION", "USE_TMA", "WRITE_DQ", "PRESCALE_QK")
_PROMISES = ("ROWS_GUARANTEED_SAFE", "BLOCKS_ARE_CONTIGUOUS", "IS_DIVISIBLE")
_IGNORED = frozenset(
    prefix + name
    for prefix in ("", "fwd_", "bwd_")
    for name in (*_TILES, *_LAUNCH, *_LAUNCH_ON_AMD, *_METHODS, *_PROMISES)
)


def check(kernel_options: Mapping[str, Any] | None) -> None:
    """Refuses the options that cannot be ignored, such as SM_SCALE, and any that a later release may add."""
    for name in kernel_options or ():
        if name not in _IGNORED:
            raise ValueError(f"kernel_options must only tune PyTorch's kernels, got {name!r}, which may do more")
