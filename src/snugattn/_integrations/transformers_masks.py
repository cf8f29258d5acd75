"""transformers' masks without their Lq x Lk bytes, where the pattern is one that `snugattn.masks` can describe.

Models and `generate` handle a mask as a tensor, so a bare description would be lost or misread on its way to attention.
`DescribedMask` is a tensor with the dense mask's values, which it works out only if something else asks for them.
"""

from __future__ import annotations

import functools
import inspect
import operator
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._compat import torch_internals
from .._masks.bands import Window
from .._masks.sequences import Packed
from .internals import FUSED_FLAGS, SDPA_FLAG

Sides = tuple[int | None, int | None]  # of a window


class DescribedMask(Tensor):
    """(B, 1, Lq, Lk) bools: a window, and optionally the keys that are not padding and the documents' offsets."""

    window: Window
    present: Tensor | None
    offsets: Tensor | None
    anchor: Tensor  # empty. It gives the device, which torch.compile takes from the tensors inside
    dense: Tensor | None = None

    __torch_function__ = torch_internals.no_torch_function

    @staticmethod
    def __new__(
        cls: Any, shape: Any, window: Window, present: Tensor | None, offsets: Tensor | None, anchor: Tensor
    ) -> DescribedMask:
        mask: DescribedMask = torch_internals.wrapper_tensor(cls, shape, dtype=torch.bool, device=anchor.device)
        mask.window, mask.present, mask.offsets, mask.anchor = window, present, offsets, anchor
        return mask

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if function is torch.ops.aten.detach.default and args[0].dense is None:  # as checkpointing does
            return cls(args[0].shape, args[0].window, args[0].present, args[0].offsets, args[0].anchor)
        args, kwargs = torch_internals.map_leaves(cls, _spelt_out, (args, kwargs or {}))
        return function(*args, **kwargs)

    def __tensor_flatten__(self) -> tuple[list[str], Window]:
        """For torch.compile, when it has a layer but not the code that made the mask."""
        return [name for name in ("anchor", "present", "offsets") if getattr(self, name) is not None], self.window

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], window: Window, shape: Any, strides: Any) -> DescribedMask:
        return DescribedMask(shape, window, inner.get("present"), inner.get("offsets"), inner["anchor"])

    def __repr__(self) -> str:  # type: ignore[override]
        return f"DescribedMask({_described(self)}, shape={tuple(self.shape)})"


# These are no methods because torch.compile would take those for operators.


def _described(given: DescribedMask) -> Any:
    mask = given.window if given.present is None else given.window.__and__(given.present)
    return mask if given.offsets is None else mask.__and__(Packed(given.offsets))


def _spelt_out(given: DescribedMask) -> Tensor:
    if given.dense is None:
        given.dense = _described(given).to_dense(*given.shape[2:]).to(given.device).expand(given.shape).contiguous()
    return given.dense


def for_attention(given: DescribedMask, queries: int, keys: int) -> Any:
    """Once it has been spelt out, the model may have changed it."""
    return _described(given) if given.dense is None and given.shape[2:] == (queries, keys) else _spelt_out(given)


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
    """Query i is at key i + shift. A side that hides nothing is left out."""
    sides = [
        min((term[side] for term in terms if isinstance(term, tuple) and term[side] is not None), default=None)  # type: ignore[type-var]
        for side in (0, 1)
    ]
    reaches = queries - 1 + shift, keys - 1 - shift
    left, right = (None if side is None or side >= reach else side for side, reach in zip(sides, reaches, strict=True))
    if shift == 0 or left is right is None:
        return Window(left, right)
    return Window(left, right, "bottom_right") if shift == keys - queries else None


def _present(padding: Tensor | None, first: int, keys: int, seen: int) -> Tensor | None:
    """None if the `seen` keys that matter have no padding."""
    if padding is None:
        return None
    present = padding[:, None, None, first : first + keys].bool()
    present = pad(present, (0, keys - present.shape[3]))  # a static cache's unused keys
    return None if bool(present[..., :seen].all()) else present


@functools.cache
def _flags_in(source: str) -> tuple[str, ...]:
    members = vars(sys.modules[source]).values() if source in sys.modules else ()
    models = [x for x in members if isinstance(x, type) and x.__module__ == source and hasattr(x, SDPA_FLAG)]
    return tuple(flag for flag in FUSED_FLAGS if not models or any(getattr(model, flag, False) for model in models))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def fused_flags(kind: type) -> tuple[str, ...]:
    """Those that a layer's or a configuration's models have.

    With none, they may take any mask for floats to add, and no mask for full attention. Without the first, their layers
    may not say that they are causal.
    """
    return _flags_in(kind.__module__.replace(".configuration_", ".modeling_"))


def make_mask(*arguments: Any, **given: Any) -> Tensor | None:
    """Takes the arguments of transformers' `sdpa_mask`, which serves single queries, tracers and other patterns."""
    from transformers.masking_utils import eager_mask, sdpa_mask

    flags = fused_flags(type(given.get("config")))
    if not flags:
        return eager_mask(*arguments, **given)  # type: ignore[no-any-return]
    if SDPA_FLAG not in flags and given.get("q_length") != 1:
        given["allow_is_causal_skip"] = False
    stock: Callable[[], Tensor | None] = functools.partial(sdpa_mask, *arguments, **given)
    if (
        arguments
        or torch.compiler.is_compiling()
        or torch_internals.is_watched()
        or torch_internals.is_transformed()
        or not torch_internals.wrapper_tensor
    ):
        return stock()
    numbers = [given.get(name, 0) for name in ("q_length", "kv_length", "q_offset", "kv_offset")]
    queries, keys, first_query, first_key = numbers
    if not all(isinstance(number, int) for number in numbers) or queries <= 1:
        return stock()
    terms = _terms(given.get("mask_function"))
    window = None if terms is None else _window(terms, queries, keys, first_query - first_key)
    documents = [term for term in terms or () if isinstance(term, Tensor)]
    shape = (given["batch_size"], 1, queries, keys)
    if window is None or (documents and (len(documents), *shape, first_query) != (1, 1, 1, keys, keys, 0)):
        return stock()
    causal = window == Window(None, 0)
    present = _present(given.get("attention_mask"), first_key, keys, queries if causal else keys)
    anchor, offsets = torch.empty(0, device=given.get("device", "cpu")), None
    if documents:
        offsets = pad(documents[0][0].unique_consecutive(return_counts=True)[1].cumsum(0), (1, 0))
    elif window == Window(None, None):
        return stock() if present is None else present.expand(shape)
    elif causal and present is None and given.get("allow_is_causal_skip", True):
        return None  # the layer's flag says it all
    return DescribedMask(shape, window, present, offsets, anchor)
