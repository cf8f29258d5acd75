"""Exact, memory-efficient attention for PyTorch that fits itself to the GPU in front of it.

The names in `__all__` are the whole public interface. They load on first use, so that commands which need no torch
start when it is missing or broken.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from ._compat.import_hook import when_imported as _when_imported
from ._version import __version__ as __version__

__all__ = [
    "Decision",
    "Unsupported",
    "attention",
    "attention_with_cache",
    "disable",
    "distributed",
    "enable",
    "explain",
    "flash_attn",
    "flex_attention",
    "masks",
    "merge",
    "patch_torch",
    "preflight",
    "sageattention",
    "scaled_dot_product_attention",
    "stats",
    "xformers",
]

_MODULE_OF = {
    "Decision": "._decision",
    "Unsupported": "._decision",
    "attention": "._front.api",
    "attention_with_cache": "._front.kv_cache",
    "disable": "._integrations.switch",
    "enable": "._integrations.switch",
    "explain": "._front.api",
    "flex_attention": "._front.flex.api",
    "merge": "._front.merge",
    "patch_torch": "._integrations.patch",
    "preflight": "._integrations.preflight",
    "scaled_dot_product_attention": "._front.sdpa",
    "stats": "._counts",
}

if _TYPE_CHECKING:
    from . import distributed, flash_attn, masks, sageattention, xformers
    from ._counts import stats
    from ._decision import Decision, Unsupported
    from ._front.api import attention, explain
    from ._front.flex.api import flex_attention
    from ._front.kv_cache import attention_with_cache
    from ._front.merge import merge
    from ._front.sdpa import scaled_dot_product_attention
    from ._integrations.patch import patch_torch
    from ._integrations.preflight import preflight
    from ._integrations.switch import disable, enable


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name not in ("Decision", "Unsupported", "flash_attn", "sageattention", "stats", "xformers"):
        _import_module("._compat.requirements", __name__).require_torch()
    if name not in _MODULE_OF:
        return _import_module(f".{name}", __name__)
    value = globals()[name] = getattr(_import_module(_MODULE_OF[name], __name__), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def _attach(module: str, function: str) -> None:
    """Calls the function that attaches us to a library which has just been imported, if torch is new enough."""
    try:
        _import_module("._compat.requirements", __name__).require_torch()
    except ImportError:
        return  # the library itself may work with this torch
    getattr(_import_module(module, __name__), function)()


_when_imported("transformers.modeling_utils", lambda: _attach("._integrations.transformers_loading", "install"))
# A counter copies the formulas when it is made, which may be before our first call.
_when_imported("torch.utils.flop_counter", lambda: _attach("._operators.registration", "join_flop_counter"))
