"""transformers' "flash_attention_2" through the drop-in. It looks for flash-attn only once, so each run is a child."""

from pathlib import Path

import pytest

from support.children import finish, start

pytest.importorskip("transformers")

PROGRAM = str(Path(__file__).with_name("transformers_program.py"))


def test_windows_caps_latent_heads_and_an_encoder_under_run(device):
    models = ["mistral", "gemma2", "deepseek_v3", "modernbert"]
    output, _ = finish(start("-m", "snugattn", "run", "--provide", "flash_attn", PROGRAM, device, *models))
    assert output.split() == models


def test_llama_and_continuous_batching_after_install(device):
    source = f"import runpy, snugattn.flash_attn; snugattn.flash_attn.install(); runpy.run_path({PROGRAM!r})"
    assert finish(start("-c", source, device, "llama"))[0].split() == ["llama"]
