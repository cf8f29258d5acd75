"""The public function `flex_attention`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ..functions import ScoreFunction
from . import call

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import AuxRequest, BlockMask


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: ScoreFunction | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Mapping[str, Any] | None = None,
    *,
    return_aux: AuxRequest | None = None,
) -> Any:
    """`attention` with the arguments and results of PyTorch's FlexAttention. It needs no `torch.compile`.

    Args:
        query: (B, H, Lq, D).
        key: (B or 1, Hkv, Lk, D).
        value: (B or 1, Hkv, Lk, Dv).
        score_mod: score_mod(score, batch, head, query, key) returns the new score. The indices are int32.
        block_mask: PyTorch's `BlockMask`. A key is visible if its block is listed as full, or if it is listed as
            partial and the mask's `mask_mod` shows the key.
        scale: 1 / sqrt(D) by default.
        enable_gqa: lets Hkv be a divisor of H.
        return_lse: also return the differentiable natural log-sum-exp of the scores, (B, H, Lq).
        kernel_options: those that tune PyTorch's kernels are ignored, and any other is refused.
        return_aux: PyTorch's `AuxRequest`. Its `max_scores` have no gradient, and cost a second forward pass.

    Returns:
        The output, (B, H, Lq, Dv), or a pair of it and the log-sum-exp, or of it and an `AuxOutput`.
    """
    settings = scale, enable_gqa, return_lse, kernel_options, return_aux
    return call.run(call.prepare(query, key, value, score_mod, block_mask, *settings, as_compiled=True))
