"""Stands in for the attention that ComfyUI chose as it started, if that is one of its own exact functions.

Those functions keep their names and their places in ComfyUI's registry, for the nodes that choose one of them.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from .._compat.import_hook import when_imported
from .._core import permission
from .._front import stock_fallback
from .._front.arguments import autocast_dtype
from .._integrations import patch
from .._version import __version__
from . import ATTENTION_MODULE, attention, log

_Function = Callable[..., Any]

_VAE_MODULE = "comfy.ldm.modules.diffusionmodules.model"
_BASIC = ("attention_basic", "attention_chunked")
_EXACT = (
    *_BASIC,
    "attention_sub_quad",
    "attention_split",
    "attention_xformers",
    "attention_pytorch",
    "attention_flash",
)
_EXACT_IN_VAE = ("normal_attention", "xformers_attention", "pytorch_attention")


def _is_diverted(name: str) -> bool:
    """Whether ComfyUI's function of this name calls PyTorch's, and another node has put its own in that place."""
    return "pytorch" in name and functional.scaled_dot_product_attention is not patch.scaled_dot_product_attention


def _for_model(name: str, own: _Function, part: str) -> _Function:
    def attention_snugattn(q: Any, k: Any, v: Any, heads: int, mask: Any = None, *rest: Any, **options: Any) -> Any:
        # Some of ComfyUI's functions take operands of different dtypes, each in its own way.
        if _is_diverted(name) or (not q.dtype == k.dtype == v.dtype and autocast_dtype(q) is None):
            return own(q, k, v, heads, mask, *rest, **options)
        if name in _BASIC and mask is not None and mask.ndim == 2 and mask.dtype == torch.bool:
            mask = mask.unsqueeze(1)  # these two read it as (B, Lk)
        return attention.for_model(part, None, q, k, v, heads, mask, *rest, **options)

    # ComfyUI's wrapper lets a model's own override go first. Releases without overrides have none.
    wrap: Callable[[_Function], _Function] | None = getattr(sys.modules[ATTENTION_MODULE], "wrap_attn", None)
    return wrap(attention_snugattn) if wrap else attention_snugattn


def _for_vae(name: str, own: _Function) -> _Function:
    return lambda q, k, v: (own if _is_diverted(name) else attention.for_vae)(q, k, v)


def _rebind(name: str, own: object, ours: object) -> None:
    """Replaces a function in ComfyUI's attention module, and in those of its modules that have imported it."""
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("comfy") and getattr(module, "__dict__", {}).get(name) is own:
            setattr(module, name, ours)


def _serve_models() -> None:
    module = sys.modules[ATTENTION_MODULE]
    exact = {getattr(module, name): name for name in _EXACT if hasattr(module, name)}
    chosen, choose = module.optimized_attention, module.optimized_attention_for_device
    if chosen in exact:
        ours = _for_model(exact[chosen], chosen, "the diffusion models")
        _rebind("optimized_attention", chosen, ours)
        _rebind("optimized_attention_masked", chosen, ours)
        log.info("snugattn %s stands in for %s", __version__, exact[chosen])
    else:
        log.info("snugattn %s leaves the diffusion models to %s", __version__, getattr(chosen, "__name__", chosen))

    for_encoders = {own: _for_model(name, own, "the encoders") for own, name in exact.items()}

    def optimized_attention_for_device(*arguments: Any, **options: Any) -> Any:
        own = choose(*arguments, **options)
        return for_encoders.get(own, own)

    _rebind("optimized_attention_for_device", choose, optimized_attention_for_device)


def _serve_vaes() -> None:
    module = sys.modules[_VAE_MODULE]
    for name in _EXACT_IN_VAE:  # a VAE looks one up as it is built
        setattr(module, name, _for_vae(name, getattr(module, name)))


def install() -> None:
    """Serves all of ComfyUI. Its attention module must have been imported."""
    device = importlib.import_module("comfy.model_management").get_torch_device()
    if device.type not in ("cuda", "cpu"):
        log.info("snugattn: ComfyUI keeps its own attention, since snugattn has no kernels for %s", device.type)
        return
    if stock_fallback.applies(device):  # ComfyUI has chosen for this card, and its choice may beat PyTorch's attention
        log.info("snugattn: ComfyUI keeps its choice of attention, since snugattn has no kernels for this card")
    else:
        _serve_models()
        when_imported(_VAE_MODULE, _serve_vaes)
    # For the models and the custom nodes that call PyTorch's function themselves. It keeps `run`'s precision.
    patch.patch_torch(permission.of_patch)
