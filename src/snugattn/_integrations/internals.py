"""Every private name of diffusers and transformers that we use. Without one, a model keeps its own attention."""

from collections.abc import Iterable
from typing import Any

NAME = "snugattn"  # as an `attn_implementation`
PAGED_NAME = f"paged|{NAME}"  # what transformers 5.17 makes of it during continuous batching

# What a transformers model says that it supports.
SDPA_FLAG = "_supports_sdpa"
FLASH_FLAG = "_supports_flash_attn"
FUSED_FLAGS = (SDPA_FLAG, FLASH_FLAG, "_supports_flex_attn")
INTERFACE_FLAG = "_supports_attention_backend"


def chosen_in(config: object) -> str | None:
    return getattr(config, "_attn_implementation", None)


def implementation_of(model: Any) -> str | None:
    return chosen_in(model.config)


def has_choice(model: Any) -> bool:
    return hasattr(model.config, "_attn_implementation")


def choose(model: Any, implementation: str | None) -> None:
    if has_choice(model):
        model.config._attn_implementation = implementation


def is_context_parallel(processor: object) -> bool:
    return getattr(processor, "_parallel_config", None) is not None


def hook_records(module: object) -> Iterable[object]:
    """The records in which diffusers' hooks keep the module's methods."""
    return getattr(vars(module).get("_diffusers_hook"), "_fn_refs", ())
