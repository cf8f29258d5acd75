"""`|` and `~` on every kind of mask, and the pictures of functions."""

import random

import pytest
import torch

import snugattn
from snugattn import masks

from support.draws import Draws, random_pattern
from support.functions import random_rule
from support.sites import operands


def random_mask(chance, scores, device):
    """(a mask, the dense one)."""
    pattern = random_pattern(draws := Draws(chance, chance), scores, device)
    pattern.formulas = [random_rule(draws, 2)] * (chance.random() < 0.3)
    pattern.windows = pattern.windows or [(None, None, "top_left")]
    return pattern.mask(), pattern.dense(scores[0], *scores[2:], scores[1])[0]


@pytest.mark.parametrize("run", range(4))
def test_random_unions_and_complements(own_site, run):
    for number in range(run, 2 if own_site.interpreted else 12 if own_site.device == "cuda" else 60, 4):
        chance = random.Random(number)
        scores = chance.randint(1, 2), 2, chance.randint(1, 70), chance.randint(1, 70)
        (one, dense), (other, other_dense) = (random_mask(chance, scores, own_site.device) for _ in range(2))
        mask, dense = (one | other, dense | other_dense) if number % 2 else (~(one | ~other), ~dense & other_dense)
        found = mask.to_dense(*scores[2:], batches=scores[0], heads=2).to(dense.device)
        assert torch.equal(found.expand(scores), dense.expand(scores)), mask
        inputs = operands(*scores, 16, torch.float16)
        torch.testing.assert_close(*[own_site.run(*inputs, mask=x) for x in (mask, dense)], atol=6e-3, rtol=6e-3)


def test_a_band_inside_counts_within_the_sequences_outside():
    window, first = masks.Window(1, 0, "bottom_right"), torch.arange(9) == 0
    for sequences in (masks.KeyLengths([9, 5]), masks.Packed([0, 1, 3], [0, 4, 9])):
        one, other = ((sequences & mask).to_dense(3, 9) for mask in (window, first))
        assert torch.equal((sequences & (window | first)).to_dense(3, 9), one | other)
        assert torch.equal((~window & sequences).to_dense(3, 9), sequences.to_dense(3, 9) & ~one)


def test_a_tensor_may_come_first():
    first, inputs = torch.arange(9) == 8, operands(1, 1, 9, 9, 4)
    dense = first | torch.ones(9, 9, dtype=torch.bool).tril()
    torch.testing.assert_close(*[snugattn.attention(*inputs, mask=x) for x in (first | masks.Causal(), dense)])


def test_an_operand_is_checked_as_it_is_alone():
    with pytest.raises(ValueError, match="lengths must have one entry for each of 2 batches"):
        snugattn.attention(*operands(2, 1, 9, 9, 4), mask=masks.KeyLengths([3]) | masks.Causal())
    with pytest.raises(TypeError, match="mask must be a bool tensor"):
        snugattn.attention(*operands(2, 1, 9, 9, 4), mask=masks.Causal() | torch.ones(9))


def is_first(batch, head, query, key):
    return key == head


def test_the_repr_has_the_brackets_that_it_needs():
    causal, first = masks.Causal(), masks.Function(is_first)
    assert repr(~(causal & first) & (first | ~causal)) == f"~({causal} & {first}) & (Function(is_first) | ~{causal})"


def test_a_functions_picture_has_its_head_and_the_lengths_of_its_tensors():
    groups = torch.tensor([[0, 0, 1], [0, 1, 1]])
    mask = masks.Function(lambda b, h, i, j: groups[b, i] == groups[b, j]) | masks.Function(is_first)
    assert repr(mask.picture(batch=1, head=2)).splitlines() == ["3 queries x 3 keys", "██· ██", "· ████", "· ████"]
    assert mask.to_dense(3, 3).shape == (2, 1, 3, 3)
    with pytest.raises(ValueError, match="batch must be below the mask's 2"):
        mask.picture(batch=2)
