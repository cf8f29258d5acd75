"""What an attention layer will ask for, read from its attributes. The model is not run, so it needs no inputs."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import nn

# As diffusers, transformers and timm name them, most telling first.
_HEADS = ("heads", "num_heads", "num_attention_heads", "n_heads", "num_attn_heads", "n_head")
_HEAD_SIZE = ("qk_head_dim", "head_dim", "attention_head_size", "key_value_proj_dim", "head_size", "dim_head")
_WIDTH = ("inner_dim", "all_head_size", "embed_dim", "hidden_size", "dim", "in_channels")


class Signature(NamedTuple):
    heads: int
    key_heads: int
    head_size: int
    value_size: int
    dtype: torch.dtype
    device: torch.device
    cross: bool
    causal: bool
    window: int | None  # keys, with the query's own
    softcap: float | None
    sinks: bool
    bias: bool

    @property
    def options(self) -> list[str]:
        return [name for name in self._fields[self._fields.index("cross") :] if getattr(self, name)]


def _number(holder: object, *names: str) -> Any:
    found = (getattr(holder, name, None) for name in names)
    return next((x for x in found if isinstance(x, (int, float)) and not isinstance(x, bool) and x > 0), None)


def _heads(layer: nn.Module) -> tuple[int, int] | None:
    """(how many, their size)."""
    heads = _number(layer, *_HEADS) or _number(getattr(layer, "config", None), *_HEADS)
    size, width = _number(layer, *_HEAD_SIZE), _number(layer, *_WIDTH)
    if heads is None and size is None and any(isinstance(part, (nn.Conv2d, nn.Conv3d)) for part in layer.children()):
        heads = 1  # a VAE's, over all the channels
    if heads and size:
        return heads, size
    if width and (heads or size):
        return heads or width // size, size or width // heads
    return None


def signature_of(layer: nn.Module) -> Signature | None:
    """None if it names its sizes in a way that is not known."""
    found = _heads(layer)
    if found is None:
        return None
    heads, size = found
    group = _number(layer, "num_key_value_groups") or heads * size // (_number(layer, "inner_kv_dim") or heads * size)
    # Adapters may be trained in float32 beside a frozen layer in half precision, whose dtype attention then has.
    weights = [weight for weight in layer.parameters() if weight.is_floating_point() and weight.element_size() > 1]
    weight = max(weights, key=torch.Tensor.numel, default=torch.empty(0))
    return Signature(
        heads,
        heads // group if group and heads % group == 0 else heads,
        size,
        _number(layer, "v_head_dim") or size,
        weight.dtype,
        weight.device,
        getattr(layer, "is_cross_attention", False) is True,
        getattr(layer, "is_causal", False) is True,
        _number(layer, "sliding_window"),
        _number(layer, "attn_logit_softcapping", "softcap"),
        isinstance(getattr(layer, "sinks", None), torch.Tensor),
        hasattr(layer, "has_relative_attention_bias"),
    )
