"""The process-wide replacement of PyTorch's attention.

It uses the rest of snugattn only at the first call, since `snugattn run` applies it in the middle of whatever import
brought in torch, which may be one of ours.
"""

import functools
import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.nn import MultiheadAttention, functional

import snugattn

from .._compat import torch_internals
from .._compat.import_hook import when_imported
from .._core import permission, precisions
from . import code_references, overrides

_CAUSAL_BIAS = "torch.nn.attention.bias"
# These two are slow to import, so the patch waits until the program does it.
_VARLEN = "torch.nn.attention.varlen"  # since torch 2.10
_FLEX = "torch.nn.attention.flex_attention"
_merge_masks = MultiheadAttention.merge_masks

_lock = threading.RLock()
_open_patches: list["_Patch"] = []
_replaced: dict[tuple[str, str], tuple[Any, Any]] = {}  # by module and name, PyTorch's and the stand-in


class _InvalidCall(ValueError, TypeError, RuntimeError):
    """Bad input under the patch. Programs catch PyTorch's RuntimeError, where snugattn raises one of the other two."""


def serve(args: tuple[Any, ...], kwargs: dict[str, Any], precision: str | None = None) -> Any:
    """Makes the call with snugattn, by default at the patch's precision.

    TorchScript gets PyTorch's own function, since it may run without Python.
    """
    if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        return torch_internals.stock_attention(*args, **kwargs)
    precision = precision or permission.current()
    try:
        if precision == precisions.EXACT:
            return snugattn.scaled_dot_product_attention(*args, **kwargs)
        from .._front import sdpa

        return sdpa.at_precision(precision, *args, **kwargs)
    except (TypeError, ValueError) as refusal:
        if any(isinstance(x, torch.Tensor) and x.numel() == 0 for x in (*args, *kwargs.values())):
            return torch_internals.stock_attention(*args, **kwargs)  # it does not ask that such shapes agree
        raise _InvalidCall(*refusal.args) from refusal


def scaled_dot_product_attention(*args: Any, **kwargs: Any) -> Any:
    """Stands in PyTorch's place, under its name, and takes its arguments. See `snugattn.patch_torch`."""
    if found := overrides.overriders(args, kwargs):
        return overrides.dispatch(serve, scaled_dot_product_attention, found, args, kwargs)
    # A wrapper that was put around the patch may outlast it.
    return serve(args, kwargs) if _open_patches else torch_internals.stock_attention(*args, **kwargs)


attend = scaled_dot_product_attention  # the name in pickles of modules that hold the function


def _scripted(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    return torch.ops.aten.scaled_dot_product_attention(  # type: ignore[no-any-return]
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )


scaled_dot_product_attention.__prepare_scriptable__ = lambda: _scripted  # type: ignore[attr-defined]


@functools.wraps(_merge_masks)
def _notice_fast_path(*args: Any, **kwargs: Any) -> Any:
    """Stands in for the one method that only the fast path of PyTorch's own layers calls, until it has warned."""
    if not torch.compiler.is_compiling():
        MultiheadAttention.merge_masks = _merge_masks  # type: ignore[method-assign]
        warnings.warn(
            "snugattn: not serving nn.MultiheadAttention and nn.TransformerEncoder in inference, because PyTorch's "
            "fast path never calls scaled_dot_product_attention. To have them served, call "
            "torch.backends.mha.set_fastpath_enabled(False), and pass need_weights=False to MultiheadAttention",
            RuntimeWarning,
            stacklevel=2,
        )
    return _merge_masks(*args, **kwargs)


def _mend_causal_bias() -> None:
    """Makes `CausalBias` recognise the builtin too. It knows only the patch, and would else pass for a plain mask."""
    kind = sys.modules[_CAUSAL_BIAS].CausalBias
    own = kind.__torch_function__.__func__

    def hook(cls: type, function: object, *arguments: Any, **keywords: Any) -> Any:
        known = functional.scaled_dot_product_attention if function is torch_internals.stock_attention else function
        return own(cls, known, *arguments, **keywords)

    kind.__torch_function__ = classmethod(hook)


def _switch_stand_ins() -> None:
    """Puts the stand-ins for varlen and FlexAttention in place while a patch is open, and else PyTorch's functions."""
    with _lock:
        for (module, name), pair in _replaced.items():
            if getattr(sys.modules[module], name, None) in pair:
                setattr(sys.modules[module], name, pair[bool(_open_patches)])


def _join(module: str, name: str, stand_in: Callable[[Any, Callable[[], bool]], Any]) -> None:
    stock: Any = getattr(sys.modules[module], name, None)
    if getattr(stock, "__globals__", None) is vars(sys.modules[module]):  # and not somebody else's wrapper
        with _lock:
            _replaced[module, name] = stock, stand_in(stock, lambda: len(_open_patches) > 0)
            _switch_stand_ins()


def _join_varlen() -> None:
    from .torch_varlen import stand_in

    for name in ("varlen_attn", "varlen_attn_out"):
        _join(_VARLEN, name, functools.partial(stand_in, refusal=_InvalidCall))


def _join_flex() -> None:
    from .torch_flex import stand_in

    _join(_FLEX, "flex_attention", stand_in)


@functools.cache
def _prepare() -> None:
    # torch lists these once. If it found the patch there, its compiler would never again show the builtin to a mode.
    torch.overrides.get_overridable_functions()
    when_imported(_CAUSAL_BIAS, _mend_causal_bias)
    when_imported(_VARLEN, _join_varlen)
    when_imported(_FLEX, _join_flex)


class _Patch(AbstractContextManager[None]):
    """One application of the patch. They may end in any order: the last to end puts PyTorch's function back.

    Somebody else's wrapper is never covered or removed. It must see every call, and its owner may look for it later.
    """

    def __init__(self, precision: str) -> None:
        self.precision = precision
        _prepare()
        with _lock:
            current = functional.scaled_dot_product_attention
            if code_references.is_builtin_attention(current):
                _open_patches.clear()  # the program has ended them, by putting the builtin back
                functional.scaled_dot_product_attention = scaled_dot_product_attention
            elif current is not scaled_dot_product_attention and not _open_patches:
                warnings.warn(
                    f"snugattn: not serving PyTorch's attention, because {current!r} already stands in its place and "
                    "must see every call. Call patch_torch() before that wrapper is installed",
                    RuntimeWarning,
                    stacklevel=3,
                )
            if not _open_patches and MultiheadAttention.merge_masks is _merge_masks:
                MultiheadAttention.merge_masks = _notice_fast_path  # type: ignore[method-assign]
            _open_patches.append(self)
            permission.of_patch = precision
            _switch_stand_ins()

    def __enter__(self) -> None:
        return None

    def __exit__(self, *_: object) -> None:
        with _lock:
            if self in _open_patches:
                _open_patches.remove(self)
            permission.of_patch = _open_patches[-1].precision if _open_patches else precisions.EXACT
            if _open_patches:
                return
            _switch_stand_ins()
            if functional.scaled_dot_product_attention is scaled_dot_product_attention:
                functional.scaled_dot_product_attention = torch_internals.stock_attention
            if MultiheadAttention.merge_masks is _notice_fast_path:
                MultiheadAttention.merge_masks = _merge_masks  # type: ignore[method-assign]


def patch_torch(precision: str = precisions.EXACT) -> AbstractContextManager[None]:
    """Makes `torch.nn.functional.scaled_dot_product_attention` ours, at once and in every thread.

    It does the same for `flex_attention`, and for the functions of `torch.nn.attention.varlen` where torch has them.

    As a context manager it lasts until the block ends, or until the last of several overlapping blocks does. Keep
    `backward()` inside the block if the model uses checkpointing, which calls attention again.

    `precision="int8"` permits what it does in `snugattn.attention`, for the calls of `snugattn.xformers` too. Of
    several open patches the latest decides. A layer that `enable` has converted keeps its own precision.
    """
    return _Patch(precisions.checked(precision))
