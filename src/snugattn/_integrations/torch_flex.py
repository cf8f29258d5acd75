"""The stand-in for `torch.nn.attention.flex_attention.flex_attention`.

That function has two meanings. Inductor's kernel obeys a `BlockMask`'s lists of blocks. Without Inductor, PyTorch
holds all the scores and applies only `mask_mod`. The stand-in takes the meaning that the call would have had, and
leaves to PyTorch a call for which it cannot tell, or that it cannot serve, or would slow.

`patch` imports this module, so like that one it uses the rest of snugattn only inside functions.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from .._compat import torch_internals, tracing

if TYPE_CHECKING:
    from .._front.flex.call import FlexCall

Function = Callable[..., Any]

_OPERANDS = ("query", "key", "value")
_OPTIONS = ("score_mod", "block_mask", "scale", "enable_gqa", "return_lse", "kernel_options", "return_aux")
_KNOWN = frozenset((*_OPERANDS, *_OPTIONS))
_INDUCTOR, _UNCOMPILED = "inductor", "uncompiled"
_UNFUSED = (_UNCOMPILED, "eager", "aot_eager")


def _compiler() -> str:
    """What would run PyTorch's operator: a back end of `torch.compile`, `_UNCOMPILED`, or nothing that we can name."""
    if torch.compiler.is_dynamo_compiling():
        return torch_internals.compiler_name()
    is_recorded = torch.compiler.is_compiling() or torch_internals.has_tracing_mode() or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    return "" if is_recorded else _UNCOMPILED


def _is_ours(given: dict[str, Any]) -> bool:
    """Whether PyTorch's function would do nothing for this call that ours does not."""
    from .._front.arguments import autocast_dtype

    for name in _OPERANDS:
        if torch_internals.is_foreign(given[name]) or given[name].numel() == 0:
            return False
    # A mode may be waiting for PyTorch's operator, as that of its context parallelism does.
    if tracing.is_transformed() or not all(map(torch_internals.only_sets_device, torch_internals.function_modes())):
        return False
    query = given["query"]
    if autocast_dtype(query) not in (None, query.dtype) and query.device.type not in torch_internals.FLEX_AUTOCASTS_ON:
        return False
    return (given.get("kernel_options") or {}).get("BACKEND") != "FLASH"


def _prepared(given: dict[str, Any], compiler: str) -> FlexCall | None:
    """The call as we would serve it, or None. PyTorch then serves it, or refuses it in its own words."""
    from .._front.flex import call, inductor_choice

    try:
        # After a graph break in here, Dynamo runs this function uncompiled, and would compile ours piece by piece.
        if (compiler != _UNCOMPILED and not torch.compiler.is_dynamo_compiling()) or not _is_ours(given):
            return None
        found = call.prepare(**given, as_compiled=compiler == _INDUCTOR)
    except Exception:  # the program's functions may raise anything when they are given stand-ins
        return None
    for inputs, options in found.passes:
        if any(map(torch_internals.is_foreign, inputs.captured)):
            return None
        if compiler == _INDUCTOR and not inductor_choice.is_ours(inputs, options):
            return None
    return found


def stand_in(stock: Function, is_on: Callable[[], bool]) -> Function:
    """A function that serves `stock`'s calls while `is_on()`."""
    parameters = inspect.signature(stock).parameters.values()
    positional = [parameter.name for parameter in parameters if parameter.kind is not parameter.KEYWORD_ONLY]
    allowed = {parameter.name for parameter in parameters} & _KNOWN

    @functools.wraps(stock)
    def serve(*args: Any, **kwargs: Any) -> Any:
        from .._front.flex import call

        given, compiler = {**dict(zip(positional, args)), **kwargs}, _compiler()  # noqa: B905
        fits = len(given) == len(args) + len(kwargs) and set(given) <= allowed
        found = _prepared(given, compiler) if is_on() and fits and compiler in (_INDUCTOR, *_UNFUSED) else None
        return stock(*args, **kwargs) if found is None else call.run(found)

    return serve
