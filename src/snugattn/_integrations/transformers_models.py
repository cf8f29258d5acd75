"""Chooses snugattn in the configurations of the transformers models that can use it, and undoes that."""

from __future__ import annotations

import copy
from typing import Any

from torch import nn

from . import rebinding, transformers_batching, transformers_documents, transformers_towers
from .forward_analysis import words_in_forward
from .internals import FUSED_FLAGS, INTERFACE_FLAG, NAME, SDPA_FLAG, choose, chosen_in, has_choice, implementation_of
from .transformers import PRECISION, register
from .transformers_documents import CALLS_PYTORCH
from .transformers_mask_forms import PREVIOUS, is_model, package_of, remember, uses_interface
from .transformers_masks import sdpa_mask_with_documents


def models_in(root: nn.Module) -> list[Any]:
    """The transformers models within a module, outermost first."""
    return [module for module in root.modules() if is_model(module)]


def _default(model: Any) -> str:
    return "sdpa" if getattr(model, SDPA_FLAG, False) else "eager"


def _own_configurations(root: nn.Module) -> None:
    """Copies the configurations, which models built from the same one share, along with their choice of attention."""
    from transformers import PretrainedConfig

    copies: dict[int, Any] = {}
    for module in root.modules():
        held = {name: value for name, value in vars(module).items() if isinstance(value, PretrainedConfig)}
        vars(module).update(copy.deepcopy(held, copies))
    for model in models_in(root):
        remember(model)


def _obstacle(layer: nn.Module, model: Any) -> str | None:
    """Why a layer that uses transformers' interface must keep another attention."""
    if "block_indices" in words_in_forward(type(layer)):
        return "it chooses blocks of keys for each query, and makes a mask of them only for transformers' own attention"
    if model.config.model_type.startswith("bridgetower"):
        return "its model always returns the attention weights, which snugattn does not keep"
    is_flagged = any(getattr(model, flag, False) for flag in (*FUSED_FLAGS, INTERFACE_FLAG))
    if not (is_flagged or package_of(type(layer)) == "transformers" or implementation_of(model) == NAME):
        return f'its model declares support for eager attention only; to try ours, pass attn_implementation="{NAME}"'
    return None if has_choice(model) and register() else "this release of transformers has no place for it"


def _owners(root: nn.Module) -> dict[nn.Module, Any]:
    """The layers that use transformers' interface, each with the innermost model around it."""
    return {module: model for model in models_in(root) for module in model.modules() if uses_interface(module)}


def interface_layers(root: nn.Module) -> dict[nn.Module, str | None]:
    """The layers that use transformers' interface, each with the reason why it cannot call ours, if there is one.

    The innermost model around a layer decides, and models that share a configuration decide together.
    """
    owners = _owners(root)
    reasons = {id(model.config): reason for layer, model in owners.items() if (reason := _obstacle(layer, model))}
    return {layer: reasons.get(id(model.config)) for layer, model in owners.items()}


def layers_outside_models(root: nn.Module) -> dict[nn.Module, str | None]:
    """Like `interface_layers`, for those whose model is not within `root`. That model has chosen for them."""
    owners = _owners(root)
    reason = "its transformers model has chosen another attention; enable that whole model first"
    return {
        layer: None if chosen_in(getattr(layer, "config", None)) == NAME else reason
        for layer in root.modules()
        if layer not in owners and uses_interface(layer)
    }


def _choices(root: nn.Module) -> dict[Any, bool]:
    """Whether each model can use ours, outermost first. One that holds others may make their masks."""
    layers, models = interface_layers(root), models_in(root)
    within = [(model, layers[module]) for model in models for module in model.modules() if module in layers]
    able = {id(model.config) for model, _ in within} - {id(model.config) for model, reason in within if reason}
    return {model: id(model.config) in able for model in models}


def follow_documents(model: nn.Module) -> None:
    """Keeps packed documents apart in a model that we serve."""
    if not transformers_documents.watch(model) or implementation_of(model) != "sdpa":
        return
    from transformers.masking_utils import AttentionMaskInterface, sdpa_mask

    vars(model)[CALLS_PYTORCH] = True
    if AttentionMaskInterface()["sdpa"] is sdpa_mask:
        AttentionMaskInterface.register("sdpa", sdpa_mask_with_documents)


def follow_packing(root: nn.Module) -> None:
    """Takes the offsets that transformers keeps for flash-attn: those of its towers, and of continuous batching."""
    transformers_towers.watch(_owners(root))
    transformers_batching.install()


def _calls_pytorch(model: nn.Module) -> bool:
    return any(map(rebinding.calls_attention, model.modules()))


def convert(root: nn.Module, precision: str) -> None:
    choices = _choices(root)
    before = {model: implementation_of(model) for model in choices}
    if any(can and before[model] != NAME for model, can in choices.items()):
        _own_configurations(root)
        for model, can in choices.items():  # a choice passes on to the inner models, which then make their own
            choose(model, NAME if can else before[model])
            if before[model] != NAME:
                vars(model)[PREVIOUS] = before[model]
    for model, can in choices.items():
        remember(model)
        if can or _calls_pytorch(model):
            follow_documents(model)
    if any(choices.values()):
        follow_packing(root)
    for layer in filter(uses_interface, root.modules()):
        vars(layer)[PRECISION] = precision


def fall_back(root: nn.Module) -> None:
    """Gives transformers' default attention to the models that were asked by name to use ours, and cannot."""
    choices = _choices(root)
    before = {model: implementation_of(model) for model in choices}
    unable = [model for model, can in choices.items() if before[model] == NAME and not can]
    for model in choices if unable else ():
        choose(model, _default(model) if model in unable else before[model])
    for model in filter(_calls_pytorch, unable):
        follow_documents(model)


def restore(root: nn.Module) -> None:
    models = models_in(root)
    for model in models:
        vars(model).pop(CALLS_PYTORCH, None)
    for module in root.modules():
        vars(module).pop(PRECISION, None)
    if all(implementation_of(model) != NAME for model in models):
        return
    _own_configurations(root)
    wanted = []
    for model in models:
        current, previous = implementation_of(model), vars(model).pop(PREVIOUS, _default(model))
        wanted.append(previous if current == NAME else current)
    for model, choice in zip(models, wanted, strict=True):
        choose(model, choice)
