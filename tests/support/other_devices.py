"""A device for which we have no kernel, played by the CPU."""

import torch

from snugattn._front import stock_fallback
from snugattn._hardware import devices

from .caches import forget_plans
from .sites import served

APPLE = devices.Device("MPS", "mps")
RADEON = devices.named("RX 6800")
MOST_SCORES = 1 << 14


def play(monkeypatch, device=APPLE):
    """Makes all tensors count as that device's, and lets PyTorch hold no more than `MOST_SCORES` there."""
    monkeypatch.setattr(devices, "describe", lambda _: device)
    monkeypatch.setattr(stock_fallback, "_MOST_BYTES", MOST_SCORES * stock_fallback._BYTES_PER_SCORE)
    forget_plans(monkeypatch)


def servers(function, *arguments, **keywords):
    with served() as calls:
        function(*arguments, **keywords)
    return dict(calls)


def compiled(function, graphs, **options):
    """The function, compiled as one graph, whose code is added to `graphs`."""
    torch.compiler.reset()
    return torch.compile(
        function, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph, **options
    )
