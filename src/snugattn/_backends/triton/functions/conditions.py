"""Writes a condition on queries and keys so that each score costs as few operations as possible.

A comparison of sums, such as `query - key < window`, becomes a bound: the terms of the main loop's axis on one side,
and all others on the other. Each side is then computed for a row or a column alone. A condition that is the same along
the loop's axis joins a bound by making its limit huge. A lower and an upper bound on one value are one test.
"""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, NamedTuple

import torch

from ...._core.functions.recording import SCORE
from .facts import range_of

if TYPE_CHECKING:
    from .expressions import Expressions

_BEYOND = 1 << 29  # every side of a bound is smaller than this, until a condition overrules its limit
_INT32, _BOOL = "tl.int32", "tl.int1"
_CONNECTIVES = {"bitwise_and": "&", "bitwise_or": "|"}


class _Bound(NamedTuple):
    value: str  # varies along the looped axis
    limit: str  # does not
    is_upper: bool  # value <= limit, or else value >= limit


class _AllOf(NamedTuple):
    bounds: list[_Bound]
    others: list[str]


class Conditions:
    def __init__(self, code: Expressions) -> None:
        self.code, self._sums = code, dict[str, str]()

    def _axes(self, index: int) -> frozenset[int]:
        return self.code.facts[index].spans

    def _add_terms(self, index: int, sign: int, terms: Counter[int]) -> None:
        node, facts = self.code.nodes[index], self.code.facts[index]
        may_wrap = facts.range is None or facts.range == range_of(node.dtype)
        if node.operator in ("add", "sub", "neg", "convert") and len(facts.spans) > 1 and not may_wrap:
            signs = {"sub": (sign, -sign), "neg": (-sign,)}.get(node.operator, (sign, sign))
            for operand, own in zip(node.operands, signs, strict=False):
                self._add_terms(operand, own, terms)
        else:
            terms[index] += sign

    def _sum(self, terms: dict[int, int], constant: int) -> str:
        parts = [f"{self.code.value(term, _INT32)} * {count}" for term, count in sorted(terms.items())]
        text = " + ".join([f"tl.cast({constant}, {_INT32})", *parts])
        if text not in self._sums:
            self._sums[text] = self.code.let(text)
        return self._sums[text]

    def _at_most(self, small: int, sign: int, large: int, is_strict: bool) -> _Bound | None:
        """The bound for sign * small <= large, if the terms can be separated, and cannot overflow."""
        terms, facts, looped = Counter[int](), self.code.facts, self.code.target.looped
        self._add_terms(small, sign, terms)
        self._add_terms(large, -1, terms)
        if any(len(facts[term].spans) > 1 or facts[term].range is None for term in terms):
            return None
        if sum(abs(count) * max(map(abs, facts[term].range or ())) for term, count in terms.items()) >= _BEYOND:
            return None
        own = {term: count for term, count in terms.items() if looped in facts[term].spans}
        way = 1 if not own or own[min(own)] > 0 else -1  # so that a lower and an upper bound have one value
        limit = {term: -way * count for term, count in terms.items() if term not in own}
        value = self._sum({term: way * count for term, count in own.items()}, 0)
        return _Bound(value, self._sum(limit, -way * is_strict), way > 0)

    def _bounds(self, index: int) -> list[_Bound | None]:
        """The bounds that together say what a comparison does. One is None if they cannot."""
        node = self.code.nodes[index]
        if node.operator not in ("lt", "le", "gt", "ge") or node.detail not in (torch.int32, torch.int64):
            return [None]
        small, large = node.operands if node.operator in ("lt", "le") else node.operands[::-1]
        is_strict, inner = node.operator in ("lt", "gt"), self.code.nodes[small]
        if inner.operator == "abs" and len(self._axes(small)) > 1:
            return [self._at_most(inner.operands[0], sign, large, is_strict) for sign in (1, -1)]
        return [self._at_most(small, 1, large, is_strict)]

    def _joined(self, found: _AllOf, single: int, sign: str) -> _AllOf:
        """Joins a condition on one axis, by `&` or `|`."""
        condition, bounds = self.code.value(single, _BOOL), found.bounds
        if not bounds or self.code.target.looped in self._axes(single) or (sign == "|" and found.others):
            is_listed = sign == "&" or not (bounds or found.others)
            return (
                _AllOf(bounds, [*found.others, condition])
                if is_listed
                else _AllOf([], [f"({self._written(found)} | {condition})"])
            )

        def overruled(bound: _Bound) -> _Bound:
            huge = _BEYOND if bound.is_upper == (sign == "|") else -_BEYOND
            choices = f"{huge}, {bound.limit}" if sign == "|" else f"{bound.limit}, {huge}"
            return bound._replace(limit=self.code.let(f"tl.where({condition}, {choices})"))

        return _AllOf([*map(overruled, bounds)] if sign == "|" else [overruled(bounds[0]), *bounds[1:]], found.others)

    def _operands(self, index: int, operator: str) -> list[int]:
        node = self.code.nodes[index]
        if node.operator != operator or node.dtype != torch.bool or len(self._axes(index)) < 2:
            return [index]
        return [leaf for operand in node.operands for leaf in self._operands(operand, operator)]

    def _all_of(self, index: int) -> _AllOf:
        node, axes = self.code.nodes[index], self._axes(index)
        if SCORE in axes or len(axes) < 2 or node.dtype != torch.bool:
            return _AllOf([], [self.code.value(index, _BOOL)])
        if node.operator not in _CONNECTIVES:
            bounds = self._bounds(index)
            return (
                _AllOf([], [self.code.value(index, _BOOL)]) if None in bounds else _AllOf([*filter(None, bounds)], [])
            )
        sign, operands = _CONNECTIVES[node.operator], self._operands(index, node.operator)
        parts = [self._all_of(x) for x in operands if len(self._axes(x)) > 1]
        if sign == "&" or len(parts) == 1:
            found = _AllOf([x for part in parts for x in part.bounds], [x for part in parts for x in part.others])
        else:
            found = _AllOf([], [self.code.let(" | ".join(map(self._written, parts)))] if parts else [])
        for single in (x for x in operands if len(self._axes(x)) < 2):
            found = self._joined(found, single, sign)
        return found

    def _written(self, found: _AllOf) -> str:
        tests, bounds = [*found.others], [*found.bounds]
        while bounds:
            first = bounds.pop()
            other = next((x for x in bounds if x.value == first.value and x.is_upper != first.is_upper), None)
            if other is None:
                tests.append(f"as_flag({first.value} {'<=' if first.is_upper else '>='} {first.limit})")
            else:
                bounds.remove(other)
                least, most = (other, first) if first.is_upper else (first, other)
                tests.append(f"is_between({least.limit}, {first.value}, {most.limit})")
        return self.code.let(" & ".join(tests))

    def written(self, index: int) -> str:
        """The variable of a bool node."""
        return self._written(self._all_of(index))
