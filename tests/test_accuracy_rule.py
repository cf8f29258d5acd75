"""The rule must be able to fail."""

import dataclasses
import math
from fractions import Fraction

import pytest
import torch

from support.accuracy import Definition, assert_accurate, rounded_once
from support.sites import operands, tokens

# In bfloat16 the floor under dQ and dK is wider than these faults, so there the output and dV have to show them.
RESULTS = [(dtype, name) for dtype in (torch.float16, torch.float32) for name in ("output", "query", "key", "value")]
RESULTS += [(torch.bfloat16, "output"), (torch.bfloat16, "value")]


def rounded_results(definition, dtype):
    return {name: result.to(dtype) for name, result in definition.evaluate(torch.float64).items()}


@pytest.mark.parametrize(("dtype", "name"), RESULTS)
@pytest.mark.parametrize("fault", [{"visible": torch.arange(77) != 76}, {"scale": 1.05 / 4}], ids=["key", "scale"])
def test_one_dropped_key_and_a_scale_five_percent_off_are_rejected(fault, name, dtype):
    right = Definition(*operands(1, 2, 64, 77, 16, dtype), tokens(1, 2, 64, 16, dtype))
    assert_accurate(right, rounded_results(right, dtype))
    wrong = rounded_results(dataclasses.replace(right, **fault), dtype)
    with pytest.raises(AssertionError, match=f"{name}: error"):
        assert_accurate(right, {name: wrong[name]})


def test_one_nan_is_rejected():
    right = Definition(*operands(1, 2, 64, 77, 16), tokens(1, 2, 64, 16))
    results = rounded_results(right, torch.float32)
    results["key"][0, 1, 2, 3] = torch.nan
    with pytest.raises(AssertionError, match="key: error nan"):
        assert_accurate(right, results)


def test_the_float64_scores_of_the_soak_are_within_half_an_ulp():
    left, right = torch.randn(6, 300, dtype=torch.float64), torch.randn(300, 5, dtype=torch.float64) * 1e5
    left[0] = 0.0
    rows, columns = ([[*map(Fraction, row)] for row in x.tolist()] for x in (left, right.T))
    exact = [sum(a * b for a, b in zip(row, column, strict=True)) for row in rows for column in columns]

    def most_ulps(found):
        return max(
            abs(Fraction(x) - y) / Fraction(math.ulp(x)) for x, y in zip(found.view(-1).tolist(), exact, strict=True)
        )

    assert most_ulps(rounded_once(left, right)) < 0.501 < 2 < most_ulps(left @ right)


def test_fresh_buffers_hold_nan(device):
    assert torch.zeros(1, device=device).new_empty_strided((3, 4), (1, 3)).isnan().all()
