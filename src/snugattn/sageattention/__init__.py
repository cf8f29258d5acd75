"""SageAttention's interface, translated to snugattn's. `install()` makes `import sageattention` give this package.

Importing it needs no torch: its functions load on first use.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from ._install import VERSION as _VERSION
from ._install import install

__version__ = _VERSION

__all__ = [
    "install",
    "sageattn",
    "sageattn_qk_int8_pv_fp8_cuda",
    "sageattn_qk_int8_pv_fp8_cuda_sm90",
    "sageattn_qk_int8_pv_fp16_cuda",
    "sageattn_qk_int8_pv_fp16_triton",
    "sageattn_varlen",
]

if _TYPE_CHECKING:
    from .core import (
        sageattn,
        sageattn_qk_int8_pv_fp8_cuda,
        sageattn_qk_int8_pv_fp8_cuda_sm90,
        sageattn_qk_int8_pv_fp16_cuda,
        sageattn_qk_int8_pv_fp16_triton,
        sageattn_varlen,
    )


def __getattr__(name: str) -> object:
    if name != "core" and name not in __all__:
        raise AttributeError(f"snugattn's sageattention has no attribute {name!r}")
    core = _import_module(".core", __name__)
    value = globals()[name] = core if name == "core" else getattr(core, name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
