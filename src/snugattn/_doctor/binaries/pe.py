"""Windows' 64-bit Portable Executable: .dll and .pyd."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..errors import Damaged
from .source import TORCH_LIBRARY, Links, Source, Span

MAGIC = b"MZ"

_WIDE = 0x20B
_MOST_SECTIONS = 96  # that the loader accepts
_MOST_NEEDS = 1000
_MOST_SYMBOLS = 1 << 16  # ordinals have 16 bits
_BY_ORDINAL = 1 << 63


class _Section(NamedTuple):
    name: bytes
    size: int  # without the padding that `stored` includes
    address: int
    stored: int
    start: int


class Pe:
    def __init__(self, source: Source) -> None:
        self.source = source
        (start,) = source.record("<I", 60, "DOS header")
        signature, count, optional_size, kind = source.record("<4s2xH12xH2xH", start, "PE header")
        if signature != b"PE\0\0":
            raise Damaged("it starts like a Windows library, but has no PE header")
        if count > _MOST_SECTIONS:
            raise Damaged(f"it claims {count:,} sections")
        records = source.records("<8sIIII16x", Span(start + 24 + optional_size, 40 * count), "section table")
        self.sections = [_Section(*record) for record in records]
        for section in self.sections:
            source.require(Span(section.start, section.stored), "sections")
        self.exports, self.imports = source.record("<I4xI", start + 136, "PE header") if kind == _WIDE else (0, 0)

    def gpu_code(self) -> Span | None:
        return next((Span(s.start, min(s.size, s.stored)) for s in self.sections if s.name == b".nv_fatb"), None)

    def _place(self, address: int) -> int:
        for section in self.sections:
            if 0 <= address - section.address < section.stored:
                return section.start + address - section.address
        raise Damaged(f"it refers to address {address:#x}, which no section holds")

    def _until_zero(self, layout: str, size: int, address: int) -> Iterator[tuple[Any, ...]]:
        starts = itertools.count(self._place(address), size)
        return itertools.takewhile(any, (self.source.record(layout, start, "import table") for start in starts))

    def _name(self, address: int) -> bytes:
        return self.source.name(self._place(address))

    def _exported(self) -> frozenset[bytes]:
        count, names = self.source.record("<24xI4xI", self._place(self.exports), "export table")
        if not count:
            return frozenset()
        table = Span(self._place(names), 4 * min(count, _MOST_SYMBOLS))
        return frozenset(self._name(address) for (address,) in self.source.records("<I", table, "export table"))

    def links(self, of_torch: bool) -> Links:
        entries = itertools.islice(self._until_zero("<I8xII", 20, self.imports), _MOST_NEEDS) if self.imports else ()
        tables = {self._name(name).decode(errors="replace"): first or second for first, name, second in entries}
        wanted = (
            self._name(entry + 2)
            for library, table in tables.items()
            if TORCH_LIBRARY.match(library)
            for (entry,) in self._until_zero("<Q", 8, table)
            if not entry & _BY_ORDINAL
        )
        exports = self._exported() if of_torch and self.exports else frozenset()
        return Links(tuple(tables), frozenset(itertools.islice(wanted, _MOST_SYMBOLS)), exports)
