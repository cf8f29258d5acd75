"""`DescribedMask`, in which one of our masks passes through a transformers model.

Models and `generate` handle a mask as a tensor, so a bare description would be lost or misread on its way to attention.
This tensor subclass holds the description, and works out dense values only if others ask for them.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from .._compat import torch_internals
from .._core import mask_cache
from .._core.functions.recording import Captured, Recording
from .._core.visibility import dense_rows
from .._masks.bands import Window
from .._masks.base import Recorded, resolve
from .._masks.sequences import Packed
from . import transformers_rule_choice, transformers_rules
from .transformers_rule_choice import Layer

Steps = tuple[str, int, tuple[int, ...], tuple[float, ...]]  # a recording, with the count of its tensors in their place

CAUSAL, FULL = Window(None, 0), Window(None, None)


class DescribedMask(Tensor):
    """A (B, 1, Lq, Lk) mask: a window, and optionally the keys that are not padding and the documents' offsets.

    Its values are bools, or the floats that eager attention adds. The offsets count through all the rows, end to end.
    Any other pattern has a window that hides nothing. It is held whole in `present`, or as a recorded function, from
    which `present` is worked out only if it is read.
    """

    window: Window
    offsets: Tensor | None
    anchor: Tensor  # empty. It gives the device and dtype, which torch.compile takes from the tensors inside
    steps: Steps | None = None  # the function, whose tensors are the attributes that `_captured_names` lists
    dense: Tensor | None = None
    described: Any = None  # what `_described` gave, kept so that the layers share its preparation

    __torch_function__ = torch_internals.no_torch_function

    @staticmethod
    def __new__(
        cls: Any,
        shape: Any,
        window: Window,
        present: Tensor | None,
        offsets: Tensor | None,
        anchor: Tensor,
        rule: Recording | None = None,
    ) -> DescribedMask:
        mask: DescribedMask = torch_internals.wrapper_tensor(cls, shape, dtype=anchor.dtype, device=anchor.device)
        mask.window, mask.offsets, mask.anchor = window, offsets, anchor
        if rule is None:
            mask.present, mask.compiled_steps = present, None
            return mask
        tensors, integers, floats = rule.captured
        mask.steps = rule.text, len(tensors), integers, floats
        vars(mask).update(zip(_captured_names(mask.steps), tensors, strict=True))
        return mask

    @functools.cached_property
    def present(self) -> Tensor | None:
        return transformers_rules.spelt_out(_rule(self), self.shape)

    @functools.cached_property
    def compiled_steps(self) -> Steps | None:
        """`steps`, if a compiled layer gets the function. Otherwise it sees only `present`, as of any dense mask."""
        is_given = self.steps is not None and transformers_rule_choice.suits_compiled_layers(_rule(self), self.shape)
        return self.steps if is_given else None

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if function is torch.ops.aten.detach.default and (mask := args[0]).dense is None:  # as checkpointing does
            if mask.steps is not None:
                return cls(mask.shape, mask.window, None, None, mask.anchor, _rule(mask))
            return cls(mask.shape, mask.window, mask.present, mask.offsets, mask.anchor)
        args, kwargs = torch_internals.map_leaves(cls, materialised, (args, kwargs or {}))
        return function(*args, **kwargs)

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Window, Steps | None]]:
        """Lets torch.compile take the mask as an input, when it has a layer but not the code that made the mask."""
        if (steps := self.compiled_steps) is not None:
            return ["anchor", *_captured_names(steps)], (self.window, steps)
        names = [name for name in ("anchor", "present", "offsets") if getattr(self, name) is not None]
        return names, (self.window, None)

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], outer: tuple[Window, Steps | None], shape: Any, strides: Any
    ) -> DescribedMask:
        window, steps = outer
        rule = None if steps is None else _recording(steps, [inner[name] for name in _captured_names(steps)])
        return DescribedMask(shape, window, inner.get("present"), inner.get("offsets"), inner["anchor"], rule)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"DescribedMask({_described(self)}, shape={tuple(self.shape)})"


# The functions below are not methods because torch.compile would take those for operators.


def _captured_names(steps: Steps) -> list[str]:
    return [f"captured_{index}" for index in range(steps[1])]


def _recording(steps: Steps, tensors: list[Tensor]) -> Recording:
    return Recording(steps[0], Captured(tuple(tensors), steps[2], steps[3]))


def _rule(given: DescribedMask) -> Recording:
    steps = given.steps
    assert steps is not None
    return _recording(steps, [getattr(given, name) for name in _captured_names(steps)])


def _is_function(given: DescribedMask) -> bool:
    return (given.compiled_steps if torch.compiler.is_compiling() else given.steps) is not None


def _described(given: DescribedMask) -> Any:
    """The description as one of our masks. With documents, it is for the rows laid end to end in a batch of one."""
    if _is_function(given):
        return Recorded(_rule(given))
    if given.offsets is not None:
        mask = given.window.__and__(Packed(given.offsets))
        if (present := given.present) is None:
            return mask
        return mask.__and__(mask_cache.constant(lambda: present.reshape(1, 1, 1, -1).clone()))
    if given.present is None:
        return given.window
    return given.present if given.window == FULL else given.window.__and__(given.present)


def together(numbers: Tensor) -> Tensor:
    """(B, 1, L, L) bools, True where two tokens have the same document number."""
    return numbers[:, None, :, None] == numbers[:, None, None, :]


def in_dtype(visible: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype == torch.bool:
        return visible
    return torch.where(visible, visible.new_zeros((), dtype=dtype), torch.finfo(dtype).min)


def materialised(given: DescribedMask) -> Tensor:
    if given.dense is None:
        batches, _, queries, keys = given.shape
        visible = dense_rows(
            resolve(given.window, (1, 1, queries, keys), None),
            torch.arange(queries, device=given.device),
            queries,
            keys,
        )
        if given.present is not None:
            visible = visible & given.present
        if given.offsets is not None:
            tokens = torch.arange(batches * keys, device=given.device).view(batches, keys)
            visible = visible & together(torch.bucketize(tokens, given.offsets, right=True))
        given.dense = in_dtype(visible, given.dtype).expand(given.shape).contiguous()
    return given.dense


def is_packed_batch(given: DescribedMask, batches: int, queries: int, keys: int) -> bool:
    """Whether the mask describes documents in several rows, which attention can then take as one row."""
    return (
        given.offsets is not None and given.dense is None and batches > 1 and given.shape == (batches, 1, queries, keys)
    )


def for_attention(
    given: DescribedMask, queries: int, keys: int, as_one_row: bool = False, layer: Layer | None = None
) -> Any:
    """The mask for `attention`: the description, unless the model may have changed the materialised mask.

    A function is given only for a `layer` that it suits. Any other gets its values, which all such layers share.
    """
    fits = given.shape[2:] == (queries, keys) and (given.offsets is None or given.shape[0] == 1 or as_one_row)
    if given.dense is not None or not fits:
        return materialised(given)
    is_compiling = torch.compiler.is_compiling()
    if _is_function(given):
        # A function is told the number of each row, so it does not broadcast over a batch as its values do.
        if layer is None or layer[0].shape[0] != given.shape[0]:
            return materialised(given) if is_compiling else given.present
        if not is_compiling and not transformers_rule_choice.suits(_rule(given), given.shape, layer):
            return given.present
    if is_compiling:
        return _described(given)
    if given.described is None:
        given.described = _described(given)
    return given.described
