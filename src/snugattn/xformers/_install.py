"""Makes this package answer to the name xformers."""

from collections.abc import Callable

from .._dropin.finder import Finder
from .version import __version__

_FINDER = Finder("xformers", "snugattn.xformers", __version__, clients=["diffusers"])


def install() -> None:
    """Makes `import xformers` and its distribution's metadata resolve to this package, ahead of any installed one.

    Call it before importing diffusers or any other client: they look for xformers once, as they are imported.
    """
    _FINDER.install()


def offer(condition: Callable[[], bool]) -> None:
    """Installs this package to answer only while `condition()` holds. Otherwise an installed xformers does."""
    install()
    _FINDER.condition = condition
