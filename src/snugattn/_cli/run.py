from typing import Annotated

import typer

from .._launch import launcher
from .._launch.drop_ins import catalog, choices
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
    provide: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help=f"Give the program snugattn's drop-in for a library, whatever is installed: "
            f"{', '.join(catalog.DROP_INS)}. Repeat it, or use commas.",
        ),
    ] = None,
    without: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Keep a drop-in from the program, which then finds only what is installed."),
    ] = None,
) -> None:
    """Run an unmodified program with snugattn in place of PyTorch's attention, xformers and flash-attn."""
    try:
        launcher.run(words, compare, choices.from_options(provide or (), without or ()))
    except (OSError, choices.BadChoice) as error:
        fail(error, BAD_USAGE)
