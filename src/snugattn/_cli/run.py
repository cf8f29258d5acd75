from typing import Annotated

import typer

from .._core.precisions import EXACT
from .._launch import launcher
from .._launch.drop_ins import catalog, choices
from .._launch.int8_options import Int8Options
from .common import BAD_USAGE, fail, precision_name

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
    precision: Annotated[
        str,
        typer.Option(
            metavar="NAME",
            help="exact, or int8 to permit 8-bit query-key products in the calls of PyTorch's attention and of "
            "xformers that need no gradient and that they make faster.",
        ),
    ] = EXACT,
    keep_exact: Annotated[
        list[str] | None,
        typer.Option(
            metavar="MODULE",
            help="Keep int8 out of the modules with this name, such as blocks.0 or attn2. Repeat it, or use commas.",
        ),
    ] = None,
    measure_error: Annotated[
        bool,
        typer.Option(
            "--measure-error",
            help="Repeat each int8 call exactly, and say at the end what error each kind of layer had, or why it "
            "stayed exact. The program runs slower, and without torch.compile.",
        ),
    ] = False,
) -> None:
    """Run an unmodified program with snugattn in place of PyTorch's attention, xformers, flash-attn and others."""
    if compare and measure_error:
        fail("--measure-error would spoil the times of --compare; give them in separate runs", BAD_USAGE)
    kept = tuple(name for names in keep_exact or () for name in map(str.strip, names.split(",")) if name)
    int8 = Int8Options(precision_name(precision), kept, measure_error)
    try:
        launcher.run(words, compare, choices.from_options(provide or (), without or ()), int8)
    except (OSError, choices.BadChoice) as error:
        fail(error, BAD_USAGE)
