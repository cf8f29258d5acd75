from typing import Annotated

import typer
from rich import box
from rich.table import Table

from .. import _cards
from .common import BAD_USAGE, Json, fail, print_json, show


def _backend(architecture: _cards.Architecture) -> str:
    """That serves an ordinary float16 call."""
    if architecture.oldest_triton:
        return "triton"
    return "torch" if architecture.target.startswith("sm_") else "tiled"


def gpus(
    name: Annotated[str | None, typer.Argument(help="One card or target, such as 1080ti.", show_default="all")] = None,
    as_json: Json = False,
) -> None:
    """List the known cards, with their shared memory and the back end that serves them."""
    try:
        chosen = list(_cards.ARCHITECTURES.values()) if name is None else [_cards.find(name)[1]]
    except ValueError as error:
        fail(error, BAD_USAGE)
    if as_json:
        print_json(
            [
                {"target": a.target, "shared_bytes": a.shared_bytes, "backend": _backend(a), "cards": a.cards}
                for a in chosen
            ]
        )
        return
    table = Table("target", "shared memory", "back end", "cards", box=box.SIMPLE_HEAD, pad_edge=False)
    for found in chosen:
        table.add_row(found.target, f"{found.shared_bytes // _cards.KIB} KiB", _backend(found), ", ".join(found.cards))
    show(table)
