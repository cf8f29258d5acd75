"""Makes ComfyUI choose PyTorch's attention, which `snugattn run` serves.

Wherever xformers imports, ComfyUI prefers its wrapper for that, which spells out a padding mask for every query and
adds a bool mask as 0 and 1. The hooks follow ComfyUI's modules, so how it was started does not matter. xformers itself
stays importable, for the custom nodes that call it.
"""

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from .._compat.import_hook import when_imported
from .startup.snugattn_notices import say_once

_SETTINGS, _WRAPPERS = "comfy.model_management", "comfy.ldm.modules.attention"


def _has_own_xformers() -> bool:
    """Whether an xformers other than our drop-in is on the path."""
    from importlib.machinery import PathFinder

    return getattr(PathFinder.find_spec("xformers"), "origin", None) is not None


def _is_better_served(device: Any) -> bool:
    """Whether PyTorch's function, which we serve, is a better choice on the device than ComfyUI's own."""
    if device.type != "cuda" or not getattr(sys.modules.get("torch.version"), "hip", None):
        return device.type in ("cuda", "cpu")  # on others it works around faults of PyTorch's
    from .._front import stock_fallback

    return not stock_fallback.applies(device)


def _choose(settings: Any) -> None:
    """Changes the two settings that `--use-pytorch-cross-attention` does, before ComfyUI's models read them."""
    had_xformers, vae_had_xformers = settings.xformers_enabled(), settings.xformers_enabled_vae()
    settings.XFORMERS_IS_AVAILABLE = False
    # ComfyUI ignores these options beside a real xformers, so there they must not start to slow it down.
    wants_another = settings.args.use_split_cross_attention or settings.args.use_quad_cross_attention
    if wants_another and not (had_xformers and _has_own_xformers()):
        say_once("ComfyUI was told to use its split or sub-quadratic attention, which never calls PyTorch's")
    elif _is_better_served(settings.get_torch_device()):
        settings.ENABLE_PYTORCH_ATTENTION = True
        with suppress(AttributeError):  # old releases have no such rule
            # On AMD's cards the VAE never takes PyTorch's function. Its own xformers wrapper passes no mask.
            if vae_had_xformers and not settings.pytorch_attention_enabled_vae():
                settings.xformers_enabled_vae = lambda: True


def _redirect(wrappers: Any) -> None:
    """Gives PyTorch's wrapper to the custom nodes that pick the xformers one, which now lacks its import."""
    wrappers.attention_xformers = wrappers.attention_pytorch
    getattr(wrappers, "REGISTERED_ATTENTION_FUNCTIONS", {}).setdefault("xformers", wrappers.attention_pytorch)


def install_hooks(is_serving: Callable[[], bool]) -> None:
    when_imported(_SETTINGS, lambda: _choose(sys.modules[_SETTINGS]) if is_serving() else None)
    when_imported(_WRAPPERS, lambda: _redirect(sys.modules[_WRAPPERS]) if is_serving() else None)
