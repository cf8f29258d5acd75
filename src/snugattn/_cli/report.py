import itertools
import os
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from .common import BAD_USAGE, FAULT, Json, fail, print_json

_STEM = "snugattn-report"
_LONGEST = 86400  # seconds


def _check_output(output: Path) -> None:
    """Refuses a file that could not be written, before the measuring takes its minutes."""
    if os.path.isdir(output) or not os.path.isdir(output.parent):  # noqa: PTH112 - pathlib raises for some names
        fail(f"--output must be a file in a folder that exists, got {output}", BAD_USAGE)
    if not os.access(output if os.access(output, os.F_OK) else output.parent, os.W_OK):
        fail(f"--output cannot be written: {output}", BAD_USAGE)


def _save(text: str, output: Path | None) -> Path:
    """Writes the file that the user named, or else a new one in the current folder."""
    if output is not None:
        output.write_text(text, "ascii")
        return output
    names = (Path(f"{_STEM}{f'-{count}' * (count > 1)}.md") for count in itertools.count(1))
    path = next(name for name in names if not os.path.lexists(name))
    with path.open("x", encoding="ascii") as file:
        file.write(text)
    return path


def report(
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Where to save it.", show_default=f"a new {_STEM}.md")
    ] = None,
    timeout: Annotated[float, typer.Option(help="Seconds that the measuring may take in all.")] = 300,
    as_json: Json = False,
) -> None:
    """Check and time this machine, and write a Markdown report that has no private details. Sends nothing."""
    from .._report import contents, markdown, supervisor

    if not 0 < timeout <= _LONGEST:
        fail(f"--timeout must be a positive number of seconds, up to {_LONGEST}, got {timeout:g}", BAD_USAGE)
    if output is not None:
        _check_output(output)
    typer.echo(f"Checking and timing this machine, for at most {timeout:g} seconds.", err=True)
    with Console(stderr=True).status("Measuring", spinner="line", refresh_per_second=2) as status:
        measured = supervisor.measure(timeout)
        status.update("Reading the environment")
        found = contents.of(measured)
    text = markdown.text(found)
    try:
        # Before it is printed, since a closed pipe ends the command there.
        saved = _save(text, output) if output is not None or not as_json else None
        note = saved and f"It is saved in {saved}. Nothing was sent anywhere."
    except OSError as error:
        saved, note = None, f"It could not be saved: {error.strerror}."
    if as_json:
        print_json(found)
    else:
        typer.echo(text)
    if note:
        typer.echo(note, err=True)
    if not found["ok"] or (output is not None and saved is None):
        raise typer.Exit(FAULT)
