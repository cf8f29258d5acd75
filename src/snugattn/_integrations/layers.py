"""Finds the attention layers of a model or a pipeline, and says which of them reach snugattn."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from torch import nn

from . import forward_analysis, internals, rebinding, transformers_models
from .transformers_mask_forms import is_named_attention, uses_interface


class Layer(NamedTuple):
    name: str  # the module's path in the model
    module: nn.Module
    obstacle: str | None  # why `enable` cannot reach it
    parent: nn.Module | None = None

    @property
    def kind(self) -> str:
        return type(self.module).__name__


def roots(model: object) -> dict[str, nn.Module]:
    """A pipeline's models by name, or the model itself."""
    if isinstance(model, nn.Module):
        return {"": model}
    parts = getattr(model, "components", None)
    if not isinstance(parts, Mapping):
        parts = {"model": getattr(model, "model", None)}
    found = {name: part for name, part in parts.items() if isinstance(part, nn.Module)}
    if not found:
        raise TypeError(f"model must be a torch module, or a pipeline that holds one, got {type(model).__name__}")
    return found


def _processor_obstacle(processor: object) -> str | None:
    if not rebinding.calls_attention(processor):
        name = type(processor).__name__
        remedy = (
            "call disable_attention_slicing()" if "Sliced" in name else "set one that does, such as AttnProcessor2_0"
        )
        return f"its processor, {name}, does not call PyTorch's attention; {remedy}"
    if internals.is_context_parallel(processor):
        return "context parallelism keeps diffusers' own attention"
    return None


def _flag_obstacle(module: nn.Module) -> str | None:
    condition = forward_analysis.switched_off(module)
    return condition and f"it does not call PyTorch's attention while {condition}; change that setting"


def _within(name: str, module: nn.Module, interfaces: dict[nn.Module, str | None]) -> Iterator[Layer]:
    processor = rebinding.processor_of(module)
    if processor is not None:
        yield Layer(name, module, _processor_obstacle(processor))
    elif isinstance(module, nn.MultiheadAttention):
        yield Layer(name, module, "it is PyTorch's own; snugattn.patch_torch() reaches it when need_weights=False")
    else:
        children = module.named_children()
        inner = [
            layer for part, child in children for layer in _within(f"{name}.{part}".lstrip("."), child, interfaces)
        ]
        inner = [layer if layer.parent is not None else layer._replace(parent=module) for layer in inner]
        if module in interfaces or rebinding.calls_attention(module) or forward_analysis.calls_snugattn(module):
            yield Layer(name, module, interfaces[module] if module in interfaces else _flag_obstacle(module))
            inner = [layer for layer in inner if layer.obstacle is None]  # the others are helpers of this layer
        elif not inner and is_named_attention(type(module)) and _has_projections(module):
            yield Layer(name, module, "it computes attention in a way of its own")
        yield from inner


def _has_projections(module: nn.Module) -> bool:
    """Whether the module has several weight matrices. A norm or an empty list may have attention in its name too."""
    return sum(weight.ndim > 1 for weight in module.parameters()) > 1


def find(model: object) -> list[Layer]:
    found: dict[nn.Module, Layer] = {}
    for name, root in roots(model).items():
        interfaces = transformers_models.interface_layers(root) | transformers_models.layers_outside_models(root)
        for layer in _within(name, root, interfaces):
            found.setdefault(layer.module, layer)
    return list(found.values())


def counted(model: object, found: list[Layer]) -> str:
    """Counts the layers in words, such as "4 Attention in unet, 2 Attention in vae"."""
    by_part = "" not in roots(model)
    kinds = Counter((layer.kind, layer.name.partition(".")[0] if by_part else "") for layer in found)
    return ", ".join(f"{count} {kind}{part and f' in {part}'}" for (kind, part), count in kinds.items())


def choosing_precision(found: list[Layer]) -> list[Layer]:
    """The layers that call snugattn or a drop-in themselves, so that `enable` has no say in their precision."""
    return [
        layer
        for layer in found
        if layer.obstacle is None
        and rebinding.stock_class(layer.module) is type(layer.module)
        and not uses_interface(layer.module)
    ]


def troubles(model: object, found: list[Layer]) -> list[str]:
    """What to tell the user about the layers that snugattn does not serve."""
    messages = [] if found else [f"found no attention in this {type(model).__name__}"]
    for obstacle in dict.fromkeys(layer.obstacle for layer in found if layer.obstacle):
        missed = [layer for layer in found if layer.obstacle == obstacle]
        messages.append(f"cannot reach {counted(model, missed)}, such as {missed[0].name or 'the model'}: {obstacle}")
    return messages
