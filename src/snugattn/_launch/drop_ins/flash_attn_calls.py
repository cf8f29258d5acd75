"""Gives snugattn the attention calls of an installed flash-attn that works.

All else stays that release's own: its version, its layers and fused kernels, and its private functions.
"""

import functools
import importlib
import re
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

_OURS = "snugattn.flash_attn"
_OLDEST = (2, 1)  # earlier releases align a causal mask top left


def _serving(installed: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps an installed function. It keeps its signature, and the calls for which ours is not its equal."""
    import inspect  # not at the top: every Python under `snugattn run` loads this module

    from torch import Tensor

    from ..._front import stock_fallback

    known, parameters = tuple(inspect.signature(ours).parameters), inspect.signature(installed).parameters
    # Releases differ in the order of their parameters, so arguments are passed on by name.
    names = known if any(x.kind is x.VAR_POSITIONAL for x in parameters.values()) else tuple(parameters)

    @functools.wraps(installed)
    def serve(*arguments: Any, **keywords: Any) -> Any:
        named = {**{names[place]: x for place, x in enumerate(arguments[: len(names)])}, **keywords}
        is_plain = len(named) == len(arguments) + len(keywords) and all(name in known for name in named)
        tensors = [x for x in named.values() if isinstance(x, Tensor)]
        has_no_kernel = len(tensors) > 0 and stock_fallback.applies(tensors[0].device)
        # What `return_attn_probs` adds has changed between releases, and shows the kernel's own dropout.
        if is_plain and not has_no_kernel and not named.get("return_attn_probs"):
            try:
                return ours(**named)
            except (NotImplementedError, TypeError, ValueError):
                pass  # ours has refused before writing anything, so the program gets the result or error that it knows
        return installed(*arguments, **keywords)

    return serve


def take(package: ModuleType) -> None:
    """Replaces the public functions of a `flash_attn` that has just been imported, unless it is old or is another."""
    release = tuple(map(int, re.findall(r"\d+", str(getattr(package, "__version__", "")))[:2]))
    if release < _OLDEST:
        return
    ours = importlib.import_module(_OURS)
    holders = [package, sys.modules.get("flash_attn.flash_attn_interface")]
    for name in ours.__all__:
        if name.startswith("flash_attn_") and (installed := getattr(package, name, None)):
            served = _serving(installed, getattr(ours, name))
            for holder in holders:
                if getattr(holder, name, None) is installed:
                    setattr(holder, name, served)
