import pytest
import torch

import snugattn
from snugattn._backends.torch_fused.whole import Whole
from snugattn._integrations import layer_config, layers

from support import diffusion, language
from support.caches import forget_plans
from support.children import run_code
from support.sites import served, sizes_called, usual_backend
from support.versions import needs_triton


def sizes_found(model):
    return {layer_config.config_of(layer.module)[:4] for layer in layers.find(model)}


@pytest.mark.parametrize("family", diffusion.FAMILIES)
def test_it_finds_the_heads_that_diffusion_models_use(monkeypatch, family):
    tiny = family()
    found = sizes_found(tiny.model)
    snugattn.enable(tiny.model)
    assert found == sizes_called(monkeypatch, tiny.run)


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss", "modernbert", "t5"])
def test_it_finds_the_heads_that_language_models_use(monkeypatch, name):
    model, tokens = language.tiny(name, "snugattn"), torch.ones(1, 5, dtype=torch.int64)
    run = (lambda: model(tokens, decoder_input_ids=tokens)) if name == "t5" else lambda: model(tokens)
    assert sizes_found(model) == sizes_called(monkeypatch, run)


def test_a_pipelines_table(tmp_path, capsys, device):
    pipeline = diffusion.pipeline(tmp_path).to(device)
    state = torch.get_rng_state()
    with torch.inference_mode(), served() as calls:
        report = snugattn.preflight(pipeline)
    assert report.ok
    assert capsys.readouterr().out == f"{report}\n"
    rows = {tuple(line.split()[:-3]) for line in str(report).splitlines()[2:]}
    backend = usual_backend(device)
    assert rows == {
        ("vae:", "Attention", "2", "1", "48", "float32", backend),
        ("text_encoder:", "CLIPAttention", "2", "2", "16", "float32", backend),
        ("unet:", "Attention", "4", "2", "40", "float32", backend),
        ("unet:", "Attention", "4", "2", "40", "float32", "cross", backend),
    }
    assert calls[backend] == 4
    assert torch.equal(torch.get_rng_state(), state)
    assert type(pipeline.unet.mid_block.attentions[0].transformer_blocks[0].attn1).__mro__[1] is torch.nn.Module


@pytest.mark.parametrize(
    ("name", "options"), [("gemma2", "causal, window, softcap"), ("gpt_oss", "sinks"), ("t5", "bias")]
)
def test_a_layers_options_are_tried(name, options, device):
    report = snugattn.preflight(language.tiny(name).to(device, torch.bfloat16))
    assert report.ok
    assert options in str(report)


def test_a_wrong_backward_fails_it(monkeypatch):
    forget_plans(monkeypatch)  # a shortcut would pass the plan by
    plan = Whole
    backward = plan.backward
    monkeypatch.setattr(plan, "backward", lambda *given: (found := backward(*given))._replace(key=found.key * 1.001))
    report = snugattn.preflight(diffusion.vae().model)
    assert not report.ok
    assert "WRONG (error 1e-03)" in str(report)


def test_a_refusal_fails_it(monkeypatch):
    monkeypatch.setenv("SNUGATTN_BACKEND", "hopper")
    report = snugattn.preflight(diffusion.vae().model)
    assert not report
    assert "FAILED: the hopper back end cannot serve" in str(report)


class Nameless(torch.nn.Module):
    def forward(self, x):
        return torch.nn.functional.scaled_dot_product_attention(x, x, x)


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (Nameless(), "NOT CHECKED: its head size was not found"),
        (torch.nn.MultiheadAttention(8, 2), "not served: it is PyTorch's own"),
        (torch.nn.Linear(2, 2), "This Linear has no attention that snugattn can serve"),
    ],
)
def test_nothing_checked_is_no_pass(model, words):
    report = snugattn.preflight(model)
    assert not report.ok
    assert words in str(report)


def test_an_unknown_card():
    with pytest.raises(ValueError, match="gpu: "):
        snugattn.preflight(torch.nn.Linear(2, 2), gpu="Voodoo 2")


@pytest.mark.fit
@needs_triton
def test_it_plans_for_a_card_that_is_not_here():
    code = """
    import torch, snugattn

    class Layer(torch.nn.Module):
        heads, head_dim = 8, 160

        def forward(self, x):
            return torch.nn.functional.scaled_dot_product_attention(x, x, x)

    layer = Layer()
    layer.projection = torch.nn.Linear(8, 8, device="meta", dtype=torch.float16)
    assert snugattn.preflight(layer, gpu="RTX 3090").ok and snugattn.stats() == {}
    """
    title, _, row = run_code(code).splitlines()
    assert "planned for RTX 3090" in title
    assert row.split()[:8] == ["Layer", "1", "8", "160", "float16", "triton", "fits,", "in"]
    assert 0 < int(row.split()[8].replace(",", "")) <= 99 * 1024
