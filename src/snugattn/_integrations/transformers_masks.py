"""Makes transformers' masks without their Lq x Lk bytes: as windows, padding and documents, or else as functions."""

from __future__ import annotations

import functools
import inspect
import operator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._compat import tracing
from .._core import mask_cache, memory_order
from .._masks.bands import Window
from . import transformers_rule_choice, transformers_rules
from .transformers_described import CAUSAL, FULL, DescribedMask, in_dtype, together
from .transformers_documents import find_starts, in_chunks, is_batched, is_running
from .transformers_mask_forms import BOOLS_OR_NONE, FLOATS, mask_form

Sides = tuple[int | None, int | None]  # a window's (left, right)


def _terms(function: Any) -> list[Sides | Tensor] | None:
    """The windows and the numbers of each token's document that a mask function joins. None if it has anything else."""
    if getattr(function, "__module__", None) != "transformers.masking_utils":
        return None
    held = inspect.getclosurevars(function).nonlocals
    match function.__qualname__.partition(".")[0], held:
        case "causal_mask_function", _:
            return [(None, 0)]
        case "bidirectional_mask_function", _:
            return []
        case "sliding_window_overlay", {"sliding_window": int(size)} if size > 0:
            return [(size - 1, None)]
        case "sliding_window_bidirectional_overlay", {"sliding_window": int(size)} if size >= 0:
            return [(size, size)]
        case "packed_sequence_mask_function", {"packed_sequence_mask": Tensor() as documents}:
            return [documents]
        case "remap_positions_for_packed_sequence", {"mask_function": inner}:
            return _terms(inner)  # within a document, that leaves every distance as it is
        case "and_masks", {"mask_functions": functions}:
            parts = [_terms(part) for part in functions]
            return None if None in parts else functools.reduce(operator.add, parts, [])
    return None


def _window(terms: list[Sides | Tensor], queries: int, keys: int, shift: int) -> Window | None:
    """The window that the terms come to with query i at key i + shift, or None if no alignment has that shift."""
    sides = [
        min((term[side] for term in terms if isinstance(term, tuple) and term[side] is not None), default=None)  # type: ignore[type-var]
        for side in (0, 1)
    ]
    # A side that hides nothing is left out.
    reaches = queries - 1 + shift, keys - 1 - shift
    left, right = (None if side is None or side >= reach else side for side, reach in zip(sides, reaches, strict=True))
    if shift == 0 or left is right is None:
        return Window(left, right)
    return Window(left, right, "bottom_right") if shift == keys - queries else None


def _present(padding: Tensor | None, first: int, keys: int, seen: int) -> Tensor | None:
    """(B, 1, 1, keys) bools, True where a key is not padding. None if the first `seen` keys have no padding."""
    if padding is None:
        return None
    present = padding[:, None, None, first : first + keys].bool()
    present = pad(present, (0, keys - present.shape[3]))  # a static cache's unused keys
    return None if bool(present[..., :seen].all()) else present


def _dense(arguments: tuple[Any, ...], given: dict[str, Any], starts: Tensor | None, dtype: torch.dtype) -> Any:
    """transformers' own mask, with the documents kept apart."""
    from transformers.masking_utils import sdpa_mask

    visible = sdpa_mask(*arguments, **given)
    if starts is not None:
        unused_keys = given["kv_length"] - given["q_length"]
        visible = visible & (pad(together(starts.cumsum(1)), (0, unused_keys)) | (given.get("q_offset", 0) != 0))
    return None if visible is None else in_dtype(visible, dtype)


def _shared(
    shape: Any, window: Window, present: Tensor | None, offsets: Tensor | None, dtype: torch.dtype, device: Any
) -> DescribedMask:
    """A mask that holds constant copies of these tensors, so that all the layers share one preparation of them."""
    present, offsets = (
        None if x is None else transformers_rules.constant_copy(x, x.device) for x in (present, offsets)
    )
    return DescribedMask(shape, window, present, offsets, torch.empty(0, dtype=dtype, device=device))


def _description(given: dict[str, Any], starts: Tensor | None, dtype: torch.dtype) -> tuple[bool, Tensor | None]:
    """Returns whether the pattern can be described, and if so the mask."""
    numbers = [given.get(name, 0) for name in ("q_length", "kv_length", "q_offset", "kv_offset")]
    queries, keys, first_query, first_key = numbers
    terms = _terms(given.get("mask_function"))
    if terms is None or not all(isinstance(number, int) for number in numbers) or not queries:
        return False, None
    window = _window(terms, queries, keys, first_query - first_key)
    changes = [term.diff(dim=1) != 0 for term in terms if isinstance(term, Tensor)]
    changes += [] if starts is None else [starts[:, 1:]]
    if window is None or (changes and (keys, first_query) != (queries, 0)):
        return False, None
    shape = given["batch_size"], 1, queries, keys
    may_skip = {CAUSAL: given.get("allow_is_causal_skip", True), FULL: given.get("allow_is_bidirectional_skip")}
    present = _present(given.get("attention_mask"), first_key, keys, queries if window == CAUSAL else keys)
    offsets = None
    if changes:
        firsts = pad(functools.reduce(operator.or_, changes), (1, 0), value=True).expand(shape[0], -1)
        offsets = pad(firsts.flatten().nonzero()[:, 0], (0, 1), value=shape[0] * keys)
    elif present is None and may_skip.get(window):
        return True, None  # the layer's flag says it all
    return True, _shared(shape, window, present, offsets, dtype, given.get("device", "cpu"))


def _as_function(given: dict[str, Any], starts: Tensor | None, dtype: torch.dtype) -> tuple[bool, Tensor | None]:
    """Returns whether the pattern is better held as a function and can be, and if so the mask."""
    from transformers.masking_utils import causal_mask_function, sdpa_mask

    shape = given.get("batch_size", 0), 1, given.get("q_length", 0), given.get("kv_length", 0)
    if not transformers_rule_choice.may_repay(shape, given.get("config"), torch.device(given.get("device", "cpu"))):
        return False, None
    # Under a pattern that hides nothing, transformers gives just the padding, and says whether it would skip the mask.
    padding = sdpa_mask(**given | {"mask_function": lambda batch, head, query, key: key == key, "use_vmap": False})
    if padding is None:
        return True, None
    rule = transformers_rules.snapshot(
        given.get("mask_function", causal_mask_function),
        (given.get("q_offset", 0), given.get("kv_offset", 0)),
        None if given.get("attention_mask") is None else padding[:, 0, 0].bool(),
        starts,
        shape,
        padding.device,
    )
    if rule is None:
        return False, None
    return True, DescribedMask(shape, FULL, None, None, padding.new_empty(0, dtype=dtype), rule)


def _documents(given: dict[str, Any]) -> Tensor | None:
    """Where documents start. Under chunked attention the chunks take their place, and leave the pattern causal."""
    from transformers.masking_utils import bidirectional_mask_function, causal_mask_function

    config, padding, first_query = given.get("config"), given.get("attention_mask"), given.get("q_offset", 0)
    shape = given.get("batch_size", 0), given.get("q_length", 0)
    if not isinstance(first_query, Tensor) and (first_query != 0 or given.get("kv_length", 0) < shape[1]):
        return None  # these tokens continue what a cache holds
    may_be_cross = given.get("mask_function") is bidirectional_mask_function
    starts = find_starts(config, shape, padding, given.get("device", "cpu"), may_be_cross)
    chunk = getattr(config, "attention_chunk_size", None)
    if starts is not None and chunk is not None and chunk == given.get("local_size"):
        given["mask_function"] = causal_mask_function
        return in_chunks(starts, chunk, padding)
    return starts


def sdpa_mask_with_documents(*arguments: Any, **given: Any) -> Any:
    """Stands in for the mask function of "sdpa". It differs only within a model that we serve."""
    starts = _documents(given) if is_running() else None
    if starts is not None:
        given |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    return _dense(arguments, given, starts, torch.bool)


def make_mask(*arguments: Any, **given: Any) -> Any:
    """Our mask function. It leaves decoding, tracing and the patterns that are better held dense to `sdpa_mask`."""
    if is_batched():  # a release such as 5.19 asks even so, perhaps while it captures a CUDA graph
        return None
    config, is_step = given.get("config"), False
    if given.get("q_length") == 1:  # a branch, since torch.compile may have a symbol for the length
        is_step = True
    form = BOOLS_OR_NONE if config is None else mask_form(id(config), not is_step, FLOATS)
    dtype = given.get("dtype", torch.float32) if form <= FLOATS else torch.bool
    # transformers forbids the skip for a static cache, whose steps may be compiled, and so need masks of one type.
    if is_step and (form > FLOATS or not given.get("allow_is_causal_skip", True)):
        return _dense(arguments, given, None, dtype)
    starts = None if is_step else _documents(given)
    if form != BOOLS_OR_NONE or starts is not None:
        given["allow_is_causal_skip"] = False
    if form <= FLOATS or starts is not None:
        given["allow_is_bidirectional_skip"] = False
    can_describe = not (
        arguments or tracing.needs_operators(starts) or (starts is not None and mask_cache.capturing(starts.device))
    )
    is_described, mask = _description(given, starts, dtype) if can_describe else (False, None)
    if can_describe and not is_described and not is_step:
        is_described, mask = _as_function(given, starts, dtype)
    if is_described:
        return mask
    mask = _dense(arguments, given, starts, dtype)
    if mask is None or dtype != torch.bool or is_step or not can_describe:
        return mask
    return _shared(mask.shape, FULL, memory_order.compact(mask), None, dtype, mask.device)
