"""Takes a repeated eager call straight to the PyTorch kernel that its plan would call, and to that kernel's own node.

Where the `torch` back end serves, PyTorch would have run the same kernel, so all our time on the host is a loss. A
shortcut is learnt from the planned path, and has no rules of its own. Its node has no second derivative, so a hook
hands any unusual backward to the planned path. The C++ module, once it is loaded, learns from the shortcut in turn.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .. import _counts, _dispatch
from .._backends import registry
from .._backends.torch_fused.kernels import GpuKernel
from .._backends.torch_fused.whole import Direct, Whole
from .._compat import torch_internals, tracing
from .._core import memory_order
from .._core.problem import Inputs
from . import native
from .arguments import autocast_dtype
from .autograd import PlannedCall, replanned_gradients

_MOST_SIZES = 1024
_MOST_OF_A_SIZE = 8


def _state(query: Tensor) -> tuple[object, ...]:
    """All that a plan and its kernel depend on, apart from the arguments and the dispatcher's state."""
    return (
        torch.is_grad_enabled(),
        torch_internals.may_autocast() and autocast_dtype(query),
        _dispatch.environment(),
        torch_internals.attention_switches(),
    )


class Shortcut:
    def __init__(
        self, planned: PlannedCall, direct: Direct, given: tuple[Tensor, ...], rest: Any, like: Tensor
    ) -> None:
        self.planned, self.kernel, self.settings, self.make_table = planned, *direct
        self.matches, self.count = torch_internals.likeness_test(*given), len(given)
        self.rest, self.state, self.training = rest, _state(given[0]), True in planned.needs
        self.strides = self.kernel_strides = like.stride()
        self.gradient_strides = memory_order.strides_like(like.shape, given[0].shape, given[0].stride())
        self.is_usual: Callable[[Tensor], bool] = lambda _: False  # until backward has met a dO that needs nothing
        plan: Any = planned.route.plan
        self.is_too_coarse = plan.is_too_coarse if plan.on_cpu else None
        self.view: Any = None  # the shape and strides that give the table four axes, none of them expanded
        if len(given) > 3:
            table = memory_order.compact(given[3][(None,) * (4 - given[3].ndim)])
            self.view = None if table.shape == given[3].shape else (table.shape, table.stride())

    def table(self, given: Tensor) -> tuple[Tensor, Tensor | None]:
        """The kernel's table for the call's mask or bias, and what dO must be divided by."""
        return self.make_table(given if self.view is None else given.as_strided(*self.view))

    def teach(self, for_native: tuple[Any, ...], table: Tensor | None, is_copied: bool) -> None:
        """Has the C++ module repeat a call that this has served, with that table for the kernel."""
        kernel, operands, (_, settings, *_) = self.kernel, for_native[:3], for_native[-2]
        # The module would know a tensor among the settings again, but not see its value change.
        if isinstance(kernel, GpuKernel) and not any(isinstance(x, Tensor) for x in settings):
            call = native.BorrowedCall(
                f"aten::{kernel.operator.__name__}",
                (*operands, *kernel.arguments(operands[0], table, self.settings)),
                self.settings.scale,
                lambda given: self.table(given)[0],
                self.before_backward if self.training else None,
                self.strides if is_copied else (),
            )
            native.module.borrow(*for_native, call, registry.TORCH)

    def restrided(self, output: Tensor) -> Tensor:
        """The kernel's output in the memory order that the planned path gave."""
        pairs = zip(output.shape, output.stride(), self.strides, strict=True)
        if all(size == 1 or has == wants for size, has, wants in pairs):
            self.kernel_strides = output.stride()
            return output
        return output.new_empty_strided(output.shape, self.strides).copy_(output)

    def before_backward(self, incoming: tuple[Any, ...], ties: Tensor | None = None) -> tuple[Any, ...] | None:
        """The node's hook. `ties` divides dO in the rows whose bias is huge."""
        d_output = incoming[0]
        if d_output is None:
            return None
        if not is_compiling():  # compiled autograd traces this
            if torch.is_grad_enabled() or tracing.is_transformed():
                return self._replace_gradients(d_output, ties), *incoming[1:]
            if not self.is_usual(d_output) or d_output.data_ptr() & 15:
                if torch_internals.is_legacy_batched(d_output, None):
                    return self._replace_gradients(d_output, ties), *incoming[1:]
                d_output = self.kernel.conformed_gradient(d_output, self.gradient_strides)
                if d_output is incoming[0] and not tracing.is_traced(d_output):
                    self.is_usual = torch_internals.likeness_test(d_output)
        if ties is not None:
            d_output = d_output / ties
        return None if d_output is incoming[0] else (d_output, *incoming[1:])

    def _replace_gradients(self, d_output: Tensor, ties: Tensor | None) -> Tensor:
        """Has the running node return the planned path's gradients. Returns zeros, since the node cannot be skipped."""
        node, (route, needs, backend) = torch_internals.running_node(), self.planned
        query, key, value, table, output, lse = torch_internals.saved_by(node)
        lse = self.kernel.rows_of(lse, query.shape[2])
        statistics = torch.stack([lse, torch.ones_like(lse) if ties is None else ties[..., 0].expand_as(lse)])
        inputs = Inputs(query, key, value, table if table is None or needs.bias else memory_order.compact(table))
        plan: Any = route.plan
        if route.options.dropout:
            plan = plan.drawing()
            plan.draws[0].state = torch_internals.generator_state_saved_by(node)
        planned = PlannedCall(route._replace(plan=plan, options=route.options._replace(blocks=())), needs, backend)
        found = replanned_gradients(planned, inputs, output, statistics, d_output, None)

        def replace(gradients: tuple[Tensor | None, ...], _: object) -> tuple[Tensor | None, ...]:
            handle.remove()
            return tuple(None if theirs is None else ours for theirs, ours in zip(gradients, found, strict=False))

        handle = node.register_hook(replace)
        return torch.zeros_like(output)


def attend(
    query: Tensor, key: Tensor, value: Tensor, table: Tensor | None, rest: Any, for_native: tuple[Any, ...] | None
) -> Tensor | None:
    """The output, or None if no shortcut suits the call.

    `rest` holds its other arguments, and `for_native` is the call as the C++ module has just failed to find it.
    """
    if type(query) not in tracing.PLAIN_TYPES or type(key) not in tracing.PLAIN_TYPES:
        return None
    try:
        for shortcut in _dispatch.shortcuts.get((query.numel(), key.numel()), ()):
            if table is None:
                if shortcut.count != 3 or not shortcut.matches(query, key, value):
                    continue
            elif shortcut.count != 4 or not shortcut.matches(query, key, value, table):
                continue
            if shortcut.rest == rest and shortcut.state == _state(query):
                break
        else:
            return None
    except (AttributeError, RuntimeError, TypeError, ValueError):  # the planned path names what is wrong
        return None
    if (query.data_ptr() | key.data_ptr() | value.data_ptr()) & 15 or tracing.is_transformed():
        return None
    if shortcut.training and torch_internals.saved_tensor_hooks(False) is not None:
        return None  # the node would trust the strides that they return, and checkpointing returns a tensor only once
    ties = None
    if table is not None:
        table, ties = shortcut.table(table)
    found = shortcut.kernel.run(query, key, value, table, shortcut.settings)
    output: Tensor = found[0]
    if shortcut.training:
        if shortcut.is_too_coarse and shortcut.is_too_coarse(found[1]):
            return None
        hook = shortcut.before_backward if ties is None else functools.partial(shortcut.before_backward, ties=ties)
        output.grad_fn.register_prehook(hook)  # type: ignore[union-attr]
    _counts.count(registry.TORCH)
    result = output if output.stride() == shortcut.kernel_strides else shortcut.restrided(output)
    if for_native is not None and ties is None:
        shortcut.teach(for_native, table, result is not output)
    return result


def learn(arguments: tuple[Any, ...], planned: PlannedCall, inputs: Inputs, output: Tensor) -> None:
    """Makes a shortcut, if there can be one, for a call that the planned path has just served with these inputs.

    The arguments are those that `attend` found no shortcut for.
    """
    given, rest = tuple(x for x in arguments[:4] if x is not None), arguments[4]
    plan, used = planned.route.plan, [x for x in (*inputs[:4], *inputs.masks) if x is not None]
    if type(plan) is not Whole or plan.is_indirect or len(used) != len(given):
        return
    if True in planned.needs and torch_internals.saved_tensor_hooks(False) is not None:
        return
    if any(x.dtype != y.dtype for x, y in zip(given, used, strict=True)):  # autocast has cast one
        return
    plan.is_indirect = True
    if (direct := plan.direct(inputs)) is None:
        return
    shortcut = Shortcut(planned, direct, given, rest, output)
    if shortcut.matches(*given):
        plan.is_indirect = False
        if len(_dispatch.shortcuts) >= _MOST_SIZES:
            _dispatch.shortcuts.clear()
        sizes = given[0].numel(), given[1].numel()
        _dispatch.shortcuts[sizes] = shortcut, *_dispatch.shortcuts.get(sizes, ())[: _MOST_OF_A_SIZE - 1]
