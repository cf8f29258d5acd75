"""Static analysis of a layer's `forward`: which names it uses, and whether its settings let it reach attention."""

from __future__ import annotations

import ast
import functools
import importlib.util
import inspect
import re
import textwrap
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import nn

from .code_references import PYTORCHS_NAME, globals_read, is_helper, names_in
from .rebinding import held_attention, stock_class

_Callees = Callable[[FunctionType, str], Iterable[FunctionType]]  # (caller, a name in its code) -> functions

_REBOUND_CALLS = {PYTORCHS_NAME, "dispatch_attention_fn"}
_OUR_CALL = re.compile(
    r"attention(_with_cache)?|memory_efficient_attention|flash_attn_(\w*func|with_kvcache)|sageattn\w*"
)
_DROP_INS = ("xformers", "flash_attn", "sageattention")
_UNKNOWN = object()
_SETTING_NODES = (ast.Name, ast.Attribute, ast.Constant, ast.Compare, ast.cmpop, ast.Tuple, ast.List, ast.Load)


def _definitions(kind: type, name: str) -> list[FunctionType]:
    """The method as each class outside torch defines it, without its decorators. The one in force comes first."""
    found = [vars(base).get(name) for base in kind.__mro__ if not base.__module__.startswith("torch.")]
    bare = [inspect.unwrap(method) for method in found if isinstance(method, (FunctionType, staticmethod))]
    return [method for method in bare if isinstance(method, FunctionType)]


def _callees(kind: type, caller: FunctionType, name: str) -> list[FunctionType]:
    """The methods, and the helper in the caller's own module, that a name in its code may stand for."""
    helper = caller.__globals__.get(name)
    is_local = isinstance(helper, FunctionType) and helper.__globals__ is caller.__globals__
    return _definitions(kind, name) + ([helper] if is_local else [])  # type: ignore[list-item]


def _helpers(caller: FunctionType, name: str) -> Iterator[FunctionType]:
    """The program's functions that a name in the caller's code may stand for, as a global or as a module's member."""
    for dotted in globals_read(caller.__code__):
        scope = caller.__globals__
        for part in dotted if name in dotted else ():
            if not is_helper(found := scope.get(part), caller):
                break
            if isinstance(found, FunctionType) and part == name:
                yield found
            scope = vars(found)


def _reached(functions: list[FunctionType], callees: _Callees) -> list[FunctionType]:
    """These functions, and all that they lead to."""
    for function in functions:  # the list grows as callees are found
        functions += {one for name in names_in(function.__code__) for one in callees(function, name)} - {*functions}
    return functions


def _strings_in(constants: tuple[Any, ...] | frozenset[Any]) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, str):
            yield constant
        elif isinstance(constant, (tuple, frozenset, CodeType)):
            yield from _strings_in(constant.co_consts if isinstance(constant, CodeType) else constant)


@functools.cache
def _words_in_forward(kind: type) -> frozenset[str]:
    """The names, keywords and strings in a module's `forward`, and in the methods and helpers that it calls."""
    codes = [one.__code__ for one in _reached(_definitions(kind, "forward")[:1], functools.partial(_callees, kind))]
    return frozenset(word for code in codes for word in (*names_in(code), *_strings_in(code.co_consts)))


words_in_forward: Callable[[type], frozenset[str]] = _words_in_forward  # mypy takes no module class for hashable


def takes_a_mask(kind: type) -> bool:
    forwards = _definitions(kind, "forward")[:1]
    return any("mask" in name for forward in forwards for name in inspect.signature(forward).parameters)


@functools.cache
def syntax_of(function: FunctionType) -> ast.FunctionDef | None:
    """The function's syntax tree, or None if it has no source."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (OSError, SyntaxError):  # typed at a prompt, or frozen
        return None
    return tree if isinstance(tree, ast.FunctionDef) else None


def _is_our_module(found: object) -> bool:
    """Whether it is one of snugattn's modules, by whatever name it was imported."""
    return isinstance(found, ModuleType) and found.__name__.partition(".")[0] == "snugattn"


def _is_our_attention(found: object) -> bool:
    is_ours = isinstance(found, FunctionType) and str(found.__module__).startswith("snugattn.")
    return is_ours and bool(_OUR_CALL.fullmatch(getattr(found, "__name__", "")))


def _imports_ours(library: str) -> bool:
    try:
        spec = importlib.util.find_spec(library)
    except ValueError:  # a module that was made by hand
        return False
    return spec is not None and Path(spec.origin or "").is_relative_to(Path(__file__).parents[1])


def _is_our_call(function: FunctionType, name: str) -> bool:
    """Whether a name in the function's code is snugattn's own attention, or that of a drop-in."""
    scope = function.__globals__
    if _is_our_attention(scope.get(name)):
        return True
    if not _OUR_CALL.fullmatch(name):
        return False
    if any(name in dotted[1:] and _is_our_module(scope.get(dotted[0])) for dotted in globals_read(function.__code__)):
        return True
    imported_inside = {one.partition(".")[0] for one in names_in(function.__code__) - scope.keys()}
    return any(map(_imports_ours, imported_inside.intersection(_DROP_INS)))


def _is_rebound_call(function: FunctionType, name: str) -> bool:
    """Whether a name in the function's code is an attention that `enable` replaces."""
    scope = function.__globals__
    if name == "memory_efficient_attention":
        return isinstance(scope.get("xformers"), ModuleType)
    found = scope.get(name)
    return name in _REBOUND_CALLS or (inspect.isroutine(found) and getattr(found, "__name__", None) in _REBOUND_CALLS)


def _may_be_ours(function: FunctionType, name: str) -> bool:
    """As `_is_our_call`, but also true of what a drop-in that is provided later would answer."""
    return bool(_OUR_CALL.fullmatch(name)) or _is_our_call(function, name)


@functools.cache
def _may_attend(helper: FunctionType) -> bool:
    """Whether it or a callee names an attention. It spares the analysis of every library that a layer calls."""
    mentions = [(one, name) for one in _reached([helper], _helpers) for name in names_in(one.__code__)]
    return any(_may_be_ours(*mention) or _is_rebound_call(*mention) for mention in mentions)


def _followed_helpers(caller: FunctionType, name: str) -> list[FunctionType]:
    return [one for one in _helpers(caller, name) if one.__globals__ is caller.__globals__ or _may_attend(one)]


@functools.cache
def _may_call_ours(kind: type) -> bool:
    """Whether `forward` or a callee has a name like those of our functions. It spares most layers the analysis."""

    def callees(caller: FunctionType, name: str) -> list[FunctionType]:
        return _definitions(kind, name) + _followed_helpers(caller, name)

    functions = _reached(_definitions(kind, "forward")[:1], callees)
    return any(_may_be_ours(one, name) for one in functions for name in names_in(one.__code__))


@dataclass(frozen=True)
class _Frame:
    """A function that is being followed, and those of its arguments that the layer's settings decide."""

    function: FunctionType
    arguments: tuple[tuple[str, object], ...] = ()


class _Follower:
    """Follows one layer's `forward` along the branches that its settings leave open."""

    def __init__(self, layer: nn.Module) -> None:
        self.layer, self.kind, self.held = layer, stock_class(layer), held_attention(layer)
        self.seen: set[_Frame] = set()
        self.reaches_rebound = self.reaches_ours = False
        self.closed: list[tuple[str, _Frame, list[ast.AST]]] = []  # (why, where, the code that is left out)
        for forward in _definitions(self.kind, "forward")[:1]:
            self.enter(_Frame(forward))

    @property
    def reaches_attention(self) -> bool:
        return self.reaches_rebound or self.reaches_ours

    def enter(self, frame: _Frame) -> None:
        if frame in self.seen:
            return
        self.seen.add(frame)
        if (tree := syntax_of(frame.function)) is None:
            for name in names_in(frame.function.__code__):
                self.mention(frame, name)
        else:
            self.follow(frame, list(tree.body))

    def mention(self, frame: _Frame, name: str, call: ast.Call | None = None) -> None:
        function = frame.function
        self.reaches_rebound |= name in self.held or _is_rebound_call(function, name)
        self.reaches_ours |= _is_our_call(function, name) or _is_our_attention(vars(self.layer).get(name))
        for method in _definitions(self.kind, name):
            self.enter(_Frame(method))
        for helper in _followed_helpers(function, name):
            self.enter(_Frame(helper, self.arguments(frame, call, helper) if call else ()))

    def arguments(self, frame: _Frame, call: ast.Call, helper: FunctionType) -> tuple[tuple[str, object], ...]:
        """The helper's parameters that this call decides, such as `mode=self.mode`, and that the helper keeps."""
        tree = syntax_of(helper)
        keywords = {keyword.arg or "**": self.value(frame, keyword.value) for keyword in call.keywords}
        if tree is None or "**" in keywords or any(isinstance(one, ast.Starred) for one in call.args):
            return ()
        try:
            bound = inspect.signature(helper).bind(*[self.value(frame, one) for one in call.args], **keywords)
        except TypeError:  # the name stands for something else here
            return ()
        bound.apply_defaults()
        assigned = {x.id for x in ast.walk(tree) if isinstance(x, ast.Name) and not isinstance(x.ctx, ast.Load)}
        return tuple((name, x) for name, x in bound.arguments.items() if _is_setting(x) and name not in assigned)

    def follow(self, frame: _Frame, nodes: list[Any]) -> None:
        for index, node in enumerate(nodes):
            if isinstance(node, (ast.If, ast.IfExp)) and (truth := self.truth(frame, node.test)) is not None:
                arms = [arm if isinstance(arm, list) else [arm] for arm in (node.body, node.orelse)]
                taken, left_out = arms if truth else arms[::-1]
                leaves = bool(taken) and isinstance(taken[-1], (ast.Return, ast.Raise))
                why = f"`{ast.unparse(node.test)}` is {str(truth).lower()}"
                self.closed.append((why, frame, left_out + (nodes[index + 1 :] if leaves else [])))
                self.follow(frame, taken)
                if leaves:
                    return
            elif isinstance(node, ast.AST):
                call = node if isinstance(node, ast.Call) else None
                named, children = call.func if call else node, list(ast.iter_child_nodes(node))
                if isinstance(named, (ast.Name, ast.Attribute)):
                    self.mention(frame, named.id if isinstance(named, ast.Name) else named.attr, call)
                    self.follow(frame, [*ast.iter_child_nodes(named), *(children[1:] if call else ())])
                else:
                    for _, field in ast.iter_fields(node):
                        self.follow(frame, field if isinstance(field, list) else [field])

    def truth(self, frame: _Frame, test: ast.expr) -> bool | None:
        """The value of a condition on the layer's settings. None if it depends on the call, or on training."""
        if isinstance(test, ast.BoolOp):
            parts, deciding = [self.truth(frame, part) for part in test.values], isinstance(test.op, ast.Or)
            return deciding if deciding in parts else None if None in parts else not deciding
        if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            return None if (inner := self.truth(frame, test.operand)) is None else not inner
        value = self.value(frame, test)
        return bool(value) if _is_setting(value) else None

    def value(self, frame: _Frame, expression: ast.expr) -> object:
        """The value of an expression that only looks settings up and compares them, or `_UNKNOWN`."""
        code, nodes = frame.function.__code__, list(ast.walk(expression))
        known = {"self": self.layer, **dict(frame.arguments)}
        calls = [node for node in nodes if not isinstance(node, _SETTING_NODES)]
        variables = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
        local = {node.id for node in nodes if isinstance(node, ast.Name)} & variables
        is_lookup = all(isinstance(x, ast.Call) and ast.unparse(x.func) in ("getattr", "hasattr") for x in calls)
        if not is_lookup or local - {*known} or "training" in ast.unparse(expression):
            return _UNKNOWN
        try:
            return eval(ast.unparse(expression), frame.function.__globals__, known)  # only look-ups and comparisons
        except Exception:  # a property may raise anything before the layer has run
            return _UNKNOWN


def _is_setting(value: object) -> bool:
    return value is None or isinstance(value, (int, str))


def calls_snugattn(layer: nn.Module) -> bool:
    """Whether the layer needs no converting, because it calls snugattn itself or through a drop-in."""
    holds = any(map(_is_our_attention, vars(layer).values()))
    return (holds or _may_call_ours(stock_class(layer))) and _Follower(layer).reaches_ours


def switched_off(layer: nn.Module) -> str | None:
    """The condition that keeps a layer from its own call of PyTorch's attention, such as timm's `fused_attn`."""
    follower = _Follower(layer)
    if not follower.reaches_attention:
        for why, frame, left_out in follower.closed:  # those found on the way are tried too
            follower.follow(frame, left_out)
            if follower.reaches_attention:
                return why
    return None
