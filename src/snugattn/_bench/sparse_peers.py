"""PyTorch's kernels that skip masked work: compiled FlexAttention, and varlen attention."""

from __future__ import annotations

import inspect
import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .case import Attend, Case
from .workloads import Workload


class FlexSettings(NamedTuple):
    block_size: int  # of its BlockMask
    forward: tuple[int, int, int, int]  # queries, keys, warps, stages
    backward: tuple[int, int, int, int]  # rows in a step of the main loop, rows that a CTA owns, warps, stages
    flags: tuple[str, ...] = ()


# FlexAttention's fastest settings on an H200 with torch 2.11, by the workload's block size. Its defaults are timed too.
_TUNED = {
    None: FlexSettings(64, (64, 64, 4, 3), (64, 64, 4, 3)),
    128: FlexSettings(128, (128, 64, 4, 3), (64, 64, 4, 3), ("ROWS_GUARANTEED_SAFE",)),
    32: FlexSettings(32, (32, 32, 1, 3), (32, 32, 1, 2), ("ROWS_GUARANTEED_SAFE",)),
}


# The same for the rows with a function, by head size. Which of two is faster depends on the function.
_TUNED_FOR_FUNCTIONS = {
    64: {"flex": _TUNED[None], "flex-128": FlexSettings(128, (128, 64, 4, 3), (32, 128, 4, 3))},
    128: {"flex": FlexSettings(64, (64, 64, 4, 3), (32, 64, 4, 3))},
}


def _tuned(w: Workload) -> dict[str, FlexSettings | None]:
    if not w.function:
        return {"flex": _TUNED.get(w.block_size)}
    # The promise fails in a neighbourhood, where a query may see nothing of its first tile.
    flags = () if w.function == "neighbourhood" else ("ROWS_GUARANTEED_SAFE",)
    return {name: one._replace(flags=flags) for name, one in _TUNED_FOR_FUNCTIONS.get(w.head_size, {}).items()}


def of(case: Case) -> dict[str, Attend]:
    """The peers of a case that has a pattern or a function, by name."""
    found = {name: settings and flex(case, settings) for name, settings in _tuned(case.workload).items()}
    found |= {"flex-default": flex(case, None), "varlen": varlen(case)}
    return {name: attend for name, attend in found.items() if attend}


def flex(case: Case, settings: FlexSettings | None) -> Attend:
    """Compiled FlexAttention, with these settings or else its defaults. Making the block mask is not timed."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    w, pattern, padding, functions = case.workload, case.pattern, case.mask, case.functions
    options: Any = {}
    size = settings.block_size if settings else 128

    def is_visible(batch: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
        assert pattern is not None
        return pattern.rule(i, j) if padding is None else pattern.rule(i, j) & padding[:, 0, 0][batch, j]

    def capped(score: Tensor, batch: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return torch.tanh(score / w.softcap) * w.softcap if w.softcap else score

    rule = functions.rule if pattern is None else is_visible
    batches = w.batches if padding is not None or functions.by_batch else None
    block_mask = rule and create_block_mask(rule, batches, None, w.queries, w.keys, case.query.device, size)
    if settings:
        step, owned, *rest = settings.backward
        options = dict(
            zip(("fwd_BLOCK_M", "fwd_BLOCK_N", "fwd_num_warps", "fwd_num_stages"), settings.forward, strict=True)
        )
        names = ("BLOCK_M1", "BLOCK_N1", "BLOCK_M2", "BLOCK_N2", "num_warps", "num_stages")
        options |= {f"bwd_{name}": n for name, n in zip(names, (step, owned, owned, step, *rest), strict=True)}
        options |= dict.fromkeys(settings.flags, True)

    arguments: Any = {"block_mask": block_mask, "enable_gqa": bool(w.key_heads), "kernel_options": options}
    arguments["score_mod"] = capped if w.softcap else functions.score

    def attend(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> Any:
        if sinks is None:
            return flex_attention(query, key, value, **arguments)
        output, lse = flex_attention(query, key, value, return_lse=True, **arguments)
        return (output * torch.sigmoid(lse - sinks[:, None])[..., None]).to(output.dtype)

    # A function's recompiles are limited, and past the limit FlexAttention would silently run unfused.
    attend.__code__ = attend.__code__.replace()
    # Its backward has no tile for blocks under 128 unless it may tune.
    compiled = torch.compile(attend, dynamic=False, fullgraph=True, options={"max_autotune": size < 128})
    return lambda case: compiled(case.query, case.key, case.value, case.sinks)


def varlen(case: Case) -> Attend | None:
    """PyTorch's varlen attention for causal documents or a sliding window, or None if it cannot run this case."""
    try:
        from torch.nn.attention.varlen import varlen_attn
    except ImportError:
        return None
    w = case.workload
    parameters = inspect.signature(varlen_attn).parameters
    if case.pattern is None or w.block_size or w.padding or w.is_beyond_stock or "window_size" not in parameters:
        return None
    offsets = case.pattern.offsets or [w.queries * batch for batch in range(w.batches + 1)]
    max_seqlen = max(stop - start for start, stop in itertools.pairwise(offsets))
    cu_seqlens = torch.tensor(offsets, dtype=torch.int32, device=case.query.device)
    options: Any = {"window_size": ((w.window or 0) - 1, 0)}
    if "enable_gqa" in parameters:
        options["enable_gqa"] = bool(w.key_heads)

    def attend(case: Case) -> Tensor:
        query, key, value = (x.transpose(1, 2).flatten(0, 1) for x in (case.query, case.key, case.value))
        output = varlen_attn(query, key, value, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, **options)
        assert isinstance(output, Tensor)
        return output.view(w.batches, -1, *output.shape[1:]).transpose(1, 2)

    return attend
