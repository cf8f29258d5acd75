from collections import Counter
from contextlib import suppress
from typing import Annotated

import typer

from .._launch import parent
from .common import BAD_USAGE, fail

SETTINGS = {"allow_interspersed_args": False, "ignore_unknown_options": True}


def _summary(tallies: list[Counter[str]]) -> str:
    total = sum(tallies, Counter[str]())
    if not total:
        return (
            "no attention call was served. The program made none through PyTorch's attention or xformers, or it ran "
            "in a Python that lacks snugattn or ignores PYTHONPATH."
        )
    shares = ", ".join(f"{backend} {count}" for backend, count in total.most_common())
    return f"attention calls served{f' in {len(tallies)} processes' if len(tallies) > 1 else ''}: {shares}"


def run(
    words: Annotated[
        list[str], typer.Argument(metavar="SCRIPT | -m MODULE | -- PROGRAM  [ARGUMENTS]...", show_default=False)
    ],
) -> None:
    """Run an unmodified program with snugattn in place of PyTorch's attention and of xformers."""
    try:
        code, tallies = parent.run(parent.command_for(words))
    except OSError as error:
        fail(error, BAD_USAGE)
    with suppress(OSError):  # after a hang-up there is nowhere to say it
        typer.echo(f"snugattn: {_summary(tallies)}", err=True)
    parent.end_as(code)
