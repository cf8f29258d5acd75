"""flash-attn 2's attention functions, with its parameters in its order.

Operands are (batch, length, heads, head size), or (tokens, heads, head size) in the varlen functions. k and v may have
fewer heads than q. `causal` and `window_size` align each sequence's last query with its last key.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import _cache, _call, _layouts
from ._call import Scoring
from ._layouts import Dense, Varlen


def _with_lse(out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Adds an empty tensor in the place of flash-attn's dropout weights, which are as large as the scores."""
    return out, _call.infinite_where_empty(lse), out.new_empty(0)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """dropout(softmax(softmax_scale * q @ k.T)) @ v, contiguous in q's layout.

    Args:
        window_size: how many keys a query sees to its left and right, not counting its own. -1 is no bound.
        softcap: if positive, scores become softcap * tanh(scores / softcap).
        alibi_slopes: (heads,) or (batch, heads).
        deterministic: backward gives the same bits on every run.
        return_attn_probs: return (output, the (batch, heads, length) log-sum-exp, an empty tensor).
    """
    layout, scoring = _layouts.dense(k, causal, window_size), Scoring(dropout_p, softmax_scale, softcap, alibi_slopes)
    out, lse = _call.attend(layout, q, k, v, scoring, deterministic, bool(return_attn_probs))
    return out if lse is None else _with_lse(out, lse)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func`, with k and v as one (batch, length, 2, heads, head size) tensor."""
    k, v = _call.unpack("kv", kv, 2, Dense.AXES)
    rest = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_func(q, k, v, *rest)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func`, with q, k and v as one (batch, length, 3, heads, head size) tensor."""
    q, k, v = _call.unpack("qkv", qkv, 3, Dense.AXES)
    rest = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_func(q, k, v, *rest)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """`flash_attn_func` for sequences that lie end to end. The log-sum-exp is (heads, tokens).

    Args:
        cu_seqlens_q, cu_seqlens_k: a 0, and then the running sum of the sequences' lengths.
        max_seqlen_q, max_seqlen_k: bounds on those lengths.
        block_table: (sequences, pages). k and v are then paged caches, as `flash_attn_with_kvcache` takes them, and
            cu_seqlens_k gives only their lengths.
    """
    scoring = Scoring(dropout_p, softmax_scale, softcap, alibi_slopes)
    sequences = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    with_lse = bool(return_attn_probs)
    if block_table is None:
        layout = _layouts.varlen(q, k, *sequences, causal, window_size, alibi_slopes)
        out, lse = _call.attend(layout, q, k, v, scoring, deterministic, with_lse)
    else:
        out, lse = _cache.attend_to_pages((q, k, v), sequences, block_table, causal, window_size, scoring, with_lse)
    return out if lse is None else _with_lse(out, lse)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func`, with k and v as one (tokens, 2, heads, head size) tensor."""
    k, v = _call.unpack("kv", kv, 2, Varlen.AXES)
    rest = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *rest)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func`, with q, k and v as one (tokens, 3, heads, head size) tensor."""
    q, k, v = _call.unpack("qkv", qkv, 3, Varlen.AXES)
    rest = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *rest)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes k and v into the caches in place, and attends to all that those then hold. It has no gradient.

    Args:
        k_cache, v_cache: (batch, capacity, heads, head size), or with a block table (pages, page size, heads, head
            size).
        rotary_cos, rotary_sin: (positions, channel pairs), by which q and k are rotated. The cache holds rotated keys.
        cache_seqlens: the keys that each sequence has before this call, which does not advance it. None is all.
        cache_batch_idx: the row of the caches that each sequence has.
        cache_leftpad: each sequence's first valid slot. cache_seqlens counts those before it too.
        block_table: (batch, pages for each sequence), the page numbers.
        num_splits: has no effect, since the split of the keys is chosen for the card.
        return_softmax_lse: return (output, the (batch, heads, length) log-sum-exp).
    """
    cache = _cache.cache_of(q, k_cache, v_cache, cache_seqlens, cache_batch_idx, block_table, None)
    new = _cache.NewTokens(k, v, rotary_cos, rotary_sin, rotary_interleaved)
    new.check(cache, cache_seqlens)
    mask, scoring = (
        _layouts.band(causal, window_size, cache.capacity()),
        Scoring(0.0, softmax_scale, softcap, alibi_slopes),
    )
    out, lse = _cache.attend(q, None, cache, cache_leftpad, new, mask, scoring, bool(return_softmax_lse))
    return out if lse is None else (out, _call.infinite_where_empty(lse))


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns (output, log-sum-exp, an empty tensor, rng_state) without autograd, for `_flash_attn_backward`."""
    layout = _layouts.dense(k, causal, (window_size_left, window_size_right))
    out, lse, rng_state = _call.forward(layout, q, k, v, Scoring(dropout_p, softmax_scale, softcap, alibi_slopes))
    return *_with_lse(out, lse), rng_state


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:
    """Fills dq, dk and dv, and returns rowsum(dout * out). In a ring, out and softmax_lse are those over all keys."""
    layout = _layouts.dense(k, causal, (window_size_left, window_size_right))
    scoring = Scoring(dropout_p, softmax_scale, softcap, alibi_slopes)
    return _call.backward(layout, dout, (q, k, v), out, softmax_lse, (dq, dk, dv), scoring, deterministic, rng_state)


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`_flash_attn_forward` for packed sequences. Of a sequence's keys, those from leftpad_k to seqused_k count."""
    scoring, window = Scoring(dropout_p, softmax_scale, softcap, alibi_slopes), (window_size_left, window_size_right)
    sequences = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    if block_table is not None:
        rest = block_table, causal, window, scoring, True, seqused_k, leftpad_k
        out, lse = _cache.attend_to_pages((q, k, v), sequences, *rest)
        return *_with_lse(out, lse), q.new_zeros(2, dtype=torch.int64)
    layout = _layouts.varlen(q, k, *sequences, causal, window, alibi_slopes, seqused_k=seqused_k, leftpad_k=leftpad_k)
    out, lse, rng_state = _call.forward(layout, q, k, v, scoring)
    return *_with_lse(out, lse), rng_state


def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> Tensor:
    """`_flash_attn_backward` for packed sequences. Tokens outside every sequence always get zeros."""
    scoring, window = Scoring(dropout_p, softmax_scale, softcap, alibi_slopes), (window_size_left, window_size_right)
    layout = _layouts.varlen(q, k, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal, window, alibi_slopes)
    return _call.backward(layout, dout, (q, k, v), out, softmax_lse, (dq, dk, dv), scoring, deterministic, rng_state)


# flash-attn has these as operators, so that they can be compiled. Ours can be compiled as they are.
_wrapped_flash_attn_forward = _flash_attn_forward
_wrapped_flash_attn_backward = _flash_attn_backward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward
