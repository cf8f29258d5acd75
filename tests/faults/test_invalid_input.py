"""Bad input is refused before any launch, with the argument's name, what it was and what is expected."""

import pytest
import torch

import snugattn
from snugattn import masks

from support.sites import served


def zeros(*shape, **settings):
    return torch.zeros(shape, **settings)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"query": [1.0]}, TypeError, "query must be a tensor, got list"),
        ({"query": zeros(2, 3, 8)}, ValueError, r"query must have 4 axes .* got \(2, 3, 8\)"),
        ({"query": zeros(1, 2, 3, 8, dtype=torch.int32)}, TypeError, "query must be float16, .* got torch.int32"),
        ({"query": zeros(1, 5, 3, 8)}, ValueError, "key must have a number of heads that divides the query's 5, got 2"),
        ({"query": zeros(2, 2, 3, 8)}, ValueError, "key must have the query's batch size, 2"),
        ({"query": zeros(1, 2, 3, 7)}, ValueError, r"head size, 7, got \(1, 2, 4, 8\)"),
        ({"key": zeros(1, 2, 4, 8).to_sparse()}, TypeError, "key must be a dense tensor"),
        ({"key": zeros(1, 2, 4, 8, device="meta")}, ValueError, "key must be on the query's device, cpu, got meta"),
        ({"value": zeros(1, 2, 5, 8)}, ValueError, r"value must have the key's .* \(1, 2, 4\), got \(1, 2, 5, 8\)"),
        ({"mask": zeros(3, 4, dtype=torch.int64)}, TypeError, "mask must be a bool tensor, got torch.int64"),
        ({"mask": zeros(3, 4)}, TypeError, "pass a float tensor to add as bias="),
        ({"mask": masks.Causal() & zeros(3, 4)}, TypeError, "mask must be a bool tensor"),
        ({"mask": "causal"}, TypeError, "mask must be a bool tensor or an object from snugattn.masks, got str"),
        ({"mask": zeros(4, dtype=torch.bool, device="meta")}, ValueError, "mask must be on the query's device"),
        ({"bias": zeros(3, 4, dtype=torch.bool)}, TypeError, "bias must be a float tensor, got torch.bool"),
        ({"bias": zeros(3, 5)}, ValueError, r"bias must broadcast to .* got \(3, 5\)"),
        ({"softcap": 0}, ValueError, "softcap must be between .* or None for no cap, got 0.0"),
        ({"softcap": float("inf")}, ValueError, "softcap must be between .* got inf"),
        ({"alibi": zeros(3)}, ValueError, r"alibi must have the shape \(2,\) or \(1, 2\), got \(3,\)"),
        ({"alibi": [0.5, 0.25]}, TypeError, "alibi must be a tensor, got list"),
        ({"alibi": zeros(2, requires_grad=True)}, ValueError, "alibi must not require a gradient"),
        ({"sinks": zeros(1, 2)}, ValueError, r"sinks must have one logit for each head, \(2,\), got \(1, 2\)"),
        ({"sinks": zeros(2, dtype=torch.int64)}, TypeError, "sinks must be a float tensor, got torch.int64"),
        ({"sinks": zeros(2, device="meta")}, ValueError, "sinks must be on the query's device"),
        ({"dropout": 1.5}, ValueError, "dropout must be between 0 and 1, got 1.5"),
        ({"dropout": float("nan")}, ValueError, "dropout must be between 0 and 1, got nan"),
        ({"dropout": None}, TypeError, "dropout must be a number"),
        ({"scale": float("inf")}, ValueError, "scale must be finite, got inf"),
        ({"scale": zeros(requires_grad=True)}, TypeError, "scale must be a number that needs no derivative"),
        ({"backend": "flash"}, ValueError, "backend must be one of .*'tiled', got 'flash'"),
    ],
)
@pytest.mark.parametrize("function", ["attention", "explain"])
def test_bad_arguments(function, change, error, message):
    arguments = {"query": zeros(1, 2, 3, 8), "key": zeros(1, 2, 4, 8), "value": zeros(1, 2, 4, 8)} | change
    with served() as calls, pytest.raises(error, match=message):
        getattr(snugattn, function)(**arguments)
    assert not calls


def test_a_bad_alignment():
    with pytest.raises(ValueError, match="align must be 'top_left' or 'bottom_right', got 'left'"):
        masks.Causal("left")


def test_bad_settings_name_their_variable(monkeypatch):
    inputs = [zeros(1, 1, 2, 8, device="meta")] * 3
    monkeypatch.setenv("SNUGATTN_PRETEND_GPU", "RTX 3065")
    with pytest.raises(ValueError, match=r"SNUGATTN_PRETEND_GPU: 'RTX 3065' is not a known card.*Did you mean RTX 30"):
        snugattn.explain(*inputs)
    monkeypatch.setenv("SNUGATTN_BACKEND", "fast")
    with pytest.raises(ValueError, match=r"SNUGATTN_BACKEND must be one of .* got 'fast'"):
        snugattn.explain(*inputs, gpu="T4")
    with pytest.raises(TypeError, match="takes the options of attention"):
        snugattn.explain(*inputs, is_causal=True)


@pytest.mark.parametrize(
    ("keys", "mask", "hint"),
    [
        ((2, 77, 8, 4), None, r"pass each as \.transpose\(1, 2\)"),
        ((2, 16, 9, 4), snugattn.masks.Causal, "got the class Causal; call it"),
        ((2, 16, 9, 4), torch.ones(2, 9, dtype=torch.bool), r"pass mask\[:, None, None\]"),
        ((2, 16, 9, 4), torch.ones(9, dtype=torch.int64), r"convert it with \.bool\(\)"),
    ],
    ids=["xformers' layout", "a class", "a tokenizer's shape", "a tokenizer's dtype"],
)
def test_a_newcomers_mistake_gets_a_hint(keys, mask, hint):
    with pytest.raises((TypeError, ValueError), match=hint):
        snugattn.attention(torch.ones(2, 16, 8, 4), torch.ones(keys), torch.ones(keys), mask=mask)
