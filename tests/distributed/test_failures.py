"""When something is wrong, every rank is told, and none hangs."""

import os
import re

import pytest
import torch
import torch.distributed as dist

import snugattn
from snugattn import masks

from support.new_fields import add_field
from support.ranks import on_ranks
from support.sites import leaves, operands


def changes():
    """Bad calls, as (what rank 1 alone is given, the error, what it says)."""
    query, key, value = operands(1, 4, 6, 6, 8)
    same = "must be the same on every rank, got"

    def every(change):
        return {"query": change(query), "key": change(key), "value": change(value)}

    return [
        (every(lambda x: x.expand(2, -1, -1, -1)), ValueError, f"batch size {same} 1 on ranks 0, 2; 2 on rank 1"),
        (every(lambda x: x[:, :2]), ValueError, f"the number of heads {same} 4 on"),
        ({"key": key[:, :2], "value": value[:, :2]}, ValueError, f"key heads {same}"),
        (every(lambda x: x[..., :4]), ValueError, f"the head size {same}"),
        ({"value": value[..., :4]}, ValueError, f"the value's head size {same}"),
        (every(torch.Tensor.half), ValueError, f"dtype {same} torch.float32 on ranks 0, 2; torch.float16 on rank 1"),
        ({"key": leaves(key)[0]}, ValueError, f"which inputs need a gradient {same}"),
        ({"mask": masks.Causal()}, ValueError, f"mask {same} None on ranks 0, 2; Causal"),
        *(({name: 0.5}, ValueError, f"{name} {same}") for name in ("scale", "softcap", "return_lse")),
        ({"backend": "tiled"}, ValueError, f"backend {same}"),
        ({"precision": "int8"}, ValueError, f"precision {same} exact on ranks 0, 2; int8 on rank 1"),
        ({"precision": "int4"}, ValueError, "precision must be 'exact' or 'int8', got 'int4'"),
        ({"strategy": "ring"}, ValueError, f"strategy {same}"),
        ({"strategy": "star"}, ValueError, "strategy must be 'ring', 'all_to_all' or None, got 'star'"),
        ({"value": value[:, :, :5]}, ValueError, "value must have the key's batch size, heads and length"),
        ({"query": None}, TypeError, "query must be a tensor, got NoneType"),
        (every(lambda x: x.to("meta")), ValueError, "a device that the group serves"),
        ({"dropout": 0.1}, ValueError, "dropout is not supported"),
        *(({name: torch.zeros(4)}, ValueError, f"{name} is not supported") for name in ("bias", "alibi", "sinks")),
        ({"mask": masks.Causal() & masks.KeyLengths([3])}, ValueError, "mask must be Causal, .* got KeyLengths"),
        ({"mask": torch.ones(6, 6) > 0}, ValueError, "mask must be Causal, .* got Tensor"),
        ({"é" * 3000: True}, TypeError, "distributed attention takes the options mask, "),
    ]


def disagree(rank):
    usual = dict(zip(("query", "key", "value"), operands(1, 4, 6, 6, 8), strict=True))
    for change, error, message in changes():
        with pytest.raises(error, match=message):
            snugattn.distributed.attention(**usual | (change if rank == 1 else {}))
    with pytest.raises(snugattn.Unsupported, match="no softcap"):  # rank 0 has nothing to refuse
        snugattn.distributed.attention(*operands(1, 4, rank, rank, 8), backend="torch", softcap=1.0)
    with pytest.raises(ValueError, match=r"forward mode and torch\.func are not supported"):
        torch.func.jvp(snugattn.distributed.attention, (*usual.values(),), (*usual.values(),))
    for record in ("Inputs", "Options"):
        with pytest.MonkeyPatch.context() as monkeypatch:
            add_field(monkeypatch, record, "novelty")
            with pytest.raises(ValueError, match="novelty is not supported in distributed attention"):
                snugattn.distributed.attention(**usual)
    alone = dist.new_group([0])
    with pytest.raises(*((ValueError,) if rank else (TypeError,)), match="group must"):
        snugattn.distributed.attention(**usual, group=alone if rank else "world")
    return snugattn.distributed.attention(**usual, dropout=0.0, bias=None).shape  # the group still works


def test_ranks_that_disagree_all_raise():
    assert on_ranks(3, disagree) == [(1, 4, 6, 8)] * 3


def lose_a_rank(rank, strategy, how, group):
    """Rank 1 dies or stalls between forward and backward. The others return their error."""
    output = snugattn.distributed.attention(*leaves(*operands(1, 3, 6, 6, 8)), group=group, strategy=strategy)
    dist.barrier()
    if rank == 1:
        if how == "stalls":
            dist.barrier()  # until the others have given up
        os._exit(1)
    with pytest.raises(RuntimeError) as caught:
        output.sum().backward()
    if how == "stalls":
        dist.barrier()
    return str(caught.value)


@pytest.mark.parametrize(("strategy", "how"), [("ring", "dies"), ("all_to_all", "dies"), ("ring", "stalls")])
def test_a_lost_rank_ends_the_others(strategy, how):
    first, lost, last = on_ranks(3, lose_a_rank, strategy, how, timeout=5)
    assert lost is None
    # Gloo words a timeout in two ways, and a rank that gives up closes its connections to the others.
    assert all(re.search("Connection|Timed out|timeout", message) for message in (first, last)), (first, last)
    assert bool(re.search("Timed out|timeout", first + last)) == (how == "stalls"), (first, last)


def test_without_a_group():
    with pytest.raises(ValueError, match="start the program with torchrun"):
        snugattn.distributed.attention(*operands(1, 2, 3, 3, 4))
