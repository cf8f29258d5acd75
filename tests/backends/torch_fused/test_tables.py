"""Masks, key lengths and biases on PyTorch's kernels, whole and a block at a time."""

import itertools
import math

import pytest
import torch

import snugattn
from snugattn import masks
from snugattn._backends.torch_fused import whole

from support.accuracy import Definition
from support.patterns import Pattern, causal
from support.sites import Site, operands, served

HALF, BRAIN = torch.float16, torch.bfloat16
SHAPES = [(1, 1, 1, 45), (3, 1, 1, 45), (1, 4, 37, 45), (3, 4, 37, 45), (37, 1)]


@pytest.fixture(params=[None, 4000, 300], ids=["whole", "by batches or heads", "by queries"])
def budget(request, monkeypatch):
    if request.param:
        for name in ("_CPU_TABLE", "_GPU_TABLE", "_GPU_SCORES"):
            monkeypatch.setattr(whole, name, request.param)
        monkeypatch.setattr("snugattn._front.mask_snapshots._LARGEST_PLAIN_COPY", request.param)


@pytest.mark.parametrize(("dtype", "is_causal"), [(HALF, False), (BRAIN, True)])
def test_masks_lengths_and_biases_together(anywhere, budget, dtype, is_causal):
    cases = [(None, SHAPES[2]), (SHAPES[3], None), *itertools.pairwise([None, *SHAPES, None])]
    with served() as calls:
        for number, (of_mask, of_bias) in enumerate(cases):
            pattern = Pattern(
                [causal()] if is_causal else [],
                lengths=[45, 0, 7] if number % 3 == 2 else None,
                tensors=[] if of_mask is None else [torch.rand(of_mask) < 0.6],
            )
            bias = None if of_bias is None else torch.randn(of_bias).to(dtype)
            needs = ["query", "key", "value", "bias"][: 3 + number % 2]
            anywhere.check(*operands(3, 4, 37, 45, 8, dtype, key_heads=2), mask=pattern, bias=bias, needs=needs)
    assert calls == {"torch": len(cases)}


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("huge", ["min", "max", -1e9])
@pytest.mark.parametrize("dtype", [torch.float32, BRAIN])
def test_rows_of_padding_under_a_huge_bias(anywhere, dtype, huge, is_causal):
    """In float32 such a bias swallows the scores. Every gradient is then that of the plain formula in float32."""
    number = getattr(torch.finfo(dtype), huge) if isinstance(huge, str) else huge
    inputs, d_output = operands(2, 2, 40, 40, 16, dtype), torch.randn(2, 2, 40, 16).to(dtype)
    bias = torch.randn(2, 1, 1 if is_causal else 40, 40).to(dtype)
    bias[1, :, :9, : 9 if is_causal else 40] = number
    bias[..., 3] = -math.inf
    visible = torch.ones(40, 40, dtype=torch.bool).tril() if is_causal else None
    expected = Definition(*inputs, d_output, visible, bias).evaluate(torch.float32)
    options = {"bias": bias, "mask": masks.Causal() if is_causal else None}
    results = anywhere.run(*inputs, d_output=d_output, **options)
    results["forward alone"], expected["forward alone"] = anywhere.attention(*inputs, **options), expected["output"]
    for name, result in results.items():
        assert (result - expected[name]).norm() <= max(torch.finfo(dtype).eps, 1e-5) * expected[name].norm(), name


@pytest.mark.parametrize("large", [-1e4, 3e6, -1e8])
@pytest.mark.parametrize("dtype", [torch.float32, BRAIN])
def test_rows_of_padding_under_a_large_bias(card, dtype, large):
    bias = torch.randn(2, 1, 40, 40).to(dtype)
    bias[1, :, :9] = large
    card.check(*operands(2, 2, 40, 40, 16, dtype), bias=bias)


@pytest.mark.parametrize(("dtype", "of_bias"), [*itertools.permutations([HALF, BRAIN, torch.float32], 2)])
def test_a_bias_of_another_dtype_is_not_rounded(anywhere, dtype, of_bias):
    inputs, bias = operands(1, 2, 20, 20, 8, dtype), (torch.randn(20, 20) + 300).to(of_bias)
    anywhere.check(*inputs, bias=bias)
    for _ in range(3):  # the third call has a shortcut, if it can
        anywhere.check(*inputs, bias=bias, needs=[])


@pytest.mark.parametrize("kind", ["mask", "bias"])
@pytest.mark.parametrize("mask", [None, masks.Causal()])
def test_a_row_with_no_key_has_a_log_sum_exp_of_minus_infinity(anywhere, kind, mask):
    visible = torch.arange(20) >= torch.tensor([0, 5, 20]).view(3, 1, 1, 1)
    options = {"mask": visible if mask is None else mask & visible}
    options = options if kind == "mask" else {"mask": mask, "bias": visible.log()}
    inputs = operands(3, 2, 20, 20, 8)
    found = anywhere.attention(*inputs, return_lse=True, **options)
    torch.testing.assert_close(found, snugattn.attention(*inputs, return_lse=True, backend="tiled", **options))


@pytest.mark.parametrize(("queries", "keys"), [(64, 20), (20, 64)])
def test_a_cpus_backward_rebuilds_forwards_very_scores(queries, keys):
    inputs = operands(1, 2, queries, keys, 80)
    for _ in range(3):  # the third call would have a shortcut
        Site("cpu", "torch").check(*inputs, scale=0.55)


@pytest.mark.parametrize("shape", [None, (2, 1, 1, 50), (2, 6, 1, 50)], ids=str)
@pytest.mark.parametrize("queries", [1, 3])
def test_grouped_heads_in_decoding(anywhere, queries, shape):
    mask = None if shape is None else torch.rand(shape) < 0.7
    anywhere.check(*operands(2, 6, queries, 50, 16, HALF, key_heads=2), mask=mask)
