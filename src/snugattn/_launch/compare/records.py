"""What one process has seen and timed. It lies in a memory-mapped file, so it survives however the process ends."""

from __future__ import annotations

import ctypes
from ctypes import c_bool, c_char, c_double, c_int64
from pathlib import Path

from .. import mapped_file
from . import RECORD_PREFIX

MOST_ROWS = 256
TEXT_BYTES = 128


class Times(ctypes.Structure):
    """The seconds that one call takes. On a CPU all of them are the host's."""

    _fields_ = (("host", c_double), ("gpu", c_double), ("backward_host", c_double), ("backward_gpu", c_double))


class Row(ctypes.Structure):
    """One kind of call. Its work is its number of scores, by which times are scaled among the lengths of a bucket."""

    _fields_ = (
        ("label", c_char * TEXT_BYTES),
        ("obstacle", c_char * TEXT_BYTES),  # why it has not been timed
        ("on_gpu", c_bool),
        ("varies", c_bool),  # its calls have several shapes, of which the label has the first
        ("calls", c_int64),
        ("backward_calls", c_int64),
        ("work", c_double),  # of all its calls
        ("timed_work", c_double),  # of the call that the times are for; 0 until there are some
        ("ours", Times),
        ("stock", Times),
        ("noise", Times),  # how far the difference of those two may be off
    )


class Record(ctypes.Structure):
    _fields_ = (
        ("span", c_double),  # seconds from the start of the first call to the end of the last
        ("left_out", c_double),  # those of them that went on timing and compiling
        ("bookkeeping", c_double),  # those that the host spent on this record
        ("probes", c_int64),
        ("lags", c_int64),  # the probes that found the GPU a whole call behind the host
        ("rows", Row * MOST_ROWS),
    )


def create(folder: str) -> Record:
    return Record.from_buffer(mapped_file.zeros(folder, ctypes.sizeof(Record), RECORD_PREFIX))


def read(folder: str) -> list[Record]:
    contents = [file.read_bytes() for file in Path(folder).glob(f"{RECORD_PREFIX}*")]
    return [Record.from_buffer_copy(x) for x in contents if len(x) == ctypes.sizeof(Record) and any(x)]


def text(words: str) -> bytes:
    return words.encode("ascii", "replace")[:TEXT_BYTES]
