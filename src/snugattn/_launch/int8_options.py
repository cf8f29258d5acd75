"""Carries `--precision`, `--keep-exact` and `--measure-error` to each Python, and what they found to the summary.

It is loaded as every Python starts, so it imports the rest only when an option needs it.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from .._compat.import_hook import when_imported
from .._core.precisions import EXACT

if TYPE_CHECKING:
    from .._integrations.error_table import Row

_PRECISION, _KEPT, _MEASURES = "_SNUGATTN_PRECISION", "_SNUGATTN_KEEP_EXACT", "_SNUGATTN_MEASURE_ERROR"
_UNMATCHED, _ERRORS = "unmatched-", "errors-"  # the prefixes of their files in the run's folder
_CALL_CACHE = "snugattn._front.call_cache"


class Int8Options(NamedTuple):
    precision: str = EXACT
    kept_exact: tuple[str, ...] = ()
    measures_error: bool = False

    @classmethod
    def of(cls, environment: Mapping[str, str]) -> Int8Options:
        kept = tuple(filter(None, environment.get(_KEPT, "").split(",")))
        return cls(environment.get(_PRECISION, EXACT), kept, bool(environment.get(_MEASURES)))

    def variables(self) -> dict[str, str]:
        found = {_PRECISION: self.precision, _KEPT: ",".join(self.kept_exact), _MEASURES: "1" * self.measures_error}
        # A compiled call would not be measured, and its layer would be unknown.
        return found | {"TORCHDYNAMO_DISABLE": "1"} if self.measures_error else found


DEFAULTS = Int8Options()


def _unmatched(folder: str, name: str) -> Path:
    return Path(folder, _UNMATCHED + os.fsencode(name).hex())


def prepare(options: Int8Options, folder: str) -> None:
    """Leaves in the run's folder what the summary is to say if no process finds anything."""
    if folder:
        with suppress(OSError):
            if options.measures_error:
                Path(folder, f"{_ERRORS}none.json").write_text("[]")
            for name in options.kept_exact:
                _unmatched(folder, name).touch()


def keep_exact(names: tuple[str, ...], folder: str) -> None:
    """torch must have been imported."""
    from . import kept_exact

    @functools.cache
    def note_match(name: str) -> None:
        if folder:
            with suppress(OSError):
                _unmatched(folder, name).unlink()

    kept_exact.install(names, note_match)


def _save(rows: list[Row], folder: str) -> None:
    """Replaces this process's file whole, so that it can be read however the process ends."""
    import json

    path = Path(folder, f"{_ERRORS}{os.getpid()}.part")
    with suppress(OSError):
        path.write_text(json.dumps(list(map(vars, rows))))
        path.replace(path.with_suffix(".json"))


def _start_meter(folder: str) -> None:
    from .._integrations.error_meter import Meter

    meter: Meter = Meter(on_change=lambda: _save(list(meter.rows.values()), folder))
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=meter.rows.clear)
    call_cache = vars(sys.modules[_CALL_CACHE])
    call_cache["attend"] = meter.watching(call_cache["attend"])


def measure_error(folder: str) -> None:
    when_imported(_CALL_CACHE, lambda: _start_meter(folder))


def lines(folder: str) -> list[str]:
    """What the options add to the run's summary."""
    found = [
        f"--keep-exact {os.fsdecode(bytes.fromhex(file.name.removeprefix(_UNMATCHED)))} matched no module"
        for file in sorted(Path(folder).glob(f"{_UNMATCHED}*"))
    ]
    if files := list(Path(folder).glob(f"{_ERRORS}*.json")):
        import json

        from .._integrations import error_table

        found += error_table.lines(error_table.Row(**row) for file in files for row in json.loads(file.read_text()))
    return found
