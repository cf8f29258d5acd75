"""Whether our fused kernels would serve a call that is being compiled. `tiled` is slower than Inductor's kernel."""

from __future__ import annotations

import operator

import torch

from ... import _counts, _dispatch
from ..._backends import registry
from ..._backends.triton.heuristics import kernel_choice
from ..._compat import torch_internals, tracing
from ..._core.functions import recording
from ..._core.problem import Inputs, Layout, Needs, Options, Problem
from .. import autograd, stock_fallback

_LENGTH = 4096  # stands for the call's lengths, which may be symbols
_MOST_DECODED = 16  # queries. A step of decoding waits for the host, which Inductor's own launch costs less


def _problem(dtype: torch.dtype, sizes: tuple[int, int], rule: str, score: str, needs: Needs) -> Problem:
    query, value = (Layout((1, 1, _LENGTH, size), (_LENGTH * size, _LENGTH * size, size, 1), dtype) for size in sizes)
    integers, floats = (len(x + y) for x, y in zip(*map(recording.number_places, (rule, score)), strict=True))
    options = Options(1.0, rule=rule, score=score, integers=(1,) * integers, floats=(1.0,) * floats)
    deterministic = any(needs) and torch_internals.is_deterministic()
    tf32 = dtype == torch.float32 and torch_internals.allows_tf32()
    return Problem(query, query, value, None, (), 0, False, False, 0, 0, options, needs, deterministic, tf32)


@torch_internals.constant_when_compiled
def _is_forced() -> bool:
    return bool(_dispatch.forced_name(None))


@torch_internals.constant_when_compiled  # so a call that is left counts as it is traced, and its graph gains nothing
def _left() -> bool:
    _counts.count(_counts.STOCK)
    return False


@torch_internals.constant_when_compiled
def _takes(
    where: torch.device, dtype: torch.dtype, sizes: tuple[int, int], rule: str, score: str, *needs: bool
) -> bool:
    if _is_forced():
        return True
    problem, device = _problem(dtype, sizes, rule, score, Needs(*needs)), stock_fallback.described(where)
    return (
        not kernel_choice.has_large_head(problem) and _dispatch.accepts(registry.TRITON, problem, device)
    ) or _left()


def takes(inputs: Inputs, options: Options) -> bool:
    """Whether `triton` would fuse such a call, or a back end is forced. If not, it is counted as left to PyTorch."""
    query = inputs.query
    if tracing.at_most(query.shape[2], _MOST_DECODED) and not _is_forced():
        return _left()
    sizes = operator.index(query.shape[3]), operator.index(inputs.value.shape[3])
    return _takes(query.device, query.dtype, sizes, options.rule, options.score, *autograd.needs_of(inputs))
