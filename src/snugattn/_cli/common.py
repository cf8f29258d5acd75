"""Exit codes, error handling and output for all commands. Results go to stdout; progress and errors go to stderr."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, NoReturn

import typer
from rich.console import Console, RenderableType
from rich.progress import Progress

from .._bench.workloads import Workload
from .._compat.requirements import require_torch
from .._core import precisions
from .._decision import Unsupported

FAULT, BAD_USAGE = 1, 2
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]

_DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}
_PIPE_WIDTH = 120


def fail(message: object, code: int) -> NoReturn:
    typer.echo(f"error: {message}", err=True)
    raise typer.Exit(code)


def dtype_name(typed: str, allowed: Sequence[str] = tuple(_DTYPES.values())) -> str:
    name = _DTYPES.get(typed.lower(), typed.lower())
    if name not in allowed:
        fail(f"--dtype must be one of {', '.join(allowed)}, got {typed!r}", BAD_USAGE)
    return name


@contextmanager
def using_torch() -> Iterator[None]:
    """Imports torch, and turns the errors that users can cause into one-line messages."""
    try:
        require_torch()
    except ImportError as error:
        fail(error, FAULT)
    try:
        yield
    except Unsupported as error:
        fail(error, FAULT)
    except ValueError as error:
        fail(error, BAD_USAGE)


def with_progress(workloads: Sequence[Workload]) -> Iterator[Workload]:
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal, auto_refresh=False) as progress:
        task = progress.add_task("", total=len(workloads))
        for done, workload in enumerate(workloads):
            progress.update(task, description=f"{workload.name:<16}", completed=done, refresh=True)
            yield workload


def _finite(value: object) -> object:
    """Replaces infinities and NaNs with None, since JSON has neither."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_json(data: object) -> None:
    typer.echo(json.dumps(_finite(data), indent=2))


def show(*renderables: RenderableType) -> None:
    console = Console(markup=False, highlight=False)
    if not console.is_terminal:
        console.width = _PIPE_WIDTH
    for renderable in renderables:
        console.print(renderable)


def precision_name(given: str) -> str:
    try:
        return precisions.checked(given)
    except ValueError as error:
        fail(f"--{error}", BAD_USAGE)
