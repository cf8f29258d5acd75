"""Keeps another library's output and exceptions from disturbing a run."""

import io
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout

_LONGEST_REASON = 100


class Unfit(Exception):
    """A library cannot be a peer. The message is the reason, as a clause."""


@contextmanager
def guarded(failure: str) -> Iterator[None]:
    """Silences a block, since the standard output may be JSON, and turns any exception into `Unfit`."""
    try:
        with warnings.catch_warnings(), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    except Unfit:
        raise
    except Exception as error:
        words = textwrap.shorten(f"{type(error).__name__}: {error}", _LONGEST_REASON, placeholder=" ...")
        raise Unfit(f"{failure} ({words.rstrip(':')})") from error
