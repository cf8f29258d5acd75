"""The base class of masks, with its operators and pictures, and `resolve`, which makes a `Visibility` of one."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat import tracing
from .._core import mask_cache, validate
from .._core.functions import recorder, recording
from .._core.functions.recording import Recording
from .._core.visibility import EVERYTHING, FAR, Band, Visibility, changed, dense_rows
from . import picture, rules
from .rules import Rule

_CONJUNCTIONS = (Tensor.__and__, Tensor.__rand__, Tensor.bitwise_and, torch.bitwise_and)
_DISJUNCTIONS = (Tensor.__or__, Tensor.__ror__, Tensor.bitwise_or, torch.bitwise_or)
_SAMPLE_LENGTH = 16

Extent = tuple[int | None, int | None]  # (queries, keys), where a mask says so


class _Resolved(NamedTuple):
    """A mask as the last eager call found it."""

    call: tuple[object, ...]  # its batches, heads, queries and device
    keys: range  # the numbers of keys for which the mask's checks hold
    given: list[Tensor]  # the caller's tensors
    shapes: list[torch.Size]
    visibility: Visibility


class Mask:
    _last: _Resolved | None = None
    _is_band = False  # it depends only on how far a key is from a diagonal
    _is_rule = False  # it can be said only as a function of the indices, so it has `_rule` in place of `_narrow`

    def _terms(self) -> tuple[Mask | Tensor, ...]:
        """The plain masks and tensors that must all allow a key."""
        return (self,)

    def _narrow(self, visibility: Visibility, queries: int, keys: int) -> Visibility:
        """Adds this plain mask to a `Visibility`. Raises ValueError if it does not suit the lengths."""
        raise NotImplementedError

    def _rule(self, around: Visibility, scores: tuple[int, ...], device: torch.device | None) -> Rule:
        """This plain mask as a function. `around` has the sequences of the masks that it is joined to by `&`."""
        raise NotImplementedError

    def _extent(self) -> Extent:
        return None, None

    def _given_tensors(self) -> tuple[Tensor, ...]:
        """The tensors of this plain mask that the caller may change."""
        return ()

    def _fewest_keys(self) -> int:
        return 0

    def __and__(self, other: Mask | Tensor) -> Mask:
        """Joins two masks. Our own code calls this by name, since torch 2.6 cannot compile the operator."""
        if isinstance(other, Tensor):
            return _All((*self._terms(), other))
        if isinstance(other, Mask):
            return _All((*self._terms(), *other._terms()))
        return NotImplemented

    __rand__ = __and__

    def __or__(self, other: Mask | Tensor) -> Mask:
        return _Any((self, other)) if isinstance(other, (Mask, Tensor)) else NotImplemented

    __ror__ = __or__

    def __invert__(self) -> Mask:
        return _Not((self,))

    @classmethod
    def __torch_function__(cls, function: object, types: object, args: Any = (), kwargs: object = None) -> Any:
        """Serves `&` and `|` under torch.compile, which hands them to torch whenever one side is a tensor."""
        if function not in _CONJUNCTIONS and function not in _DISJUNCTIONS:
            return NotImplemented
        mask, other = args if isinstance(args[0], Mask) else args[::-1]
        return mask.__and__(other) if function in _CONJUNCTIONS else mask.__or__(other)

    def to_dense(self, queries: int, keys: int, *, batches: int | None = None, heads: int | None = None) -> Tensor:
        """The same mask as a bool tensor, (B or 1, H or 1, queries, keys), on the device of the mask's own tensors.

        A mask function is evaluated for so many `batches` and `heads`: by default, as many as the mask's tensors have.
        """
        visibility, device = _resolved_on_one_device(self, queries, keys)
        own = _outer_sizes(visibility)
        batches = own[0] if batches is None else validate.count("batches", batches)
        heads = own[1] if heads is None else validate.count("heads", heads)
        return dense_rows(visibility, torch.arange(queries, device=device), queries, keys, (batches, heads))

    def picture(self, queries: int | None = None, keys: int | None = None, *, batch: int = 0, head: int = 0) -> object:
        """A small picture that prints in a terminal and draws itself in a notebook. Queries run down, keys across.

        A length that is left out is the mask's own if it has one, else the other length, else 16.
        """
        own = _least_extent(self._terms())
        if keys is None:
            fewest = max(term._fewest_keys() for term in self._terms() if isinstance(term, Mask))
            keys = own[1] or max(queries or own[0] or _SAMPLE_LENGTH, fewest)
        if queries is None:
            queries = own[0] or keys
        visibility, device = _resolved_on_one_device(self, queries, keys)
        place = validate.count("batch", batch), validate.count("head", head)
        outer = [size if size > 1 else index + 1 for size, index in zip(_outer_sizes(visibility), place, strict=True)]
        cells = picture.shares(visibility, (*outer, queries, keys), place, device)
        return picture.Picture(f"{queries} queries x {keys} keys", cells)

    def _repr_svg_(self) -> str | None:
        try:
            return self.picture()._repr_svg_()  # type: ignore[attr-defined, no-any-return]
        except ValueError:
            return None  # its terms agree on no lengths, so a notebook shows the repr


def describe(tensor: Tensor) -> str:
    where = "" if tensor.device.type == "cpu" else f" on {tensor.device}"
    return f"<{tensor.dtype} tensor {tuple(tensor.shape)}{where}>"


class _All(Mask):
    """The result of `&`."""

    def __init__(self, terms: tuple[Mask | Tensor, ...]) -> None:
        self._all = terms

    def _terms(self) -> tuple[Mask | Tensor, ...]:
        return self._all

    def __reduce__(self) -> tuple[object, ...]:
        return functools.reduce, (operator.and_, self._all)  # so that a pickle names no private class

    def __repr__(self) -> str:
        return " & ".join(_shown(term, _Any) for term in self._all)


class Recorded(Mask):
    """A function that was recorded beforehand, which spares each call that work.

    It is private, since it may be joined only by `&`, and only to masks that have no function.
    """

    _is_rule = True

    def __init__(self, rule: Recording) -> None:
        self.rule = rule

    def _narrow(self, visibility: Visibility, queries: int, keys: int) -> Visibility:
        return changed(visibility, rule=self.rule)

    def __repr__(self) -> str:
        return "a recorded function"


def _shown(term: Mask | Tensor, *bracketed: type) -> str:
    return describe(term) if isinstance(term, Tensor) else f"({term!r})" if isinstance(term, bracketed) else repr(term)


class _Compound(Mask):
    """A mask that is made of others by more than `&`. Its `_rule` joins theirs."""

    _is_rule = True

    def __init__(self, operands: tuple[Mask | Tensor, ...]) -> None:
        self._operands = operands

    def _masks(self) -> list[Mask]:
        return [x for operand in self._operands for x in _terms_of(operand) if isinstance(x, Mask)]

    def _extent(self) -> Extent:
        return _least_extent([term for operand in self._operands for term in _terms_of(operand)])

    def _given_tensors(self) -> tuple[Tensor, ...]:
        return tuple([tensor for mask in self._masks() for tensor in mask._given_tensors()])

    def _fewest_keys(self) -> int:
        return max(mask._fewest_keys() for mask in self._masks())


class _Any(_Compound):
    """The result of `|`."""

    def _rule(self, around: Visibility, scores: tuple[int, ...], device: torch.device | None) -> Rule:
        return rules.any_of([_as_rule(operand, around, scores, device) for operand in self._operands])

    def __reduce__(self) -> tuple[object, ...]:
        return operator.or_, self._operands

    def __repr__(self) -> str:
        return " | ".join(_shown(operand, _All) for operand in self._operands)


class _Not(_Compound):
    """The result of `~`."""

    def _rule(self, around: Visibility, scores: tuple[int, ...], device: torch.device | None) -> Rule:
        return rules.opposite_of(_as_rule(self._operands[0], around, scores, device))

    def __reduce__(self) -> tuple[object, ...]:
        return operator.invert, self._operands

    def __repr__(self) -> str:
        return f"~{_shown(self._operands[0], _All, _Any)}"


def _terms_of(mask: Mask | Tensor) -> tuple[Mask | Tensor, ...]:
    return mask._terms() if isinstance(mask, Mask) else (mask,)


def band_and_tensor(mask: object) -> tuple[object, Tensor | None]:
    """Takes the bool tensor out of `mask & tensor`, or of a mask that is just that."""
    if type(mask) is _All and len(mask._all) == 2 and isinstance(mask._all[1], Tensor):
        return mask._all  # type: ignore[return-value]
    return (None, mask) if isinstance(mask, Tensor) else (mask, None)


def band_of(mask: Mask) -> Band | None:
    """The mask's band at any lengths, or None if it hides more than a band does."""
    for term in mask._terms():
        if not isinstance(term, Mask) or not term._is_band:
            return None
    return resolve(mask, (1, 1, FAR, FAR), None).band


def _extent_of(term: Mask | Tensor) -> Extent:
    if isinstance(term, Mask):
        return term._extent()
    queries, keys = (size if size > 1 else None for size in (1, 1, *term.shape)[-2:])
    return queries, keys


def _least_extent(terms: Sequence[Mask | Tensor]) -> Extent:
    queries, keys = (min(filter(None, axis), default=None) for axis in zip(*map(_extent_of, terms), strict=True))
    return queries, keys


def _outer_sizes(visibility: Visibility) -> list[int]:
    """The numbers of batches and of heads that the mask's tensors have, or 1."""
    found = [[mask.shape[axis] for mask in visibility.masks] for axis in (0, 1)]
    if visibility.lengths is not None:
        found[0].append(len(visibility.lengths))
    if visibility.rule is not None:
        for sizes, argument in zip(found, (recording.BATCH, recording.HEAD), strict=True):
            sizes += recording.indexed_sizes(visibility.rule, argument)
    return [max(sizes, default=1) for sizes in found]


def _narrowed(
    visibility: Visibility, mask: Mask | Tensor, scores: tuple[int, ...], device: torch.device | None
) -> tuple[Visibility, list[Rule]]:
    """Adds a mask's terms to a `Visibility`. Returns that, and the rules of the terms that it cannot hold."""
    of_rules = []
    for term in _terms_of(mask):
        if isinstance(term, Mask):
            if term._is_rule and not isinstance(term, Recorded):
                of_rules.append(term)
            else:
                visibility = term._narrow(visibility, scores[2], scores[3])
            continue
        if validate.tensor("mask", term).dtype != torch.bool:
            hint = "pass a float tensor to add as bias=" if term.is_floating_point() else "convert it with .bool()"
            raise TypeError(f"mask must be a bool tensor, got {term.dtype}; {hint}")
        if device is not None:
            validate.same_device("mask", term, device)
            term = validate.broadcast("mask", term, scores)
        else:
            term = validate.broadcast("mask", term, (*(1, 1, 1, 1, *term.shape)[-4:-2], *scores[2:]))
        visibility = changed(visibility, masks=(*visibility.masks, term), blocks=(*visibility.blocks, 1))
    return visibility, [term._rule(visibility, scores, device) for term in of_rules]


def _as_rule(mask: Mask | Tensor, around: Visibility, scores: tuple[int, ...], device: torch.device | None) -> Rule:
    """An operand of `|` or `~`, as a function. Its bands count within the sequences of the masks around it."""
    sequences = changed(EVERYTHING, lengths=around.lengths, packing=around.packing)
    visibility, inner = _narrowed(sequences, mask, scores, device)
    if device is not None:
        _check_suits(visibility, scores, device)
    has_own_sequences = visibility.lengths is not around.lengths or visibility.packing is not around.packing
    return rules.all_of([*rules.of_visibility(visibility, scores[2], scores[3], has_own_sequences, device), *inner])


def resolve(mask: Mask | Tensor, scores: tuple[int, ...], device: torch.device | None) -> Visibility:
    """A mask's `Visibility` for scores of this shape. Its bool tensors must be on `device`, if one is given."""
    visibility, found = _narrowed(EVERYTHING, mask, scores, device)
    return changed(visibility, rule=recorder.record_rule(rules.all_of(found), device)) if found else visibility


def for_call(mask: object, scores: tuple[int, ...], device: torch.device) -> Visibility:
    """The `Visibility` of a call's mask argument, with all its checks."""
    if not isinstance(mask, (Mask, Tensor)):
        given = f"the class {mask.__name__}; call it" if isinstance(mask, type) else type(mask).__name__
        raise TypeError(f"mask must be a bool tensor or an object from snugattn.masks, got {given}")
    visibility = resolve(mask, scores, device)
    if isinstance(mask, Mask) and (
        visibility.masks or visibility.lengths is not None or visibility.packing is not None
    ):
        _check_suits(visibility, scores, device)
        _check_replayable(mask, device)
    return visibility


def for_eager_call(mask: Mask, scores: tuple[int, ...], device: torch.device) -> Visibility | None:
    """`for_call`, done once for the layers that share a mask.

    It is None if the mask has a function, which is recorded at every call, or if only the operators can take its
    tensors. The result is kept only if nothing in it was computed from a tensor that the caller may change.
    """
    last, call, keys = mask._last, (scores[:3], device), scores[3]
    if last and last.call == call and keys in last.keys and last.shapes == [*map(Tensor.size, last.given)]:
        return last.visibility
    if True in [isinstance(term, Mask) and term._is_rule for term in mask._terms()]:
        return None
    visibility = for_call(mask, scores, device)
    tensors = [x for x in (visibility.lengths, visibility.packing, *visibility.masks) if x is not None]
    if tracing.needs_operators(*tensors):
        return None
    given = [x for term in mask._terms() for x in (term._given_tensors() if isinstance(term, Mask) else (term,))]
    held, read = ({id(x) for x in side if not mask_cache.is_constant(x)} for side in (given, tensors))
    if held == read:
        suited = range(keys, keys + 1 if visibility.masks else FAR)  # lengths and offsets need only fit the keys
        mask._last = _Resolved(call, suited, given, [x.shape for x in given], visibility)
    return visibility


def _check_replayable(mask: Mask, device: torch.device) -> None:
    """Refuses to capture a host tensor of lengths in a CUDA graph, whose replays would keep its present values."""
    if device.type != "cuda" or tracing.is_traced() or not any(_is_live_on_host(term) for term in mask._terms()):
        return
    if torch.cuda.is_available() and mask_cache.capturing(device):
        raise ValueError(
            "lengths and offsets in a tensor on the host cannot be captured in a CUDA graph, whose replays would not "
            "see them change; move the tensor to the GPU, or pass a list if the values are constant"
        )


def _is_live_on_host(term: Mask | Tensor) -> bool:
    return isinstance(term, Mask) and any(tensor.is_cpu for tensor in term._given_tensors())


def _check_suits(visibility: Visibility, scores: tuple[int, ...], device: torch.device) -> None:
    """Checks what a structured mask could not know when it was made: the batch size, the heads and the device."""
    batches, heads = scores[:2]
    if visibility.packing is not None and batches != 1:
        raise ValueError(f"Packed needs a batch size of 1, with the sequences end to end, got {batches}")
    if visibility.lengths is not None and visibility.lengths.shape[0] != batches:
        raise ValueError(f"lengths must have one entry for each of {batches} batches, got {len(visibility.lengths)}")
    for layout in visibility.masks:
        if layout.shape[0] not in (1, batches) or layout.shape[1] not in (1, heads):
            raise ValueError(
                f"layout must broadcast to the scores' (batch, heads), {(batches, heads)}, "
                f"got {tuple(layout.shape[:2])}"
            )
    for name, tensor in (
        ("lengths", visibility.lengths),
        ("offsets", visibility.packing),
        *[("layout", layout) for layout in visibility.masks],
    ):
        if tensor is not None and tensor.device.type != "cpu" and tensor.device != device:
            raise ValueError(f"{name} must be on the host or on the query's device, {device}, got {tensor.device}")


def _resolved_on_one_device(mask: Mask, queries: int, keys: int) -> tuple[Visibility, torch.device]:
    """A mask's `Visibility` with all its tensors on one device, and that device."""
    found = resolve(mask, (1, 1, validate.count("queries", queries), validate.count("keys", keys)), None)
    rule, count = found.rule, len(found.masks)
    captured = () if rule is None else rule.captured.tensors
    tensors: list[Any] = mask_cache.together(found.lengths, found.packing, *found.masks, *captured)
    device = next((tensor.device for tensor in tensors if tensor is not None), torch.device("cpu"))
    if rule is not None:
        rule = rule._replace(captured=rule.captured._replace(tensors=tuple(tensors[2 + count :])))
    return found._replace(
        lengths=tensors[0], packing=tensors[1], masks=tuple(tensors[2 : 2 + count]), rule=rule
    ), device
