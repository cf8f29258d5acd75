"""Serves transformers' continuous batching (`generate_batch`), whose keys and values are in a paged cache.

transformers keeps offsets in place of a dense mask, CUDA graphs and block tables for the attentions that are named
"flash", and would swap ours for one of those. A model cannot be loaded under such a name, so the functions that ask are
wrapped instead. They answer as before for every other attention.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._compat import torch_internals
from .._front.kv_cache import attention_with_cache
from .._masks.bands import Causal, Window
from .._masks.base import Mask
from .._masks.sequences import PackedForOneCall
from .internals import NAME, PAGED_NAME, chosen_in
from .transformers_forward import once_in_pass
from .transformers_layer_code import hands_on_its_cache, hands_on_its_keywords
from .transformers_mask_forms import layers_fit_for_flash

Answer = Callable[[dict[str, Any]], bool | None]  # from a function's arguments by name. None leaves it to the function

_PACKAGE = "transformers.generation.continuous_batching."
_FULL, _SLIDING = "full_attention", "sliding_attention"
_CAUSAL = Causal("bottom_right")
_NAMES = (NAME, PAGED_NAME)


def _layer_type(config: Any, index: int) -> str:
    """The kind of a layer, by the rule with which transformers lays out its cache."""
    kinds = getattr(config, "layer_types", None)
    return kinds[index] if kinds else _FULL if getattr(config, "sliding_window", None) is None else _SLIDING


def _key_offsets(options: dict[str, Any], layer_type: str) -> Tensor:
    offsets = options["cu_seq_lens_k"]
    return offsets[layer_type] if isinstance(offsets, dict) else offsets  # type: ignore[no-any-return]


def _update_cache(module: Any, key: Tensor, value: Tensor, options: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Does what the layer has done in a release such as 5.27. Earlier ones leave it to attention, each in its own way.

    That is to append to the cache and gather from it, or, with a block table, to put the layer's part in `options`.
    """
    if (cache := options.get("cache")) is None:
        return key, value
    layer, pages = module.layer_idx, options.get("block_table")
    if "kwargs" in type(cache).update.__annotations__:  # since 5.19
        return cache.update(key, value, layer, options)  # type: ignore[no-any-return]
    if pages is None:
        keys, values = cache.update(key, value, layer, options["read_index"], options["write_index"])
        return keys.transpose(0, 1)[None], values.transpose(0, 1)[None]
    if hasattr(cache, "get_cache_for_block_table"):  # 5.18
        group, keys, values = cache.get_cache_for_block_table(layer)
    else:
        group, place = cache.layer_index_to_group_indices[layer]
        keys, values = (x[place].unflatten(0, (-1, cache.block_size)) for x in (cache.key_cache, cache.value_cache))
    options.update(block_table=pages[group], k_cache=keys, v_cache=values)
    return key, value


def gathered(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: dict[str, Any]
) -> tuple[Tensor, Tensor, Mask | Tensor]:
    """The keys and values of all the requests, end to end, and the mask that keeps those apart."""
    key, value = _update_cache(module, key, value, options)
    if mask is not None:
        return key, value, mask
    layer_type = _layer_type(module.config, module.layer_idx)
    band = Window(module.config.sliding_window - 1, 0, "bottom_right") if layer_type == _SLIDING else _CAUSAL
    q_offsets, k_offsets = options["cu_seq_lens_q"], _key_offsets(options, layer_type)
    call = band, query.shape[:3], query.device
    return key, value, once_in_pass(call, lambda: PackedForOneCall(q_offsets, k_offsets, *call))


@torch_internals.never_compiled  # the caches are overlapping views of one buffer, which a compiler would copy
def decode(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    options: dict[str, Any],
    unpaged: bool,
    scoring: dict[str, Any],
) -> Tensor:
    """Appends to the cache and attends to it in place. The requests that pad a CUDA graph's batch have no queries."""
    _update_cache(module, key, value, options)
    pages, caches = options["block_table"], [options.get("k_cache"), options.get("v_cache")]
    if unpaged or caches[0] is None or caches[1] is None:
        raise ValueError(
            f"this {type(module).__name__} cannot decode with a block table; "
            "pass ContinuousBatchingConfig(max_blocks_per_request=0)"
        )
    offsets = options["cu_seq_lens_q"]
    held = once_in_pass(key.device, lambda: (_key_offsets(options, _FULL) - offsets).diff())
    keys, values = caches[0].transpose(1, 2), caches[1].transpose(1, 2)
    output: Tensor = attention_with_cache(
        query, keys, values, held, key=key, value=value, pages=pages, q_offsets=offsets, mask=_CAUSAL, **scoring
    )
    return output.transpose(1, 2).contiguous()


def _every_layer(test: Callable[[Any], bool], config: object) -> bool:
    layers = layers_fit_for_flash(config) if chosen_in(config) in _NAMES else []
    return bool(layers) and all(test(type(layer).forward) for layer in layers)


def _takes_offsets(config: object) -> bool:
    """Whether we serve this configuration, and its layers can do without a dense mask."""
    return _every_layer(hands_on_its_keywords, config)


def _is_like_flash(given: dict[str, Any]) -> bool | None:
    """A name is asked about to admit the model, and a configuration to plan for its masks."""
    is_ours = given.get("requested_attention_implementation") in _NAMES or _takes_offsets(given.get("config"))
    return True if is_ours and given.get("version") is None else None


def _needs_mask(given: dict[str, Any]) -> bool | None:
    return not _takes_offsets(given["config"]) if chosen_in(given.get("config")) in _NAMES else None


def _keeps_block_table(given: dict[str, Any]) -> bool | None:
    """transformers' function would turn it off. A sliding window cannot use it, as its keys are in a ring buffer."""
    config: Any = given.get("config")
    if not (_takes_offsets(config) and _every_layer(hands_on_its_cache, config)):
        return None
    return all(_layer_type(config, index) == _FULL for index in range(config.num_hidden_layers)) or None


_ANSWERS: dict[str, Answer] = {
    "is_flash_attention_requested": _is_like_flash,
    "attn_mask_is_needed": _needs_mask,
    "ensure_block_table_is_available": _keeps_block_table,
    "ensure_decode_fast_path_is_available": _keeps_block_table,  # its name in 5.17
}


def _ask(answer: Answer, stock: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    found = answer(inspect.signature(stock).bind(*arguments, **keywords).arguments)
    return stock(*arguments, **keywords) if found is None else found


def install() -> None:
    """Wraps those functions in each module of continuous batching that has them, unless that has been done."""
    for module in [module for name, module in list(sys.modules.items()) if name.startswith(_PACKAGE)]:
        for name, answer in _ANSWERS.items():
            stock = vars(module).get(name)
            if stock is not None and getattr(stock, "func", None) is not _ask:
                setattr(module, name, functools.partial(_ask, answer, stock))
