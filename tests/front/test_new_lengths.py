"""New lengths replay an earlier call's planning. They must get the very launches that planning anew would give."""

import random
from collections import Counter

import pytest
import torch

import snugattn
from snugattn import _dispatch, masks
from snugattn._core import symbolic
from snugattn._core.symbolic import map_leaves

from support.recording import python_calls, record_launches
from support.sites import served
from support.versions import needs_gluon

HALF = torch.float16

OPTIONS = {
    "plain": lambda *_: {},
    "causal": lambda *_: {"mask": masks.Causal("bottom_right")},
    "window": lambda *_: {"mask": masks.Window(127, 0)},
    "padding": lambda b, q, k: {"mask": torch.empty(b, 1, 1, k, dtype=torch.bool), "dropout": 0.1},
    "dense": lambda b, q, k: {"mask": torch.empty(q, k, dtype=torch.bool)},
    "bias": lambda b, q, k: {"bias": torch.empty(1, 8, q, k, dtype=HALF)},
    "lengths": lambda b, q, k: {"mask": masks.KeyLengths([k] * b) & masks.Causal()},
    "scores": lambda *_: {"softcap": 9.0, "alibi": torch.ones(8), "sinks": torch.ones(8), "return_lse": True},
}


def empty_operands(batches, queries, keys, *, size=64, key_heads=2, token_major=True, trained=False):
    def empty(heads, length):
        if token_major:
            return torch.empty(batches, length, heads, size, dtype=HALF).transpose(1, 2).requires_grad_(trained)
        return torch.empty(batches, heads, length, size, dtype=HALF).requires_grad_(trained)

    return empty(8, queries), empty(key_heads, keys), empty(key_heads, keys)


def layout(leaf):
    return (leaf.shape, leaf.stride(), leaf.dtype) if isinstance(leaf, torch.Tensor) else leaf


@pytest.fixture(autouse=True)
def unfilled():
    torch.use_deterministic_algorithms(False)  # filling these buffers would take all the time


@needs_gluon
@pytest.mark.parametrize("card", ["H100", "RTX 3060"])
@pytest.mark.parametrize("name", [*OPTIONS, "packed"])
def test_a_replayed_plan_launches_what_a_new_one_does(monkeypatch, card, name):
    launches, draw, replays = record_launches(monkeypatch, card), random.Random(name), 0
    calls = Counter()
    for turn in range(48):
        if turn % 4 == 0:  # a new neighbourhood, in which some calls take the same branches
            settings = {"size": draw.choice([40, 128]), "token_major": draw.random() < 0.7, "trained": turn % 8 == 0}
            centre = draw.choice([1, 2, 9]), draw.choice([1, 1, 30, 200, 1024]), draw.choice([77, 128, 600, 2048])
        batches, queries, keys = (n + draw.choice([0, 0, 1, 2, n // 8, n // 2]) * (n > 1) for n in centre)
        if name == "packed":
            cuts = [[n * part // batches for part in range(batches + 1)] for n in (queries, keys)]
            batches, options = 1, {"mask": masks.Packed(*cuts)}
        else:
            options = OPTIONS[name](batches, queries, keys)
        options |= {"scale": draw.choice([0.125, draw.random(), draw.random(), -1e60])} if turn % 3 else {}
        options |= {"dropout": draw.choice([0.1, draw.random(), 1])} if "dropout" in options else {}
        inputs, found = empty_operands(batches, queries, keys, **settings), []
        traces = sum(len(family.traces) for family in _dispatch.families.values())
        for families in (_dispatch.families, {}):
            with monkeypatch.context() as patch, served() as these:
                patch.setattr(_dispatch, "families", families)
                torch.manual_seed(0)
                output = snugattn.attention(*inputs, **options)
                output = output[0] if isinstance(output, tuple) else output
                if settings["trained"]:
                    torch.autograd.grad(output, inputs, output)
            found.append((map_leaves(tuple(launches), layout), layout(output)))
            launches.clear()
            calls += these
        assert found[0][0]
        assert found[0] == found[1]
        replays += traces == sum(len(family.traces) for family in _dispatch.families.values())
    assert replays >= 5
    assert bool(calls["hopper"]) == (card == "H100" and name in ("plain", "causal", "window", "lengths", "packed"))


@needs_gluon
@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("trained", [False, True])
def test_a_call_runs_little_python(monkeypatch, name, trained):
    """Planning runs over 500 functions."""
    record_launches(monkeypatch, "H100")

    shared = OPTIONS[name](8, 1, 601)

    def calls(keys):
        inputs = empty_operands(8, 500 if trained else 1, keys, trained=trained)
        options = OPTIONS[name](8, 1, keys) if name in ("padding", "dense", "bias") else shared
        return [len(python_calls(lambda: snugattn.attention(*inputs, **options))) for _ in range(2)]

    calls(601)
    new, repeated = calls(602)
    assert repeated <= (20 if name in ("plain", "causal", "window") else 40)
    assert new <= repeated + 12


@needs_gluon
def test_a_long_generation_is_planned_a_few_times_and_evicts_nothing(monkeypatch):
    launches = record_launches(monkeypatch, "H100")
    prompt, (query, *cache) = empty_operands(2, 99, 99), empty_operands(2, 1, 5000)
    snugattn.scaled_dot_product_attention(*prompt, enable_gqa=True)
    for keys in range(100, 5000):
        snugattn.scaled_dot_product_attention(query, *(x[:, :, :keys] for x in cache), enable_gqa=True)
        launches.clear()
    assert sum(len(family.traces) for family in _dispatch.families.values()) < 20
    assert "replay" not in python_calls(lambda: snugattn.scaled_dot_product_attention(*prompt, enable_gqa=True))


def test_a_scale_or_a_dropout_that_changes_is_not_planned_anew_but_is_still_checked():
    inputs = torch.randn(3, 1, 2, 9, 4)
    snugattn.attention(*inputs, scale=0.1, dropout=0.1)
    assert "new_route" not in python_calls(lambda: snugattn.attention(*inputs, scale=0.2, dropout=0.3))
    for name, value in (("scale", torch.inf), ("scale", torch.nan), ("dropout", 1.5), ("dropout", torch.nan)):
        with pytest.raises(ValueError, match=name):
            snugattn.attention(*inputs, **{"dropout": 0.1, name: value})


def test_a_trace_holds_where_its_branches_do():
    def rule(length, size):
        tiles, rest = divmod(length, size)
        return (max(round(1.5 * tiles), 2), -rest) if rest else (len(range(tiles)), 0)

    cases = [(length, size) for length in range(1, 40) for size in (4, 7)]
    for traced in cases:
        trace = symbolic.Trace([traced])
        replay = trace.function(rule(*trace.inputs[0]))
        assert replay([traced]) == rule(*traced)
        assert all(replay([case]) in (None, rule(*case)) for case in cases)
    assert replay([(1000, 7)]) == rule(1000, 7)
    with pytest.raises(AssertionError, match="beyond its trace"):
        trace.inputs[0][0] + 1
