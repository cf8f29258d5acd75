"""flash-attn 2's interface, translated to snugattn's. `install()` makes `import flash_attn` give this package.

Importing it needs no torch: its functions and modules load on first use.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from ._install import VERSION as _VERSION
from ._install import install, install_3

__version__ = _VERSION

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "install",
    "install_3",
]

_MODULES = ("bert_padding", "flash_attn_interface", "layers", "losses", "ops")

if _TYPE_CHECKING:
    from .flash_attn_interface import (
        flash_attn_func,
        flash_attn_kvpacked_func,
        flash_attn_qkvpacked_func,
        flash_attn_varlen_func,
        flash_attn_varlen_kvpacked_func,
        flash_attn_varlen_qkvpacked_func,
        flash_attn_with_kvcache,
    )


def __getattr__(name: str) -> object:
    if name in _MODULES:
        return _import_module(f".{name}", __name__)
    if name not in __all__:
        raise AttributeError(f"snugattn's flash_attn has no attribute {name!r}")
    value = globals()[name] = getattr(_import_module(".flash_attn_interface", __name__), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
