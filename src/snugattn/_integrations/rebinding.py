"""How `enable` converts a layer: it gets a subclass whose methods are copies of its own, with a few globals rebound.

In those copies, PyTorch's attention is ours. None of a library's logic, such as diffusers' processors, is repeated,
and no state is kept while a model runs, so checkpointing, threads and torch.compile see plain code. Each precision has
its own subclass, so torch.compile notices a change of it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor

from .. import xformers
from .._compat import torch_internals
from .._core import permission
from .._core.precisions import EXACT
from . import internals, patch
from .code_references import PYTORCHS_NAME, DottedName, globals_read, is_builtin_attention, is_helper, names_in
from .interception import ATTEND, ATTEND_AS_IMPORTED
from .stand_ins import function_with, module_with, until_replaced

_STOCK = "_snugattn_stock"  # of a converted class: the one that it was made from


@functools.cache
def _torch_stand_ins(precision: str) -> dict[str, ModuleType]:
    functional = module_with(torch.nn.functional, {PYTORCHS_NAME: ATTEND[precision]})
    nn = module_with(torch.nn, {"functional": functional})
    return {"torch.nn.functional": functional, "torch.nn": nn, "torch": module_with(torch, {"nn": nn})}


@functools.cache
def _xformers_stand_in(precision: str) -> ModuleType:
    from ..xformers import ops

    def memory_efficient_attention(*args: Any, **kwargs: Any) -> Any:
        return permission.at(precision, ops.memory_efficient_attention, *args, **kwargs)

    changes: dict[str, object] = {"memory_efficient_attention": memory_efficient_attention}
    return module_with(xformers, {"ops": module_with(ops, changes | {"fmha": module_with(ops.fmha, changes)})})


def _dispatcher(stock: Callable[..., Tensor], attend: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Replaces diffusers' `dispatch_attention_fn`, on (B, L, H, D). Calls with its back ends' options go to `stock`."""

    def dispatch(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Any = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
        attention_kwargs: dict[str, Any] | None = None,
        *,
        backend: object = None,
        **rest: Any,  # such as the configuration of context parallelism
    ) -> Tensor:
        foreign_mask = attn_mask is not None and not isinstance(attn_mask, Tensor)
        if attention_kwargs or foreign_mask or any(setting is not None for setting in rest.values()):
            given = attn_mask, dropout_p, is_causal, scale, enable_gqa, attention_kwargs
            return stock(query, key, value, *given, backend=backend, **rest)
        if attn_mask is not None and attn_mask.shape == key.shape[:2]:  # padding, and not (queries, keys)
            attn_mask = attn_mask[:, None, None]
        query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
        settings = {"dropout_p": dropout_p, "is_causal": is_causal, "scale": scale, "enable_gqa": enable_gqa}
        output: Tensor = attend(query=query, key=key, value=value, attn_mask=attn_mask, **settings)
        return output.transpose(1, 2)

    return dispatch


class _Rebinder:
    """Rebinds one method, and the helpers through which it reaches attention."""

    def __init__(self, precision: str) -> None:
        self._precision = precision
        self._done: dict[FunctionType, Callable[..., Any] | None] = {}

    def rebound(self, function: FunctionType) -> Callable[..., Any] | None:
        """The function's copy, or None if neither it nor its helpers call an attention that we know."""
        if function not in self._done:
            self._done[function] = None  # ends a recursion
            scope, read = function.__globals__, globals_read(function.__code__)
            found = {dotted: self._replacement(scope, dotted, function) for dotted in read}
            if changes := {dotted: one for dotted, one in found.items() if one is not None}:
                self._done[function] = function_with(function, changes)
        return self._done[function]

    def _replacement(self, scope: dict[str, Any], dotted: DottedName, caller: FunctionType) -> object:
        """What replaces the first part of a dotted name that the caller reads. None leaves it as it is."""
        name, attributes = dotted[0], dotted[1:]
        found = scope.get(name)
        if isinstance(found, ModuleType):
            names = names_in(caller.__code__)
            if found.__name__ == "xformers" and "memory_efficient_attention" in names:
                return _xformers_stand_in(self._precision)
            if attributes and is_helper(found, caller):
                member = self._replacement(vars(found), attributes, caller)
                return None if member is None else module_with(found, {attributes[0]: member})
            return _torch_stand_ins(self._precision).get(found.__name__) if PYTORCHS_NAME in names else None
        if is_builtin_attention(found):
            return ATTEND_AS_IMPORTED[self._precision]
        if found is patch.scaled_dot_product_attention:
            return ATTEND[self._precision]
        if not isinstance(found, FunctionType):
            return None
        if found.__name__ == "dispatch_attention_fn" and found.__module__.startswith("diffusers."):
            return _dispatcher(found, ATTEND[self._precision])
        rebound = self.rebound(found) if is_helper(found, caller) else None
        return rebound and until_replaced(scope, name, rebound)


@functools.cache
def _rebound_methods(kind: type, precision: str) -> dict[str, Callable[..., Any]]:
    bases = [base for base in reversed(kind.__mro__) if not base.__module__.startswith("torch.")]
    # The constructor has run already, and those that only switch xformers on mention it for a trial.
    passed_over = ("__init__", "set_use_")
    methods = {name: found for base in bases for name, found in vars(base).items() if not name.startswith(passed_over)}
    rebound = {name: _Rebinder(precision).rebound(x) for name, x in methods.items() if isinstance(x, FunctionType)}
    return {name: method for name, method in rebound.items() if method is not None}


def held_attention(module: torch.nn.Module) -> list[str]:
    """The attributes in which the module keeps PyTorch's attention, or what stands in for it."""
    stand_ins = patch.scaled_dot_product_attention, *ATTEND_AS_IMPORTED.values()
    held = vars(module).items()
    return [name for name, x in held if is_builtin_attention(x) or any(x is stand_in for stand_in in stand_ins)]


def stock_class(thing: object) -> type:
    found: type = vars(type(thing)).get(_STOCK, type(thing))
    return found


def calls_attention(thing: object) -> bool:
    """Whether the object's methods call an attention that can be replaced."""
    holds = isinstance(thing, torch.nn.Module) and held_attention(thing)
    return bool(holds or _rebound_methods(stock_class(thing), EXACT))


def revive(stock: type, precision: str = EXACT) -> object:
    """Makes an empty converted object. Pickles name this function, so it must keep its name and its place."""
    return object.__new__(_converted_class(stock, precision))


@functools.cache
def _converted_class(stock: Any, precision: str) -> type:
    """The subclass with rebound methods. It keeps the name, by which models list the layers to keep on one device."""

    def reduce(self: object, protocol: int) -> tuple[object, ...]:
        return revive, (stock, precision), *stock.__reduce_ex__(self, max(protocol, 2))[2:]

    def assign(self: object, name: str, value: object) -> None:
        """Converts the new processors that LoRA, IP-Adapter and fusing bring."""
        stock.__setattr__(self, name, converted_processor(value, precision) if name == "processor" else value)

    members = {_STOCK: stock, "__module__": stock.__module__, "__reduce_ex__": reduce}
    members |= _rebound_methods(stock, precision)
    if hasattr(stock, "set_processor"):
        members["__setattr__"] = assign
    if "__call__" in members:  # diffusers looks a processor up by its `__class__`, as layer skipping does
        members["__class__"] = property(lambda self: stock)
    made: type = type(stock)(stock.__name__, (stock,), members)
    return made


def _twin(processor: object, kind: type) -> object:
    """An object of this class that shares all the processor's state. Other models may be using the processor itself."""
    if type(processor) is kind:
        return processor
    twin: object = object.__new__(kind)
    object.__setattr__(twin, "__dict__", vars(processor))
    return twin


def converted_processor(processor: object, precision: str) -> object:
    if not calls_attention(processor):
        return processor
    return _twin(processor, _converted_class(stock_class(processor), precision))


def processor_of(module: torch.nn.Module) -> object:
    """The processor of one of diffusers' attention modules, or None for any other module."""
    if hasattr(type(module), "set_processor"):
        return getattr(module, "processor", None)
    fixed = vars(module).get("processor")  # Mochi and the VAE of Cosmos have no setter
    return fixed if type(fixed).__module__.startswith("diffusers.") and calls_attention(fixed) else None


def _become(module: torch.nn.Module, kind: type) -> None:
    """Changes the module's class, and the bound methods that the offloading hooks of accelerate and diffusers hold."""
    changed = _rebound_methods(stock_class(module), EXACT)
    vars(object)["__class__"].__set__(module, kind)  # a converted processor hides this attribute
    # torch 2.11's compiler checks a module's class again only if its dictionary has been written to.
    vars(module)[_STOCK] = None
    del vars(module)[_STOCK]
    for holder in (module, *internals.hook_records(module)):
        for name, held in list(vars(holder).items()):
            if isinstance(held, MethodType) and held.__self__ is module and held.__name__ in changed:
                vars(holder)[name] = MethodType(getattr(kind, held.__name__), module)


def convert(module: torch.nn.Module, precision: str) -> None:
    processor = processor_of(module)
    if processor is not None or calls_attention(module):
        _become(module, _converted_class(stock_class(module), precision))
        vars(module).update(dict.fromkeys(held_attention(module), ATTEND_AS_IMPORTED[precision]))
    if processor is not None:
        module.processor = converted_processor(processor, precision)  # type: ignore[assignment]


def restore(module: torch.nn.Module) -> None:
    if stock_class(module) is not type(module):
        _become(module, stock_class(module))
        current = torch.nn.functional.scaled_dot_product_attention
        pytorchs = current if current is patch.scaled_dot_product_attention else torch_internals.stock_attention
        vars(module).update(dict.fromkeys(held_attention(module), pytorchs))
        if (processor := processor_of(module)) is not None:
            module.processor = _twin(processor, stock_class(processor))  # type: ignore[assignment]
