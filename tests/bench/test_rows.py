"""The benchmark's rows: what they hold, and that the reference and PyTorch's contestants compute the same."""

import pytest
import torch

from snugattn._bench import contestants, measure, patterns, sparse_peers, workloads
from snugattn._bench.case import Case
from snugattn._bench.workloads import Workload

CPU = torch.device("cpu")
LIMIT = measure.ERROR_LIMITS["float32"]
ROWS = {row.name: row for row in (*workloads.ON_GPU, *workloads.MORE)}
FEW = Workload("few", 2, 4, 48, 48, 16, "float32", key_heads=2, causal=True)
OPTIONS = [{"softcap": 2.0}, {"sinks": True}, {"padding": True}]


@pytest.mark.parametrize("option", [*OPTIONS, {"prompt": (5, 16)}], ids=str)
def test_an_option_reaches_both_our_call_and_the_reference(option):
    case, without = Case(FEW._replace(**option), CPU), Case(FEW, CPU)
    assert case.error(case.training(contestants.ours(None)), every_head=True) < LIMIT
    assert case.error(without.training(contestants.ours(None)), every_head=False) > 0.05


def test_sinks_are_trained():
    case = Case(FEW._replace(sinks=True), CPU)
    assert case.training(contestants.ours(None))[-1].shape == (FEW.heads,)


@pytest.mark.parametrize("option", OPTIONS[:2], ids=str)
def test_pytorchs_attention_is_no_contestant_where_it_lacks_an_option(option):
    race = measure.race(FEW._replace(**option), CPU, 1)["training"]
    assert (race["fastest_peer"], race["stock_ratio"]) == (None, None)


@pytest.mark.parametrize("option", [{"padding": True}, {"causal": False, "prompt": (5, 16)}], ids=str)
def test_stock_gets_the_padding(option):
    case = Case(FEW._replace(**option), CPU)
    assert case.error(case.training(contestants.stock), every_head=True) < LIMIT


@pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:return_lse is deprecated")
@pytest.mark.parametrize("option", OPTIONS, ids=str)
def test_flex_attention_gets_each_option_and_varlen_attention_is_left_out(monkeypatch, option):
    compile_for_real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **_: compile_for_real(function, backend="eager"))
    case = Case(FEW._replace(**option), CPU)
    case.query, case.key, case.value = (x.detach() for x in (case.query, case.key, case.value))
    assert case.error(case.forward(sparse_peers.flex(case, None)), every_head=True) < LIMIT
    assert sparse_peers.varlen(case) is None


def test_a_prompts_bias_hides_its_unused_keys_alone():
    bias = Case(ROWS["flux-padded"]._replace(heads=1, head_size=8), CPU).bias
    assert bias.shape == (1, 1, 1, 4608)
    assert bias.flatten().nonzero().flatten().tolist() == [*range(77, 512)]


def test_the_packed_row_at_head_128_has_13_documents():
    assert len(patterns.pattern_of(ROWS["packed-128"], CPU).offsets) == 13 + 1


def test_large_heads_are_out_of_the_means():
    names = ("vae-512px", "wide-8-heads", "gemma-causal", "wan-480p", "flux-padded")
    assert [ROWS[name].in_means for name in names] == [False, False, True, True, True]
