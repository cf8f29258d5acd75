"""Who serves a call, and what users are told about it."""

from contextlib import nullcontext

import pytest
import torch

import snugattn
from snugattn import _dispatch
from snugattn._backends import registry
from snugattn._core.problem import Inputs, Needs, Options, Problem
from snugattn._hardware import cards, devices

from support.caches import forget_plans
from support.new_fields import widened
from support.sites import operands, served


@pytest.fixture(autouse=True)
def no_pretence(monkeypatch):
    monkeypatch.delenv("SNUGATTN_PRETEND_GPU", raising=False)


def meta(size=64, dtype=torch.float16):
    return [torch.empty(2, 8, 256, size, dtype=dtype, device="meta", requires_grad=True)] * 3


@pytest.mark.parametrize("card", ["sm_61", "sm_70", "GTX 1080 Ti", "GTX 1660"])
@pytest.mark.parametrize(
    ("dtype", "backend"),
    [(torch.float16, "torch"), (torch.float32, "torch"), (torch.bfloat16, "torch"), (torch.float64, "tiled")],
)
def test_old_cards_get_a_plan_in_every_dtype(card, dtype, backend):
    decision = snugattn.explain(*meta(dtype=dtype), gpu=card)
    assert (decision.backend, decision.kernels) == (backend, ())
    assert any("no tensor" in reason for reason in decision.declined["triton"])
    assert ("torch" in decision.declined) == (backend == "tiled")


def test_a_decision_keeps_every_refusal_and_prints_them():
    decision = snugattn.explain(*meta(512, torch.bfloat16), gpu="1080ti", softcap=9.0, scale=-1.0)
    assert isinstance(decision, snugattn.Decision)
    assert str(decision).splitlines() == [
        "On GTX 1080 Ti (sm_61, 49,152 bytes of shared memory per block)",
        "served by tiled: matrix products over blocks of queries, with float32 operands and float32 scores",
        "declined by triton:",
        "  - Triton has no tensor-core code for sm_61",
        "declined by torch:",
        "  - it takes no softcap",
        "  - its kernels need a positive scale, not -1.0",
    ]


@pytest.mark.parametrize(
    ("dtype", "length", "backend"),
    [(torch.float32, 4096, "tiled"), (torch.float32, 256, "torch"), (torch.float16, 4096, "torch")],
)
def test_a_large_head_is_left_to_matmuls_where_they_are_faster(dtype, length, backend):
    """This card's matmuls would be in float32."""
    query = torch.empty(1, 1, length, 512, dtype=dtype, device="meta")
    assert snugattn.explain(query, query, query, gpu="1080ti").backend == backend


@pytest.mark.parametrize(
    ("card", "queries", "size", "declines"),
    [("H100", 7, 286, True), ("H100", 16, 286, False), ("H100", 7, 256, False), ("1080ti", 7, 286, False)],
)
def test_pytorch_is_not_given_a_few_float32_queries_with_a_large_head(card, queries, size, declines):
    query, key = (torch.empty(1, 3, length, size, device="meta") for length in (queries, 69))
    with pytest.raises(snugattn.Unsupported, match="more accurate") if declines else nullcontext():
        assert snugattn.explain(query, key, key, gpu=card, backend="torch").backend == "torch"


def test_explain_runs_nothing_and_agrees_with_the_call(device):
    with torch.device(device):
        inputs = operands(1, 2, 33, 33, 64, torch.float16)
    with served() as calls:
        decision = snugattn.explain(*inputs)
    assert not calls
    with served() as calls:
        snugattn.attention(*inputs)
    assert calls == {decision.backend: 1} == {"triton" if device == "cuda" else "torch": 1}


def test_a_pretended_card_is_planned_for(monkeypatch):
    monkeypatch.setenv("SNUGATTN_PRETEND_GPU", "T4")
    assert "T4 (sm_75, 65,536 bytes" in str(snugattn.explain(*meta()))


def test_forcing_a_back_end(monkeypatch):
    inputs = operands(1, 2, 8, 8, 8)
    monkeypatch.setenv("SNUGATTN_BACKEND", "tiled")
    with served() as calls:
        snugattn.attention(*inputs)
        snugattn.attention(*inputs, backend="torch")
    assert calls == {"tiled": 1, "torch": 1}
    with pytest.raises(snugattn.Unsupported, match=r"(?s)torch back end cannot.*positive scale, not -1.*dropout"):
        snugattn.attention(*inputs, backend="torch", dropout=0.5, scale=-1)
    with pytest.raises(snugattn.Unsupported, match=r"hopper back end cannot.*\n.*needs an sm_90 GPU"):
        snugattn.attention(*inputs, backend="hopper")


@pytest.mark.parametrize("backend", [*registry.NAMES, None])
@pytest.mark.parametrize("holder", [Options, Problem])
def test_a_feature_that_no_back_end_declares_is_refused(backend, holder):
    problem = Problem.of(Inputs(*meta()), Options(scale=0.1), Needs())

    def refusal(value):
        if holder is Options:
            new = problem._replace(options=widened(Options, "novelty")(*problem.options, value))
        else:
            new = widened(Problem, "novelty")(*problem, value)
        try:
            _dispatch.explain(new, devices.named("T4"), backend)
        except snugattn.Unsupported as error:
            return str(error)
        return ""

    assert "it takes no novelty" in refusal(3.0)
    assert "novelty" not in refusal(None)


def test_backward_is_settled_before_forward_runs():
    query, key, value = operands(1, 2, 8, 8, 8)
    snugattn.attention(query, key, value, backend="torch", return_lse=True)
    with served() as calls, pytest.raises(snugattn.Unsupported, match="no gradient for the log-sum-exp"):
        snugattn.attention(query.requires_grad_(), key, value, backend="torch", return_lse=True)
    assert not calls


def test_stats_is_a_copy():
    snugattn.attention(*operands(1, 1, 2, 2, 2))
    snugattn.stats().clear()
    assert snugattn.stats()


def test_the_cache_of_plans_is_bounded(monkeypatch):
    forget_plans(monkeypatch)
    monkeypatch.setattr(_dispatch, "_MOST_FAMILIES", 3)
    monkeypatch.setattr(_dispatch, "_MOST_GEOMETRIES", 5)
    for heads in range(1, 6):
        for keys in range(1, 20):
            snugattn.attention(*operands(1, heads, 1, keys, 2))
    assert [len(family.known) for family in _dispatch.families.values()] == [19 % 5] * 3


@pytest.mark.parametrize(
    ("typed", "card", "target"),
    [
        ("1080ti", "GTX 1080 Ti", "sm_61"),
        ("NVIDIA GeForce RTX 3060 Laptop GPU", "RTX 3060", "sm_86"),
        ("rtx4070 ti SUPER", "RTX 4070 Ti Super", "sm_89"),
        ("NVIDIA A100-SXM4-80GB", "A100", "sm_80"),
        ("NVIDIA A10G", "A10", "sm_86"),
        ("RTX A4000", "RTX A4000", "sm_86"),
        ("Quadro RTX 6000", "Quadro RTX 6000", "sm_75"),
        ("NVIDIA RTX 6000 Ada Generation", "RTX 6000 Ada", "sm_89"),
        ("Tesla T4", "T4", "sm_75"),
        ("AMD Radeon RX 7900 XTX", "RX 7900 XTX", "gfx1100"),
        ("sm86", "sm_86", "sm_86"),
        ("sm_90a", "sm_90", "sm_90"),
        ("12.0", "sm_120", "sm_120"),
        ("GFX90A", "gfx90a", "gfx90a"),
    ],
)
def test_cards_are_found_as_people_type_them(typed, card, target):
    found, architecture = cards.find(typed)
    assert (found, architecture.target) == (card, target)


def test_every_card_finds_itself():
    for architecture in cards.ARCHITECTURES.values():
        found = [cards.find(card) for card in architecture.cards]
        assert [(name, one.target) for name, one in found] == [(x, architecture.target) for x in architecture.cards]


def test_the_public_names():
    assert [name for name in dir(snugattn) if not name.startswith("_")] == sorted(snugattn.__all__)
    assert all(getattr(snugattn, name) for name in snugattn.__all__)
