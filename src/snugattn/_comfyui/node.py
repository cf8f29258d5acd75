"""The node that sets snugattn for one model. Saved workflows name its key and its inputs."""

from __future__ import annotations

import importlib
from typing import Any

from .._compat.requirements import require_torch
from .._core import precisions
from . import ATTENTION_MODULE, log

_OVERRIDE = "optimized_attention_override"
_PART = "a model that the workflow sets"
_PRECISION_HELP = "int8 trades a little accuracy for speed on long sequences, such as those of video and large images."


class SnugattnAttention:
    CATEGORY = "advanced/model"
    DESCRIPTION = "Computes this model's attention with snugattn, whichever attention ComfyUI started with."
    FUNCTION = "apply"
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        precision = list(precisions.PRECISIONS), {"default": precisions.EXACT, "tooltip": _PRECISION_HELP}
        return {"required": {"model": ("MODEL",)}, "optional": {"precision": precision}}

    def apply(self, model: Any, precision: str = precisions.EXACT) -> tuple[Any]:
        precisions.checked(precision)
        require_torch()
        from . import attention

        if not hasattr(importlib.import_module(ATTENTION_MODULE), "wrap_attn"):
            log.warning("snugattn: its node does nothing, since this ComfyUI is too old to set attention for one model")
            return (model,)
        model = model.clone()
        options = model.model_options.setdefault("transformer_options", {})
        earlier = options.get(_OVERRIDE)
        if earlier is not None:
            log.info("snugattn: an earlier node keeps this model's attention, and only what it passes on is served")

        def ours(*arguments: Any, **keywords: Any) -> Any:
            return attention.for_model(_PART, precision, *arguments, **keywords)

        def override(_: object, /, *arguments: Any, **keywords: Any) -> Any:
            return ours(*arguments, **keywords) if earlier is None else earlier(ours, *arguments, **keywords)

        options[_OVERRIDE] = override
        attention.announced.discard(_PART)
        return (model,)


NODE_CLASS_MAPPINGS = {"SnugattnAttention": SnugattnAttention}
NODE_DISPLAY_NAME_MAPPINGS = {"SnugattnAttention": "snugattn attention"}
