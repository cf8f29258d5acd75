"""One attention call: its kind, its label, and the same call as PyTorch's function takes it."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from ..._compat import torch_internals, tracing
from ..._masks.bands import Causal, Window
from ..._masks.base import Mask

_CAUSAL = Causal()
_DTYPES = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32", torch.float64: "fp64"}
_SCORE_COPIES = 4  # float32 tensors of the scores' size that PyTorch's math back end holds at once
_COMPARED = ("scale", "dropout", "backend", "precision")  # of the options of `attention`, besides its mask and bias
_OPERAND_COPIES = 4  # the output, gradients, casts and repeated heads


class NotCompared(Exception):
    """A call cannot be compared. The message completes "N calls ..." in the report."""


class Contestant(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def _bucket(size: int) -> int:
    """Rounds down to two significant bits, so that each doubling of a length adds two kinds."""
    shift = max(size.bit_length() - 2, 0)
    return size >> shift << shift


def _layout(tensor: Tensor) -> Hashable:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad


def _outline(tensor: Tensor) -> Hashable:
    """A layout without its sizes: the memory order of the axes that are not broadcast."""
    axes = [axis for axis in range(tensor.ndim) if tensor.shape[axis] > 1 and tensor.stride(axis)]
    return tuple(sorted(axes, key=tensor.stride)), tensor.stride()[-1:] == (1,), tensor.dtype, tensor.requires_grad


def _term_name(term: Mask | Tensor) -> str:
    if isinstance(term, Tensor):
        return "mask" if term.dtype == torch.bool else "bias"
    if isinstance(term, Window):
        if term.left is None and not term.right:
            return "" if term.right is None else "causal"
        return f"window({term.left},{term.right})"
    return type(term).__name__.lower()


def _repeating_heads(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    return torch_internals.stock_attention(query, key, value, **options)


class Call(NamedTuple):
    """A call's arguments. It holds the program's tensors, so it must not outlive the call."""

    query: Tensor
    key: Tensor
    value: Tensor
    terms: tuple[Mask | Tensor, ...]  # the plain masks, then the bias
    dropout: bool
    grouped: bool

    @property
    def work(self) -> int:
        return math.prod(self.query.shape[:-1]) * self.key.shape[-2]

    def _described(self, describe: Callable[[Tensor], Hashable]) -> tuple[Hashable, ...]:
        terms: list[Any] = [
            describe(x) if isinstance(x, Tensor) else x if isinstance(x, (Causal, Window)) else type(x)
            for x in (*self[:3], *self.terms)
        ]
        device = self.query.device
        return *terms, device, self.dropout, torch.is_grad_enabled(), torch.is_autocast_enabled(device.type)

    def exactly(self) -> Hashable:
        """What calls have in common if neither side plans or compiles anew for them."""
        return self._described(_layout)

    def kind(self) -> Hashable:
        """What calls have in common if they are timed as one."""
        sizes = [
            (_bucket(math.prod(x.shape[:-3])), x.shape[-3:-2], _bucket(x.shape[-2]), x.shape[-1]) for x in self[:3]
        ]
        return *sizes, *self._described(_outline)

    def label(self) -> str:
        query, key, device = self.query, self.key, self.query.device.type
        heads, key_heads = (math.prod(x.shape[-3:-2]) for x in (query, key))
        sizes = math.prod(query.shape[:-3]), heads if heads == key_heads else f"{heads}({key_heads})"
        cast = torch.is_autocast_enabled(device) and query.dtype != torch.float64
        dtype = torch.get_autocast_dtype(device) if cast else query.dtype
        shape = "x".join(map(str, (*sizes, query.shape[-2], key.shape[-2], query.shape[-1])))
        words = shape, _DTYPES.get(dtype), *map(_term_name, self.terms), self.dropout and "dropout"
        return " ".join(word for word in words if word)

    def _takes_math(self, mask: Tensor | None, grouped: bool) -> bool:
        """Whether PyTorch has no fused kernel for the call, and so would store the scores."""
        try:
            choice = torch_internals.choose_attention(*self[:3], mask, self.dropout / 2, False, enable_gqa=grouped)
        except (RuntimeError, IndexError):
            return True
        return bool(choice == SDPBackend.MATH.value)

    def _band(self) -> bool | None:
        """PyTorch's `is_causal`, if that says all that the masks do."""
        if len(self.terms) != 1:
            return None if self.terms else False
        mask, queries = self.terms[0], self.query.shape[-2]
        name = _term_name(mask)
        if not isinstance(mask, (Causal, Window)) or name not in ("causal", ""):
            return None
        if not name or (mask.align == "bottom_right" and queries == 1):
            return False
        return True if mask.align == "top_left" or queries == self.key.shape[-2] else None

    def spare_bytes(self) -> int:
        """Roughly the most memory that timing takes."""
        tables = [x for x in self.terms if isinstance(x, Tensor)]
        scores = 0
        if self._takes_math(tables[0] if tables else None, self.grouped):
            scores = self.work * _SCORE_COPIES
        elif any(x.requires_grad for x in tables):
            scores = self.work
        elif self._band() is None:  # a dense mask, as bools and as floats
            heads = max((math.prod(x.shape[-3:-2]) for x in tables), default=1)
            scores = 2 * heads * self.work // math.prod(self.query.shape[-3:-2])
        return 4 * scores + _OPERAND_COPIES * sum(x.numel() * x.element_size() for x in self[:3])

    def for_pytorch(self, options: dict[str, Any]) -> Contestant:
        """A call of `attention` as PyTorch's function takes it. A dense mask is made here, as a model makes it once."""
        query, causal, dense = self.query, self._band(), None
        mask, bias = options.get("mask"), options.get("bias")
        with torch.no_grad():
            if causal is None and mask is not None:
                dense = mask if isinstance(mask, Tensor) else mask.to_dense(query.shape[2], self.key.shape[2])
                dense = dense.to(query.device)
            if bias is not None:
                dense = (bias if dense is None else bias.where(dense, -math.inf)).to(query.dtype).detach()
        if dense is not None:
            dense = dense[(None,) * (4 - dense.ndim)].detach().requires_grad_(bias is not None and bias.requires_grad)
        settings = {"attn_mask": dense, "dropout_p": options.get("dropout", 0.0), "is_causal": bool(causal)}
        settings["scale"] = options.get("scale")
        if self.grouped and self._takes_math(dense, True):
            return Contestant(_repeating_heads, self[:3], settings)
        return Contestant(torch_internals.stock_attention, self[:3], settings | {"enable_gqa": self.grouped})


def _of_pytorchs(
    query: Any, key: Any, value: Any, attn_mask: Any = None, dropout_p: Any = 0.0, is_causal: Any = False, **rest: Any
) -> Call:
    terms = (*([_CAUSAL] if is_causal else []), *([] if attn_mask is None else [attn_mask]))
    return Call(query, key, value, terms, bool(dropout_p), bool(rest.get("enable_gqa")))


def _of_attention(query: Any, key: Any, value: Any, *, mask: Any = None, bias: Any = None, **rest: Any) -> Call:
    if lacking := [name for name, x in rest.items() if name not in _COMPARED and x is not None and x is not False]:
        raise NotCompared(f"with {' and '.join(lacking)}, which PyTorch's function lacks")
    terms = (*(mask._terms() if isinstance(mask, Mask) else [mask]), bias)
    grouped = query.shape[1] != key.shape[1]
    return Call(query, key, value, tuple(x for x in terms if x is not None), bool(rest.get("dropout")), grouped)


def read(is_attention: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    """Reads the arguments of `attention` if `is_attention`, and else of PyTorch's function. Raises `NotCompared`."""
    if tracing.is_transformed():
        raise NotCompared("under vmap or another transform")
    if torch_internals.compiles_backward():
        raise NotCompared("under compiled autograd, which would compile the timing")
    modes = torch_internals.function_modes()
    if tracing.is_traced() or any(not type(mode).__module__.startswith("torch.") for mode in modes):
        raise NotCompared("under a tracer or a mode, which would see the timing")
    given = [x for x in (*args, *kwargs.values()) if hasattr(x, "__torch_function__") and not isinstance(x, Mask)]
    if tracing.is_traced(*given) or any(x.is_nested for x in given):
        raise NotCompared("on tensor subclasses, or on nested or meta tensors")
    call = (_of_attention if is_attention else _of_pytorchs)(*args, **kwargs)
    if not (call.query.is_cuda or call.query.is_cpu):
        raise NotCompared(f"on {call.query.device.type}, where nothing is timed")
    if not call.work:
        raise NotCompared("on empty tensors")
    return call
