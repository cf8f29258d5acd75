"""The all-to-all strategy (Ulysses).

Each rank trades its tokens of every head for every token of some heads, attends, and trades back.
"""

from __future__ import annotations

from torch import Tensor

from .._core.problem import Inputs
from .._front import autograd
from .agreement import AgreedCall
from .redistribute import Exchange, Partition, consecutive_slices, redistribute
from .stripes import lengths_of

_ALL = slice(None)


def _trade(call: AgreedCall, tensor: Tensor, heads: list[int], lengths: list[int]) -> Exchange:
    """The exchange from shards of tokens to shards of heads, with so many of each for each rank."""
    own = Partition(sum(heads), lengths[call.comm.rank], [(run, _ALL) for run in consecutive_slices(heads)])
    whole = Partition(heads[call.comm.rank], sum(lengths), [(_ALL, run) for run in consecutive_slices(lengths)])
    return Exchange(own, whole, (tensor.shape, tensor.stride()))


def attend(call: AgreedCall, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor | None]:
    ranks, key_heads = call.comm.size, key.shape[1]
    group = query.shape[1] // key_heads if key_heads else 1
    # A key head whose query heads go to several ranks is copied, as few times as lets the ranks have equal shares.
    copies = next((n for n in range(1, group) if group % n == 0 and key_heads * n % ranks == 0), max(group, 1))
    if copies > 1:
        key, value = (x.repeat_interleave(copies, 1) for x in (key, value))
    shares = lengths_of(key.shape[1], ranks)
    of_queries = _trade(call, query, [share * (group // copies) for share in shares], call.queries)
    of_keys = _trade(call, key, shares, call.keys)
    whole = Inputs(*redistribute(call.comm, (of_queries, of_keys, of_keys), query, key, value))
    output, lse = redistribute(
        call.comm, [of_queries.inverse()] * 2, *autograd.attend(whole, call.options, call.backend)
    )
    return output, lse
