"""Real architectures, and the inputs on which other libraries' kernels failed."""

import ast
import functools
import re
import runpy
import sys

import pytest
import torch

import snugattn

from support.children import TESTS, finish, start
from support.sites import ON_HOPPER, Site, leaves, needs_interpreter, operands, or_tiled, served

HALF = torch.float16


def test_one_head_of_128_over_77_keys(site):
    site.check(*operands(2 if site.device == "cpu" else 64, 1, 256, 77, 128, HALF))


def test_causal_float32_with_a_head_of_4(site):
    site.check(*operands(1, 2, 130, 130, 4), causal="top_left")


@pytest.mark.gpu
@pytest.mark.parametrize("size", [80, 160])
def test_backward_on_a_card_with_99_kib(monkeypatch, size):
    monkeypatch.setenv("SNUGATTN_PRETEND_GPU", "RTX 3090")
    with torch.device("cuda"):
        inputs = leaves(*operands(2, 8, 1024, 1024, size, HALF))
        Site("cuda", "triton").check(*inputs)
    assert 0 < max(kernel.shared_bytes for kernel in snugattn.explain(*inputs).kernels) <= 99 * 1024


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_unet_backward_with_a_ten_token_prompt(site, monkeypatch, dtype):
    diffusers = pytest.importorskip("diffusers")
    factor = 4 if site.backend == "hopper" else 1  # for heads that it takes
    unet = diffusers.UNet2DConditionModel(
        block_out_channels=(32 * factor, 64 * factor),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=32,
        attention_head_dim=2,
    )
    latents, prompt = torch.randn(1, 4, 8, 8), torch.randn(1, 10, 32)

    def gradients(dtype):
        prediction = unet.to(dtype)(latents.to(dtype), 10, prompt.to(dtype)).sample
        return torch.cat([x.flatten() for x in torch.autograd.grad(prediction.square().mean(), [*unet.parameters()])])

    stock, exact = gradients(dtype), gradients(torch.float64)
    backend = "tiled" if site.interpreted and dtype == torch.bfloat16 else site.backend
    if backend == "hopper" and dtype == torch.float32:
        backend = "triton"
    backend = or_tiled(backend, dtype)
    monkeypatch.setenv("SNUGATTN_BACKEND", backend)
    with snugattn.patch_torch(), served() as calls:
        ours = gradients(dtype)
    assert calls == {backend: 8}
    assert (ours - exact).norm() <= 2 * (stock - exact).norm()


@needs_interpreter
def test_pretrained_distilgpt2_through_the_triton_kernels(monkeypatch):
    transformers = pytest.importorskip("transformers")
    name = "distilbert/distilgpt2"
    tokens = transformers.AutoTokenizer.from_pretrained(name)("The card ran forward, and then", return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, attn_implementation="sdpa")
    monkeypatch.setenv("SNUGATTN_BACKEND", "triton")
    with torch.no_grad():
        expected = model(**tokens).logits
        with snugattn.patch_torch(), served() as calls:
            logits = model(**tokens).logits
    assert calls == {"triton": 6}
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-5)


def test_the_lora_example(device, monkeypatch, capsys):
    """The example exits with 1 unless the loss and the gradients agree with stock PyTorch's."""
    diffusers = pytest.importorskip("diffusers")
    pytest.importorskip("peft")
    script = str(TESTS.parent / "examples" / "lora_step.py")
    if device == "cuda":
        output, _ = finish(start(script, "--pixels", "512", "--turns", "1"))
    else:  # the same layers, narrower: drawing the real UNet's weights would take longer than all the rest
        narrow = functools.partial(diffusers.UNet2DConditionModel, block_out_channels=(64, 64, 128, 128))
        monkeypatch.setattr(diffusers, "UNet2DConditionModel", narrow)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(sys, "argv", [script, "--pixels", "64"])
        with pytest.raises(SystemExit, match=r"^0$"):
            runpy.run_path(script, run_name="__main__")
        output = capsys.readouterr().out
    print(output)
    calls = ast.literal_eval(output.partition("attention calls served: ")[2].splitlines()[0])
    assert sum(calls.values()) == 32
    assert calls.keys() == ({"torch"} if device == "cpu" else {"hopper", "triton"} if ON_HOPPER else {"triton"})
    assert bool(re.search(r"snugattn: [0-9.]+ ms.*\nPyTorch: [0-9.]+ ms", output)) == (device == "cuda")
