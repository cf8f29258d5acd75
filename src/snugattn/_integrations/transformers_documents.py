"""Finds the documents that are packed (varlen) into the rows of a transformers model's batch.

transformers looks for them only when there is no cache and no padding mask, and does not show `position_ids` to a mask
function. So a text model's `forward` is wrapped, to note what it was given for as long as it runs.
"""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from .._compat import torch_internals
from .._compat.onnx import running_max
from .._core import mask_cache
from .forward_analysis import words_in_forward
from .internals import NAME, implementation_of
from .transformers_forward import Forward, as_one_pass, wrap_forward

# An attribute of a model that stays on "sdpa", and is served because its layers call PyTorch's function themselves.
CALLS_PYTORCH = "_snugattn_calls_pytorch"

_TEXT_AND_MROPE_ROWS = 4  # multimodal rope has three rows of positions. With four, the first is the text's
_PADDING_POSITION = 1  # RoBERTa's, and what `generate` has long used

Remedy = Callable[[Tensor, Tensor], dict[str, Any]]  # (document starts, tokens that are no padding) -> more keywords


class _Running(threading.local):
    def __init__(self) -> None:
        self.call: tuple[Any, Any, Any, bool] | None = None  # (configuration, positions, offsets, cross-attention)
        self.is_batched = False


_running = _Running()


def is_served(model: nn.Module) -> bool:
    return implementation_of(model) == NAME or getattr(model, CALLS_PYTORCH, False)


def is_running() -> bool:
    """Whether a model that we serve is running on inputs that may hold documents."""
    return _running.call is not None


def is_batched() -> bool:
    """Whether the model that is running has a step of continuous batching, whose offsets take a mask's place."""
    return _running.is_batched


def _as_batched(forward: Forward, /, *arguments: Any, **keywords: Any) -> Any:
    outer, _running.is_batched = _running.is_batched, keywords.get("attention_mask") is None
    try:
        return as_one_pass(forward, *arguments, **keywords)
    finally:
        _running.is_batched = outer


def _wrapped(kind: type, forward: Forward) -> Forward | None:
    """Vision and audio towers take no `input_ids`. An encoder and its decoder are each wrapped on their own."""
    names = list(inspect.signature(forward).parameters)[1:]
    if "input_ids" not in names or "decoder_input_ids" in names:
        return None
    remedy = _remedy_for(kind)
    position_index = names.index("position_ids") if "position_ids" in names else None
    encoder_index = names.index("encoder_hidden_states") if "encoder_hidden_states" in names else None

    def noting_documents(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if "write_index" in keywords:  # continuous batching, which keeps its requests apart itself
            return _as_batched(forward, self, *arguments, **keywords)
        positions = _argument(arguments, keywords, "position_ids", position_index)
        offsets = keywords.get("cu_seq_lens_q")
        has_encoder = _argument(arguments, keywords, "encoder_hidden_states", encoder_index) is not None
        if has_encoder:  # loose keywords describe the encoder's tokens
            positions, offsets = None if position_index is None else positions, None
        if not isinstance(positions, Tensor) or positions.ndim == 0 or positions.shape[-1] == 1:
            positions = None
        if (positions is None and offsets is None) or not is_served(self):
            return forward(self, *arguments, **keywords)
        if positions is not None and positions.ndim > 2:
            positions = positions[0] if positions.ndim == 3 and positions.shape[0] == _TEXT_AND_MROPE_ROWS else None
        if remedy is not None and positions is not None:
            arguments, keywords = (), _remedied(remedy, positions, dict(zip(names, arguments, strict=False)) | keywords)
        outer = _running.call
        _running.call = self.config, positions, offsets, has_encoder
        try:
            return forward(self, *arguments, **keywords)
        finally:
            _running.call = outer

    return noting_documents


def _argument(arguments: tuple[Any, ...], keywords: dict[str, Any], name: str, index: int | None) -> Any:
    return arguments[index] if index is not None and index < len(arguments) else keywords.get(name)


def watch(model: nn.Module) -> bool:
    """Wraps `forward` in the class of a text model, and returns whether this is one."""
    return wrap_forward(model, _wrapped)


def _restarts(positions: Tensor, present: Tensor) -> Tensor:
    """True where a row's positions go back to their least, in rows whose positions otherwise only count up by one.

    Padding is passed over. Rows of repeated or shuffled positions hold no documents.
    """
    places = torch.arange(positions.shape[1], device=positions.device)
    last_present = pad(running_max((places + 1) * present)[:, :-1], (1, 0)) - 1
    follows = present & (last_present >= 0)
    step = positions - positions.gather(1, last_present.clamp(min=0))
    counts_up = follows & ((step == 1) | (step == places - last_present))
    least = positions.where(present, positions.max()).amin(1, keepdim=True)
    restarts = follows & (positions == least) & ((step != 0) | (least != _PADDING_POSITION))
    is_packed = (counts_up | restarts | ~follows).all(1, keepdim=True) & counts_up.any(1, keepdim=True)
    return restarts & is_packed


def _offsets_for_an_indexer(starts: Tensor, present: Tensor) -> dict[str, Any]:
    """The keywords of a flattening collator, by which alone sparse attention's indexer knows of documents."""
    if len(starts) > 1 or not present.all():
        raise ValueError(
            f'attn_implementation="{NAME}" cannot keep these packed documents apart: a model that chooses keys for '
            "each query can do so only in a batch of one row with no padding, as DataCollatorWithFlattening makes"
        )
    offsets = pad(pad(starts[0].nonzero()[:, 0], (1, 0)), (0, 1), value=starts.shape[1]).int()
    longest = int(offsets.diff().max())
    return {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "max_length_q": longest, "max_length_k": longest}


def _refuse_compression(starts: Tensor, present: Tensor) -> dict[str, Any]:
    raise ValueError(
        f'attn_implementation="{NAME}" cannot keep these packed documents apart: this model compresses its keys across '
        "them, whatever the attention. Pad the documents instead"
    )


def _remedy_for(kind: type) -> Remedy | None:
    """The extra step for packed documents in a model for which our mask function is not enough, or None."""
    if kind.__name__ == "DeepseekV4Model":
        return _refuse_compression
    if "create_compression_mask" in words_in_forward(kind):
        return _offsets_for_an_indexer
    if kind.__name__ == "MoshiModel":  # in transformers 5.17, it makes a mask only when it is given one
        return lambda _, present: {"attention_mask": present}
    return None


@torch_internals.never_compiled
def _remedied(remedy: Remedy, positions: Tensor, given: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments by name, with the remedy's if the call has packed documents."""
    tokens = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
    padding, cache = given.get("attention_mask"), given.get("cache", given.get("past_key_values"))
    if tokens is None or given.get("cu_seq_lens_q") is not None or not mask_cache.is_readable(positions):
        return given
    present = positions.new_ones(tokens.shape[:2]) if padding is None else padding
    if not isinstance(present, Tensor) or present.ndim != 2 or not _fits(positions, *present.shape):
        return given
    starts = _restarts(positions.expand(present.shape), present.to(positions.device, torch.bool))
    is_packed = starts.any() and (cache is None or cache.get_seq_length() == 0)
    return given | remedy(starts, present) if is_packed else given


def _fits(positions: Tensor, batches: int, length: int) -> bool:
    """Whether the positions suit this batch. torch.compile would misjudge symbolic sizes if compared as a tuple."""
    rows = positions.shape[0] if positions.ndim == 2 else 1
    return positions.shape[-1] == length and (rows == 1 or rows == batches)


def find_starts(
    config: object, shape: tuple[int, int], padding: Tensor | None, device: Any, may_be_cross: bool
) -> Tensor | None:
    """(B, L) bools, True where a document follows another in the call that is running. None if none does.

    It waits for the GPU, once for each mask. Under a compiler it does not, and so returns a tensor in any case.
    """
    if _running.call is None:
        return None
    owner, positions, offsets, has_encoder = _running.call
    if (config is not owner and config is not getattr(owner, "text_config", owner)) or (may_be_cross and has_encoder):
        return None
    batches, length = shape
    starts = None
    if positions is not None and _fits(positions, batches, length):
        positions = positions.to(device).expand(shape)
        if not mask_cache.is_readable(positions) or (positions[:, 1:] <= positions[:, :-1]).any():
            everywhere = torch.ones_like(positions, dtype=torch.bool)
            starts = _restarts(positions, everywhere if padding is None else everywhere & padding[:, :length].bool())
    if offsets is not None:
        marks = torch.zeros(batches * length + 1, dtype=torch.bool, device=device)
        marks = marks.index_fill(0, torch.as_tensor(offsets, device=device).long().clamp(0, batches * length), True)
        starts = marks[:-1].view(shape) if starts is None else starts | marks[:-1].view(shape)
    return None if starts is None or (mask_cache.is_readable(starts) and not starts[:, 1:].any()) else starts


def in_chunks(starts: Tensor, size: int, padding: Tensor | None) -> Tensor:
    """Cuts each document into the chunks of chunked attention, which count from its first token."""
    places = torch.arange(starts.shape[1], device=starts.device)
    first = running_max(places * starts)
    if padding is not None:
        first = first.maximum((padding.cumsum(1) == 0).sum(1, keepdim=True))
    return starts | ((places - first) % size == 0)
