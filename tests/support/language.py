"""Tiny language models with random weights."""

import pytest

transformers = pytest.importorskip("transformers")

WINDOW = 4
_SIZES = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 4, "initializer_range": 0.3, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_GROUPED = _SIZES | {"num_key_value_heads": 2, "head_dim": 16}
_OPTIONS = {
    "llama": _GROUPED,
    "mistral": _GROUPED | {"sliding_window": WINDOW},
    "gemma2": _GROUPED | {"sliding_window": WINDOW, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 4},
    "gpt_oss": _GROUPED | {"sliding_window": WINDOW, "num_local_experts": 2, "num_experts_per_tok": 2},
    "modernbert": _SIZES | {"local_attention": WINDOW, "cls_token_id": 1, "sep_token_id": 2},
    "bloom": _SIZES,
    "deepseek_v32": _SIZES,
    "deepseek_v4": _SIZES | {"sliding_window": WINDOW, "n_routed_experts": 8, "moe_intermediate_size": 16},
    "pegasus_x": {"vocab_size": 50, "d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "block_size": 4},
    "t5": {"vocab_size": 50, "d_model": 32, "d_kv": 12, "d_ff": 16, "num_layers": 2, "num_heads": 4},
}
DECODERS = ("llama", "mistral", "gemma2", "gpt_oss")


def tiny(name, implementation="eager"):
    kind = transformers.AutoModel if name in ("modernbert", "pegasus_x", "t5") else transformers.AutoModelForCausalLM
    config = transformers.AutoConfig.for_model(name, **_OPTIONS[name])
    return kind.from_config(config, attn_implementation=implementation).eval()
