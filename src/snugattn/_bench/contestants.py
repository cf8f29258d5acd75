"""The ways to run a case: ours, PyTorch's kernels each forced in turn, and the plain formula."""

import contextlib
import io
import math
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from .._backends import registry
from .._compat.torch_internals import stock_attention
from .._core.precisions import EXACT, INT8
from .._counts import stats
from .._decision import Decision, Unsupported
from .._front.api import attention, explain
from .._front.kv_cache import attention_with_cache
from .._hardware import devices
from . import sparse_peers
from .case import Attend, Case

_PEERS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def lacks_flash(device: torch.device) -> bool:
    """Whether this is a card, real or pretended, on which PyTorch has only its memory-efficient and math kernels."""
    return 0 < devices.describe(device).capability < 80


def _kernels_of_the_card(case: Case) -> list[SDPBackend]:
    """The kernels that PyTorch has for this case on the card that is pretended, or else on the real one."""
    if lacks_flash(case.query.device):
        return [SDPBackend.MATH] + [SDPBackend.EFFICIENT_ATTENTION] * (case.query.dtype != torch.bfloat16)
    pretended = devices.describe(case.query.device).host is not None
    # cuDNN would use instructions that the pretended card lacks.
    return [SDPBackend.MATH, *(kernel for name, kernel in _PEERS.items() if name != "cudnn" or not pretended)]


def as_on_the_card(case: Case) -> contextlib.AbstractContextManager[object]:
    """A context in which `stock` has only the kernels that it would have on the pretended card."""
    pretended = devices.describe(case.query.device).host is not None
    return sdpa_kernel(_kernels_of_the_card(case)) if pretended else contextlib.nullcontext()


def _options(case: Case) -> dict[str, Any]:
    return {
        "mask": case.our_mask,
        "bias": case.bias,
        "dropout": case.workload.dropout,
        "softcap": case.workload.softcap,
        "sinks": case.sinks,
        "score": case.functions.score,
    }


def ours(backend: str | None, precision: str = EXACT) -> Attend:
    def attend(case: Case) -> Tensor:
        if case.cache is not None:
            return attention_with_cache(case.query, backend=backend, **case.cache)  # type: ignore[no-any-return]
        return attention(case.query, case.key, case.value, backend=backend, precision=precision, **_options(case))  # type: ignore[no-any-return]

    return attend


def served_by(case: Case, mode: str, backend: str | None = None) -> str:
    with torch.set_grad_enabled(mode == "training"):
        if case.cache is not None:
            before = stats()
            ours(backend)(case)
            return next(name for name, calls in stats().items() if calls > before.get(name, 0))
        return explain(case.query, case.key, case.value, backend=backend, **_options(case)).backend


def in_int8(case: Case, backend: str | None) -> Decision:
    """How the case's forward is served when int8 is permitted."""
    with torch.no_grad():
        return explain(case.query, case.key, case.value, backend=backend, precision=INT8, **_options(case))


def own_backend(case: Case, mode: str, default: str) -> str:
    """The name of the best back end for this case that does not borrow PyTorch's attention kernel."""
    if default == registry.HOPPER:
        return default
    try:
        return served_by(case, mode, registry.TRITON) if case.query.is_cuda else registry.TILED
    except Unsupported:
        return registry.TILED


def stock(case: Case) -> Tensor:
    """PyTorch's attention, with its own choice of kernel."""
    w = case.workload
    if w.is_beyond_stock:
        raise NotImplementedError("scaled_dot_product_attention has no softcap, sinks or functions")
    table = case.dense_mask if case.bias is None else case.bias
    if table is not None and not torch.is_grad_enabled():
        table = table.detach()  # cuDNN refuses a bias that requires a gradient, even when none is computed
    causal = w.causal and case.dense_mask is None
    return stock_attention(case.query, case.key, case.value, table, w.dropout, causal, enable_gqa=bool(w.key_heads))


def plain(case: Case) -> Tensor:
    """The plain formula, softmax(q @ k.mT) @ v. It takes quadratic memory, so it is shown but is not a peer."""
    return torch.softmax((case.query / math.sqrt(case.workload.head_size)) @ case.key.mT, -1) @ case.value


def runs(case: Case, mode: str, attend: Attend) -> bool:
    with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
        warnings.simplefilter("ignore")  # each refusal warns at length, and tuning prints
        try:
            getattr(case, mode)(attend)
        except RuntimeError:
            return False
    return True


def peers(case: Case, mode: str) -> dict[str, Attend]:
    """PyTorch's kernels that can run this case in this mode. Only its math back end has a JVP or double backward."""

    def forced(kernel: SDPBackend) -> Attend:
        def attend(case: Case) -> Tensor:
            with sdpa_kernel(kernel):
                return stock(case)

        return attend

    w = case.workload
    kernels = {"math": SDPBackend.MATH} if w.derivative else _PEERS
    found = {name: forced(kernel) for name, kernel in kernels.items() if kernel in _kernels_of_the_card(case)}
    if case.query.is_cuda and not lacks_flash(case.query.device):
        if w.is_sparse or w.function:
            found = sparse_peers.of(case)
        elif w.causal and (w.padding or w.is_beyond_stock):
            found |= sparse_peers.of(case)
    return {name: attend for name, attend in found.items() if runs(case, mode, attend)}
