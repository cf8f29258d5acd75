"""A function's results follow all that it uses, at every call, and what is unchanged is not made again."""

import pickle

import pytest
import torch

import snugattn
from snugattn import masks
from snugattn._backends.tiled import rule_cells
from snugattn._backends.triton.passes import kept_lists
from snugattn._backends.triton.variant import LISTS

from support.functions import grid
from support.recording import record_launches
from support.sites import Site, needs_interpreter, operands
from support.versions import needs_triton

HALF = torch.float16
REACH = 9  # a global, as a script would have


def assert_as_dense(site, inputs, rule, **options):
    dense = rule(*grid((*inputs[0].shape[:3], inputs[1].shape[2])))
    found, right = (site.attention(*inputs, mask=mask, **options) for mask in (masks.Function(rule), dense))
    torch.testing.assert_close(found, right, atol=2e-3, rtol=2e-3)


def test_a_captured_tensor_is_read_at_every_call_however_it_was_changed(own_site):
    length = 130 if own_site.device == "cpu" else 2000
    inputs, documents = (
        operands(1, 1 if own_site.device == "cpu" else 16, length, length, 16, HALF),
        torch.zeros(length),
    )

    def rule(batch, head, i, j):
        return documents[i] == documents[j]

    for step in (64, 100, length):
        documents.data.copy_(torch.arange(length) // step)  # which no version counter sees
        assert_as_dense(own_site, inputs, rule)


def test_a_function_follows_its_globals_its_closure_and_its_code(own_site, monkeypatch):
    inputs, stride = operands(1, 1, 70, 70, 16, HALF), 2

    def rule(batch, head, i, j):
        return ((i - j).abs() < REACH) & (j % stride == 0)

    assert_as_dense(own_site, inputs, rule)
    monkeypatch.setitem(globals(), "REACH", 66)
    assert_as_dense(own_site, inputs, rule)
    stride = 3
    assert_as_dense(own_site, inputs, rule)
    rule.__code__ = (lambda batch, head, i, j: j + stride > i).__code__
    assert_as_dense(own_site, inputs, rule)


def test_backward_has_what_forward_had(own_site):
    inputs = [x.requires_grad_() for x in operands(1, 1, 40, 40, 16, HALF)]
    gain, limits = 0.5, torch.arange(40)

    def attend():
        mask = masks.Function(lambda batch, head, i, j: j <= limits[i])
        return own_site.attention(*inputs, mask=mask, score=lambda score, *_: score.tanh() * gain)

    right, output = torch.autograd.grad(attend().sum(), inputs), attend()
    gain = 3.0
    limits.fill_(5)
    attend()
    torch.testing.assert_close(torch.autograd.grad(output.sum(), inputs), right, atol=0, rtol=0)


def test_a_learnt_tensor_that_changes_before_backward_is_an_error():
    inputs, table = operands(1, 1, 8, 8, 4), torch.randn(8, requires_grad=True)
    output = snugattn.attention(*inputs, score=lambda score, batch, head, i, j: score * table[j])
    with torch.no_grad():
        table += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


def test_tensors_from_inference_mode_can_be_trained_with(own_site):
    with torch.inference_mode():
        groups, shifts = torch.arange(20) // 6, torch.randn(20)
        options = {
            "mask": masks.Function(lambda batch, head, i, j: groups[i] >= groups[j]),
            "score": lambda score, batch, head, i, j: score + shifts[j],
        }
    query, key, value = operands(1, 1, 20, 20, 16, HALF)
    (found,) = torch.autograd.grad(own_site.attention(query.requires_grad_(), key, value, **options).sum(), query)
    dense = {"mask": groups[:, None] >= groups, "bias": shifts.clone()}
    torch.testing.assert_close(found, own_site.run(query, key, value, **dense)["query"], atol=2e-3, rtol=2e-3)


def train(length, window, table):
    inputs = [x.requires_grad_() for x in operands(2, 8, length, length, 64, HALF)]
    mask = masks.Function(lambda batch, head, i, j: (i - j < window) & (i * length + j >= 0))
    output = snugattn.attention(*inputs, mask=mask, score=lambda s, b, h, i, j: s / (0.1 * window) + table[i - j])
    output.backward(output)


@needs_triton
@pytest.mark.parametrize("card", ["RTX 3060", "H100"])
def test_new_lengths_numbers_and_tensors_need_no_new_kernel(monkeypatch, card):
    launches = record_launches(monkeypatch, card)
    train(700, 9, torch.randn(1399, requires_grad=True))
    builds = {build for build, *_ in launches}
    for length, window in ((20, 3), (129, 50), (1024, 1000), (4097, 1)):
        train(length, window, torch.randn(4 * length)[::2].requires_grad_())
    assert {build for build, *_ in launches} == builds


@needs_triton
def test_lists_are_built_once_for_a_rule_and_its_lengths(monkeypatch):
    launches, table = record_launches(monkeypatch, "RTX 3060"), torch.randn(9)
    monkeypatch.setattr(kept_lists, "_kept", type(kept_lists._kept)())

    def builds_lists(*arguments):
        launches.clear()
        train(*arguments, table)
        return any(build.role in LISTS for build, *_ in launches)

    calls = (700, 9), (700, 9), (701, 9), (700, 8), (700, 9), (701, 9)
    assert [builds_lists(*call) for call in calls] == [True, False, True, True, False, False]


@needs_interpreter
def test_lists_are_built_again_only_after_a_change(monkeypatch):
    from triton.runtime.interpreter import InterpreterBuilder

    builds, barrier = [], InterpreterBuilder.create_barrier  # which only a builder that has work to do reaches
    monkeypatch.setattr(InterpreterBuilder, "create_barrier", lambda *given: builds.append(1) or barrier(*given))
    inputs = operands(1, 1, 65, 65, 16, HALF)

    def builds_lists(limit):
        builds.clear()
        limits = torch.tensor([limit])
        Site("cpu", "triton").attention(*inputs, mask=masks.Function(lambda batch, head, i, j: j < limits[batch]))
        return bool(builds)

    assert [*map(builds_lists, (0, 0, 5, 5, 0))] == [True, False, True, False, True]


@needs_triton
def test_lists_whose_launch_failed_do_not_count_as_built(monkeypatch):
    monkeypatch.setattr(kept_lists, "_kept", type(kept_lists._kept)())

    def builds():
        return kept_lists.lists_for("a rule", (4,), 8, (), torch.device("cpu"), 1)[3]

    next(builds())
    assert (len([*builds()]), len([*builds()])) == (1, 0)


def test_tiled_finds_its_cells_once_for_each_value(monkeypatch):
    found, find = [], rule_cells._find
    monkeypatch.setattr(rule_cells, "_find", lambda *given: found.append(1) or find(*given))
    inputs, counts = operands(1, 1, 131, 131, 4), []
    for limit in (70, 70, 3):
        limits = torch.tensor([limit])
        snugattn.attention(*inputs, mask=masks.Function(lambda batch, head, i, j, limits=limits: j < limits[batch]))
        counts.append(len(found))
    assert counts == [1, 1, 2]


def sees_evens(batch, head, query, key):
    return key % 2 == 0


def test_masks_with_functions_are_pickled_by_public_names():
    mask = ~masks.Window(1, 1) & (masks.Function(sees_evens) | masks.Causal())
    stored = pickle.dumps(mask)
    assert b"snugattn._" not in stored
    assert torch.equal(pickle.loads(stored).to_dense(9, 9), mask.to_dense(9, 9))


def documents_of(step, length=2048):
    return torch.arange(length, device="cuda") // step


@pytest.mark.gpu
@pytest.mark.parametrize("warm", [True, False])
def test_a_replay_sees_new_values_and_eager_calls_do_not_disturb_it(warm):
    with torch.device("cuda"):
        inputs, documents = operands(2, 16, 2048, 2048, 64, HALF), documents_of(300)

    def attend(numbers):
        return snugattn.attention(*inputs, mask=masks.Function(lambda batch, head, i, j: numbers[i] == numbers[j]))

    attend(documents)
    if not warm:
        kept_lists._kept.clear()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outputs = attend(documents), attend(documents // 2)
    for step in (300, 1000, 64):
        documents.copy_(documents_of(step))
        attend(documents_of(17))
        graph.replay()
        for output, numbers in zip(outputs, (documents, documents // 2), strict=True):
            right = snugattn.attention(*inputs, mask=numbers[:, None] == numbers)
            torch.testing.assert_close(output, right, atol=2e-3, rtol=2e-3)


@pytest.mark.gpu
def test_compiled_cuda_graphs_train_with_functions():
    with torch.device("cuda"):
        inputs, table = operands(2, 16, 2048, 2048, 64, HALF), torch.randn(4096, requires_grad=True)

    def loss(numbers):
        mask = masks.Function(lambda batch, head, i, j: numbers[i] == numbers[j])
        return (
            snugattn.attention(*inputs, mask=mask, score=lambda s, b, h, i, j: s + table[i - j]).float().square().sum()
        )

    compiled = torch.compile(loss, mode="reduce-overhead", fullgraph=True)
    for step in (300, 1000, 64, 500):
        found, right = (torch.autograd.grad(run(documents_of(step)), table)[0].clone() for run in (compiled, loss))
        torch.testing.assert_close(found, right, atol=1e-2, rtol=1e-2)


@pytest.mark.gpu
def test_a_call_with_functions_never_waits_for_the_gpu():
    with torch.device("cuda"):
        inputs, table = operands(2, 16, 2048, 2048, 64, HALF), torch.randn(4096, requires_grad=True)
    for mode, step in (("default", 300), ("error", 100)):
        numbers = documents_of(step)
        mask = masks.Function(lambda batch, head, i, j, numbers=numbers: numbers[i] == numbers[j]) | masks.Window(3, 3)
        torch.cuda.set_sync_debug_mode(mode)
        try:
            output = snugattn.attention(*inputs, mask=mask, score=lambda s, b, h, i, j: s + table[i - j])
            output.backward(output)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert table.grad.abs().sum() > 0
