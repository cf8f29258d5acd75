"""Descriptions of which keys each query may see. They combine, with bool tensors too, through `&`, `|` and `~`.

No mask is stored as a dense tensor, and the work that it hides is skipped. Each has `to_dense` and `picture`.
"""

from ._masks.bands import Causal, Window
from ._masks.block_sparse import BlockSparse
from ._masks.function import Function
from ._masks.sequences import KeyLengths, Packed

__all__ = ["BlockSparse", "Causal", "Function", "KeyLengths", "Packed", "Window"]

# Pickles name a class by its module, and only this one is sure to stay.
for _kind in (BlockSparse, Causal, Function, KeyLengths, Packed, Window):
    _kind.__module__ = __name__
