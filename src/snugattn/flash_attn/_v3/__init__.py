"""The package `flash_attn_3`, by which diffusers tells that flash-attn 3 is installed."""

from .._install import VERSION_3

__version__ = VERSION_3
