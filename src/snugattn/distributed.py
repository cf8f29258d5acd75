"""Attention over a sequence that is shared out among the ranks of a `torch.distributed` group."""

from ._distributed.api import attention

__all__ = ["attention"]
