"""PyTorch's kernels draw a dropout pattern of their own. No pass, derivative or repeat of a call may use another."""

import contextlib

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import snugattn
from snugattn import _dispatch, masks
from snugattn._backends.base import Reason
from snugattn._backends.torch_fused import whole

from support.accuracy import Definition, assert_accurate
from support.patterns import Pattern
from support.sites import kept_in, leaves, operands, served

HALF = torch.float16
OPTIONS = {
    "plain": dict,
    "causal": lambda: {"causal": "top_left"},
    "padding": lambda: {"mask": Pattern(lengths=[40, 13])},
    "mask and bias": lambda: {"mask": torch.rand(2, 1, 1, 40) < 0.8, "bias": torch.randn(4, 40, 40).half()},
}


@pytest.mark.parametrize("most", [1 << 26, 1000], ids=["whole", "in blocks"])
@pytest.mark.parametrize("options", OPTIONS)
def test_every_gradient(card, monkeypatch, options, most):
    monkeypatch.setattr(whole, "_GPU_SCORES", most)
    with served() as calls:
        card.check(*operands(2, 4, 40, 40, 16, HALF, key_heads=2), dropout=0.3, **OPTIONS[options]())
    assert calls["tiled"] == 1  # `check` reads tiled's pattern too


@pytest.mark.parametrize(("with_bias", "key_heads"), [(False, 4), (False, 2), (True, 2)])
def test_second_derivatives_and_batched_gradients(card, monkeypatch, with_bias, key_heads):
    monkeypatch.setattr(whole, "_GPU_SCORES", 50_000)
    inputs = leaves(*operands(2, 4, 150, 150, 16, HALF, key_heads=key_heads))
    d_output = torch.randn(2, 4, 150, 16).half()
    options = {"dropout": 0.3, "mask": masks.Causal(), "bias": torch.randn(150).half() if with_bias else None}
    for _ in range(2):  # the third call has a shortcut, if it can
        card.attention(*inputs, **options)
    tangent, factors = torch.randn_like(d_output), kept_in(card, *inputs, **options) / 0.7
    output = card.attention(*inputs, **options)
    first = torch.autograd.grad(output, inputs, d_output, create_graph=True)
    second = torch.autograd.grad(first[0], inputs, tangent, retain_graph=True)
    batched = torch.autograd.grad(output, inputs, torch.stack([tangent, d_output]), is_grads_batched=True)
    visible, names = torch.ones(150, 150, dtype=torch.bool).tril(), ("query", "key", "value")
    given = {"bias": options["bias"], "dropout_factors": factors.double(), "tangents": {"query": tangent}}
    definition = Definition(*inputs, d_output, visible, **given)
    assert_accurate(definition, dict(zip((*names, *(f"t_{x}" for x in names)), (*first, *second), strict=True)))
    assert_accurate(definition, {name: x[1] for name, x in zip(names, batched, strict=True)})


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("watched", [None, "forward", "backward"])
def test_checkpointing_repeats_it_whoever_watches(card, reentrant, watched):
    inputs, mask = operands(2, 2, 30, 30, 16, HALF), torch.rand(2, 1, 1, 30) < 0.8

    def attend(*tensors):
        return snugattn.attention(*tensors, mask=mask, dropout=0.3, backend="torch")

    def gradients(run, watched):
        torch.manual_seed(5)
        fresh = leaves(*inputs)
        with FlopCounterMode(display=False) if watched == "forward" else contextlib.nullcontext():
            output = run(*fresh)
        with FlopCounterMode(display=False) if watched == "backward" else contextlib.nullcontext():
            output.sum().backward()
        return output, *(x.grad for x in fresh)

    expected = gradients(attend, None)
    for _ in range(3):  # the third has a shortcut
        found = gradients(lambda *tensors: checkpoint(attend, *tensors, use_reentrant=reentrant), watched)
        assert all(map(torch.equal, found, expected))


@pytest.mark.parametrize("transform", ["jvp", "vmap"])
def test_a_transformed_call_is_left_to_our_pattern(card, transform):
    query, key, value = operands(1, 2, 20, 20, 16, HALF)

    def run(backend):
        def attend(query):
            return snugattn.attention(query, key, value, dropout=0.5, backend=backend)

        if transform == "jvp":
            return torch.func.jvp(attend, (query,), (query,))
        return torch.func.vmap(attend, randomness="different")(query[None])

    with pytest.raises(snugattn.Unsupported, match="draw their own dropout"):
        run("torch")


def test_it_is_not_used_where_our_kernels_may_serve_the_same_call(monkeypatch):
    """Checkpointing runs a call without gradients, and then with them."""
    inputs = [x.to("meta") for x in operands(1, 2, 64, 64, 64, HALF)]

    def explain(dropout):
        return snugattn.explain(*inputs, dropout=dropout, gpu="GTX 1080 Ti").backend

    assert explain(0.5) == "torch"
    monkeypatch.setattr(
        _dispatch._BACKENDS["triton"], "reasons", lambda p, *_: [] if p.training else [Reason("it is slower")]
    )
    assert (explain(0.0), explain(0.5)) == ("torch", "tiled")
