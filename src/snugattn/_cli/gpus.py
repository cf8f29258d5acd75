from typing import Annotated

import typer
from rich import box
from rich.table import Table

from .._backends import registry
from .._compat.requirements import OLDEST_TORCH
from .._hardware import cards
from .._hardware.releases import ONLY_ON_ARM, builds_for, dotted, oldest_driver
from .common import BAD_USAGE, Json, fail, print_json, show


def _builds(architecture: cards.Architecture) -> list[dict[str, str | None]]:
    return [
        {
            "build": build.tag,
            "first_torch": dotted(build.first),
            "last_torch": dotted(build.last),
            "oldest_driver": oldest_driver(build.cuda, "linux", architecture.target),
        }
        for build in builds_for(architecture.target, OLDEST_TORCH)
    ]


def _facts(architecture: cards.Architecture) -> dict[str, object]:
    return {
        "target": architecture.target,
        "shared_bytes": architecture.shared_bytes,
        "backend": registry.best_for(architecture),
        "cards": architecture.cards,
        "torch_builds": _builds(architecture),
    }


def _table(*headings: str) -> Table:
    return Table(*headings, box=box.SIMPLE_HEAD, pad_edge=False)


def _builds_table(architecture: cards.Architecture) -> Table | str:
    if not (builds := _builds(architecture)):
        maker = "a ROCm build of PyTorch" if architecture.target.startswith("gfx") else "NVIDIA's own build of PyTorch"
        return f"It needs {maker}."
    heading = "PyTorch build for Arm" if architecture.target in ONLY_ON_ARM else "PyTorch build"
    table = _table(heading, "torch", "oldest driver on Linux")
    for build in builds:
        releases = dict.fromkeys(str(build[end]) for end in ("first_torch", "last_torch"))
        table.add_row(build["build"], " to ".join(releases), build["oldest_driver"])
    return table


def gpus(
    name: Annotated[str | None, typer.Argument(help="One card or target, such as 1080ti.", show_default="all")] = None,
    as_json: Json = False,
) -> None:
    """List the known cards, with their shared memory, their back end and the PyTorch builds that support them."""
    try:
        chosen = list(cards.ARCHITECTURES.values()) if name is None else [cards.find(name)[1]]
    except ValueError as error:
        fail(error, BAD_USAGE)
    if as_json:
        print_json([_facts(found) for found in chosen])
        return
    table = _table("target", "shared memory", "back end", "PyTorch builds", "cards")
    for found in chosen:
        tags = " ".join(str(build["build"]) for build in _builds(found)) or ("ROCm" if "gfx" in found.target else "-")
        table.add_row(
            found.target,
            f"{found.shared_bytes // cards.KIB} KiB",
            registry.best_for(found),
            tags,
            ", ".join(found.cards),
        )
    show(table, "`snugattn gpus CARD` gives each build's releases." if name is None else _builds_table(chosen[0]))
    if any(registry.best_for(found) == registry.TILED for found in chosen):
        most = f"{cards.MOST_STOCK_GIB} GiB"
        show(f"Where the back end is tiled, PyTorch keeps its own calls unless their scores take over {most}.")
