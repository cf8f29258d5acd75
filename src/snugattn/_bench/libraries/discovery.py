"""Finds the attention libraries that are installed."""

import importlib
import importlib.metadata
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import NamedTuple

import torch

from ..._core.precisions import EXACT, INT8
from ..._hardware import devices
from ..case import Attend, Case
from . import eight_bit, ffpa, flash_attn, flashinfer
from .failures import Unfit, guarded

# Prepares a library's call for a case and a mode, or returns None if it has no form for them.
Adapter = Callable[[ModuleType, Case, str], Attend | None]


class _Known(NamedTuple):
    module: str
    distribution: str
    peers: Mapping[str, Adapter]
    precision: str = EXACT  # of our kernels that it is compared with


_KNOWN = {
    "flash-attn-4": _Known("flash_attn.cute", "flash-attn-4", {"flash-attn-4": flash_attn.release_4}),
    "flash-attn-3": _Known("flash_attn_interface", "flash-attn-3", {"flash-attn-3": flash_attn.release_3}),
    # Release 4 installs a folder flash_attn too, but not this module.
    "flash-attn-2": _Known("flash_attn.flash_attn_interface", "flash-attn", {"flash-attn-2": flash_attn.release_2}),
    "flashinfer": _Known("flashinfer", "flashinfer-python", {"flashinfer": flashinfer.peer}),
    "ffpa": _Known("ffpa_attn", "ffpa-attn", {"ffpa": ffpa.cute, "ffpa-triton": ffpa.triton}),
    "sageattention": _Known("sageattention", "sageattention", {"sageattention": eight_bit.sageattention}, INT8),
    "comfy-kitchen": _Known("comfy_kitchen", "comfy-kitchen", {"comfy-kitchen": eight_bit.comfy_kitchen}, INT8),
}


class Library(NamedTuple):
    name: str
    version: str
    module: ModuleType
    peers: Mapping[str, Adapter]


class Found(NamedTuple):
    libraries: list[Library]
    left_out: dict[str, str]  # why, for each library that is installed and cannot be used


def _imported(name: str) -> ModuleType | None:
    """The module of this name, or None if it is not installed."""
    with guarded("it failed to import"):
        try:
            module = importlib.import_module(name)
        except ModuleNotFoundError as error:
            if f"{name}.".startswith(f"{error.name}."):
                return None
            raise
    if module.__name__.startswith("snugattn."):
        raise Unfit("snugattn's drop-in answers to its name")
    # A mere folder of that name, such as a clone of the library's repository, imports as an empty package.
    return module if getattr(module, "__file__", None) else None


def _version(module: ModuleType, distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return str(getattr(module, "__version__", "unknown"))


def installed(precision: str = EXACT) -> Found:
    found = Found([], {})
    for name, known in _KNOWN.items():
        try:
            if known.precision == precision and (module := _imported(known.module)):
                found.libraries.append(Library(name, _version(module, known.distribution), module, known.peers))
        except Unfit as reason:
            found.left_out[name] = str(reason)
    return found


def for_device(device: torch.device, precision: str = EXACT) -> Found:
    """There are none on a CPU, or on a pretended card, for which they would use the real card's instructions."""
    return installed(precision) if device.type == "cuda" and devices.describe(device).host is None else Found([], {})
