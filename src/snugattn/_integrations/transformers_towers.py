"""Gives each block of a vision or audio tower one packed (varlen) call, in place of one for each picture or window.

Such a layer hands its `cu_seqlens` only to an attention that is named "flash". For any other it splits its tokens by
them, and calls attention for each piece. So we give it offsets that make one piece, and the real ones as a mask, which
it passes on to our attention among its keywords.
"""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from .._core import mask_cache
from .._front import stock_fallback
from .._masks.sequences import Packed
from . import interception
from .internals import NAME, chosen_in
from .transformers_forward import Forward, as_one_pass, once_in_pass, wrap_forward
from .transformers_layer_code import OFFSETS, only_splits_by_offsets

PACKING = "snugattn_packing"  # the keyword that carries the mask


def _in_one_piece(offsets: Tensor, tokens: int) -> dict[str, Any]:
    """The arguments that make a layer attend in one call. Offsets that miss some tokens are left to the layer."""
    whole = {OFFSETS: torch.tensor([0, tokens], device="cpu")}
    if not mask_cache.is_readable(offsets):
        return whole | {PACKING: Packed(offsets)}
    values = offsets.tolist()
    if values[:1] + values[-1:] != [0, tokens]:
        return {}
    return whole if len(values) == 2 else whole | {PACKING: Packed(values)}


def _changes(states: object, offsets: object) -> dict[str, Any]:
    """What to change in a layer's arguments. The offsets are read once for all the layers that share them."""
    if not (isinstance(states, Tensor) and isinstance(offsets, Tensor)):
        return {}
    if stock_fallback.applies(states.device):  # PyTorch takes the pieces, and not their packing
        return {}
    if states.ndim != 2 and not (states.ndim == 3 and len(states) == 1):
        return {}
    if torch.compiler.is_compiling():
        return _in_one_piece(offsets, states.shape[-2])
    # The offsets are kept too, so that no other tensor gets their id.
    return once_in_pass((id(offsets), states.shape), lambda: (offsets, _in_one_piece(offsets, states.shape[-2])))[1]


def _packing_layer(kind: type, forward: Forward) -> Forward | None:
    names = list(inspect.signature(forward).parameters)[1:]
    if OFFSETS not in names[1:] or not only_splits_by_offsets(forward):
        return None

    def packing(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if chosen_in(getattr(self, "config", None)) == NAME and not interception.is_intercepted(self):
            given = dict(zip(names, arguments, strict=False)) | keywords
            if given.get("attention_mask") is None:
                return forward(self, **given | _changes(given.get(names[0]), given.get(OFFSETS)))
        return forward(self, *arguments, **keywords)

    return packing


def _sharing_tower(kind: type, forward: Forward) -> Forward:
    return lambda self, *arguments, **keywords: as_one_pass(forward, self, *arguments, **keywords)


def watch(owners: dict[nn.Module, nn.Module]) -> None:
    """Wraps the layers that split by their offsets, and their towers. `owners` has each layer's innermost model."""
    for layer, model in owners.items():
        if wrap_forward(layer, _packing_layer):
            wrap_forward(model, _sharing_tower)
