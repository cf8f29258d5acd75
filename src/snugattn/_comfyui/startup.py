"""What the node's prestartup script does. It must not import torch, since ComfyUI configures the allocator later."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder

from .._compat.import_hook import when_imported
from .._compat.requirements import DEPENDENCIES, check_torch_without_importing
from . import ATTENTION_MODULE, log


class _Lender:
    """An import finder for our dependencies alone. The folders stay off `sys.path`, as they may hold another torch."""

    def __init__(self, folders: Sequence[str]) -> None:
        self._folders = folders

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, self._folders) if name in DEPENDENCIES else None


def _serve_everything() -> None:
    from . import stand_ins

    stand_ins.install()


def start(folders: Sequence[str], per_model: bool) -> None:
    """Arranges for ComfyUI to be served. With `per_model`, only the models that a workflow sets are."""
    sys.meta_path.append(_Lender(folders))
    check_torch_without_importing()
    wants_flash = getattr(importlib.import_module("comfy.cli_args").args, "use_flash_attention", False)
    if wants_flash and not (per_model and importlib.util.find_spec("flash_attn")):
        from .. import flash_attn

        flash_attn.install()
    if per_model:
        log.info("snugattn: only the models that pass through its node in a workflow will be served")
    else:
        when_imported(ATTENTION_MODULE, _serve_everything)
