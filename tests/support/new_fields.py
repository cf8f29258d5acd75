"""Pretends that a call has gained an input or an option that no implementation knows yet."""

from collections import namedtuple

from snugattn._core import problem
from snugattn._front import arguments


def widened(stock, name):
    """A named tuple's class as it would be with one more field, which is None by default."""
    base = namedtuple(stock.__name__, (*stock._fields, name), defaults=(*stock._field_defaults.values(), None))
    properties = {label: member for label, member in vars(stock).items() if isinstance(member, property)}
    return type(stock.__name__, (base,), properties)


def add_field(monkeypatch, record, name):
    """Every call then has this field set in its "Inputs" or "Options"."""
    stock = getattr(problem, record)
    wider = widened(stock, name)
    wider.flat = lambda self: stock._make(self[:-1]).flat()
    monkeypatch.setattr(arguments, record, lambda *given, **named: wider(*given, **named, **{name: 1}))
