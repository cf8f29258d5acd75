"""Chooses between Inductor's kernel and ours, for a call of PyTorch's `flex_attention` that is being compiled.

Our operator costs the host several times what Inductor's launch does. So we serve a call only with fused kernels, and
only if it is large and they take less GPU time, or if Inductor's kernel may not fit the card.
"""

from __future__ import annotations

import operator

import torch

from ... import _counts, _dispatch
from ..._backends.triton.heuristics import costs
from ..._compat import torch_internals, tracing
from ..._core.functions import recording
from ..._core.problem import Inputs, Needs, Options
from ..._hardware.cards import ARCHITECTURES
from .. import autograd, function_choice, stock_fallback

_LENGTH = 4096  # stands for the call's lengths, which may be symbols
_MOST_DECODED = 16  # queries. A step of decoding waits for the host or for memory, however many keys there are
_LEAST_WORK = 2 * function_choice.LEAST_WORK  # the operator's host time comes on top of the function's
_SMALL_HEAD = 64  # up to this head size, Inductor's kernel should fit, and ours are ahead with a mask alone
_A100 = ARCHITECTURES["sm_80"]


@torch_internals.constant_when_compiled
def _is_forced() -> bool:
    return bool(_dispatch.forced_name(None))


@torch_internals.constant_when_compiled  # so a call that is left counts as it is traced, and its graph gains nothing
def _left() -> bool:
    _counts.count(_counts.STOCK)
    return False


@torch_internals.constant_when_compiled
def _fuses(
    where: torch.device, dtype: torch.dtype, sizes: tuple[int, int], rule: str, score: str, *needs: bool
) -> bool:
    integers, floats = (len(x + y) for x, y in zip(*map(recording.number_places, (rule, score)), strict=True))
    options = Options(1.0, rule=rule, score=score, integers=(1,) * integers, floats=(1.0,) * floats)
    query, value = ((1, 1, _LENGTH, size) for size in sizes)
    return function_choice.fuses((query, query, value), dtype, options, Needs(*needs), stock_fallback.described(where))


@torch_internals.constant_when_compiled
def _least_work(where: torch.device, dtype: torch.dtype, sizes: tuple[int, int], has_score: bool) -> int | None:
    """The least B x H x Lq x Lk x D that we serve, or None if no call of this kind would gain."""
    device = stock_fallback.described(where)
    if max(sizes) > _SMALL_HEAD:
        if device.is_nvidia and device.shared_bytes < _A100.shared_bytes:  # Inductor gives it an A100's tiles
            return 0
        if not has_score:  # whether we are ahead depends on the mask, and with documents we are not
            return None
    return _LEAST_WORK // costs.slowness(dtype, device)


def is_ours(inputs: Inputs, options: Options) -> bool:
    """Whether we serve the call, as we do if a back end is forced. If not, it is counted as left to PyTorch."""
    if _is_forced():
        return True
    query, value = inputs.query, inputs.value
    batches, heads, queries, _ = query.shape
    sizes = operator.index(query.shape[3]), operator.index(value.shape[3])
    kind = query.device, query.dtype, sizes
    least = _least_work(*kind, bool(options.score))
    if least is None or not _fuses(*kind, options.rule, options.score, *autograd.needs_of(inputs)):
        return _left()
    # The lengths come last, since each question about a dynamic one adds a guard.
    if tracing.at_most(queries, _MOST_DECODED):
        return _left()
    if least > 0 and tracing.at_most(batches * heads * queries * value.shape[2] * sizes[0], least - 1):
        return _left()
    return True
