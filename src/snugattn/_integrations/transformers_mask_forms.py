"""Decides which form of mask a transformers model can be given, from the modules that it is really made of.

transformers tells a mask function only the configuration, so we keep a weak list of the models, in which to find those
that hold it. Whatever is not vouched for gets the masks of eager attention, which every model understands.
"""

from __future__ import annotations

import re
import sys
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import nn

from .forward_analysis import takes_a_mask, words_in_forward
from .internals import FLASH_FLAG, FUSED_FLAGS, SDPA_FLAG

# The forms, from the safest to the cheapest.
EAGER_ONLY = 0  # floats, for layers that have run on nothing but eager attention, so their `is_causal` may be wrong
FLOATS = 1  # to add to the scores, as for eager attention
BOOLS = 2
BOOLS_OR_NONE = 3  # as for "sdpa": where there is no mask, each layer's `is_causal` says it all

# The attention that a model had before `enable`. It is on the model, since a configuration would be saved with it.
PREVIOUS = "_snugattn_previous"

_ATTENTION_NAME = re.compile("Attention|Attn")
_MASK_MAKER = re.compile(r"create_\w+_mask|create_masks_for_generate")


class _Choice(NamedTuple):
    form: int | None  # None if no model holds the configuration
    places: list[tuple[weakref.ref[nn.Module], str, weakref.ref[nn.Module]]]  # (parent, name, module that was judged)


_models: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
_choices: dict[int, _Choice] = {}  # by the configuration's id, since an attribute would be saved with it


def remember(model: nn.Module) -> None:
    """Notes a model that has just been made, or has got another configuration."""
    _models[id(model)] = model
    _choices.clear()


def is_model(module: object) -> bool:
    return isinstance(module, getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ()))


def uses_interface(module: nn.Module) -> bool:
    """Whether the module asks transformers' interface for its attention."""
    return "ALL_ATTENTION_FUNCTIONS" in words_in_forward(type(module))


def is_named_attention(kind: type) -> bool:
    return any(_ATTENTION_NAME.search(base.__name__) for base in kind.__mro__ if issubclass(base, nn.Module))


def package_of(kind: type) -> str:
    """The top-level package that defines a class. Subclasses that torch derives, as FSDP does, are passed over."""
    packages = (base.__module__.partition(".")[0] for base in kind.__mro__ if base is not object)
    return next((package for package in packages if package != "torch"), "torch")


def _handles_masks(module: nn.Module) -> bool:
    kind = type(module)
    if package_of(kind) == "torch":
        return False
    if uses_interface(module) or any(map(_MASK_MAKER.fullmatch, words_in_forward(kind))):
        return True
    return not is_model(module) and (takes_a_mask(kind) or is_named_attention(kind))


def _is_vouched_for(module: nn.Module, model: nn.Module, flag: str) -> bool:
    """Whether the model has the flag, which vouches only for the package that set it."""
    voucher = next((base for base in type(model).__mro__ if flag in vars(base)), None)
    return voucher is not None and getattr(model, flag) and package_of(voucher) == package_of(type(module))


def _form_for(module: nn.Module, model: nn.Module) -> int:
    """The cheapest form that a module understands."""
    flag = next((flag for flag in FUSED_FLAGS if getattr(model, flag, False)), "")
    if not flag and uses_interface(module):
        return EAGER_ONLY
    if "sdpa" in words_in_forward(type(module)):  # it asks for that name, and takes any other for eager attention
        return FLOATS
    if not _is_vouched_for(module, model, flag):
        return BOOLS if vars(model).get(PREVIOUS) == "sdpa" else FLOATS  # the dtype that it has been running with
    edits_mask = uses_interface(module) and "masked_fill" in words_in_forward(type(module))  # so `is_causal` is unused
    return BOOLS_OR_NONE if flag == SDPA_FLAG and not edits_mask else BOOLS


def _judged(
    module: nn.Module, model: nn.Module, config: int, place: tuple[nn.Module, str], inside: bool = False
) -> Iterator[tuple[int, nn.Module, str, nn.Module]]:
    """Yields (form, parent, name, module) for each module that handles masks under this configuration."""
    model = module if is_model(module) else model
    inside = inside or id(vars(module).get("config")) == config
    if inside and _handles_masks(module):
        yield _form_for(module, model), *place, module
    for name, child in module.named_children():
        yield from _judged(child, model, config, (module, name), inside)


def _living_models() -> list[nn.Module]:
    return [model for reference in _models.valuerefs() if (model := reference()) is not None]


def layers_fit_for_flash(config: object) -> list[nn.Module]:
    """The attention layers under a configuration, or none unless they are all said to work with flash-attn."""
    models = [model for model in _living_models() if vars(model).get("config") is config]
    found = [(module, model) for model in models for *_, module in _judged(model, model, id(config), (model, ""))]
    if not all(_is_vouched_for(module, model, FLASH_FLAG) for module, model in found):
        return []
    return [module for module, _ in found if uses_interface(module)]


def _choose(config: int) -> _Choice:
    found = [entry for model in _living_models() for entry in _judged(model, model, config, (model, ""))]
    places = {(weakref.ref(parent), name, weakref.ref(module)) for _, parent, name, module in found if name}
    form = min((entry[0] for entry in found), default=None)
    if form == BOOLS_OR_NONE and not any(getattr(x, "is_causal", True) for *_, x in found if uses_interface(x)):
        form = BOOLS  # no layer would stand in for a causal mask
    return _Choice(form, list(places))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def mask_form(config: int, look_again: bool, if_unknown: int) -> int:
    """The form for the configuration with this id. `look_again` finds out whether a layer has been replaced since."""
    choice = _choices.get(config)
    if choice is None or (
        look_again and any(getattr(parent(), name, False) is not module() for parent, name, module in choice.places)
    ):
        choice = _choices[config] = _choose(config)
    return if_unknown if choice.form is None else choice.form
