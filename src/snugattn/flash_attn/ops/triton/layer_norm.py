"""LayerNorm and RMSNorm after dropout and a residual sum, which are all computed in float32 or better."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...._backends.dropout import gain
from ...._core import validate
from ...._core.problem import statistics_dtype


def _dropped(x: Tensor, probability: float) -> tuple[Tensor, Tensor | None]:
    """x after dropout, and the mask of what was kept, or None if there is no dropout."""
    if not probability:
        return x, None
    kept = torch.rand_like(x) >= probability
    return x * kept * gain(probability), kept


def _stored(result: Tensor, dtype: torch.dtype, place: Tensor | None) -> Tensor:
    return result.to(dtype) if place is None else place.copy_(result.view(place.shape)).view(result.shape)


def layer_norm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    zero_centered_weight: bool = False,
    is_rms_norm: bool = False,
    return_dropout_mask: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    residual_out: Tensor | None = None,
) -> Any:
    """Normalises dropout(rowscale * x) + dropout(x1) + residual over its last axis.

    Returns:
        The result under `weight` and `bias`. It is alone, or comes first in a tuple with those of these that are asked
        for: the result under `weight1` and `bias1`; with `prenorm`, the sum; the dropout masks of x and x1.
    """
    wide, probability = statistics_dtype(validate.floats("x", x).dtype), validate.probability("dropout_p", dropout_p)
    for name, given in (("residual", residual), ("x1", x1)):
        if given is not None and given.shape != x.shape:
            raise ValueError(f"{name} must have x's shape, {tuple(x.shape)}, got {tuple(given.shape)}")
    total = x.to(wide) if rowscale is None else x.to(wide) * rowscale.reshape(*x.shape[:-1], 1)
    (total, kept), kept1 = _dropped(total, probability), None
    if x1 is not None:
        second, kept1 = _dropped(x1.to(wide), probability)
        total = total + second
    total = total if residual is None else total + residual
    normal = (functional.rms_norm if is_rms_norm else functional.layer_norm)(total, x.shape[-1:], eps=eps)
    results: list[Tensor | None] = []
    for factor, shift, place in [(weight, bias, out)] + ([] if weight1 is None else [(weight1, bias1, None)]):
        if validate.floats("weight", factor).shape != x.shape[-1:]:
            raise ValueError(f"weight must have the shape ({x.shape[-1]},), got {tuple(factor.shape)}")
        scaled = normal * (factor.to(wide) + 1 if zero_centered_weight else factor)
        results.append(_stored(scaled if shift is None else scaled + shift, out_dtype or x.dtype, place))
    if prenorm or residual_out is not None:
        dtype = residual.dtype if residual is not None else torch.float32 if residual_in_fp32 else x.dtype
        results += [_stored(total, dtype, residual_out)][: int(prenorm)]
    if return_dropout_mask:
        results += [kept, kept1]
    return results[0] if len(results) == 1 else tuple(results)


def rms_norm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    zero_centered_weight: bool = False,
    return_dropout_mask: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    residual_out: Tensor | None = None,
) -> Any:
    """`layer_norm_fn`, which divides by the root mean square and subtracts no mean."""
    tensors, flags = (x, weight, bias, residual, x1, weight1, bias1), (prenorm, residual_in_fp32, zero_centered_weight)
    rest: Any = return_dropout_mask, out_dtype, out, residual_out
    return layer_norm_fn(*tensors, eps, dropout_p, rowscale, *flags, True, *rest)


class RMSNorm(torch.nn.Module):
    bias: Tensor | None

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        dropout_p: float = 0.0,
        zero_centered_weight: bool = False,
        device: torch.device | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.eps, self.zero_centered_weight = eps, zero_centered_weight
        self.drop = torch.nn.Dropout(dropout_p) if dropout_p else None
        self.weight = torch.nn.Parameter(torch.empty(hidden_size, device=device, dtype=dtype))
        self.register_parameter("bias", None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        torch.nn.init.constant_(self.weight, float(not self.zero_centered_weight))

    def forward(
        self, x: Tensor, residual: Tensor | None = None, prenorm: bool = False, residual_in_fp32: bool = False
    ) -> Any:
        dropout_p = self.drop.p if self.training and self.drop else 0.0
        flags = prenorm, residual_in_fp32, self.zero_centered_weight
        return rms_norm_fn(x, self.weight, self.bias, residual, None, None, None, self.eps, dropout_p, None, *flags)
