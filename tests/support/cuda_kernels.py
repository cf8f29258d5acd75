"""Stand-ins on a CPU for PyTorch's CUDA attention operators, with the demands and faults that their source shows."""

import math
from contextlib import contextmanager

import numpy
import torch
from torch.nn.functional import pad

from snugattn._backends.torch_fused import choice
from snugattn._compat import torch_internals
from snugattn._hardware import devices

from . import varlen_kernels
from .caches import forget_plans

LOG2_E = math.log2(math.e)


def _scores(query, key, value, bias, causal, scale):
    for x in (query, key, value) if bias is None else (query, key, value, bias):
        assert x.dtype == query.dtype != torch.float64
        assert (x.stride(3), x.data_ptr() % 16) == (1, 0)
        assert all(stride % 8 == 0 or size == 1 for size, stride in zip(x.shape[:3], x.stride(), strict=False))
    scores = query.float() @ key.float().repeat_interleave(query.shape[1] // key.shape[1], 1).mT * scale
    if bias is not None:
        assert bias.shape == scores.shape
        scores = scores + bias
    return scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf) if causal else scores


def _factors(scores, dropout, seed):
    """Each weight's factor, which depends on the call's shape."""
    if not dropout:
        return 1.0
    return torch.from_numpy(numpy.random.default_rng(int(seed)).random(scores.shape) >= dropout) / (1 - dropout)


def _token_major(tensor, dtype):
    batches, heads, length, size = tensor.shape
    return torch.empty((batches, length, heads, size), dtype=dtype).transpose(1, 2).copy_(tensor)


@torch.autocast("cpu", enabled=False)
def _forward(query, key, value, bias, dropout, causal, scale):
    """It works in base 2, where finfo.min is -inf, and gives an empty row a log-sum-exp of 0."""
    scores = _scores(query, key, value, bias, causal, scale) * LOG2_E
    top = scores.amax(3, keepdim=True).nan_to_num(math.nan, math.inf, 0.0)
    weights = (scores - top).exp2()
    total = weights.sum(3, keepdim=True)
    total = total.masked_fill(total == 0, 1.0)
    seed = torch.randint(1 << 62, ()) if dropout else torch.tensor(0)
    value = value.float().repeat_interleave(query.shape[1] // key.shape[1], 1)
    output = weights * _factors(scores, dropout, seed) @ value / total
    return _token_major(output, query.dtype), (top / LOG2_E + total.log())[..., 0], seed


@torch.autocast("cpu", enabled=False)
def _backward(d_output, query, key, value, bias, output, lse, seed, dropout, causal, scale):
    """It rebuilds the weights from the log-sum-exp alone."""
    assert d_output.data_ptr() % 16 == 0
    assert lse.is_contiguous()
    scores, group = _scores(query, key, value, bias, causal, scale), query.shape[1] // key.shape[1]
    weights, factors = (scores - lse[..., : query.shape[2], None]).exp(), _factors(scores, dropout, seed)
    d_output, (k, v) = d_output.float(), (x.float().repeat_interleave(group, 1) for x in (key, value))
    d_scores = weights * (d_output @ v.mT * factors - (d_output * output).sum(3, keepdim=True))
    of_keys = d_scores.mT @ query.float() * scale, (weights * factors).mT @ d_output
    found = d_scores @ k * scale, *(x.unflatten(1, (-1, group)).sum(2) for x in of_keys)
    return *(_token_major(x, query.dtype) for x in found), d_scores.to(query.dtype)


def efficient(query, key, value, bias, with_lse, dropout=0.0, causal=False, *, scale):
    assert query.shape[1] == key.shape[1]
    output, lse, seed = _forward(query, key, value, bias, dropout, causal, scale)
    lse = pad(lse, (0, -query.shape[2] % 32), value=math.inf).contiguous()
    return output, lse if with_lse else lse[..., :0], seed, seed.clone()


def efficient_backward(d_output, query, key, value, bias, output, lse, seed, _, dropout, needs, causal=False, *, scale):
    assert output.transpose(1, 2).is_contiguous()
    assert lse.shape[2] % 32 == 0
    assert not (causal and needs[3])  # it would leave the hidden tiles of the bias's gradient unwritten
    *found, d_bias = _backward(d_output, query, key, value, bias, output, lse, seed, dropout, causal, scale)
    return *found, d_bias if needs[3] else None


def flash(query, key, value, dropout=0.0, causal=False, _=False, *, scale):
    assert query.dtype != torch.float32
    assert query.shape[3] == value.shape[3]
    assert not causal or query.shape[2] == key.shape[2]
    output, lse, seed = _forward(query, key, value, None, dropout, causal, scale)
    return output, lse.contiguous(), None, None, query.shape[2], key.shape[2], seed, seed.clone(), lse.new_empty(0)


def flash_backward(d_output, query, key, value, output, lse, *rest, scale):
    dropout, causal, seed, _ = rest[4:]
    return _backward(d_output, query, key, value, None, output, lse, seed, dropout, causal, scale)[:3]


@contextmanager
def pretending(monkeypatch, card):
    """Plans the calls on a CPU for this card, whose operators are then these stand-ins."""
    device = devices.named(card)
    monkeypatch.setattr(devices, "describe", lambda _: device)
    monkeypatch.setattr(choice, "_HAS_FLASH", True)
    monkeypatch.setattr(torch_internals, "varlen", varlen_kernels.forward)
    monkeypatch.setattr(torch_internals, "varlen_backward", varlen_kernels.backward)
    forget_plans(monkeypatch)
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name, forward, backward in (("efficient", efficient, efficient_backward), ("flash", flash, flash_backward)):
            library.impl(f"_scaled_dot_product_{name}_attention", forward, "CPU")
            library.impl(f"_scaled_dot_product_{name}_attention_backward", backward, "CPU")
        yield
