"""Exact, memory-efficient attention for PyTorch that fits itself to the GPU in front of it.

The names in `__all__` are the whole public interface. They load on first use, so that commands which need no torch
start when it is missing or broken.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from ._version import __version__ as __version__

__all__ = [
    "Decision",
    "Unsupported",
    "attention",
    "explain",
    "masks",
    "merge",
    "patch_torch",
    "scaled_dot_product_attention",
    "stats",
]

_HOMES = {
    "Decision": "._decision",
    "Unsupported": "._decision",
    "attention": "._api",
    "explain": "._api",
    "merge": "._merge",
    "patch_torch": "._integrations.patch",
    "scaled_dot_product_attention": "._sdpa",
    "stats": "._counts",
}

if _TYPE_CHECKING:
    from . import masks
    from ._api import attention, explain
    from ._counts import stats
    from ._decision import Decision, Unsupported
    from ._integrations.patch import patch_torch
    from ._merge import merge
    from ._sdpa import scaled_dot_product_attention


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name not in ("Decision", "Unsupported", "stats"):
        _import_module("._requirements", __name__).require_torch()
    if name == "masks":
        return _import_module(".masks", __name__)
    value = globals()[name] = getattr(_import_module(_HOMES[name], __name__), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
