"""What score and mask functions may do, what they mean, and the errors for what they may not."""

import math

import numpy as np
import pytest
import torch

import snugattn
from snugattn import masks

from support.caches import forget_plans
from support.functions import Formula, grid
from support.recording import record_launches
from support.sites import operands
from support.versions import needs_triton

HALF = torch.float16
TABLE = torch.randn(4, 9)


class StraightThrough(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.round())
    backward = staticmethod(lambda ctx, gradient: gradient)


@pytest.mark.parametrize(
    ("score", "words"),
    [
        (lambda s, b, h, i, j: s - s.mean(), "calls Tensor.mean, which is not elementwise"),
        (lambda s, b, h, i, j: torch.softmax(s, 0), "calls torch.softmax, which is not elementwise"),
        (lambda s, b, h, i, j: s + torch.rand_like(s), "calls torch.rand_like"),
        (lambda s, b, h, i, j: s if i > j else -s, "`if`.* use torch.where"),
        (lambda s, b, h, i, j: s + math.log(i + 1), "makes a Python number"),
        (lambda s, b, h, i, j: s + [1, 2][h], "makes a Python number"),
        (lambda s, b, h, i, j: s + i.item(), "calls Tensor.item"),
        (lambda s, b, h, i, j: s.add_(1), "calls Tensor.add_.* in place"),
        (lambda s, b, h, i, j: s + TABLE, "several of a tensor's elements"),
        (lambda s, b, h, i, j: s + TABLE[h], "several of a tensor's elements"),
        (lambda s, b, h, i, j: s + TABLE[:, j], "slice it first"),
        (lambda s, b, h, i, j: s + TABLE[h, i, j], "3 indices for a tensor with 2 axes"),
        (lambda s, b, h, i, j: s + TABLE[h, j / 2], "an index must be an integer"),
        (lambda s, b, h, i, j: s + (i / 2 & j), "fails in Tensor.__and__"),
        (lambda s, b, h, i, j: StraightThrough.apply(s), "autograd.Function"),
        (lambda s, b, h, i, j: i > j, "must return a number, got a bool"),
        (lambda s, b, h, i, j: None, "must return one value, got NoneType"),
        (3, "score must be a function"),
    ],
)
def test_a_score_function_that_cannot_be_traced_is_told_why(score, words):
    with pytest.raises(TypeError, match=words):
        snugattn.attention(*operands(1, 4, 9, 9, 4), score=score)


def test_bad_mask_functions():
    inputs, empty = operands(1, 4, 9, 9, 4), torch.zeros(0)
    with pytest.raises(TypeError, match=r"the mask function must return a bool, got torch\.int64"):
        snugattn.attention(*inputs, mask=masks.Function(lambda b, h, i, j: i - j))
    with pytest.raises(TypeError, match="rule must be a function"):
        masks.Function(inputs[0] > 0)
    with pytest.raises(ValueError, match="must not index an empty tensor"):
        snugattn.attention(*inputs, mask=masks.Function(lambda b, h, i, j: empty[i] > 0))
    with pytest.raises(snugattn.Unsupported, match="it takes no mask function"):
        snugattn.attention(*inputs, mask=~masks.Causal(), backend="torch")


def test_the_order_is_cap_then_function_then_bias(own_site):
    inputs, bias = operands(2, 2, 20, 30, 16, HALF), torch.randn(20, 30)
    own_site.check(*inputs, softcap=1.5, score=Formula("s * s * 2"), bias=bias, alibi=torch.rand(2), causal="top_left")


def test_an_index_counts_from_the_end_or_reads_the_last_element(own_site):
    inputs, row = operands(1, 1, 20, 20, 16, HALF), torch.randn(5)
    distances = torch.arange(20)[:, None] - torch.arange(20)
    bias = row[torch.where(distances.abs() - (distances < 0).int() < 5, distances, -1)]
    found = own_site.attention(*inputs, score=lambda s, b, h, i, j: s + row[i - j])
    torch.testing.assert_close(found, own_site.attention(*inputs, bias=bias), atol=2e-3, rtol=2e-3)


def test_what_a_function_gives_for_hidden_scores_does_not_matter(own_site):
    inputs, gain = operands(1, 2, 40, 40, 16, HALF), torch.tensor([0.5, 0.25])
    results = [
        own_site.run(*inputs, mask=masks.Causal(), score=Formula(f"s * {root}.sqrt() * gain[h]", learnt={"gain": gain}))
        for root in ("(i - j)", "(i - j).abs()")
    ]
    torch.testing.assert_close(*results)


def test_a_score_function_may_hide_keys_and_whole_rows(own_site):
    inputs = operands(1, 1, 40, 40, 16, HALF)
    found = own_site.run(*inputs, score=Formula("torch.where(j < i - 3, s, -torch.inf)"))
    right = own_site.run(*inputs, mask=torch.ones(40, 40, dtype=torch.bool).tril(-4))
    torch.testing.assert_close(found, right, atol=4e-3, rtol=4e-3)


def test_huge_scores_from_a_function(own_site):
    query, key, value = operands(1, 1, 40, 40, 16, HALF)
    query, key = ((x * 64).round() / 64 for x in (query, key))  # so that no order of summing changes their products
    own_site.check(query, key, value, score=Formula("s.float() * 1e9 * (1 + j % 3)"), needs=["value"])


def test_the_ways_to_write_a_function():
    inputs, gain, points = operands(2, 4, 9, 9, 4), torch.tensor([1.5]), torch.randint(0, 3, (9, 2))

    def score(s, b, h, i, j):
        (x, y), own = points[j], s
        own += TABLE[h][(i - j).abs()].to(s.dtype) * gain + TABLE.exp()[0, x] * np.float64(0.5) + np.int64(2) * y
        return torch.where(b.new_ones((), dtype=torch.bool, device=b.device), own, torch.finfo(own.dtype).min)

    _, h, i, j = grid((2, 4, 9, 9))
    bias = TABLE[h, (i - j).abs()] * gain + TABLE.exp()[0, points[j, 0]] * 0.5 + 2 * points[j, 1]
    torch.testing.assert_close(snugattn.attention(*inputs, score=score), snugattn.attention(*inputs, bias=bias))


def test_indices_are_the_tensors_own_under_packing(own_site):
    inputs, packed = operands(1, 1, 40, 40, 16, HALF), masks.Packed([0, 15, 40])
    found = own_site.attention(*inputs, mask=packed & masks.Function(lambda b, h, i, j: j < 20))
    torch.testing.assert_close(found, own_site.attention(*inputs, mask=packed & (torch.arange(40) < 20)))


@needs_triton
def test_an_operation_that_the_kernels_lack_goes_to_tiled_with_one_warning(monkeypatch):
    launches, inputs = record_launches(monkeypatch, "RTX 3060"), operands(1, 1, 9, 9, 16, HALF)
    monkeypatch.setattr(snugattn._dispatch, "_warned", set())
    with pytest.warns(RuntimeWarning, match="slower tiled .* the score function uses atan") as caught:
        outputs = [
            snugattn.attention(*inputs, score=lambda s, *_: s.atan()) for _ in range(2) if not forget_plans(monkeypatch)
        ]
    assert (len(caught), launches) == (1, [])
    right = (inputs[0].float() @ inputs[1].float().mT / 4).atan().softmax(3) @ inputs[2].float()
    torch.testing.assert_close(outputs[0], right.half())


def test_a_learnt_tensors_gradient_repeats_in_deterministic_mode(device):
    with torch.device(device):
        inputs, formula = (
            operands(2, 4, 300, 300, 16, HALF),
            Formula("s + row[(i + j) % 3]", learnt={"row": torch.randn(3)}),
        )
        torch.use_deterministic_algorithms(True)
        row = formula.learnt["row"].requires_grad_()
        outputs = (snugattn.attention(*inputs, score=formula.function(formula.learnt)) for _ in range(2))
        assert torch.equal(*[torch.autograd.grad(output.square().sum(), row)[0] for output in outputs])
