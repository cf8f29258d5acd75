"""Tries each kind of attention that a model has: forward and backward before training, or at int8 on its own inputs."""

from __future__ import annotations

import io
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from rich.console import Console
from rich.table import Table
from torch import Tensor

from .. import _counts
from .._backends import registry
from .._bench.measure import ERROR_LIMITS, best_device
from .._compat.torch_internals import allows_tf32
from .._decision import Decision
from .._front.api import attention, explain
from .._front.arguments import autocast
from .._front.sdpa import scaled_dot_product_attention
from .._hardware import cards, devices
from . import error_table, layers
from .error_meter import Meter
from .layer_config import LayerConfig, config_of

# A model's own lengths come with its inputs. These are long enough for the kernels that long calls get.
_GPU_LENGTH, _CPU_LENGTH, _PROMPT_LENGTH = 1024, 192, 77
_COLUMNS = ("layer", "count", "heads", "head size", "dtype", "with", "back end", "verdict")


class _Outcome(NamedTuple):
    backend: str
    verdict: str
    ok: bool


@dataclass(frozen=True, repr=False)
class Report:
    """What `preflight` found, which prints as a table. It is `ok` if snugattn serves a layer, and all such passed.

    With `run=`, it is `ok` if int8 served some call, and every error is finite.
    """

    ok: bool
    _text: str

    def __str__(self) -> str:
        return self._text

    def __repr__(self) -> str:
        return f"<snugattn preflight report, ok={self.ok}>"

    def __bool__(self) -> bool:
        return self.ok


def _sample(config: LayerConfig, device: torch.device) -> tuple[dict[str, Any], Tensor, dict[str, Any]]:
    """A random call for the layer: the tensors that get a gradient, the output's gradient, and the other options."""
    generator = None if device.type == "meta" else torch.Generator(device).manual_seed(0)
    queries = _CPU_LENGTH if device.type == "cpu" else _GPU_LENGTH
    keys = _PROMPT_LENGTH if config.cross else queries

    def normal(*shape: int) -> Tensor:
        return autocast(torch.randn(shape, dtype=config.dtype, device=device, generator=generator))

    tensors = {
        "query": normal(1, queries, config.heads, config.head_size).transpose(1, 2),
        "key": normal(1, keys, config.key_heads, config.head_size).transpose(1, 2),
        "value": normal(1, keys, config.key_heads, config.value_size).transpose(1, 2),
    }
    trainable, options = config.sample_options(queries, keys, normal)
    d_output = normal(1, queries, config.heads, config.value_size).transpose(1, 2)
    return {name: x.requires_grad_() for name, x in (tensors | trainable).items()}, d_output, options


def _left_to_pytorch(query: Tensor, key: Tensor, value: Tensor, mask: Any, bias: Any = None, **_: Any) -> Tensor:
    """The sample as a model would give it to the drop-in function."""
    dense = None if mask is None else mask.to_dense(query.shape[2], key.shape[2]).to(query.device)
    if bias is not None:
        dense = bias if dense is None else bias.where(dense, -torch.inf)
    return scaled_dot_product_attention(query, key, value, dense, enable_gqa=query.shape[1] != key.shape[1])


def _servers(decision: Decision) -> str:
    return f"{_counts.STOCK}, {decision.backend}" if decision.left_to_pytorch else decision.backend


def _results(attend: Callable[..., Any], tensors: dict[str, Any], d_output: Tensor, **options: Any) -> list[Tensor]:
    output = attend(**tensors, **options)
    return [output.detach(), *torch.autograd.grad(output, list(tensors.values()), d_output)]


def _limit(dtype: torch.dtype, device: torch.device) -> float:
    if dtype == torch.float32 and device.type == "cuda" and allows_tf32():
        dtype = torch.float16  # TF32 has float16's precision
    return ERROR_LIMITS.get(str(dtype).removeprefix("torch."), ERROR_LIMITS["float32"])


def _run(config: LayerConfig, device: torch.device) -> _Outcome:
    tensors, d_output, options = _sample(config, device)
    decision = explain(**tensors, **options)
    ways: list[Any] = [attention, _left_to_pytorch] if decision.left_to_pytorch else [attention]
    found = [_results(attend, tensors, d_output, **options) for attend in ways]
    where = device if device.type == "cuda" else torch.device("cpu")  # others may have no float64
    exact = {name: x.detach().to(where).double().requires_grad_() for name, x in tensors.items()}
    right = _results(attention, exact, d_output.to(where).double(), backend=registry.TILED, **options)
    pairs = [pair for results in found for pair in zip(results, right, strict=True)]
    error = float(torch.stack([(x.to(where).double() - y).norm() / y.norm() for x, y in pairs]).max())
    ok = error <= _limit(d_output.dtype, device)
    return _Outcome(_servers(decision), f"{'ok' if ok else 'WRONG'} (error {error:.0e})", ok)


def _plan(config: LayerConfig, gpu: str) -> _Outcome:
    config = config._replace(dtype=autocast(torch.empty(0, dtype=config.dtype, device=config.device)).dtype)
    tensors, _, options = _sample(config, torch.device("meta"))
    decision = explain(**tensors, **options, gpu=gpu)
    most = max((kernel.shared_bytes for kernel in decision.kernels), default=None)
    return _Outcome(_servers(decision), "planned" if most is None else f"fits, in {most:,} bytes", True)


def _outcome(config: LayerConfig | None, obstacle: str | None, gpu: str | None) -> _Outcome:
    if obstacle is not None:
        return _Outcome("", f"not served: {obstacle}", True)
    if config is None:
        return _Outcome("", "NOT CHECKED: its head size was not found", False)
    try:
        with torch.inference_mode(False), torch.enable_grad():
            return _run(config, _where(config)) if gpu is None else _plan(config, gpu)
    except RuntimeError as error:  # a forced back end's refusal, too little memory, or a card that torch cannot use
        return _Outcome("", f"FAILED: {' '.join(str(error).split())}", False)


def _where(config: LayerConfig) -> torch.device:
    return best_device() if config.device.type == "meta" else config.device  # offloaded weights are on the meta device


def _cells(config: LayerConfig | None) -> list[str]:
    if config is None:
        return [""] * 4
    heads = str(config.heads) if config.key_heads == config.heads else f"{config.heads} ({config.key_heads})"
    size = (
        str(config.head_size) if config.value_size == config.head_size else f"{config.head_size} ({config.value_size})"
    )
    return [heads, size, str(config.dtype).removeprefix("torch."), ", ".join(config.options)]


def _measure(model: object, run: Callable[[], object]) -> Report:
    meter = Meter(layers.roots(model))
    # A compiled call would not be measured. Nothing is compiled until the compiler, which takes seconds, is imported.
    with (
        meter.installed(),
        torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext(),
    ):
        run()
    rows = list(meter.rows.values())
    text = "\n".join(error_table.lines(rows))
    print(text)
    return Report(error_table.is_sound(rows), text)


def preflight(model: object, gpu: str | None = None, *, run: Callable[[], object] | None = None) -> Report:
    """Runs each kind of the model's attention forward and backward, compares it with float64, and prints a table.

    It uses each layer's own heads, dtype and device, and changes neither the model nor the random state. With `gpu`,
    such as "RTX 3090", it compiles for that card instead, and runs nothing.

    With `run`, a function that runs the model on real inputs, it calls that instead, and prints the error that int8
    made against the exact kernel in each kind of layer that permits it.
    """
    if run is not None:
        if not callable(run):
            raise TypeError(f"run must be a function that runs the model, got {type(run).__name__}")
        if gpu is not None:
            raise ValueError(f"gpu must be None with run=, which measures on the model's own device, got {gpu!r}")
        return _measure(model, run)
    card = None if gpu is None else devices.named(gpu)
    by_part = "" not in layers.roots(model)
    kinds = Counter(
        (
            f"{one.name.partition('.')[0]}: {one.kind}" if by_part else one.kind,
            config_of(one.module, one.parent),
            one.obstacle,
        )
        for one in layers.find(model)
    )
    outcomes = {case: _outcome(*case, gpu) for case in dict.fromkeys(kind[1:] for kind in kinds)}
    table = Table(*_COLUMNS, box=None, pad_edge=False)
    for (name, config, obstacle), count in kinds.items():
        table.add_row(name, str(count), *_cells(config), *outcomes[config, obstacle][:2])
    places = dict.fromkeys(str(devices.describe(_where(config))) for config, _ in outcomes if config is not None)
    served = any(obstacle is None for _, obstacle in outcomes)
    text = io.StringIO()
    if outcomes:
        if card or places:
            text.write(f"Forward and backward, {'planned for' if card else 'on'} {card or ' and '.join(places)}\n")
        Console(file=text, width=160, markup=False, color_system=None, force_jupyter=False).print(table)
    if any(outcome.backend.startswith(_counts.STOCK) for outcome in outcomes.values()):
        most = f"{cards.MOST_STOCK_GIB} GiB"
        text.write(f"{_counts.STOCK} is PyTorch's own attention. It keeps a call unless its scores take over {most}.\n")
    if not served:
        text.write(f"This {type(model).__name__} has no attention that snugattn can serve.")
    lines = "\n".join(line.rstrip() for line in text.getvalue().splitlines())
    print(lines)
    return Report(served and all(outcome.ok for outcome in outcomes.values()), lines)
