"""Copies of functions and modules in which a few names stand for something else.

A copy has no state of its own. It shares the original's globals and attributes, so whatever the program assigns later,
from inside the copy or from outside, is seen by both, and by torch.compile's guards.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import CodeType, FunctionType, ModuleType
from typing import Any

from .code_references import DottedName, named_steps

_INDEX_SHIFT = int(sys.version_info >= (3, 11))  # from then on, the lowest bit of LOAD_GLOBAL's argument is a flag


def module_with(module: ModuleType, changes: dict[str, object]) -> ModuleType:
    """A copy of a module with these changes. Its other names are looked up at each use, as they may be replaced."""
    stand_in = ModuleType(module.__name__)
    vars(stand_in).update(changes, __getattr__=functools.partial(getattr, module))
    return stand_in


def _named_as(original: FunctionType, made: Any) -> Callable[..., Any]:
    for name in (*functools.WRAPPER_ASSIGNMENTS, "__dict__"):
        setattr(made, name, getattr(original, name))
    return made  # type: ignore[no-any-return]


def until_replaced(scope: dict[str, Any], name: str, replacement: Callable[..., Any]) -> Callable[..., Any]:
    """Calls `replacement` in place of a global function, or whatever else the program has since given that name."""
    original = scope[name]

    def current(_: str) -> object:
        return replacement if scope[name] is original else scope[name]

    choice = ModuleType(name)  # torch.compile guards on a module's attribute, and does not trace how it is found
    vars(choice)["__getattr__"] = current

    def call(*args: Any, **kwargs: Any) -> Any:
        return choice.function(*args, **kwargs)

    call.__code__ = call.__code__.replace()  # torch.compile files what it compiled under the code
    return _named_as(original, call)


def _renamed(code: CodeType, aliases: dict[DottedName, str]) -> CodeType:
    """The code, with an alias for the global that starts each dotted name. ValueError if an index outgrows its byte."""
    names, bytecode, steps = list(code.co_names), bytearray(code.co_code), list(named_steps(code))
    for name, alias in {(dotted[0], aliases[dotted]) for _, dotted in steps if dotted in aliases}:
        index, reads = names.index(name), [step for step, dotted in steps if aliases.get(dotted) == alias]
        if len(reads) == sum(step.argval == name for step, _ in steps):
            names[index] = alias
            continue
        for step in reads:  # the name has other uses, as in `attention.attention(...)`, which keep it
            bytecode[step.offset + 1] = (step.arg or 0) + ((len(names) - index) << _INDEX_SHIFT)
        names.append(alias)
    constants = [_renamed(x, aliases) if isinstance(x, CodeType) else x for x in code.co_consts]
    return code.replace(co_code=bytes(bytecode), co_names=tuple(names), co_consts=tuple(constants))


def function_with(function: FunctionType, changes: dict[DottedName, object]) -> Callable[..., Any] | None:
    """A copy of the function in which these dotted names start from other values. None if it has too many names.

    The values join the function's globals under aliases, which no other code mentions.
    """
    aliases = {dotted: f"_snugattn_{dotted[0]}_{id(value)}" for dotted, value in changes.items()}
    try:
        code = _renamed(function.__code__, aliases)
    except ValueError:
        return None
    function.__globals__.update({aliases[dotted]: value for dotted, value in changes.items()})
    made = FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
    made.__kwdefaults__ = function.__kwdefaults__
    return _named_as(function, made)
