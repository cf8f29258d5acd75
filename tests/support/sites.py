"""The places where a test runs: each back end, on each device."""

import os
import re
from collections import Counter
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import pytest
import torch
from torch.autograd import forward_ad

import snugattn
from snugattn import _serve
from snugattn._hardware import cards, devices

from .accuracy import Definition, assert_accurate
from .caches import forget_plans
from .patterns import Pattern
from .versions import HAS_KERNELS

# All that a back end may refuse. Default dispatch then has to get the call right; any other refusal fails the test.
_MAY_DECLINE = {
    "tiled": "(?!)",
    "torch": "function|softcap|alibi|sinks|log-sum-exp|positive scale|no float64|"
    "CPUs has no dropout|own dropout|batches or heads|32 bits|held to our tests|more accurate in float32",
    "triton": "takes no float64|interpreter multiplies bfloat16|on Turing it takes",
    "hopper": "it takes (float16 and bfloat16|heads of 40 to 256|no )|positive scale",
}

_INPUTS = ("query", "key", "value", "bias", "sinks")

needs_interpreter = pytest.mark.skipif(
    torch.cuda.is_available() or not HAS_KERNELS,
    reason="Triton's interpreter is used only where Triton 3.4 is installed and no GPU is visible",
)


ON_HOPPER = (
    torch.cuda.is_available()
    and torch.cuda.get_device_capability() == (9, 0)
    and not os.environ.get("SNUGATTN_PRETEND_GPU")
)
ON_TURING = torch.cuda.is_available() and devices.describe(torch.device("cuda")).target == cards.TURING
needs_hopper = pytest.mark.skipif(torch.cuda.is_available() and not ON_HOPPER, reason="needs an sm_90 GPU")
GPU_BACKENDS = [
    *(pytest.param(name, marks=pytest.mark.gpu) for name in ("tiled", "torch", "triton")),
    pytest.param("hopper", marks=[pytest.mark.gpu, needs_hopper]),
]


def has_kernels_for(dtype):
    """Whether our kernels take this dtype on the GPU."""
    return dtype == torch.float16 if ON_TURING else dtype != torch.float64


def or_half(dtype):
    """This dtype, or float16 where our kernels take no other."""
    return dtype if has_kernels_for(dtype) else torch.float16


def or_tiled(backend, dtype):
    """This back end, or `tiled` in place of kernels that do not take the dtype."""
    return "tiled" if backend == "triton" and not has_kernels_for(dtype) else backend


def usual_backend(device, dtype=torch.float32):
    """The back end that serves a small plain call."""
    return "triton" if device == "cuda" and has_kernels_for(dtype) else "torch"


@contextmanager
def served():
    """Yields a counter that ends up holding the calls that each back end served in the block."""
    before, calls = Counter(snugattn.stats()), Counter()
    yield calls
    calls.update(Counter(snugattn.stats()) - before)


def sizes_called(monkeypatch, run):
    """The heads, key heads, head size and value size of each call that `run()` makes."""
    seen, forward = set(), _serve.forward

    def record(route, inputs, keep_statistics):
        seen.add((inputs.query.shape[1], inputs.key.shape[1], inputs.query.shape[3], inputs.value.shape[3]))
        return forward(route, inputs, keep_statistics)

    forget_plans(monkeypatch)  # a shortcut would pass it by
    monkeypatch.setattr(_serve, "forward", record)
    run()
    return seen


def tokens(batches, heads, length, size, dtype=torch.float32):
    """(B, H, L, D) in the memory order that models have."""
    return torch.randn(batches, length, heads, size).to(dtype).transpose(1, 2)


def operands(batches, heads, queries, keys, size, dtype=torch.float32, *, key_heads=None, value_size=None):
    key_heads = key_heads or heads
    return (
        tokens(batches, heads, queries, size, dtype),
        tokens(batches, key_heads, keys, size, dtype),
        tokens(batches, key_heads, keys, value_size or size, dtype),
    )


def leaves(*tensors):
    """The same memory, needing gradients."""
    return [tensor.detach().requires_grad_() for tensor in tensors]


def _poisoned(tensor, in_use):
    """With the same strides, unless it is expanded."""
    values = tensor.masked_fill(~in_use, torch.nan)
    return values if 0 in tensor.stride() else tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(values)


def kept(site, batches, heads, queries, keys, probability):
    """The dropout pattern of the next call of this shape, read from uniform weights over an identity."""
    query, key = (torch.zeros(batches, heads, length, 16, dtype=torch.float16) for length in (queries, keys))
    identity = torch.eye(keys, dtype=torch.float16).expand(batches, heads, keys, keys)
    return site.attention(query, key, identity, dropout=probability) != 0


def kept_in(site, query, key, value, **options):
    """The same for just this call, on which the pattern of PyTorch's kernels depends. It draws nothing."""
    zeros, (keys, width), found = (torch.zeros_like(query), torch.zeros_like(key)), value.shape[2:], []
    identity = torch.eye(keys, keys + width, dtype=value.dtype, device=value.device)
    for first in range(0, keys, width):
        with torch.no_grad(), torch.random.fork_rng([query.device] if query.is_cuda else []):
            output = site.attention(*zeros, identity[:, first : first + width].expand_as(value), **options)
        found.append((output[0] if options.get("return_lse") else output) != 0)
    return torch.cat(found, 3)[..., :keys]


class Site(NamedTuple):
    device: str
    backend: str | None

    @property
    def interpreted(self):
        return self == ("cpu", "triton")

    def attention(self, query, key, value, **options):
        with served() as calls:
            forced, refusal = self.backend, ""
            try:
                result = snugattn.attention(query, key, value, backend=forced, **options)
            except snugattn.Unsupported as error:
                # Default dispatch would give these to `torch`, which has a site, limits and a dropout of its own.
                forced, refusal = "tiled" if "on Turing" in str(error) else None, str(error)
                result = snugattn.attention(query, key, value, backend=forced, **options)
        assert all(re.search(_MAY_DECLINE[self.backend], reason) for reason in refusal.split("\n  - ")[1:]), refusal
        assert calls.total() == 1
        if forced and 0 not in (*query.shape[:3], key.shape[2]):
            assert calls == {forced: 1}
        return result

    def run(self, query, key, value, *, d_output=None, d_lse=None, needs=_INPUTS, tangents=None, **options):
        """The output, the log-sum-exp if it has a gradient, and the gradients that are needed, by name.

        With tangents for some inputs, only the tangents of those results, each under its name with a leading t_.
        """
        given = dict(
            zip(_INPUTS, (query, key, value, options.pop("bias", None), options.pop("sinks", None)), strict=True)
        )
        inputs = {name: x.detach().requires_grad_(name in needs) for name, x in given.items() if x is not None}
        learnt, formula = {}, options.pop("score", None)
        if formula is not None:
            learnt = {name: x.detach().requires_grad_() for name, x in formula.learnt.items()}
            options["score"] = formula.function(learnt)
        with forward_ad.dual_level() if tangents else nullcontext():
            duals = {name: forward_ad.make_dual(inputs[name], tangent) for name, tangent in (tangents or {}).items()}
            found = self.attention(**inputs | duals, return_lse=d_lse is not None, **options)
            results = {"output": found} if d_lse is None else dict(zip(("output", "lse"), found, strict=True))
            if tangents:
                results = {name: forward_ad.unpack_dual(result).tangent for name, result in results.items()}
        assert results["output"].dtype == query.dtype
        wanted = {name: x for name, x in (inputs | learnt).items() if x.requires_grad}
        if wanted:
            incoming = [torch.ones_like(results["output"]) if d_output is None else d_output, d_lse][: len(results)]
            gradients = torch.autograd.grad(
                [*results.values()], [*wanted.values()], incoming, materialize_grads=formula is not None
            )
            results |= dict(zip(wanted, gradients, strict=True))
        return {"t_" * bool(tangents) + name: result.detach() for name, result in results.items()}

    def check(
        self, query, key, value, *, causal=None, mask=None, d_output=None, moving=(), estimate_float64=False, **options
    ):
        """Runs a call forward and backward, holds it to the accuracy rule, and returns its results.

        The mask is a `Pattern` or a bool tensor. What the pattern's sequences leave out is filled with NaN. The
        inputs that are named as `moving` get random tangents.
        """
        if d_output is None:
            d_output = torch.randn(*query.shape[:3], value.shape[3], device=query.device).to(query.dtype)
        pattern = mask
        if not isinstance(mask, Pattern):
            pattern = Pattern([(None, 0, causal)] if causal else [], tensors=[] if mask is None else [mask])
        sizes, slopes = (len(query), query.shape[2], key.shape[2]), options.get("alibi")
        visible = penalties = dropout_factors = None
        given = query, key, value
        tangents = {name: torch.randn_like((dict(zip(_INPUTS, given)) | options)[name]) for name in moving}  # noqa: B905
        given_tangents = dict(tangents)
        with torch.device(query.device):
            if causal or mask is not None or slopes is not None:
                visible, distances = pattern.dense(*sizes, query.shape[1])
                penalties = None if slopes is None else slopes[..., None, None] * distances
            if probability := options.get("dropout"):
                with torch.random.fork_rng([query.device] if query.is_cuda else []):
                    found = kept(Site(self.device, "tiled"), *query.shape[:3], key.shape[2], probability)
                may_borrow = self.backend == "torch" or (self.backend is None and "SNUGATTN_PRETEND_GPU" in os.environ)
                if may_borrow and moving:  # its refusal would come after the seed has been drawn
                    self = self._replace(backend=None)
                elif may_borrow and devices.describe(query.device).is_nvidia and found.numel() and value.shape[3]:
                    same = {name: x for name, x in options.items() if name not in ("needs", "d_lse")}
                    same |= {"mask": pattern.mask(), "return_lse": options.get("d_lse") is not None}
                    found = kept_in(self, query, key, value, **same)
                dropout_factors = found.double() / (1 - probability)
            if pattern.lengths is not None or pattern.packings:
                rows, columns = pattern.in_use(*sizes)
                in_use = {"query": rows, "key": columns, "value": columns}
                given = [_poisoned(*pair) for pair in zip(given, in_use.values(), strict=True)]
                given_tangents |= {name: _poisoned(tangents[name], in_use[name]) for name in in_use if name in moving}
        results = self.run(*given, mask=pattern.mask(), d_output=d_output, tangents=given_tangents, **options)
        spelt_out = {
            name: options.get(name) for name in ("bias", "scale", "d_lse", "softcap", "sinks", "precision", "score")
        }
        spelt_out |= {"penalties": penalties, "dropout_factors": dropout_factors, "tangents": tangents}
        assert_accurate(Definition(query, key, value, d_output, visible, **spelt_out), results, estimate_float64)
        return results


SITES = [
    pytest.param(Site("cpu", "tiled"), id="cpu-tiled"),
    pytest.param(Site("cpu", "torch"), id="cpu-torch"),
    pytest.param(Site("cpu", "triton"), id="interpreter", marks=needs_interpreter),
    *(pytest.param(Site("cuda", *one.values), id=f"gpu-{one.values[0]}", marks=one.marks) for one in GPU_BACKENDS),
]


class Watcher(torch.overrides.TorchFunctionMode):
    """A function mode that changes nothing, and notes the queries of each call of PyTorch's attention."""

    def __init__(self):
        self.lengths = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.scaled_dot_product_attention:
            self.lengths.append(args[0].shape[2])
        return function(*args, **(kwargs or {}))
