"""What attention needs: a torch that is new enough, and two small packages.

The version is checked here and not in the package's metadata. A bound there would make pip replace an old card's
working torch with one that has no code for the card.
"""

import importlib.util
import re
import sys
from pathlib import Path

OLDEST_TORCH = "2.6"
DEPENDENCIES = ("packaging", "platformdirs")  # all that attention imports besides torch. They are pure Python


def package_folders() -> dict[str, str]:
    """The folders that hold snugattn and its `DEPENDENCIES`, by name, from which another Python may borrow them."""
    specs = filter(None, map(importlib.util.find_spec, ("snugattn", *DEPENDENCIES)))
    return {spec.name: str(Path(spec.origin).absolute().parent.parent) for spec in specs if spec.origin}


def _check(version: str) -> None:
    from packaging.version import Version

    if Version(version).release < Version(OLDEST_TORCH).release:
        raise ImportError(f"snugattn needs torch {OLDEST_TORCH} or later, but torch {version} is installed")


def require_torch() -> None:
    try:
        import torch
    except (ImportError, OSError) as error:
        raise ImportError(
            f"snugattn needs torch {OLDEST_TORCH} or later, but importing torch failed: {error}"
        ) from error
    _check(torch.__version__)


def check_torch_without_importing() -> None:
    """Raises ImportError if the torch that an import would find is too old, going by its `version.py`."""
    spec = sys.modules["torch"].__spec__ if sys.modules.get("torch") else importlib.util.find_spec("torch")
    file = Path(spec.origin).with_name("version.py") if spec and spec.origin else None
    if file and file.is_file() and (found := re.search(r"""__version__ = ['"](.+)['"]""", file.read_text("utf-8"))):
        _check(found[1])
