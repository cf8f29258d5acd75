"""Conversions between a padded batch, (batch, length, ...), and its tokens end to end, (tokens, ...)."""

from __future__ import annotations

import importlib
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._core import validate


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """The rows of `input` that `indices` names."""
    return validate.tensor("input", input).index_select(0, indices)


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """A tensor of `first_axis_dim` rows, with `values` in those that `indices` names and zeros in the rest."""
    if validate.tensor("indices", indices).shape != validate.tensor("values", values).shape[:1]:
        raise ValueError(f"indices must have one entry for each of {len(values)} rows, got {tuple(indices.shape)}")
    return values.new_zeros((first_axis_dim, *values.shape[1:])).index_copy_(0, indices.long(), values)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """The rows that `indices` names, and all of `input`. Both pass gradients back."""
    return index_first_axis(input, indices), input.view_as(input)


# In flash-attn these are autograd functions, and some clients call their `apply`.
IndexFirstAxis = SimpleNamespace(apply=index_first_axis)
IndexPutFirstAxis = SimpleNamespace(apply=index_put_first_axis)
IndexFirstAxisResidual = SimpleNamespace(apply=index_first_axis_residual)


def _check_mask(name: str, mask: Tensor, hidden_states: Tensor) -> None:
    wanted = tuple(validate.tensor("hidden_states", hidden_states).shape[:2])
    if validate.tensor(name, mask).ndim != 2 or mask.shape != wanted:
        raise ValueError(f"{name} must have hidden_states' (batch, length), {wanted}, got {tuple(mask.shape)}")


def _unpadded(hidden_states: Tensor, kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    indices = kept.flatten().nonzero()[:, 0]
    lengths = pad(lengths, (1, 0))
    offsets, longest = lengths.cumsum(0, dtype=torch.int32), int(lengths.max())
    return hidden_states.flatten(0, 1).index_select(0, indices.to(hidden_states.device)), indices, offsets, longest


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Packs the tokens that either (batch, length) mask marks. It waits for the GPU, since their number is a shape.

    Returns:
        The tokens; their indices in the flattened batch; cu_seqlens; the longest length; and how many tokens of each
        sequence `attention_mask` alone marks.
    """
    _check_mask("attention_mask", attention_mask, hidden_states)
    kept = attention_mask.bool()
    lengths = used = kept.sum(1, dtype=torch.int32)
    if unused_mask is not None:
        _check_mask("unused_mask", unused_mask, hidden_states)
        kept = kept | unused_mask.bool()
        lengths = kept.sum(1, dtype=torch.int32)
    return *_unpadded(hidden_states, kept, lengths), used


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """The first four results of `unpad_input`, for a batch whose rows each hold several sequences.

    A row of `attention_mask_in_length` lists the lengths of that row's sequences, and is otherwise zero.
    """
    lengths = attention_mask_in_length
    _check_mask("attention_mask_in_length", lengths, hidden_states)
    kept = torch.arange(lengths.shape[1], device=lengths.device) < lengths.sum(1, keepdim=True)
    return _unpadded(hidden_states, kept, lengths[lengths != 0].int())


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undoes `unpad_input`: (batch, seqlen, ...), with zeros for the padding."""
    return index_put_first_axis(hidden_states, indices, batch * seqlen).view(batch, seqlen, *hidden_states.shape[1:])


def __getattr__(name: str) -> object:
    """Serves the two names that flash-attn's module takes from einops, and that some clients take from it."""
    if name not in ("rearrange", "repeat"):
        raise AttributeError(f"snugattn's flash_attn.bert_padding has no attribute {name!r}")
    return getattr(importlib.import_module("einops"), name)
