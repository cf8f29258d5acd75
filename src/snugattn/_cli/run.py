from typing import Annotated

import typer

from .._launch import launcher
from .common import BAD_USAGE, fail

SETTINGS = {"allow_interspersed_args": False, "ignore_unknown_options": True}


def run(
    words: Annotated[
        list[str], typer.Argument(metavar="SCRIPT | -m MODULE | -- PROGRAM  [ARGUMENTS]...", show_default=False)
    ],
    compare: Annotated[
        bool,
        typer.Option(
            "--compare",
            help="Time a few of the program's calls beside PyTorch's attention, and say at the end what share of the "
            "time attention took and what snugattn saved or cost. It must come before the program.",
        ),
    ] = False,
) -> None:
    """Run an unmodified program with snugattn in place of PyTorch's attention and of xformers."""
    try:
        launcher.run(words, compare)
    except OSError as error:
        fail(error, BAD_USAGE)
