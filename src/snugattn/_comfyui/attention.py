"""ComfyUI's two ways of calling attention, over ours. The first call for each part of a workflow is logged."""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch
from torch import Tensor

from .._compat import torch_internals
from .._counts import destination, stats
from .._integrations import patch
from . import log

announced: set[str] = set()


@torch_internals.constant_when_compiled  # so it runs once, while the compiler traces
def _announce(part: str, how: str) -> bool:
    if part not in announced:
        announced.add(part)
        log.info("snugattn: serving %s; the first call went to %s", part, how)
    return True


def _serve(part: str, precision: str | None, *operands: Tensor, **options: Any) -> Any:
    if torch.compiler.is_compiling():
        _announce(part, "the compiler")
    elif part not in announced:
        before = Counter(stats())
        output = patch.serve(operands, options, precision)
        for backend in Counter(stats()) - before:
            _announce(part, destination(backend))
        return output
    return patch.serve(operands, options, precision)


def for_model(
    part: str,
    precision: str | None,
    /,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    heads: int,
    mask: Tensor | None = None,
    attn_precision: torch.dtype | None = None,
    skip_reshape: bool = False,
    skip_output_reshape: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    **_: object,
) -> Any:
    """Attention with the arguments of ComfyUI's `optimized_attention`, at this precision or else the patch's.

    The operands are (B, L, H * D), or (B, H, L, D) with `skip_reshape`, and so is the output with
    `skip_output_reshape`. A mask is (Lq, Lk), (B, Lq, Lk) or (B, H, Lq, Lk), and broadcasts. `attn_precision` asks for
    float32 scores, which every back end has anyway.
    """
    batch = q.shape[0]
    if not skip_reshape:
        size = q.shape[-1] // heads
        q = q.reshape(batch, -1, heads, size).transpose(1, 2)
        k, v = (
            x.reshape(batch, -1, x.shape[-1] // size if enable_gqa else heads, size).transpose(1, 2) for x in (k, v)
        )
    if mask is not None and mask.ndim == 3:
        mask = mask.unsqueeze(1)
    if mask is not None and mask.dtype != torch.bool and not mask.is_floating_point():
        mask = mask.float()  # ComfyUI's own functions add integers, but for PyTorch's, which refuses them
    output = _serve(part, precision, q, k, v, attn_mask=mask, scale=scale, enable_gqa=q.shape[1] > k.shape[1])
    return output if skip_output_reshape else output.transpose(1, 2).reshape(batch, -1, heads * output.shape[-1])


def for_vae(q: Tensor, k: Tensor, v: Tensor) -> Any:
    """Attention over the positions of (B, C, ...) tensors, with one head that has all the channels."""
    operands = (x.reshape(q.shape[0], 1, q.shape[1], -1).mT.contiguous() for x in (q, k, v))
    return _serve("the VAE", None, *operands).mT.reshape(q.shape)
