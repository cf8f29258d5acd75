"""`snugattn.distributed.attention`: validates a rank's call, has the ranks agree on it, and picks the strategy."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import _dispatch
from .._compat import tracing
from .._core import features
from .._core.problem import Inputs, Needs, Options, Problem
from .._core.visibility import OPEN, Band
from .._front import api, arguments, autograd
from .._masks.bands import Causal, Window
from .._masks.base import Mask, resolve
from . import agreement, all_to_all, ring
from .agreement import AgreedCall
from .communicator import Communicator

_STRATEGIES = {"all_to_all": all_to_all.attend, "ring": ring.attend}
_OPTIONS = ("scale", "softcap", "return_lse", "precision")  # the fields of `Options` that are served, besides the band
_SERVED = frozenset((*_OPTIONS, features.CAUSAL, features.WINDOW))
_TAKEN = ("mask", *_OPTIONS, "backend")
_DEFAULTS: dict[str, Any] = api.attention.__kwdefaults__  # type: ignore[assignment]


def _unsupported(name: str) -> ValueError:
    return ValueError(f"{name} is not supported in distributed attention, which takes {', '.join(_TAKEN)}")


def _band(mask: object) -> Band:
    if mask is None:
        return OPEN
    for term in mask._terms() if isinstance(mask, Mask) else (mask,):
        if not isinstance(term, (Causal, Window)):
            raise ValueError(f"mask must be Causal, Window or both in distributed attention, got {type(term).__name__}")
    return resolve(mask, (1, 1, 2, 2), None).band  # type: ignore[arg-type]  # the same at any greater lengths


def _normalise(operands: tuple[Tensor, ...], strategy: object, given: dict[str, Any]) -> tuple[Inputs, Options]:
    if strategy not in (None, *_STRATEGIES):
        raise ValueError(f"strategy must be 'ring', 'all_to_all' or None, got {strategy!r}")
    for name, value in given.items():
        if name not in _DEFAULTS:
            raise TypeError(f"distributed attention takes the options {', '.join(_TAKEN)}, got {name}")
        if name not in _TAKEN and (isinstance(value, Tensor) or value != _DEFAULTS[name]):
            raise _unsupported(name)
    if tracing.is_transformed():
        raise ValueError("forward mode and torch.func are not supported in distributed attention")
    for name, operand in zip(("query", "key", "value"), operands, strict=True):
        if hasattr(operand, "to_local"):
            raise TypeError(f"{name} must be this rank's shard, got a DTensor; pass {name}.to_local()")
    _dispatch.check_name("backend", given.get("backend"))
    inputs, options = arguments.normalise(*operands, **{name: given[name] for name in _OPTIONS if name in given})
    if unknown := features.of_call(inputs, options) - _SERVED:
        raise _unsupported(min(unknown))
    return inputs, options._replace(band=_band(given.get("mask")))


def _shared(inputs: Inputs, options: Options, needs: Needs, given: dict[str, Any]) -> dict[str, object]:
    """What must be the same on every rank, under the names that an error message uses."""
    query, key, value = inputs.query, inputs.key, inputs.value
    return {
        "the batch size": query.shape[0],
        "the number of heads": query.shape[1],
        "the number of key heads": key.shape[1],
        "the head size": query.shape[3],
        "the value's head size": value.shape[3],
        "the dtype": query.dtype,
        "the kind of device": query.device.type,
        "which inputs need a gradient": [name for name, needed in needs._asdict().items() if needed],
        "mask": given.get("mask"),
        "the mask's band": options.band,  # in case its text was cut short
        **{name: getattr(options, name) for name in _OPTIONS},
        "backend": _dispatch.forced_name(given.get("backend")),
    }


def _check_backend(call: AgreedCall, inputs: Inputs) -> None:
    """Checks a forced back end against the whole sequence, so that even a rank with an empty shard refuses."""
    shards = (inputs.query, call.queries), (inputs.key, call.keys), (inputs.value, call.keys)
    q, k, v = (x.new_empty((*x.shape[:2], sum(lengths), x.shape[3]), device="meta") for x, lengths in shards)
    _dispatch.check_forced(Problem.of(Inputs(q, k, v), call.options, call.needs), inputs.query.device, call.backend)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def attention(
    query: Tensor, key: Tensor, value: Tensor, *, group: Any = None, strategy: str | None = None, **options: Any
) -> Any:
    """This rank's shard of `snugattn.attention` over the sequence that all the ranks' shards make, in rank order.

    Every rank of the group must make the call, and its backward. Shards may have any lengths, 0 included.

    Args:
        query: (B, H, this rank's queries, D).
        key: (B, Hkv, this rank's keys, D).
        value: (B, Hkv, this rank's keys, Dv).
        group: a `torch.distributed` process group; by default, all ranks.
        strategy: "all_to_all" or "ring". By default the former, if the number of ranks divides H.
        options: `mask` (`Causal`, `Window` or both, over the whole sequence), `scale`, `softcap`, `return_lse`,
            `backend` and `precision`, as for `snugattn.attention`.

    Raises:
        ValueError, TypeError: on every rank, if any rank's arguments are invalid or the ranks disagree.
    """
    comm = Communicator(group)
    try:
        inputs, normalised = _normalise((query, key, value), strategy, options)
        comm.check_carries(query.device)
    except (TypeError, ValueError) as error:
        agreement.report(comm, error, query)
        raise
    needs = autograd.needs_of(inputs)
    shared = _shared(inputs, normalised, needs, options) | {"strategy": strategy}
    lengths = agreement.agree(comm, shared, (query.shape[2], key.shape[2]), query)
    call = AgreedCall(
        comm, [pair[0] for pair in lengths], [pair[1] for pair in lengths], normalised, needs, options.get("backend")
    )
    if shared["backend"]:
        _check_backend(call, inputs)
    strategy = strategy or ("all_to_all" if query.shape[1] % comm.size == 0 else "ring")
    output, lse = _STRATEGIES[strategy](call, inputs.query, inputs.key, inputs.value)
    if value.shape[3] == 0:
        output = output[..., :0]
    return output if lse is None else (output, lse)
