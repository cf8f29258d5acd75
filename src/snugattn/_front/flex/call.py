"""A call of `flex_attention`, in two steps. The first checks it and records its functions, and the second runs it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from ..._core import validate
from ..._core.problem import Inputs, Options
from ..._masks.base import Mask
from ..._masks.function import Function
from .. import autograd
from ..arguments import normalise
from ..functions import ScoreFunction
from . import block_mask as block_masks
from . import kernel_options as kernel_option_names
from . import max_scores

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import AuxRequest, BlockMask


class FlexCall(NamedTuple):
    passes: list[tuple[Inputs, Options]]  # attention itself, and then any pass for the largest scores
    value_size: int
    return_aux: AuxRequest | None


def _with_int32(score_mod: ScoreFunction) -> ScoreFunction:
    return lambda score, *indices: score_mod(score, *[index.to(torch.int32) for index in indices])


def _mask_of(block_mask: BlockMask, query: Tensor, key: Tensor, as_compiled: bool) -> Mask | None:
    block_masks.check(block_mask, query, key)
    mask_mod = block_masks.mask_mod_of(block_mask)
    if as_compiled:
        return block_masks.of_lists(block_mask, mask_mod, (*query.shape[:3], key.shape[2]))
    return None if mask_mod is None else Function(mask_mod)


def prepare(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: ScoreFunction | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Mapping[str, Any] | None = None,
    return_aux: AuxRequest | None = None,
    *,
    as_compiled: bool,
) -> FlexCall:
    """Takes PyTorch's arguments, and raises if `run` could not serve them.

    PyTorch's compiled kernel obeys the mask's lists of blocks, and gives the functions int32 indices. Without
    `as_compiled` the call means what it does to uncompiled PyTorch, which ignores the lists and gives int64.
    """
    for name, operand in (("query", query), ("key", key), ("value", value)):
        if validate.tensor(name, operand).ndim != 4:
            raise ValueError(f"{name} must have 4 axes (batch, heads, length, head size), got {tuple(operand.shape)}")
    if not enable_gqa and key.shape[1] != query.shape[1]:
        raise ValueError(f"key must have the query's {query.shape[1]} heads unless enable_gqa=True, got {key.shape[1]}")
    if return_lse and return_aux is not None:
        raise ValueError("return_lse must not be given with return_aux; pass return_aux=AuxRequest(lse=True)")
    if score_mod is not None and not callable(score_mod):
        raise TypeError(f"score_mod must be a function, got {type(score_mod).__name__}")
    kernel_option_names.check(kernel_options)
    if key.shape[0] == 1 and value.shape[0] == 1 and query.shape[0] != 1:
        key, value = key.expand(query.shape[0], -1, -1, -1), value.expand(query.shape[0], -1, -1, -1)
    mask = None if block_mask is None else _mask_of(block_mask, query, key, as_compiled)
    if score_mod is not None and as_compiled:
        score_mod = _with_int32(score_mod)
    with_max = return_aux is not None and return_aux.max_scores
    with_lse = return_lse or with_max or (return_aux is not None and return_aux.lse)
    passes = [normalise(query, key, value, mask=mask, scale=scale, return_lse=with_lse, score=score_mod)]
    if with_max:
        with torch.no_grad():
            magnified = max_scores.magnified(score_mod)
            passes.append(normalise(query, key, value, mask=mask, scale=scale, return_lse=True, score=magnified))
    return FlexCall(passes, value.shape[3], return_aux)


def _in_flex_order(output: Tensor, query: Tensor) -> Tensor:
    """Puts the features innermost, and the other axes in the order of the query's strides, even those of 0."""
    strides = query.stride()
    if strides[3] == 1 and strides[0] != 0 and strides[1] != 0 and strides[2] != 0:
        return output
    ranks = [0, 0, 0, 3]
    for first, second in ((0, 1), (0, 2), (1, 2)):  # Dynamo cannot sort by symbolic strides
        ranks[first if strides[first] < strides[second] else second] += 1
    return output.permute([ranks.index(rank) for rank in range(4)]).contiguous().permute(ranks)


def run(call: FlexCall) -> Any:
    """Returns what PyTorch's function would."""
    inputs, options = call.passes[0]
    output, lse = autograd.attend(inputs, options, None)
    output = _in_flex_order(output[..., :0] if call.value_size == 0 else output, inputs.query)
    if call.return_aux is None:
        return output if lse is None else (output, lse)
    from torch.nn.attention.flex_attention import AuxOutput

    largest = None
    if call.return_aux.max_scores:
        with torch.no_grad():
            magnified_lse = autograd.attend(*call.passes[1], None)[1]
        assert lse is not None and magnified_lse is not None  # noqa: PT018
        largest = max_scores.of_lses(lse, magnified_lse)
    return output, AuxOutput(lse=lse if call.return_aux.lse else None, max_scores=largest)
