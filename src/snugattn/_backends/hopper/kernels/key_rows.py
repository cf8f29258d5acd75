"""Padding masks, and a bias that is the same for every query. Together they come to a key row: a float32 for each key.

The row holds the bias, or 0 without one, and -inf where a mask hides the key.
"""

import triton
import triton.language as tl

from ...triton.kernels.common.mask_loads import Table, head_table
from ...triton.kernels.common.scores import Scoring
from ...triton.kernels.common.seqlen import Sizes, inside, up_to
from .spec import HopperSpec


@triton.jit
def _load(table: Table, sizes: Sizes, batch: tl.tensor, head: tl.tensor, keys: tl.tensor) -> tl.tensor:
    return tl.load(head_table(table, batch, head).pointer + keys, mask=inside(up_to(sizes.keys), keys), other=0)


@triton.jit
def is_shown(
    scoring: Scoring, sizes: Sizes, batch: tl.tensor, head: tl.tensor, keys: tl.tensor, spec: HopperSpec
) -> tl.tensor:
    """Whether each key is in the tensors, and no padding mask hides it."""
    shown = inside(up_to(sizes.keys), keys)
    for index in tl.static_range(spec.padding_masks):
        shown = shown & (_load(scoring.masks[index], sizes, batch, head, keys) != 0)
    return shown


@triton.jit
def load_key_row(
    scoring: Scoring, sizes: Sizes, batch: tl.tensor, head: tl.tensor, keys: tl.tensor, spec: HopperSpec
) -> tl.tensor:
    bias = _load(scoring.bias, sizes, batch, head, keys).to(tl.float32) if spec.bias else 0.0
    return tl.where(is_shown(scoring, sizes, batch, head, keys, spec), bias, -float("inf"))
