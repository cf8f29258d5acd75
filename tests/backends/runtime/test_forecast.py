"""A UNet's first calls foretell its others, and no other call foretells any."""

import pytest
import torch

from snugattn._backends.runtime import forecast
from snugattn._core.problem import Inputs, Needs, Options, Problem

UNETS = {
    "Stable Diffusion 1": {},
    "Stable Diffusion 2": {"attention_head_dim": (5, 10, 20, 20)},
    "SDXL": {
        "block_out_channels": (320, 640, 1280),
        "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        "up_block_types": ("UpBlock2D",) * 3,
        "attention_head_dim": (5, 10, 20),
    },
}


def problem_of(query, key, value, **options):
    return Problem.of(Inputs(query, key, value), Options(0.1, **options), Needs(True, True, True))


def sizes(problem):
    return problem.query.shape, problem.key.shape, problem.value.shape, problem.dtype, problem.needs


@pytest.mark.parametrize(("name", "prompt"), [*((name, 77) for name in UNETS), ("Stable Diffusion 1", 231)])
def test_every_later_call_of_a_unet_is_foreseen(monkeypatch, name, prompt):
    diffusers, calls = pytest.importorskip("diffusers"), []

    def record(query, key, value, **_):
        calls.append(problem_of(query, key, value))
        return torch.empty_like(query)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", record)
    settings = {"layers_per_block": 1, "up_block_types": ("UpBlock2D",) * 4} | UNETS[name]
    with torch.device("meta"), torch.no_grad():
        diffusers.UNet2DConditionModel(**settings)(torch.empty(2, 4, 64, 96), 1, torch.empty(2, prompt, 1280))
    if prompt == 77:
        assert [*map(sizes, forecast.calls_after(calls[0]))] == [*dict.fromkeys(map(sizes, calls[1:]))]
    else:
        foreseen = {sizes(later) for call in calls[:2] for later in forecast.calls_after(call)}
        assert foreseen >= set(map(sizes, calls[2:]))


@pytest.mark.parametrize(
    ("heads", "key_heads", "tokens", "size", "options"),
    [(12, 12, 4096, 64, {}), (8, 2, 4096, 40, {}), (8, 8, 256, 40, {}), (8, 8, 4096, 40, {"dropout": 0.1})],
)
def test_other_calls_foretell_nothing(heads, key_heads, tokens, size, options):
    query, key = (torch.empty(1, count, tokens, size, device="meta") for count in (heads, key_heads))
    assert not list(forecast.calls_after(problem_of(query, key, key, **options)))
