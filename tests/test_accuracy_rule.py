"""The rule must be able to fail."""

import dataclasses

import pytest
import torch

from support.accuracy import Definition, assert_accurate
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


def test_fresh_buffers_hold_nan(device):
    assert torch.zeros(1, device=device).new_empty_strided((3, 4), (1, 3)).isnan().all()
