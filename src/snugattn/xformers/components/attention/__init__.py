"""xformers' attention of November 2022. Heads come before the length here, as in PyTorch."""

from . import attention_mask, blocksparse, core
from ._sputnik_sparse import SparseCS
from .attention_mask import AttentionMask
from .blocksparse import BlockSparseAttention
from .core import scaled_dot_product_attention

__all__ = [
    "AttentionMask",
    "BlockSparseAttention",
    "SparseCS",
    "attention_mask",
    "blocksparse",
    "core",
    "scaled_dot_product_attention",
]
