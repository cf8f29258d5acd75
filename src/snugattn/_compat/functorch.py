"""The private names with which an operator takes itself through torch.func's transforms, one level at a time.

The active transforms form a stack. Each wraps the tensors that it sees, and its rule for an operator unwraps them,
calls the operator again with that level popped, and wraps the results. PyTorch does this for any autograd function, but
builds a new class and walks several pytrees at every level of every call, which takes most of a millisecond.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import _C, Tensor
from torch._C import _functorch

from . import tracing

Transform = _functorch.CInterpreter  # one level of the stack
Slots = Sequence[Any]  # tensors and Nones

_VMAP, _GRAD, _JVP = _functorch.TransformType.Vmap, _functorch.TransformType.Grad, _functorch.TransformType.Jvp
_PRE_DISPATCH = _C.DispatchKey.PreDispatch
_pop, _push = _functorch.pop_dynamic_layer_stack, _functorch.push_dynamic_layer_stack
_wrap, _unwrap, _unwrap_if_dead = _functorch._wrap_for_grad, _functorch._unwrap_for_grad, _functorch.unwrap_if_dead
_is_wrapped, _is_legacy_batched = _functorch.is_functorch_wrapped_tensor, _functorch.is_legacy_batchedtensor
_allow_one_level = _functorch.set_single_level_autograd_function_allowed

innermost: Callable[[], Transform | None] = _functorch.peek_interpreter_stack
is_forward_mode_enabled: Callable[[], bool] = _C._is_fwd_grad_enabled
forward_mode: Callable[[bool], Any] = torch.autograd.forward_ad._set_fwd_grad_enabled


def is_vmap(transform: Transform) -> bool:
    return transform.key() == _VMAP


def are_plain(tensors: Sequence[Tensor]) -> bool:
    """Whether PyTorch's dispatcher, with no transform active, would do nothing with these tensors but autograd."""
    return not (
        tracing.is_traced(*tensors)
        or _C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
        or any(map(_is_wrapped, tensors))
        or any(map(_is_legacy_batched, tensors))
    )


def at_one_level(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """An `apply` for the autograd function that records at the innermost transform's level alone.

    It is that of a twin which is no `Function`, since from torch 2.16 on even a `Function`'s bare `apply` would take
    the call through every level.
    """
    names = "forward", "backward", "jvp", "_compiled_autograd_key"
    methods = {name: staticmethod(getattr(function, name)) for name in names}
    twin: Any = type(function.__name__, (torch.autograd.function._SingleLevelFunction,), methods)

    def apply(*arguments: Any) -> Any:
        allowed = _functorch.get_single_level_autograd_function_allowed()
        _allow_one_level(True)
        try:
            return twin.apply(*arguments)
        finally:
            _allow_one_level(allowed)

    return apply


class Derivative:
    """The level of a `grad`, `vjp` or `jvp`, as an operator finds it on being called."""

    def __init__(self, transform: Transform) -> None:
        kind = transform.key()
        self.level = transform.level()
        # A transform switches its own mode on. The levels beneath have it as it was before.
        self.grad_mode, self.forward_mode = torch.is_grad_enabled(), True
        if kind == _JVP:
            jvp = _functorch.CJvpInterpreterPtr(transform)
            # Nothing beneath the outermost `jvp` has a tangent, since PyTorch refuses one inside a dual level.
            self.lift, self.forward_mode = jvp.lift, self.level > 1 and jvp.prevFwdGradMode()
        elif kind == _GRAD:
            grad = _functorch.CGradInterpreterPtr(transform)
            self.lift, self.grad_mode = grad.lift, self.grad_mode and grad.prevGradMode()
        else:
            raise RuntimeError(f"snugattn's operators cannot run under torch.func's {kind.name} transform")

    def lifted(self, slots: Slots) -> list[Any]:
        """Wraps the tensors that came from outside the transform, which are constants at this level."""
        return [x if x is None else self.lift(_unwrap_if_dead(x)) for x in slots]

    def beneath(self, run: Callable[[Slots], Slots], slots: Slots) -> tuple[Any, ...]:
        """Calls `run` on the unwrapped tensors, with this level popped, and wraps its results."""
        level, grad_mode, forward_mode = self.level, torch.is_grad_enabled(), is_forward_mode_enabled()
        bare = [x if x is None else _unwrap(_unwrap_if_dead(x), level) for x in slots]
        popped = _pop()
        try:
            _C._set_grad_enabled(self.grad_mode)
            _C._set_fwd_grad_enabled(self.forward_mode)
            results = run(bare)
        finally:
            _C._set_fwd_grad_enabled(forward_mode)
            _C._set_grad_enabled(grad_mode)
            _push(popped)
        return tuple([_wrap(x, level) for x in results])


def beneath_vmap(transform: Transform, slots: Slots, run: Callable[..., tuple[Any, Any]]) -> list[Tensor]:
    """Takes a `vmap`'s axis off, calls `run(slots, axes, size)` for (results, their axes), and puts it back."""
    level, size = transform.level(), _functorch.CVmapInterpreterPtr(transform).batchSize()
    pairs = [(None, None) if x is None else _functorch._unwrap_batched(_unwrap_if_dead(x), level) for x in slots]
    popped = _pop()
    try:
        found = zip(*run(*zip(*pairs, strict=True), size), strict=True)
    finally:
        _push(popped)
    return [x if axis is None else _functorch._add_batch_dim(x, axis, level) for x, axis in found]
