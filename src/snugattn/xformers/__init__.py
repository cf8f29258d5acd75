"""xformers' attention interface, translated to snugattn's. `install()` makes `import xformers` give this package.

Importing it needs no torch: its modules load on first use.
"""

from importlib import import_module as _import_module
from importlib.util import find_spec as _find_spec

from ._install import install
from .version import __version__ as __version__

__all__ = ["install"]

_has_cpp_library = True  # ComfyUI takes this for whether attention works
_MODULES = ("_cpp_lib", "components", "info", "ops", "triton")


def _is_triton_available() -> bool:
    import torch

    return torch.cuda.is_available() and _find_spec("triton") is not None


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"snugattn's xformers has no attribute {name!r}")
    return _import_module(f".{name}", __name__)
