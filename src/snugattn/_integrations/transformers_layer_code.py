"""Reads the code of a transformers attention layer, to see whether a shortcut would leave its result as it is."""

from __future__ import annotations

import ast
import functools
import inspect
from collections.abc import Callable
from typing import Any

from .forward_analysis import syntax_of

OFFSETS = "cu_seqlens"
_INTERFACE = "attention_interface"


def _nodes(forward: Callable[..., Any]) -> list[ast.AST]:
    """The nodes of a method, or none if its source cannot be found."""
    bare = inspect.unwrap(forward)
    tree = syntax_of(bare) if inspect.isfunction(bare) else None
    return [] if tree is None else list(ast.walk(tree))


def _attention_calls(nodes: list[ast.AST]) -> list[ast.Call]:
    return [x for x in nodes if isinstance(x, ast.Call) and ast.unparse(x.func) == _INTERFACE]


@functools.cache
def hands_on_its_keywords(forward: Callable[..., Any]) -> bool:
    """Whether a layer's loose keywords, which have the offsets of continuous batching, reach its attention."""
    calls = _attention_calls(_nodes(forward))
    return bool(calls) and all("**kwargs" in map(ast.unparse, call.keywords) for call in calls)


@functools.cache
def only_splits_by_offsets(forward: Callable[..., Any]) -> bool:
    """Whether a layer uses its offsets for nothing but flash-attn's call, and the split that stands in for that."""
    nodes = _nodes(forward)
    for branch in nodes:
        if isinstance(branch, ast.If) and "flash" in ast.unparse(branch.test):
            packed, split = ("".join(map(ast.unparse, arm)) for arm in (branch.body, branch.orelse))
            if f"cu_seq_lens_q={OFFSETS}," in packed and all(x in split for x in (".split(", _INTERFACE, "**kwargs")):
                tests = [x for x in nodes if isinstance(x, ast.Compare) and ast.unparse(x) == f"{OFFSETS} is None"]
                harmless = {x for part in (branch, *tests) for x in ast.walk(part)}
                return all(x in harmless for x in nodes if isinstance(x, ast.Name) and x.id == OFFSETS)
    return False


@functools.cache
def hands_on_its_cache(forward: Callable[..., Any]) -> bool:
    """Whether the keys and values that a layer gets from its cache go only to one call of attention.

    Only then can attention write the cache in the layer's place. DiffLlama and JetMoE rearrange them first.
    """
    nodes = _nodes(forward)
    calls = _attention_calls(nodes)
    updates = [x for x in nodes if isinstance(x, ast.Assign) and ".update(" in ast.unparse(x.value)]
    if len(calls) != 1 or len(updates) != 1:
        return False
    names, given = [x.id for x in ast.walk(updates[0].targets[0]) if isinstance(x, ast.Name)], calls[0].args[2:4]
    last_line = updates[0].end_lineno or 0
    later = {x for x in nodes if isinstance(x, ast.Name) and x.id in names and x.lineno > last_line}
    return [*map(ast.unparse, given)] == names and later == set(given)
