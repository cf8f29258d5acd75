"""The attention function behind transformers' `attn_implementation="snugattn"`.

This module is loaded in the middle of transformers' own import, so it imports that only inside functions.
"""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from .._core import permission
from .._front import stock_fallback
from .._front.api import attention
from .._masks.bands import Causal, Window
from .._masks.base import Mask
from . import interception, transformers_batching
from .forward_analysis import words_in_forward
from .internals import NAME, PAGED_NAME
from .transformers_described import CAUSAL, FULL, DescribedMask, for_attention, is_packed_batch, materialised
from .transformers_mask_forms import BOOLS_OR_NONE, EAGER_ONLY, FLOATS, mask_form
from .transformers_masks import make_mask
from .transformers_towers import PACKING

PRECISION = "_snugattn_precision"  # the attribute in which `enable` gives a layer its own

_CAUSAL = Causal()
_REFUSED = {
    "indices": "a choice of keys for each query",
    "block_indices": "a choice of blocks for each query",
    "head_mask": "a mask of heads",
}


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _mentions(kind: type, word: str) -> bool:
    return word in words_in_forward(kind)


def _refuse_what_would_be_ignored(options: dict[str, Any]) -> None:
    found = [f"{meaning} ({name}=)" for name, meaning in _REFUSED.items() if options.get(name) is not None]
    if "Paged" in type(options.get("cache")).__name__ and "write_index" not in options:
        found.append("a paged cache outside continuous batching")
    if found:
        raise ValueError(f'attn_implementation="{NAME}" cannot take {" or ".join(found)}; use "eager" for this')


def _is_causal_without_a_mask(module: nn.Module, is_causal: bool | None) -> bool:
    """Whether a call with no mask is causal. "eager" ignores `is_causal`, and "sdpa" takes a missing one for true."""
    said = getattr(module, "is_causal", None) if is_causal is None else is_causal
    if said is False:
        return False
    form = mask_form(id(module.config), False, BOOLS_OR_NONE) if hasattr(module, "config") else BOOLS_OR_NONE
    if said is None:
        return form > FLOATS
    return said and (form != EAGER_ONLY or _mentions(type(module), "is_causal"))


def _precision_of(layer: nn.Module) -> str:
    """The precision that `enable` gave the layer. One that was chosen by name has the patch's."""
    # The compiler guards on a missing attribute. But a module is slow to say that it lacks one.
    own = getattr(layer, PRECISION, None) if torch.compiler.is_compiling() else vars(layer).get(PRECISION)
    return own or permission.current()


def _chosen_keys(indices: Tensor, keys: int) -> Tensor:
    """A bool mask from the (B, Lq, count) keys that sparse attention has chosen. A negative index stands for none."""
    chosen = indices.new_zeros((*indices.shape[:2], keys + 1), dtype=torch.bool)
    return chosen.scatter(2, indices.long().where(indices >= 0, keys), True)[:, None, :, :keys]


def _as_one_row(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(0, 1)[None].transpose(1, 2)


def _for_pytorch(given: DescribedMask, queries: int, keys: int) -> Causal | Tensor | None:
    """The mask as PyTorch's function takes it: dense, unless `is_causal` or no mask says it all."""
    mask = for_attention(given, queries, keys)
    if isinstance(mask, Window) and mask in (CAUSAL, FULL):
        return _CAUSAL if mask == CAUSAL else None
    return mask if isinstance(mask, Tensor) else materialised(given)


def _call_pytorchs(
    query: Tensor, key: Tensor, value: Tensor, mask: Any, bias: Tensor | None, precision: str, **options: Any
) -> Any:
    """Makes the call as "sdpa" would, for whoever intercepts PyTorch's function, or to leave it to that."""
    if bias is not None:
        if isinstance(mask, Causal):
            mask = query.new_ones((query.shape[2], key.shape[2]), dtype=torch.bool).tril()
        mask = bias if mask is None else bias.where(mask, torch.finfo(bias.dtype).min)
    is_causal, group = isinstance(mask, Causal), query.shape[1] // key.shape[1]
    if group > 1 and isinstance(mask, Tensor):  # PyTorch's fused kernels do not take both
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    elif group > 1:
        options["enable_gqa"] = True
    dense = None if is_causal else mask
    return interception.ATTEND[precision](query, key, value, attn_mask=dense, is_causal=is_causal, **options)


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    **rest: Any,
) -> tuple[Tensor, None]:
    """Attention from (B, H, L, D) to (B, L, H, D). Keywords that do not bear on attention arrive too."""
    indices = rest.pop("indices") if "indices" in rest and _mentions(type(module), "indices") else None
    _refuse_what_would_be_ignored(rest)
    if rest.get("output_attentions"):
        warnings.warn(
            'snugattn: it keeps no weights for output_attentions=True; use "eager"', RuntimeWarning, stacklevel=2
        )
    if len(query) == 1 != len(key):  # learnt queries
        query = query.expand(len(key), -1, -1, -1)
    softcap, sinks = rest.get("softcap") or None, rest.get("s_aux") if rest.get("sinks") is None else rest["sinks"]
    mask: Any = rest.get(PACKING, attention_mask)
    if "write_index" in rest:  # continuous batching
        if rest.get("block_table") is not None:
            unpaged = position_bias is not None or indices is not None or dropout
            scoring = {"scale": scaling, "softcap": softcap, "sinks": None if sinks is None else sinks.flatten()}
            return transformers_batching.decode(module, query, key, value, rest, bool(unpaged), scoring), None
        key, value, mask = transformers_batching.gathered(module, query, key, value, mask, rest)
    (batches, heads, queries, _), keys = query.shape, key.shape[2]
    # PyTorch's function has no soft cap, no sinks and no offsets, and a right result comes first.
    is_expressible = softcap is None and sinks is None and not isinstance(mask, Mask)
    calls_pytorchs = is_expressible and (
        interception.is_intercepted(module) or stock_fallback.leaves(query, key, value, None, dropout, False, True)
    )
    bias, as_one_row, precision = position_bias, False, _precision_of(module)
    if mask is None:
        # From the top left, as a static cache's unused keys come last. A single query follows all that it is given.
        mask = _CAUSAL if queries > 1 and _is_causal_without_a_mask(module, is_causal) else None
    elif isinstance(mask, DescribedMask) and calls_pytorchs:
        mask = _for_pytorch(mask, queries, keys)
    elif isinstance(mask, DescribedMask):
        as_one_row = bias is None and indices is None and is_packed_batch(mask, batches, queries, keys)
        mask = for_attention(mask, queries, keys, as_one_row, (query, key, value, precision))
    if isinstance(mask, Tensor) and mask.dtype != torch.bool:
        mask, bias = None, mask if bias is None else mask + bias
    # A layer has put its choice of keys into the mask, unless it does that only for the implementations that it knows.
    if indices is not None and (attention_mask is None or _mentions(type(module), "sdpa")):
        chosen = _chosen_keys(indices, keys)
        mask = chosen.tril() if isinstance(mask, Causal) else chosen if mask is None else mask.__and__(chosen)
    if calls_pytorchs:
        output = _call_pytorchs(query, key, value, mask, bias, precision, dropout_p=dropout, scale=scaling)
        return output.transpose(1, 2).contiguous(), None
    inputs = [_as_one_row(x) for x in (query, key, value)] if as_one_row else (query, key, value)
    options: dict[str, Any] = {"mask": mask, "bias": bias, "scale": scaling, "dropout": dropout, "softcap": softcap}
    options["precision"] = precision
    if sinks is None or sinks.numel() == heads:
        output = attention(*inputs, **options, sinks=None if sinks is None else sinks.flatten())
    else:  # each query has its own, (B, H, Lq, 1), which takes its share of the softmax
        output, lse = attention(*inputs, **options, return_lse=True)
        output = (output * (lse[..., None] - (_as_one_row(sinks) if as_one_row else sinks)).sigmoid()).to(output.dtype)
    output = output.transpose(1, 2).contiguous()
    return output.view(batches, queries, heads, -1) if as_one_row else output, None


def _attend_paged(module: nn.Module, *arguments: Any, **keywords: Any) -> tuple[Tensor, None]:
    if "write_index" not in keywords:
        raise ValueError(
            f'attn_implementation="{PAGED_NAME}" is for continuous batching, and this {type(module).__name__} gave it '
            f'no paged cache; use generate() with "{NAME}"'
        )
    return attend(module, *arguments, **keywords)


def register() -> bool:
    """Registers our attention, and our masks lest padding be dropped. False if transformers lacks either registry."""
    try:
        from transformers.masking_utils import AttentionMaskInterface
        from transformers.modeling_utils import AttentionInterface
    except ImportError:
        return False
    AttentionInterface.register(NAME, attend)
    AttentionInterface.register(PAGED_NAME, _attend_paged)
    AttentionMaskInterface.register(NAME, make_mask)
    return True
