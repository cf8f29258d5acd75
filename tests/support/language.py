"""Tiny language models with random weights."""

import copy

import pytest
import torch

transformers = pytest.importorskip("transformers")

WINDOW = 4
_SIZES = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 4, "initializer_range": 0.3, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_GROUPED = _SIZES | {"num_key_value_heads": 2, "head_dim": 16}
_PICTURES = _SIZES | {"image_size": 8, "patch_size": 4}
_LATENT = {"num_key_value_heads": 4, "q_lora_rank": 16, "kv_lora_rank": 16}
_LATENT |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
_OPTIONS = {
    "llama": _GROUPED,
    "mistral": _GROUPED | {"sliding_window": WINDOW},
    "gemma2": _GROUPED | {"sliding_window": WINDOW, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 4},
    "gpt_oss": _GROUPED | {"sliding_window": WINDOW, "num_local_experts": 2, "num_experts_per_tok": 2},
    "modernbert": _SIZES | {"local_attention": WINDOW, "cls_token_id": 1, "sep_token_id": 2},
    "bloom": _SIZES,
    "doge": _SIZES,
    "mamba": _SIZES,
    "bert": _SIZES,
    "roberta": _SIZES | {"pad_token_id": 1},
    "splinter": _SIZES,
    "llama4_text": _GROUPED | {"attention_chunk_size": WINDOW, "num_local_experts": 2, "intermediate_size_mlp": 16},
    "qwen2_vl_text": _GROUPED
    | {"rope_parameters": {"rope_type": "default", "mrope_section": [1, 1, 2]}, "head_dim": 8},
    "llava": {"text_config": _GROUPED, "vision_config": _PICTURES, "image_token_index": 49, "image_seq_length": 4},
    "data2vec-vision": _PICTURES,
    "diffllama": _GROUPED,
    "jetmoe": {name: size for name, size in _SIZES.items() if name != "num_attention_heads"}
    | {"num_key_value_heads": 2, "kv_channels": 8, "num_local_experts": 2},
    "deepseek_v3": _SIZES | _LATENT,
    "deepseek_v32": _SIZES | _LATENT | {"index_topk": WINDOW, "index_n_heads": 16, "index_head_dim": 16},
    "deepseek_v4": _SIZES | {"sliding_window": WINDOW, "n_routed_experts": 8, "moe_intermediate_size": 16},
    "pegasus_x": {"vocab_size": 50, "d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "block_size": 4},
    "t5": {"vocab_size": 50, "d_model": 32, "d_kv": 12, "d_ff": 16, "num_layers": 2, "num_heads": 4},
}
_BARE = ("bert", "data2vec-vision", "modernbert", "pegasus_x", "qwen2_vl_text", "roberta", "splinter", "t5")
_CLASSES = dict.fromkeys(_BARE, "AutoModel") | {"llava": "AutoModelForImageTextToText"}
DECODERS = ("llama", "mistral", "gemma2", "gpt_oss")


def tiny(name, implementation="eager", **changes):
    kind = getattr(transformers, _CLASSES.get(name, "AutoModelForCausalLM"))
    config = transformers.AutoConfig.for_model(name, **copy.deepcopy(_OPTIONS[name] | changes))
    return kind.from_config(config, attn_implementation=implementation).eval()


# Small pages and steps, so that prompts are cut into chunks, share a step with single tokens, and share pages.
_PROMPTS = [[*range(3, 3 + length)] for length in (19, 1, 6)] + [[30, 9, 41], [*range(3, 14), 44, 45]]
_NEW_TOKENS = 7


def generate_batch(model, prompts=_PROMPTS, persistent=False, **settings):
    """Each prompt's result from continuous batching."""
    page = "page_size" if hasattr(transformers.ContinuousBatchingConfig, "page_size") else "block_size"
    settings = {page: 4, "num_blocks": 64, "max_batch_tokens": 16, "return_logprobs": True} | settings
    results = model.generate_batch(
        prompts,
        transformers.GenerationConfig(max_new_tokens=_NEW_TOKENS, do_sample=False, eos_token_id=-1),
        transformers.ContinuousBatchingConfig(**settings),
        progress_bar=False,
        persistent_manager=persistent,
    )
    assert [(result.error, len(result.generated_tokens)) for result in results.values()] == [(None, _NEW_TOKENS)] * len(
        prompts
    )
    return list(results.values())


def assert_batches_as_eager(model, eager, **settings):
    """Checks the tokens of continuous batching, and their probabilities, against one pass over each whole text."""
    for prompt, result in zip(_PROMPTS, generate_batch(model, **settings), strict=True):
        tokens = torch.tensor([prompt + result.generated_tokens[:-1]], device=eager.device)
        with torch.no_grad():
            best = eager(tokens).logits[0, len(prompt) - 1 :].log_softmax(-1).max(-1)
        assert result.generated_tokens == best.indices.tolist()
        assert result.logprobs == pytest.approx(best.values.tolist(), abs=1e-3)
