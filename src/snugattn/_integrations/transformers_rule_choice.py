"""Chooses between a function and a dense mask, for a transformers pattern that has no simpler description.

A function saves the mask's memory, but costs each layer about 0.1 ms on the host, and on a CPU `tiled` takes up to
3.5 times as long with it as PyTorch's kernel takes with the dense mask. So it is used in two cases only:

- Our fused kernels serve the layer, and its attention is large enough for the GPU's time to hide the host's.
- The dense mask would be so large that its memory matters more.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _dispatch
from .._backends import registry
from .._core.functions.recording import Recording
from .._core.precisions import EXACT
from .._core.problem import Needs, Options
from .._front import function_choice
from .._front.arguments import autocast_dtype
from .._hardware import devices
from .._hardware.cards import MOST_STOCK_GIB
from .transformers_rules import dense_shape

Layer = tuple[Tensor, Tensor, Tensor, str]  # its query, key, value and precision

_MOST_DENSE_BYTES = MOST_STOCK_GIB << 30
_FEWEST_QUERIES = 128  # fewer are decoding's, which waits for the host or for memory however many keys there are
_SMALL_WIDTH = 256  # for a configuration that does not say

_compiled_numbers: dict[str, object] = {}  # by a rule's text, the numbers with which a compiler first got it


def _is_too_large(shape: Sequence[int]) -> bool:
    """Whether a dense mask of this shape is. A forced back end that takes no functions gets one in any case."""
    takes_functions = _dispatch.forced_name(None) not in (registry.TORCH, registry.HOPPER)
    return math.prod(shape) > _MOST_DENSE_BYTES and takes_functions


@functools.lru_cache(256)
def _fuses(
    shapes: tuple[tuple[int, ...], ...], dtype: torch.dtype, options: Options, where: torch.device, environment: object
) -> bool:
    """Whether our fused kernels take a function with such a query, key and value. The last argument keys the cache."""
    device = devices.describe(where)
    # A head that is fused only for a function's sake is faster with a dense mask, in the large heads' passes.
    return all(function_choice.fuses(shapes, dtype, x, Needs(), device) for x in (Options(1.0), options))


def may_repay(shape: Sequence[int], config: object, device: torch.device) -> bool:
    """Whether to record a mask of this shape, as far as can be said before the layers show their heads."""
    if _is_too_large(shape):
        return True
    width = getattr(config, "hidden_size", None)
    work = math.prod(shape) * (width if type(width) is int else _SMALL_WIDTH)
    if shape[2] < _FEWEST_QUERIES or work < function_choice.LEAST_WORK:
        return False
    plain = ((1, 1, shape[2], 64),) * 3
    return _fuses(plain, torch.float16, Options(1.0), device, _dispatch.environment())


def suits(rule: Recording, shape: Sequence[int], layer: Layer) -> bool:
    """Whether a layer gets the function. Gradients do not bear on it, since checkpointing runs it with and without."""
    if _is_too_large(dense_shape(rule, shape)):
        return True
    if layer[3] != EXACT:  # the int8 kernels take a dense mask, but no function
        return False
    query, (_, integers, floats) = layer[0], rule.captured
    dtype = query.dtype if query.dtype == torch.float64 else autocast_dtype(query) or query.dtype
    options = Options(1.0, rule=rule.text, integers=integers, floats=floats)
    return _fuses(tuple(x.shape for x in layer[:3]), dtype, options, query.device, _dispatch.environment())


def suits_compiled_layers(rule: Recording, shape: Sequence[int]) -> bool:
    """Whether a layer that is compiled on its own gets the function.

    One graph serves all dense masks, while each function, with each set of its Python numbers, needs its own. That
    takes time and counts towards the compiler's limit, so it is done only for memory's sake, and for one such set.
    """
    if type(rule.captured.tensors[0]) is not Tensor:  # the compiler's stand-in for a mask that passed this test
        return True
    numbers = rule.captured[1:]
    return _is_too_large(dense_shape(rule, shape)) and _compiled_numbers.setdefault(rule.text, numbers) == numbers
