import sys
from pathlib import Path
from typing import Annotated

import typer

from .._comfyui import files
from .common import BAD_USAGE, FAULT, Json, fail, print_json


def comfyui(
    path: Annotated[
        str, typer.Argument(help="ComfyUI's folder, the portable build's, or custom_nodes.", show_default=False)
    ],
    per_model: Annotated[
        bool, typer.Option("--per-model", help="Serve only the models that pass through the node in a workflow.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Write or update the custom node that serves ComfyUI's models and VAEs."""
    try:
        # Windows reads the end of "C:\My ComfyUI\" as an escaped quotation mark.
        folder = files.node_folder(Path(path.removesuffix('"')).expanduser())
    except (OSError, RuntimeError) as error:
        fail(error, BAD_USAGE)
    try:
        files.write(folder, per_model)
    except OSError as error:
        fail(error, FAULT)
    if as_json:
        print_json({"folder": str(folder), "per_model": per_model})
        return
    served = 'the models that pass through the "snugattn attention" node' if per_model else "every model and VAE"
    text, encoding = f"Wrote {folder}\nRestart ComfyUI, and snugattn serves {served}.", sys.stdout.encoding or "utf-8"
    typer.echo(text.encode(encoding, "replace").decode(encoding))
