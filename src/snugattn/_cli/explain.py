from typing import Annotated, Any

import typer

from .._backends import registry
from .._core.precisions import EXACT
from .common import BAD_USAGE, Json, dtype_name, fail, precision_name, print_json, using_torch


def explain(
    *,
    head_size: Annotated[int, typer.Option(min=1, help="Of the query and the key.")] = 64,
    gpu: Annotated[
        str | None,
        typer.Option(help="A card, such as 'RTX 3060', or a target, such as sm_86.", show_default="this machine's"),
    ] = None,
    training: Annotated[bool, typer.Option("--training", help="Plan backward too.")] = False,
    dtype: Annotated[str, typer.Option(help="float16, bfloat16, float32 or float64.")] = "float16",
    batch: Annotated[int, typer.Option(min=1)] = 2,
    heads: Annotated[int, typer.Option(min=1)] = 8,
    key_heads: Annotated[int | None, typer.Option(min=1, show_default="--heads")] = None,
    queries: Annotated[int, typer.Option(min=1)] = 4096,
    keys: Annotated[int | None, typer.Option(min=1, show_default="--queries")] = None,
    value_size: Annotated[int | None, typer.Option(min=1, show_default="--head-size")] = None,
    causal: Annotated[bool, typer.Option("--causal", help="With a causal mask.")] = False,
    mask: Annotated[bool, typer.Option("--mask", help="With a dense bool mask.")] = False,
    bias: Annotated[bool, typer.Option("--bias", help="With a bias, which training gives a gradient.")] = False,
    dropout: Annotated[float, typer.Option(min=0.0, max=1.0)] = 0.0,
    backend: Annotated[str | None, typer.Option(help=f"Force one of {', '.join(registry.NAMES)}.")] = None,
    precision: Annotated[str, typer.Option(help="exact, or int8 to permit 8-bit query-key products.")] = EXACT,
    as_json: Json = False,
) -> None:
    """Say which back end and kernels would serve a call, and why the others would not. Needs no GPU."""
    if heads % (key_heads or heads):
        fail(f"--key-heads must divide --heads, {heads}, got {key_heads}", BAD_USAGE)
    precision = precision_name(precision)
    with using_torch():
        import torch

        from .._front.api import explain as decide
        from ..masks import Causal

        def floats(*shape: int) -> torch.Tensor:
            return torch.empty(shape, dtype=getattr(torch, dtype_name(dtype)), device="meta", requires_grad=training)

        keys, key_heads = keys or queries, key_heads or heads
        call_mask: Any = Causal() if causal else None
        if mask:
            dense = torch.empty((batch, 1, queries, keys), dtype=torch.bool, device="meta")
            call_mask = call_mask & dense if causal else dense
        decision = decide(
            floats(batch, heads, queries, head_size),
            floats(batch, key_heads, keys, head_size),
            floats(batch, key_heads, keys, value_size or head_size),
            gpu=gpu,
            mask=call_mask,
            bias=floats(1, heads, queries, keys) if bias else None,
            dropout=dropout,
            backend=backend,
            precision=precision,
        )
    if as_json:
        kernels = [{"name": kernel.name, "shared_bytes": kernel.shared_bytes} for kernel in decision.kernels]
        facts: dict[str, object] = {"backend": decision.backend, "kernels": kernels, "declined": decision.declined}
        facts |= {"left_to_pytorch": decision.left_to_pytorch}
        print_json(facts | {"precision": decision.precision, "why_exact": decision.why_exact})
    else:
        typer.echo(decision)
