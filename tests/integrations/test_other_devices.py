"""transformers and `preflight` on a device where calls are left to PyTorch."""

import pytest
import torch
from torch.nn import functional

import snugattn
from snugattn._front import stock_fallback

from support import language
from support.other_devices import compiled, servers
from support.sites import served
from support.versions import after_torch_2_6

STOCK = functional.scaled_dot_product_attention
TOO_LONG = 65


def test_a_wrapper_around_the_patch_sees_an_enabled_models_call_once(apple, monkeypatch):
    layer, tokens, seen = language.tiny("llama", "snugattn"), torch.ones(1, 5, dtype=torch.int64), []
    with snugattn.patch_torch(), monkeypatch.context() as patch:
        inner = functional.scaled_dot_product_attention
        patch.setattr(functional, "scaled_dot_product_attention", lambda *x, **y: seen.append(1) or inner(*x, **y))
        assert servers(layer, tokens) == {"stock": len(seen)} == {"stock": 2}


@pytest.mark.parametrize(("name", "server"), [("mistral", "stock"), ("bert", "stock"), ("gemma2", "tiled")])
@pytest.mark.parametrize("way", ["by name", "enable"])
def test_transformers(apple, name, server, way):
    eager = language.tiny(name)
    model = language.tiny(name, "snugattn" if way == "by name" else "eager")
    model.load_state_dict(eager.state_dict())
    if way == "enable":
        snugattn.enable(model)
    for length, expected in ((9, server), (TOO_LONG, "tiled")):
        tokens, present = torch.randint(3, 50, (2, length)), torch.arange(length) < torch.tensor([[length], [7]])
        with served() as calls:
            found = model(tokens, attention_mask=present)[0]
        torch.testing.assert_close(found[present], eager(tokens, attention_mask=present)[0][present], atol=1e-4, rtol=0)
        assert calls == {expected: 2}


@after_torch_2_6("cannot compile today's transformers as one graph")
def test_a_compiled_transformers_model(apple):
    model, graphs, tokens = language.tiny("llama", "snugattn"), [], torch.randint(3, 50, (2, 9))
    torch.testing.assert_close(compiled(model, graphs)(tokens).logits, model(tokens).logits)
    assert "scaled_dot_product_attention" in graphs[0]
    assert "ops.snugattn" not in graphs[0]


def test_preflight_tries_both_and_names_both(apple, monkeypatch):
    monkeypatch.setattr(stock_fallback, "_MOST_BYTES", 1 << 30)
    for name in ("mistral", "t5"):
        with served() as calls:
            report = snugattn.preflight(language.tiny(name))
        assert report.ok
        assert calls["stock"] > 0
        assert "stock, tiled  ok" in str(report)
    monkeypatch.setattr(stock_fallback.torch_internals, "stock_attention", lambda *x, **y: STOCK(*x, **y) * 2)
    assert not snugattn.preflight(language.tiny("mistral")).ok
