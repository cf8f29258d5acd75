"""Tiny diffusion models with random weights, and their inputs."""

import json
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch

diffusers = pytest.importorskip("diffusers")
transformers = pytest.importorskip("transformers")

WIDTH = 32  # of a prompt


class Tiny(NamedTuple):
    model: torch.nn.Module
    inputs: dict
    calls: int  # of attention, in one forward
    method: Callable | None = None

    def run(self, model=None):
        """The output and the gradients of the parameters, end to end."""
        model = self.model if model is None else model
        model.zero_grad()
        output = (self.method(model, **self.inputs) if self.method else model(**self.inputs))[0]
        (output * torch.arange(output.numel(), device=output.device).sin().view(output.shape)).sum().backward()
        return output.detach(), torch.cat([x.grad.flatten() for x in model.parameters() if x.grad is not None])


def assert_same(found, expected):
    for one, other in zip(found, expected, strict=True):
        assert (one - other).norm() <= 2e-4 * other.norm()


def _unet(**options):
    return diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(16, 80),
        layers_per_block=1,
        norm_num_groups=8,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        attention_head_dim=2,
        **{"cross_attention_dim": WIDTH, **options},
    )


def _prompted(**inputs):
    return {"timestep": torch.tensor([3, 500]), "encoder_hidden_states": torch.randn(2, 7, WIDTH), **inputs}


def _padding():
    return torch.arange(7) < torch.tensor([[7], [4]])


def sd15():
    return Tiny(_unet(), _prompted(sample=torch.randn(2, 4, 8, 8), encoder_attention_mask=_padding()), 8)


def sdxl(**options):
    sizes = {"addition_time_embed_dim": 4, "projection_class_embeddings_input_dim": WIDTH + 24}
    unet = _unet(addition_embed_type="text_time", use_linear_projection=True, **sizes, **options)
    added = {"text_embeds": torch.randn(2, WIDTH), "time_ids": torch.rand(2, 6)}
    return Tiny(unet, _prompted(sample=torch.randn(2, 4, 8, 8), added_cond_kwargs=added), 8)


def vae():
    model = diffusers.AutoencoderKL(block_out_channels=(48,), norm_num_groups=8)
    return Tiny(model, {"sample": torch.randn(2, 3, 6, 6)}, 2)


def sd3():
    sizes = {"joint_attention_dim": WIDTH, "caption_projection_dim": 32, "pooled_projection_dim": 8}
    model = diffusers.SD3Transformer2DModel(8, 2, 4, 2, 16, 2, out_channels=4, qk_norm="rms_norm", **sizes)
    return Tiny(model, _prompted(hidden_states=torch.randn(2, 4, 8, 8), pooled_projections=torch.randn(2, 8)), 2)


def pixart():
    sizes = {"cross_attention_dim": 48, "caption_channels": WIDTH, "sample_size": 8}
    model = diffusers.PixArtTransformer2DModel(2, 24, num_layers=2, **sizes)
    return Tiny(model, _prompted(hidden_states=torch.randn(2, 4, 8, 8), encoder_attention_mask=_padding()), 4)


def flux():
    sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "joint_attention_dim": WIDTH}
    model = diffusers.FluxTransformer2DModel(
        in_channels=4, num_layers=1, num_single_layers=1, pooled_projection_dim=8, axes_dims_rope=(4, 4, 8), **sizes
    )
    places = {"img_ids": torch.rand(16, 3) * 4, "txt_ids": torch.zeros(7, 3)}
    return Tiny(
        model, _prompted(hidden_states=torch.randn(2, 16, 4), pooled_projections=torch.randn(2, 8), **places), 2
    )


def wan():
    model = diffusers.WanTransformer3DModel((1, 2, 2), 2, 12, 4, 4, WIDTH, 16, 32, 2, rope_max_seq_len=32)
    return Tiny(model, _prompted(hidden_states=torch.randn(2, 4, 2, 4, 4)), 4)


def wan_vae():
    model = diffusers.AutoencoderKLWan(
        base_dim=6, z_dim=4, dim_mult=[1, 2], num_res_blocks=1, temperal_downsample=[False]
    )
    return Tiny(model, {"z": torch.randn(1, 4, 1, 3, 3)}, 1, lambda model, z: model.decode(z))


def mochi():
    """Its attention makes one call for each video."""
    model = diffusers.MochiTransformer3DModel(
        num_attention_heads=2,
        attention_head_dim=8,
        num_layers=2,
        pooled_projection_dim=16,
        in_channels=4,
        text_embed_dim=WIDTH,
        time_embed_dim=4,
    )
    return Tiny(model, _prompted(hidden_states=torch.randn(2, 4, 2, 4, 4), encoder_attention_mask=_padding()), 5)


FAMILIES = (sd15, sdxl, vae, sd3, pixart, flux, wan, wan_vae, mochi)


def pipeline(folder, xl=False):
    """Stable Diffusion or its XL, whose tokenizer knows only letters and is written to the folder."""
    letters = [chr(code) + end for code in range(ord("a"), ord("z") + 1) for end in ("", "</w>")]
    words = ["<|startoftext|>", *letters, "<|endoftext|>"]
    (folder / "vocab.json").write_text(json.dumps({word: number for number, word in enumerate(words)}))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    tokenizer = transformers.CLIPTokenizer.from_pretrained(folder, model_max_length=12)
    sizes = {"hidden_size": WIDTH, "projection_dim": WIDTH, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.CLIPTextConfig(
        vocab_size=len(words), num_hidden_layers=2, bos_token_id=0, eos_token_id=len(words) - 1, **sizes
    )
    parts = {"vae": vae().model, "tokenizer": tokenizer, "text_encoder": transformers.CLIPTextModel(config).eval()}
    parts["scheduler"] = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    if xl:
        second = {"text_encoder_2": transformers.CLIPTextModelWithProjection(config).eval(), "tokenizer_2": tokenizer}
        return diffusers.StableDiffusionXLPipeline(unet=sdxl(cross_attention_dim=2 * WIDTH).model, **parts, **second)
    absent = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
    return diffusers.StableDiffusionPipeline(unet=sd15().model, **parts, **absent)
