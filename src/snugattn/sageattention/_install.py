"""Makes this package answer to the name sageattention."""

from collections.abc import Callable

from .._dropin.finder import Finder

VERSION = "2.2.0"

_FINDER = Finder("sageattention", "snugattn.sageattention", VERSION, ["diffusers", "comfy.ldm.modules.attention"])


def install() -> None:
    """Makes `import sageattention` and its distribution's metadata resolve to this package, ahead of any installed one.

    Call it before importing diffusers or any other client: they look for SageAttention once, as they are imported.
    """
    _FINDER.install()


def offer(condition: Callable[[], bool]) -> None:
    """Installs this package to answer only while `condition()` holds. Otherwise an installed SageAttention does."""
    install()
    _FINDER.condition = condition
