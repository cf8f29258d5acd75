"""Makes this package answer to the name flash_attn, and on request to the names of flash-attn 3."""

from collections.abc import Callable

from .._dropin.finder import Finder

VERSION = "2.8.3"  # clients compare it as a string, so a minor number of two digits would read as older
VERSION_3 = "3.0.0"

_CLIENTS = ["diffusers", "transformers.modeling_utils"]
_FINDER = Finder("flash_attn", "snugattn.flash_attn", VERSION, _CLIENTS, hidden_from=["xformers.ops.fmha.flash"])
_FINDER_3 = Finder(
    "flash_attn_3",
    "snugattn.flash_attn._v3",
    VERSION_3,
    _CLIENTS,
    others={"flash_attn_interface": "snugattn.flash_attn._v3.flash_attn_interface"},
)


def install() -> None:
    """Makes `import flash_attn` and its distribution's metadata resolve to this package, ahead of any installed one.

    Call it before importing transformers' models, diffusers or any other client: they look for flash-attn only once.
    """
    _FINDER.install()


def install_3() -> None:
    """Does what `install` does for flash-attn 3: `flash_attn_interface`, `flash_attn_3` and their metadata.

    Its functions return the output alone, as flash-attn 3's now do. Wan and some other programs prefer that module
    once it imports, and expect the pair that its first releases returned. Give those only `install()`.
    """
    _FINDER_3.install()


def offer(condition: Callable[[], bool]) -> None:
    """Installs this package to answer only while `condition()` holds. Otherwise an installed flash-attn does."""
    install()
    _FINDER.condition = condition


def offer_3(condition: Callable[[], bool]) -> None:
    """Does what `offer` does for the names of flash-attn 3."""
    install_3()
    _FINDER_3.condition = condition
