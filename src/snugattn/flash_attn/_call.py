"""Hands a call in one of flash-attn's layouts to snugattn, whole or as its separate forward and backward passes."""

from __future__ import annotations

from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._backends.dropout import draw_seed
from .._core import validate
from .._core.precisions import EXACT
from .._core.problem import Inputs, Options, statistics_dtype
from .._dropin.operands import BAD_INPUT, check_operands, keeping_halves
from .._front import stock_fallback
from .._front.api import attention, attention_or_stock
from .._front.arguments import normalise
from . import _passes
from ._layouts import Dense

_LEAST_DROPOUT = 2.0**-33  # below this no weight is ever dropped. Clients pass 1e-30 to be given a log-sum-exp


class Scoring(NamedTuple):
    """The settings that all of flash-attn's functions share, as they were given."""

    dropout_p: float
    softmax_scale: float | None
    softcap: float | None
    alibi_slopes: Tensor | None

    def keywords(self) -> dict[str, Any]:
        """The same, as `attention` takes them."""
        dropout, scale, softcap, alibi = self
        return {
            "dropout": 0.0 if isinstance(dropout, float) and 0 <= dropout < _LEAST_DROPOUT else dropout,
            "scale": scale,
            "softcap": None if isinstance(softcap, (float, int, Real)) and softcap <= 0 else softcap,
            "alibi": alibi.detach() if isinstance(alibi, Tensor) and alibi.requires_grad else alibi,
        }


def unpack(name: str, packed: Tensor, parts: int, axes: tuple[str, ...]) -> tuple[Tensor, ...]:
    """The views of a tensor that holds 2 or 3 operands on the axis before its heads."""
    if validate.tensor(name, packed).ndim != len(axes) + 1 or packed.shape[-3] != parts:
        wanted = ", ".join((*axes[:-2], str(parts), *axes[-2:]))
        raise ValueError(f"{name} must have the shape ({wanted}), got {tuple(packed.shape)}")
    return packed.unbind(-3)


def unpack_qkv(qkv: Tensor, num_heads_q: int | None) -> tuple[Tensor, ...]:
    """q, k and v of a dense `qkv`, which with `num_heads_q` may instead have all their heads on one axis."""
    if num_heads_q is None or validate.tensor("qkv", qkv).ndim != 4:
        return unpack("qkv", qkv, 3, Dense.AXES)
    key_heads = (qkv.shape[2] - num_heads_q) // 2
    if key_heads < 0 or num_heads_q + 2 * key_heads != qkv.shape[2]:
        raise ValueError(
            f"qkv must have {num_heads_q} query heads, and as many of k as of v, got {qkv.shape[2]} in all"
        )
    return tuple(qkv.split_with_sizes([num_heads_q, key_heads, key_heads], 2))


def _normalised(layout: Dense, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Inputs, Options]:
    operands = layout.queries(q), layout.keys(k), layout.keys(v)
    return keeping_halves(normalise, *operands, mask=layout.mask, **scoring.keywords())  # type: ignore[no-any-return]


def _with_seed(inputs: Inputs, options: Options) -> tuple[tuple[Any, ...], Any]:
    """The call as the passes take it, and the seed that was drawn for it, or None if it has no dropout."""
    seed = draw_seed(inputs.query.device) if options.dropout else None
    return _passes.flatten(inputs, options, seed), seed


def attend(
    layout: Dense,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scoring: Scoring,
    deterministic: bool,
    with_lse: bool,
    precision: str = EXACT,
) -> tuple[Tensor, Any]:
    """Returns the output, which is contiguous, and the log-sum-exp or None. As in flash-attn, that has no gradient."""
    try:
        if deterministic and torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
            found: Any = _passes.Deterministic.apply(*_with_seed(*_normalised(layout, q, k, v, scoring))[0])  # type: ignore[no-untyped-call]
            found = found if with_lse else found[0]
        else:
            operands = layout.queries(q), layout.keys(k), layout.keys(v)
            serve: Any = attention_or_stock if stock_fallback.applies(q.device) else attention
            found = keeping_halves(
                serve, *operands, mask=layout.mask, return_lse=with_lse, precision=precision, **scoring.keywords()
            )
    except BAD_INPUT:
        check_operands(layout.AXES, q, k, v)  # only now, to spare every good call its cost
        raise
    return results(layout, found, with_lse)


def results(layout: Dense, found: Any, with_lse: bool) -> tuple[Tensor, Any]:
    """Brings what one of snugattn's functions returned to flash-attn's layout."""
    if with_lse:
        return layout.queries_back(found[0]).contiguous(), layout.lse_back(found[1].detach())
    return layout.queries_back(found).contiguous(), None


def infinite_where_empty(lse: Tensor) -> Tensor:
    """The log-sum-exp as flash-attn 2 has it: +inf for a query that sees no key, where ours is -inf."""
    return lse.nan_to_num(torch.nan, torch.inf, torch.inf)


def forward(layout: Dense, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the output, the log-sum-exp and dropout's seed, without autograd. With no dropout the seed is zeros."""
    check_operands(layout.AXES, q, k, v)
    with torch.no_grad():
        if not scoring.keywords()["dropout"]:
            return *attend(layout, q, k, v, scoring, False, True), q.new_zeros(2, dtype=torch.int64)
        call, seed = _with_seed(*_normalised(layout, q, k, v, scoring))
        output, lse, _ = _passes.forward(call)
        return layout.queries_back(output).contiguous(), layout.lse_back(lse), seed.long()


def check_like(name: str, given: Tensor, shape: tuple[int, ...], device: torch.device) -> None:
    validate.same_device(name, validate.floats(name, given), device)
    if given.shape != shape:
        raise ValueError(f"{name} must have the shape {shape}, got {tuple(given.shape)}")


def backward(
    layout: Dense,
    dout: Tensor,
    operands: tuple[Tensor, Tensor, Tensor],
    out: Tensor,
    softmax_lse: Tensor,
    gradients: tuple[Tensor | None, Tensor | None, Tensor | None],
    scoring: Scoring,
    deterministic: bool,
    rng_state: Tensor | None,
) -> Tensor:
    """Fills the gradients that are given, and returns delta, rowsum(dout * out), in the log-sum-exp's layout.

    The output and the log-sum-exp may be over more keys than these, as in ring attention. The gradients are then these
    keys' share.
    """
    q, k, v = operands
    check_operands(layout.AXES, q, k, v)
    for name, given in (("dout", dout), ("out", out)):
        check_like(name, given, (*q.shape[:-1], v.shape[-1]), q.device)
    check_like("softmax_lse", softmax_lse, (*q.shape[:-3], q.shape[-2], q.shape[-3]), q.device)
    for name, gradient, operand in zip(("dq", "dk", "dv"), gradients, operands, strict=True):
        if gradient is not None:
            check_like(name, gradient, tuple(operand.shape), q.device)
    with torch.no_grad():
        inputs, options = _normalised(layout, q, k, v, scoring)
        seed = None
        if options.dropout:
            if not isinstance(rng_state, Tensor) or rng_state.shape != (2,):
                raise ValueError("with dropout, rng_state must be the last result of the forward function")
            seed = rng_state.to(q.device, torch.int32)
        dtype, wide = inputs.query.dtype, statistics_dtype(inputs.query.dtype)
        # The log-sum-exp serves as the row max, and a row's sum is then 1.
        row_max = layout.lse(softmax_lse).to(wide).nan_to_num(torch.nan, -torch.inf, -torch.inf)
        statistics = torch.stack([row_max, torch.ones_like(row_max)])
        saved = layout.queries(out).to(dtype), statistics, layout.queries(dout).to(dtype)
        call = _passes.flatten(inputs, options, seed)
        found = _passes.backward(call, *saved, deterministic=bool(deterministic), more_keys=True)
        ways_back = layout.queries_back, layout.keys_back, layout.keys_back
        for gradient, way_back, computed in zip(gradients, ways_back, found, strict=True):
            if gradient is not None:
                gradient.copy_(way_back(computed))
        return (dout.to(wide) * out).sum(-1, dtype=wide).mT.contiguous()
