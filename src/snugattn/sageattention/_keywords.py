"""Reads the keywords that a SageAttention function does not declare.

SageAttention ignores them all, so clients pass those of PyTorch's function, of flash-attn and of its other functions.
Here each is applied, is known to change no result, or is refused.
"""

from __future__ import annotations

from typing import Any

from .._core import validate

_SCALES = ("scale", "softmax_scale")
_WITHOUT_EFFECT = (
    *("pv_accum_dtype", "qk_quant_gran", "quantization_backend", "smooth_k", "smooth_q", "smooth_v"),  # they tune
    "enable_gqa",  # the shapes decide
)


def _is_off(name: str, value: Any) -> bool:
    """Whether a value is one with which clients switch a feature off."""
    if name == "window_size" and isinstance(value, (tuple, list)):
        return tuple(value) == (-1, -1)
    return value is None or (isinstance(value, (bool, int, float)) and value == 0)


def scale_and_dropout(sm_scale: float | None, keywords: dict[str, Any]) -> tuple[float | None, float]:
    """The scale and the dropout of a call with these further keywords."""
    scale, dropout = sm_scale, 0.0
    for name, value in keywords.items():
        if name in _SCALES and value is not None:
            if scale is not None and scale != value:
                raise ValueError(f"{name} must agree with the call's other scale, {scale}, got {value}")
            scale = value
        elif name == "dropout_p" and value is not None:
            dropout = validate.probability(name, value)
        elif name not in _WITHOUT_EFFECT and not _is_off(name, value):
            hint = "; pass is_causal" if name == "causal" else ""
            raise TypeError(
                f"snugattn's sageattention takes no {name}{hint}. SageAttention ignores it, so without it the call "
                "means what it does there"
            )
    return scale, dropout
