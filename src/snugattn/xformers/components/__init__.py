"""Of the components that xformers had until 2025, only attention's core."""

from . import attention

__all__ = ["attention"]
