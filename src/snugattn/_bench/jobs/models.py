"""The jobs' architectures, built on the device with random weights. Their libraries are imported only then."""

import importlib
import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from .catalog import Job, LeftOut, Way

_LORA_RANK = 8
_LORA_TARGETS = {
    "diffusers": ["to_q", "to_k", "to_v", "to_out.0"],
    "transformers": ["q_proj", "k_proj", "v_proj", "o_proj"],
}
_WAYS = {"torch.nn": (Way.PATCH,), "diffusers": (Way.PATCH, Way.ENABLE), "transformers": tuple(Way)}


class Architecture(NamedTuple):
    library: str
    kind: str  # the model's class
    real: dict[str, Any]  # the settings that differ from the class's defaults
    tiny: dict[str, Any]  # those that then change in a tiny job


_TINY_ENCODER = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}
_TINY_TEXT = _TINY_ENCODER | {"vocab_size": 64}
_TINY_UNET = {"layers_per_block": 1, "attention_head_dim": 2, "norm_num_groups": 4, "cross_attention_dim": 16}

ARCHITECTURES = {
    "sd15": Architecture(
        "diffusers",
        "UNet2DConditionModel",
        {"cross_attention_dim": 768},
        _TINY_UNET | {"block_out_channels": (16, 16, 16, 16)},
    ),
    "sdxl": Architecture(
        "diffusers",
        "UNet2DConditionModel",
        {
            "block_out_channels": (320, 640, 1280),
            "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
            "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
            "transformer_layers_per_block": (1, 2, 10),
            "attention_head_dim": (5, 10, 20),
            "cross_attention_dim": 2048,
            "use_linear_projection": True,
            "addition_embed_type": "text_time",
            "addition_time_embed_dim": 256,
            "projection_class_embeddings_input_dim": 2816,
        },
        _TINY_UNET | {"block_out_channels": (16, 16, 16), "transformer_layers_per_block": 1},
    ),
    "flux": Architecture(  # 2 + 4 of its 19 + 38 blocks
        "diffusers",
        "FluxTransformer2DModel",
        {"num_layers": 2, "num_single_layers": 4},
        {"num_attention_heads": 2, "attention_head_dim": 16, "axes_dims_rope": (4, 6, 6), "joint_attention_dim": 16},
    ),
    "wan": Architecture(  # 6 of the 1.3B model's 30 blocks
        "diffusers",
        "WanTransformer3DModel",
        {"num_attention_heads": 12, "ffn_dim": 8960, "num_layers": 6},
        {"num_attention_heads": 2, "attention_head_dim": 16, "ffn_dim": 32, "text_dim": 16, "num_layers": 1},
    ),
    "llama": Architecture(  # Llama 3.2 1B
        "transformers",
        "LlamaForCausalLM",
        {
            "vocab_size": 128256,
            "hidden_size": 2048,
            "intermediate_size": 8192,
            "num_hidden_layers": 16,
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
            "max_position_embeddings": 131072,
            "tie_word_embeddings": True,
        },
        _TINY_TEXT | {"num_key_value_heads": 1},
    ),
    "bert": Architecture("transformers", "BertForSequenceClassification", {}, _TINY_TEXT),
    "minilm": Architecture(
        "transformers", "BertModel", {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}, _TINY_TEXT
    ),
    "vit": Architecture(  # ViT-B/16
        "transformers",
        "ViTForImageClassification",
        {"num_labels": 1000},
        _TINY_ENCODER | {"image_size": 8, "patch_size": 4},
    ),
    "transformer": Architecture(
        "torch.nn",
        "Transformer",
        {"batch_first": True},
        {"d_model": 32, "nhead": 2, "dim_feedforward": 32, "num_encoder_layers": 1, "num_decoder_layers": 1},
    ),
}


def ways_into(job: Job) -> tuple[Way, ...]:
    """The ways in that reach the job's attention."""
    return _WAYS[ARCHITECTURES[job.model].library]


def _require_libraries(job: Job) -> None:
    needed = [ARCHITECTURES[job.model].library, *(["peft"] if job.task == "lora" else [])]
    if missing := [name for name in needed if importlib.util.find_spec(name) is None]:
        raise LeftOut(f"it needs {' and '.join(missing)}. Run: pip install {' '.join(missing)}")


def _imported(library: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(library), name)
    except Exception as error:  # a release that is too old, or that does not suit this torch, fails in many ways
        raise LeftOut(f"{name} cannot be imported from {library}: {error}") from error


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def make(job: Job, device: torch.device, dtype: torch.dtype) -> Any:
    """The job's model. Its library's own initialisation runs on the device, so no weight is drawn on the host."""
    _require_libraries(job)
    library, name, real, tiny = ARCHITECTURES[job.model]
    kind, settings = _imported(library, name), real | tiny if job.tiny else real
    if job.task == "lora":  # imported here, lest the library's own constants be made on the device
        configure, inject = _imported("peft", "LoraConfig"), _imported("peft", "inject_adapter_in_model")
    with device, _default_dtype(dtype):
        model = kind(kind.config_class(**settings)) if library == "transformers" else kind(**settings)
        if job.task == "lora":
            # Both factors start at random, as in mid-training. With the usual zeros, half of the gradients are zero.
            inject(configure(r=_LORA_RANK, target_modules=_LORA_TARGETS[library], init_lora_weights=False), model)
    return model.train(job.trains)
