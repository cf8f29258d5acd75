"""A stand-in for an int8 kernel, with which the ways of permitting one are tested quickly on any machine."""

import torch
from torch import nn
from torch.nn import functional

from snugattn import _serve
from snugattn._backends import tiled
from snugattn._backends.base import Reason
from snugattn._core import features

from .caches import forget_plans

FEWEST_KEYS = 4


def play(monkeypatch):
    """Has `tiled` serve every call, and take int8 as the kernels do. Its relative error is then 1% for each head.

    Returns a function that gives the precision of each forward that `run()` makes.
    """
    seen, forward, reasons = [], _serve.forward, tiled.reasons

    def declining(problem, device, forced):
        refusals = {
            "it needs a derivative": problem.training or problem.tangents,
            "it is short": problem.keys < FEWEST_KEYS,
        }
        own = [Reason(cause) for cause, holds in refusals.items() if holds and problem.options.precision == "int8"]
        return own + reasons(problem, device, forced)

    def noting(route, inputs, keep_statistics):
        seen.append(route.precision)
        output, statistics = forward(route, inputs, keep_statistics)
        return output.mul_(1 + 0.01 * output.shape[1]) if route.precision == "int8" else output, statistics

    def precisions(run):
        seen.clear()
        run()
        return list(seen)

    forget_plans(monkeypatch)
    monkeypatch.setenv("SNUGATTN_BACKEND", "tiled")
    monkeypatch.setattr(tiled, "FEATURES", tiled.FEATURES | {features.PRECISION})
    monkeypatch.setattr(tiled, "reasons", declining)
    monkeypatch.setattr(_serve, "forward", noting)
    return precisions


class Attention(nn.Module):
    """Self-attention on (B, L, width), with no weights."""

    def __init__(self, heads=1, keys=None):
        super().__init__()
        self.heads, self.keys = heads, keys

    def forward(self, tokens):
        query = tokens.unflatten(2, (self.heads, -1)).transpose(1, 2)
        key = query[:, :, : self.keys].roll(1, 3)
        return tokens + functional.scaled_dot_product_attention(query, key, key).transpose(1, 2).flatten(2)


class Model(nn.Module):
    """It is built from its root down, as diffusers' UNet is."""

    def __init__(self, *blocks):
        super().__init__()
        self.blocks = nn.ModuleList()
        self.blocks.extend(blocks or (Attention(), Attention()))

    def forward(self, tokens):
        for block in self.blocks[:]:
            tokens = block(tokens)
        return tokens


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="eager", fullgraph=True)
