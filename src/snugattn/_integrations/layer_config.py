"""The sizes and options of an attention layer, read from its attributes and projections without running it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._masks.bands import Causal, Window

# As diffusers, transformers, timm and the video models name them, most telling first.
_HEADS = ("heads", "num_heads", "num_attention_heads", "n_heads", "num_attn_heads", "n_head", "heads_num", "nhead")
_KEY_HEADS = ("num_key_value_heads", "num_kv_heads", "n_kv_heads", "kv_heads", "n_kv_head")
_HEAD_SIZE = ("qk_head_dim", "head_dim", "attention_head_size", "key_value_proj_dim", "head_size", "dim_head", "d_head")
_WIDTH = ("inner_dim", "all_head_size")  # of all the heads
_MODEL_WIDTH = ("embed_dim", "hidden_size", "dim", "in_channels")  # most often the same


class LayerConfig(NamedTuple):
    heads: int
    key_heads: int
    head_size: int
    value_size: int
    dtype: torch.dtype
    device: torch.device
    cross: bool
    causal: bool
    window: int | None  # in keys, counting the query's own position
    softcap: float | None
    sinks: bool
    bias: bool

    @property
    def options(self) -> list[str]:
        return [name for name in self._fields[self._fields.index("cross") :] if getattr(self, name)]

    def sample_options(
        self, queries: int, keys: int, normal: Callable[..., Tensor]
    ) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The layer's keywords for `attention`: the trainable tensors, which `normal(*shape)` draws, and the rest."""
        shapes = {"bias": (1, self.heads, queries, keys), "sinks": (self.heads,)}
        mask: Causal | Window | None = Causal() if self.causal else None
        if self.window:
            side = min(self.window, queries // 2) - 1
            mask = Window(side, 0 if self.causal else side)
        tensors = {name: normal(*shape) for name, shape in shapes.items() if getattr(self, name)}
        return tensors, {"mask": mask, "softcap": self.softcap}


def _number(holder: object, *names: str) -> Any:
    found = (getattr(holder, name, None) for name in names)
    return next((x for x in found if isinstance(x, (int, float)) and not isinstance(x, bool) and x > 0), None)


def _projections(module: nn.Module) -> Iterator[tuple[int, int]]:
    """The input and output widths of the linear layers inside. An adapter counts as the layer that it wraps."""
    for part in module.children():
        widths = _number(part, "in_features", "in_channels"), _number(part, "out_features", "out_channels")
        is_projection = all(widths) and (hasattr(part, "weight") or hasattr(part, "base_layer"))
        yield from [widths] if is_projection else _projections(part)


def _projected(layer: nn.Module, group: int) -> tuple[int, int] | None:
    """The width of all the query heads and the size of a GQA group, if the projections' shapes leave only one.

    The output projection reads that width, and others make the queries, keys and values, fused or apart.
    """
    shapes = list(_projections(layer))
    outputs, widths = Counter(made for _, made in shapes), {read for read, _ in shapes}

    def makes(*parts: int) -> bool:
        return Counter(parts) <= outputs

    keys = {width: width // group for width in widths if width % group == 0}
    found = {(q, group) for q, k in keys.items() if makes(q, k, k) or makes(q, 2 * k) or makes(q + 2 * k)}
    found = found or {(q, q // k) for q in widths for k in outputs if q % k == 0 and makes(q, k, k)}
    return found.pop() if len(found) == 1 else None


def _own_heads(layer: nn.Module) -> tuple[int, int, int] | None:
    """The number of heads, their size and the size of a GQA group, or None if the layer does not show them."""
    heads = _number(layer, *_HEADS, "n_local_heads") or _number(getattr(layer, "config", None), *_HEADS)
    size, key_heads = _number(layer, *_HEAD_SIZE), _number(layer, *_KEY_HEADS)
    if heads is None and size is None and any(isinstance(part, (nn.Conv2d, nn.Conv3d)) for part in layer.children()):
        heads = 1  # a VAE's, over all the channels
    group = max(heads // key_heads, 1) if heads and key_heads else 1
    if heads and size:
        return heads, size, group
    if (width := _number(layer, *_WIDTH)) is None:
        width, group = _projected(layer, group) or (_number(layer, *_MODEL_WIDTH), group)
    if width and (heads or size) and width % (heads or size) == 0:
        return heads or width // size, size or width // heads, group
    return None


def _heads(layer: nn.Module) -> tuple[int, int, int] | None:
    """As `_own_heads`, or what the parts agree on: a block may attend over what its parts have projected."""
    if found := _own_heads(layer):
        return found
    parts = {_own_heads(part) for part in layer.modules() if _number(part, *_HEADS)} - {None}
    return parts.pop() if len(parts) == 1 else None


def config_of(layer: nn.Module, parent: nn.Module | None = None) -> LayerConfig | None:
    """The layer's configuration, or None if its heads cannot be found. One with no weights may use its parent's."""
    found = _heads(layer)
    if found is None:
        return config_of(parent) if parent is not None and next(layer.parameters(), None) is None else None
    heads, size, group = found
    key_width = _number(layer, "inner_kv_dim")
    group = _number(layer, "num_key_value_groups") or (heads * size // key_width if key_width else group)
    # Adapters may be trained in float32 beside a frozen layer in half precision, whose dtype attention then has.
    weights = list(layer.parameters()) or list(parent.parameters() if parent is not None else ())
    unquantised = [weight for weight in weights if weight.is_floating_point() and weight.element_size() > 1]
    weight = max(unquantised, key=Tensor.numel, default=torch.empty(0, device=weights[0].device if weights else None))
    return LayerConfig(
        heads=heads,
        key_heads=heads // group if group and heads % group == 0 else heads,
        head_size=size,
        value_size=_number(layer, "v_head_dim") or size,
        dtype=weight.dtype,
        device=weight.device,
        cross=getattr(layer, "is_cross_attention", False) is True,
        causal=getattr(layer, "is_causal", False) is True,
        window=_number(layer, "sliding_window"),
        softcap=_number(layer, "attn_logit_softcapping", "softcap"),
        sinks=isinstance(getattr(layer, "sinks", None), Tensor),
        bias=hasattr(layer, "has_relative_attention_bias"),
    )
