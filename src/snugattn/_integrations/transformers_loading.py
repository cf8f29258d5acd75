"""Follows transformers as it builds a model, so that `attn_implementation="snugattn"` does all that `enable` does.

transformers has no hook for that, so three methods of `PreTrainedModel` are wrapped. They change nothing in a model
that does not ask for snugattn.
"""

from __future__ import annotations

import functools
import sys
import traceback
import warnings
from collections.abc import Callable
from typing import Any

from torch import nn

from .._core.precisions import EXACT
from . import layers, rebinding, transformers_documents, transformers_models
from .internals import NAME, implementation_of
from .transformers import register
from .transformers_mask_forms import is_model, remember


def _join_tables(model: nn.Module) -> None:
    """Adds our name to the tables in which older models find their layer's class, with that of "sdpa" if any."""
    sources = [vars(sys.modules[base.__module__]) for base in type(model).__mro__ if base.__module__ in sys.modules]
    for table in [found for source in sources for found in source.values() if type(found) is dict]:
        if isinstance(table.get("eager"), type) and issubclass(table["eager"], nn.Module):
            table.setdefault(NAME, table.get("sdpa", table["eager"]))


def _on_choice(model: nn.Module, implementation: object) -> None:
    """Runs before a model's layers are built, and in `set_attn_implementation`."""
    remember(model)
    if implementation == NAME:
        _join_tables(model)
        transformers_documents.watch(model)
        transformers_models.follow_packing(model)


def _is_part_of_another() -> bool:
    """Whether the model that has just been built is part of one that is still being built."""
    frames = [frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "__init__"]
    return sum("post_init" in frame.f_code.co_names and is_model(frame.f_locals.get("self")) for frame in frames) > 1


def _on_built(root: nn.Module, _: object) -> None:
    named = [model for model in transformers_models.models_in(root) if implementation_of(model) == NAME]
    if not named or _is_part_of_another():
        return
    transformers_models.fall_back(root)
    transformers_models.follow_packing(root)
    modules = {module for model in named for module in model.modules()}
    for module in modules:
        rebinding.convert(module, EXACT)
    found = [layer for layer in layers.find(root) if layer.module in modules]
    if troubles := layers.troubles(root, found):
        share = "only part" if any(layer.obstacle is None for layer in found) else "none"
        message = f'attn_implementation="{NAME}" serves {share} of this {type(root).__name__}: {"; ".join(troubles)}'
        warnings.warn(f"snugattn: {message}", RuntimeWarning, stacklevel=3)


def _on_unpickled(model: nn.Module, _: object) -> None:
    """Runs when a model is unpickled or deep-copied."""
    remember(model)
    if "config" in vars(model) and transformers_documents.is_served(model):
        transformers_models.follow_documents(model)
        transformers_models.follow_packing(model)


def _after(kind: type, name: str, then: Callable[[nn.Module, object], None]) -> None:
    stock = getattr(kind, name, None)
    if stock is None:
        return

    @functools.wraps(stock)
    def method(self: nn.Module, *arguments: Any, **keywords: Any) -> Any:
        result = stock(self, *arguments, **keywords)
        then(self, result)
        return result

    setattr(kind, name, method)


def install() -> None:
    if register():
        from transformers.modeling_utils import PreTrainedModel

        _after(PreTrainedModel, "get_correct_attn_implementation", _on_choice)
        _after(PreTrainedModel, "post_init", _on_built)
        _after(PreTrainedModel, "__setstate__", _on_unpickled)
