"""The command line. A command imports torch only when it runs, so the others start without it."""

from typing import Annotated

import typer

from .._version import __version__
from .bench import bench
from .check import check
from .comfyui import comfyui
from .doctor import doctor
from .explain import explain
from .gpus import gpus
from .report import report
from .run import SETTINGS, run

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for command in (check, report, doctor, explain, bench, gpus, comfyui):
    app.command()(command)
app.command(context_settings=SETTINGS)(run)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"snugattn {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Exact, memory-efficient attention for PyTorch that fits itself to your GPU."""


def main() -> None:
    app(prog_name="snugattn")
