"""The Triton source of each operation, and of random functions, computes what torch does."""

import random

import pytest
import torch

from snugattn._core.functions.recording import KEY, QUERY

from support.draws import Draws
from support.functions import Formula, random_rule, random_score
from support.sites import needs_interpreter

SCORES = [
    "s.exp() + s.exp2() + (s / 99).expm1() + s.expm1() + 2**s + (s * s + 1) ** 0.3 + (s * s + 1) ** s.sin()",
    "(s * s).log1p() + (s * s + 0.1).log() + (s * s + 0.1).log2() + (s * s + 0.1).log10() + (s * s + 0.1).rsqrt()",
    "s.cos() + s.erf() + s.sigmoid() + s.tanh() + s**3 + 1 / (s * s + 1) + (s * s + 1) ** -1 + (s * s + 1) ** 0.5",
    "s.floor() + s.ceil() + s.trunc() + (3 * s).round() + s.sign() + s.abs() + s.frac() + (i * 0.5).round()",
    "s % 0.7 + s % -0.7 + s.fmod(0.7) + s.detach() // 0.7 + s.div(0.7, rounding_mode='trunc') + (-s.abs()) ** (i % 3)",
    "s.clamp(-0.5, 0.5) + s.clamp(min=0.1) + s.clamp_max(0.2) + torch.maximum(s, -s / 2) + s.relu()",
    "F.leaky_relu(s, 0.2) + F.elu(s) + F.logsigmoid(s) + F.gelu(s, approximate='tanh') + F.hardtanh(s) + F.mish(s)",
    "torch.add(s, s.cos(), alpha=3) + torch.sub(2, s, alpha=2) + (1 - s) + torch.lerp(s, s * s, 0.25)",
    "s.masked_fill(i > j, -2.0) + torch.where(s > 0, s, 0.5) + s.detach() * s + torch.full_like(s, 3) + (s > 0)",
    "s.detach().half().float() + (s * 4).long() + (i - j).float() / 100 + s * (j % 2).bool()",
    "s - torch.exp2(-(h + 1) * 8 / 12) * (i - j).abs() + s.isnan() + s.isinf() + s.nan_to_num()",
    "s + row[(i - j).clamp(-9, 9)] * row[(i + j) % 9] + table[h, i % 9] * table[j % 9, b] + row[0] * table[-1, 2] * s",
    "s.sinh() + s.cosh() + (s / 4).tan() + 2**h / 3 ** (i % 4) + (-1) ** (i - j) * 2**-b",
    "torch.logaddexp(s, s * s)",
    "(i - j) / 100",
    "s * row[j // 16 % 9] + table[i // 32 % 9, j % 16 % 9] + row[(s > 0).long()]",
]
RULES = [
    "((i - j) // 3 % 5 == (j - i) % 7 // 2) | ((i - j) // -3 % -5 == -1) | ((i - j) % (j % 5 + 1) == 3)",
    "((i - j).fmod(3) == -1) | (torch.div(i - j, 5, rounding_mode='trunc') % 2 == 1) & ((i - j) // (h + 2) % 2 == 0)",
    "(i * 1000003 + j * 999983 + b * 2654435761) % 11 < 5",
    "(i.int() * 1000003 + j.int() * 999983) % 11 < 5",
    "((i << 3 >> 1 | j) & 5 ^ ~j) % 3 == 0",
    "((i - j) ** 2 < 100) ^ (i + j < 2**40) ^ (i.to(torch.uint8) > j.to(torch.int8))",
    "torch.logical_and(i % 2, j % 3) | torch.logical_not(i % 5) & torch.logical_xor(i > j, j % 2)",
    "((i % 2 == 0) + (j % 3 == 0)) * (i % 5 > 0) & ((i % 7 > 2) >= (j % 2 > 0)) & b.new_ones((), dtype=torch.bool)",
    "(((i % 9 - j % 9) ** 2 + (i // 9 % 9 - j // 9 % 9) ** 2).sqrt() <= 5) & ((i + j) % 64 / 3 != 7)",
    "((i - j).abs() > 5) & (9 >= abs(j - i)) | (i // 32 == j // 16) & (j % 16 < 3) | (i % 2 == 0) & (-i > -j - 4)",
    "(i % 4 == 0) | (j <= i) & (i - j < 9) & (i % 3 > 0)",
    "flags[(i + j) % 9] | (wide[i % 9] > wide[j % 9]) & (halves[j % 9] > 0) & (shorts[i % 9] < 0)",
    "h > b",
    "True",
]


@pytest.fixture(params=[pytest.param("cpu", marks=needs_interpreter), pytest.param("cuda", marks=pytest.mark.gpu)])
def run_inlined(request):
    from support.inlined import run_inlined

    with torch.device(request.param):
        yield run_inlined


def tile_at(corner):
    batch, head, query, key = corner
    return torch.tensor([[batch]]), torch.tensor([[head]]), query + torch.arange(32)[:, None], key + torch.arange(16)


def check_rule(run_inlined, formula, corner, looped, huge=False):
    found = run_inlined(formula.function(), corner, looped, huge=huge)
    assert torch.equal(found, torch.as_tensor(formula.function()(*tile_at(corner))).expand(32, 16)), formula


def check_score(run_inlined, formula, corner, looped, huge=False):
    learnt = {name: x.detach().requires_grad_() for name, x in formula.learnt.items()}
    scores, d_scores = torch.randn(32, 16, requires_grad=True), torch.randn(32, 16)
    found, slopes, of_learnt = run_inlined(formula.function(learnt), corner, looped, scores, d_scores, huge)
    right = formula.function(learnt)(scores, *tile_at(corner)) + 0 * scores
    gradients = torch.autograd.grad(right, [scores, *learnt.values()], d_scores, materialize_grads=True)
    torch.testing.assert_close((found, slopes), (right, gradients[0]), rtol=2e-5, atol=2e-5, msg=formula.text)
    if of_learnt is not None and looped == KEY:
        sums = torch.autograd.grad(of_learnt[0], [*learnt.values()], of_learnt[1], materialize_grads=True)
        torch.testing.assert_close(sums, gradients[1:], rtol=1e-4, atol=1e-4, msg=formula.text)


@pytest.mark.parametrize("text", SCORES)
def test_each_operation_on_scores(run_inlined, text):
    formula = Formula(text, learnt={"row": torch.randn(19), "table": torch.randn(9, 9)})
    check_score(run_inlined, formula, (2, 3, 64, 80), KEY)
    if "row" in text:
        check_score(run_inlined, formula, (2, 3, 64, 80), QUERY)
        check_score(run_inlined, formula, (2, 3, 64, 80), KEY, huge=True)


@pytest.mark.parametrize("text", RULES)
def test_each_operation_on_indices(run_inlined, text):
    tensors = {"flags": torch.rand(9) < 0.3, "wide": torch.randint(2**62, (9,)), "halves": torch.randn(9).half()}
    formula = Formula(text, tensors | {"shorts": torch.randint(-9, 9, (9,), dtype=torch.int16)})
    for corner, looped in (((2, 3, 32, 48), KEY), ((2, 3, 16_000_000, 16_000_016), KEY), ((3, 2, 32, 32), QUERY)):
        check_rule(run_inlined, formula, corner, looped, huge=looped == QUERY)


@pytest.mark.parametrize("run", range(4))
def test_random_functions_on_one_tile(run_inlined, run):
    for number in range(run, 60, 4):
        draws = Draws(chance := random.Random(number), chance)
        corner = chance.randint(0, 3), chance.randint(0, 3), 32 * chance.randint(0, 3), 16 * chance.randint(0, 6)
        check_rule(run_inlined, random_rule(draws, 5), corner, chance.choice([QUERY, KEY]))
        if number < 24:
            check_score(run_inlined, random_score(draws, torch.float32, 4), corner, KEY)
