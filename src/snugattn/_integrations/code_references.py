"""Finds the names and objects that Python code refers to, without running it."""

from __future__ import annotations

import dis
import functools
import itertools
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType

DottedName = tuple[str, ...]  # such as ("torch", "nn", "functional")

PYTORCHS_NAME = "scaled_dot_product_attention"
_BUILTINS_MODULE = "_nn"  # of torch._C
_ATTRIBUTE_READS = ("LOAD_ATTR", "LOAD_METHOD")
_DEPTH = 5  # enough for class -> method -> helper -> table -> table
_LARGEST_TABLE = 4096  # a longer one is a log, and reading it at each call would be slow
# The helpers that diffusers and transformers share between modules are reached through their attention interfaces.
_LIBRARIES = {"torch", "snugattn", "diffusers", "transformers", "xformers", "flash_attn", *sys.stdlib_module_names}


def names_in(code: CodeType) -> set[str]:
    """The globals and attributes that the code and its inner functions mention."""
    return set(code.co_names).union(*[names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)])


def named_steps(code: CodeType) -> Iterator[tuple[dis.Instruction, DottedName]]:
    """The instructions that use a name. One that reads a global comes with its dotted name, and any other with ()."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for index, step in enumerate(steps):
        if step.opname == "LOAD_GLOBAL":
            attributes = itertools.takewhile(lambda one: one.opname in _ATTRIBUTE_READS, steps[index + 1 :])
            yield step, tuple(one.argval for one in (step, *attributes))
        elif step.opcode in dis.hasname:
            yield step, ()


@functools.cache
def globals_read(code: CodeType) -> frozenset[DottedName]:
    """The globals that the code and its inner functions read, each with the attributes that are read from it."""
    inner = [globals_read(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return frozenset(dotted for _, dotted in named_steps(code) if dotted).union(*inner)


def is_helper(found: object, caller: FunctionType) -> bool:
    """Whether it is a function of the caller's module, or a function or a module of the same program."""
    if not isinstance(found, (FunctionType, ModuleType)):
        return False
    scopes = found.__globals__ if isinstance(found, FunctionType) else vars(found), caller.__globals__
    packages = {str(scope.get("__name__")).partition(".")[0] for scope in scopes}
    return scopes[0] is scopes[1] or packages.isdisjoint(_LIBRARIES)


def is_builtin_attention(found: object) -> bool:
    """Whether it is PyTorch's own function, whatever stands in `torch.nn.functional` now."""
    return isinstance(found, BuiltinFunctionType) and found.__name__ == PYTORCHS_NAME


def _referents(holder: object) -> Iterator[object]:
    if isinstance(holder, FunctionType):
        yield from (holder.__globals__.get(name) for name in names_in(holder.__code__))
        yield from holder.__defaults__ or ()
        for cell in holder.__closure__ or ():
            with suppress(ValueError):  # the variable has no value yet
                yield cell.cell_contents
    elif isinstance(holder, (classmethod, staticmethod)):
        yield holder.__func__
    elif isinstance(holder, (dict, list, tuple, set, frozenset)) and len(holder) <= _LARGEST_TABLE:
        yield from holder
        yield from holder.values() if isinstance(holder, dict) else ()


def _reachable(kind: type, attributes: dict[str, object]) -> list[object]:
    """What an object can refer to once it has been made, leaving out the methods that it inherits from torch."""
    bases = [base for base in kind.__mro__ if base.__module__.partition(".")[0] not in ("torch", "builtins")]
    members = [member for base in bases for name, member in vars(base).items() if name != "__init__"]
    found = latest = {id(member): member for member in (*members, *attributes.values())}
    for _ in range(_DEPTH):
        latest = {id(x): x for holder in latest.values() for x in _referents(holder) if id(x) not in found}
        found = found | latest
    return list(found.values())


def expects_builtin(kind: type, attributes: dict[str, object] | None = None) -> bool:
    """Whether a function mode or tensor subclass would recognise attention as PyTorch's builtin, and not as our patch.

    It recognises a call by comparing functions, usually with `is`. If it looks `F.scaled_dot_product_attention` up at
    each call, it finds the patch. If it stored the function before the patch was applied, it holds the builtin.
    """
    reachable = _reachable(kind, attributes or {})
    for function in (x for x in reachable if isinstance(x, FunctionType)):
        names = names_in(function.__code__)
        if PYTORCHS_NAME in names and PYTORCHS_NAME not in function.__globals__:
            return _BUILTINS_MODULE in names
    return any(map(is_builtin_attention, reachable))
